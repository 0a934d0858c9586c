"""Learning curves over seeds: for a report's plots, as a file that another report can draw, and for marl-eval."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from covey.experiments.estimates import interquartile_mean
from covey.experiments.grouping import Condition, metrics_of
from covey.scenarios import built_in
from covey.util import options

SHIPPED = Path(__file__).with_name("reference")

_POINTS = 40


@dataclass(frozen=True, kw_only=True)
class Curve(options.Checked):
    """Of one metric as training logged it: the interquartile mean over the seeds, with its 95% interval."""

    env: str
    env_args: dict[str, Any]
    method: str
    metric: str
    seeds: int
    steps: list[int]
    iqm: list[float]
    low: list[float]
    high: list[float]

    def is_for(self, condition: Condition) -> bool:
        """Whether it is of that task. A scenario may have gained options since, and either kind of action will do."""
        ours, theirs = condition.config.env_args, self.env_args
        keys = ours.keys() & theirs.keys() if built_in(self.env) else ours.keys() | theirs.keys()
        same = all(ours.get(key) == theirs.get(key) for key in keys - {"continuous_actions"})
        return same and self.env == condition.config.env


def curve_of(condition: Condition, metric: str) -> Curve | None:
    if (sampled := _sampled(condition, metric)) is None:
        return None
    iqm, low, high = ([float(f"{x:.4g}") for x in each] for each in interquartile_mean([sampled[1]], metric))
    config, steps = condition.config, sampled[0].tolist()
    names = {"env": config.env, "env_args": dict(config.env_args), "method": condition.method, "metric": metric}
    return Curve(**names, seeds=len(condition.runs), steps=steps, iqm=iqm, low=low, high=high)  # type: ignore[arg-type]


def to_json(curves: Sequence[Curve]) -> str:
    """A curve on each line."""
    return "[\n" + ",\n".join(json.dumps(dataclasses.asdict(each), separators=(",", ":")) for each in curves) + "\n]\n"


def read(source: str | os.PathLike[str]) -> tuple[str, list[Curve]]:
    """One of covey's own sets by its name, or a report's ``curves.json``; and what to call it."""
    shipped = {path.stem: path for path in sorted(SHIPPED.glob("*.json"))}
    if not (path := shipped.get(str(source)) or Path(source).expanduser()).is_file():
        raise ValueError(f"reference must be a report's curves.json, or one of {', '.join(shipped)}; got {source!r}")
    try:
        curves = [options.build(Curve, each) for each in json.loads(path.read_bytes())]
        if any(len({len(c.steps), len(c.iqm), len(c.low), len(c.high)}) > 1 for c in curves):
            raise ValueError("a curve's lists differ in length")
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a report's curves.json: {error}") from None
    return f"covey's {source}" if path in shipped.values() else str(source), curves


def for_marl_eval(conditions: Sequence[Condition]) -> dict[str, Any]:
    """By environment, task, algorithm and run (Gorsane et al. 2022). Each run has equally many points.

    An environment's tasks must share their metric, so there is an environment for each.
    """
    metrics = metrics_of(conditions)
    return {
        f"covey, {metric}" if len(metrics) > 1 else "covey": _marl_eval_tasks(
            [each for each in conditions if each.metric == metric], metric
        )
        for metric in metrics
    }


def _marl_eval_tasks(conditions: Sequence[Condition], metric: str) -> dict[str, Any]:
    name = "return" if metric.removeprefix("eval/") == "return_mean" else metric
    tasks: dict[str, dict[str, Any]] = {}
    for condition in conditions:
        steps, values = _sampled(condition, metric) or ((), [()] * len(condition.runs))
        runs = tasks.setdefault(condition.task, {})[condition.method] = {}
        for trained, logged in zip(condition.runs, values, strict=True):
            points = enumerate(zip(steps, logged, strict=True), 1)
            final = trained.scores.returns if name == "return" else [trained.figure(metric)]
            run: Mapping[str, Any] = {f"step_{i}": {"step_count": int(x), name: [float(y)]} for i, (x, y) in points}
            runs[f"seed_{trained.config.seed}"] = {**run, "absolute_metrics": {name: final}}
    return tasks


def _sampled(condition: Condition, metric: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Steps ``[point]``, evenly over the stretch in which every run logged it, and its values ``[run, point]``."""
    logs = [
        [(row["steps"], row[metric]) for row in each.rows if row.get(metric) is not None] for each in condition.runs
    ]
    if not all(logs):
        return None
    points = [np.array(log, float) for log in logs]
    if (start := max(each[0, 0] for each in points)) > (end := min(each[-1, 0] for each in points)):
        return None
    steps = np.linspace(start, end, _POINTS).round().astype(int)
    return steps, np.array([np.interp(steps, *each.T) for each in points])
