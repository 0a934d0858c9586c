"""What a report's figures show. `render.plots` draws them."""

from collections.abc import Sequence

import numpy as np

from covey.api.plotting import metric_in_words
from covey.experiments import curves, ranking
from covey.experiments.curves import Curve
from covey.experiments.estimates import interquartile_mean, performance_profile
from covey.experiments.grouping import Condition
from covey.experiments.tables import one_line
from covey.experiments.tasks import split
from covey.render.plots import Panel, Series

_STEPS, _NORMALISED = "Environment steps", "IQM of normalised score"
_THRESHOLDS = np.linspace(0, 1, 201)


def scores(conditions: Sequence[Condition]) -> list[Panel]:
    """For each task, each seed's score beside its method's interval."""
    return [
        Panel(
            one_line(rivals[0].task),
            None,
            _axis(rivals[0].metric),
            [_interval(it.method, [it.scores()], it.metric) for it in rivals],
        )
        for rivals in split(conditions, lambda each: each.task)
    ]


def learning_curves(conditions: Sequence[Condition], references: Sequence[tuple[str, Curve]]) -> list[Panel]:
    """For each task that has any."""
    panels = []
    for rivals in split(conditions, lambda each: each.task):
        is_evaluated = curves.column_of(rivals).startswith("eval/")
        found = [(curve.method, curve, False) for curve in curves.curves_of(rivals, rivals[0].metric)]
        for name, curve in (each for each in references if each[1].fits(rivals)):
            source = "" if curve.evaluated == is_evaluated else " (evaluation)" if curve.evaluated else " (training)"
            found.append((name + source, curve, True))
        if series := [Series(one_line(name), c.steps, c.iqm, c.low, c.high, flag) for name, c, flag in found]:
            label = _axis(rivals[0].metric.removeprefix("eval/")) + " in training" * (not is_evaluated)
            panels.append(Panel(one_line(rivals[0].task), _STEPS, label, series))
    return panels


def aggregate(conditions: Sequence[Condition]) -> list[Panel]:
    """Over all tasks: the final scores, the learning curves and the performance profiles."""
    if not (whole := ranking.on_every_task(conditions)):
        return []
    panels = [Panel("Final score", None, _NORMALISED, [_interval(*each) for each in whole.items()])]
    if found := ranking.aggregate_curves(conditions):
        series = [Series(one_line(n), (x * (found.steps or 100)).tolist(), *y) for n, (x, y) in found.by_method.items()]
        panels.append(Panel("Sample efficiency", _STEPS if found.steps else "Training steps (%)", _NORMALISED, series))
    series = [Series(one_line(n), [*_THRESHOLDS], *performance_profile(own, _THRESHOLDS)) for n, own in whole.items()]
    return [*panels, Panel("Performance profile", "Normalised score τ", "Share of runs above τ", series)]


def _interval(method: str, sample: Sequence[np.ndarray], metric: str = "") -> Series:
    value, low, high = interquartile_mean(sample, metric)
    return Series(one_line(method), np.concatenate(sample).tolist(), [value], [low], [high])


def _axis(metric: str) -> str:
    return one_line(metric_in_words(metric, capital=True))
