"""`report`."""

import functools
import json
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.experiments import curves, fairness, figures, gathering, latex, marl_eval, page, scores, tables
from covey.experiments.curves import Curve
from covey.experiments.estimates import interquartile_mean
from covey.experiments.gathering import Trained
from covey.experiments.grouping import Condition, conditions_of, metrics_of, with_metrics
from covey.experiments.tasks import split
from covey.render import plots
from covey.render.plots import Panel
from covey.training.evaluation import prefers_greedy
from covey.training.run import Run, find_runs
from covey.util import files, options

Place = str | os.PathLike[str]

_ALWAYS_SAVED = ("return_mean", "success_rate", scores.TEAM_METRIC)  # in curves.json


class Report:
    """What `covey.report` returns. It prints as Markdown, and a notebook shows it as the page."""

    def __init__(
        self,
        conditions: Sequence[Condition],
        notes: Sequence[str],
        references: Sequence[tuple[str, Curve]],
        videos: int,
        code: Mapping[str, Any],
        *,
        names_metrics: bool,
    ) -> None:
        self._conditions, self._references, self._names_metrics = conditions, references, names_metrics
        self._metrics = metrics_of(conditions)
        self._most_videos, self._code = videos, code
        self._unfair, self._remarks = list(fairness.unfair(conditions)), [*notes, *_remarks(conditions)]
        self.tables = tables.tables_of(conditions)

    @functools.cached_property
    def rows(self) -> list[dict[str, Any]]:
        """For each `method` on each `task`: what sets it apart, `deterministic`, `seeds`, `iqm`, `low` and `high`.

        If a task is scored by its team return by default, every row also has its `metric`.
        """
        estimates = [interquartile_mean([each.scores()], each.metric) for each in self._conditions]
        return [
            {"method": each.method, "task": each.task}
            | {key: value for key, value in each.values.items() if key not in ("method", "task")}
            | ({"metric": each.metric} if self._names_metrics else {})
            | {"deterministic": each.deterministic, "seeds": len(each.runs), "iqm": iqm, "low": low, "high": high}
            for each, (iqm, low, high) in zip(self._conditions, estimates, strict=True)
        ]

    @property
    def notes(self) -> list[str]:
        """Comparisons that may be unfair, runs that were left out, and the like."""
        return [*(f"This may be unfair. {line}" for line in self._unfair), *self._remarks]

    def save(self, out: Place) -> Path:
        """Write the page, the tables and the figures into that folder. Returns the page's path."""
        folder, metrics = _folder(out), dict.fromkeys((*self._metrics, *_ALWAYS_SAVED))
        tasks = split(self._conditions, lambda each: each.task)
        saved = [curve for rivals in tasks for metric in metrics for curve in curves.curves_of(rivals, metric)]
        drawn = self._drawn("svg", "pdf", "png")
        contents = {
            "report.html": self._page(drawn, whole=True),
            "table.md": str(self),
            "table.tex": latex.document(self.tables, self.notes),
            "table.csv": tables.comma_separated(self.rows),
            "curves.json": curves.to_json(saved),
            "marl-eval.json": json.dumps(marl_eval.data_of(self._conditions)),
            **{f"{name}.{form}": each.get(form) for name, each in drawn.items() for form in ("pdf", "png")},
        }
        missing = [*self._videos[1]]
        if contents["curves.pdf"] is None:
            metric = " or ".join(self._metrics)
            hint = ". Evaluations are logged only if a run has eval_every" * metric.startswith("eval/")
            missing.append(f"There is no curves.pdf, because training did not log {metric}{hint}")
        for line in missing:
            warnings.warn(line, stacklevel=2)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            if content is None:  # An earlier report's would be taken for this one's.
                (folder / name).unlink(missing_ok=True)
                continue
            with files.replacing(folder / name) as partial:
                partial.write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / "report.html"

    def __repr__(self) -> str:
        return tables.markdown(self.tables, self.notes)

    def _repr_html_(self) -> str:
        return self._page(self._drawn("svg"), whole=False)

    @functools.cached_property
    def _videos(self) -> tuple[dict[str, bytes], list[str]]:
        return page.videos(self._conditions, self._most_videos, self._code)

    def _drawn(self, *forms: str) -> dict[str, dict[str, bytes]]:
        """Each figure in each of those forms; or in none, if it would be empty."""
        panels: dict[str, list[Panel]] = {
            "scores": figures.scores(self._conditions),
            "curves": figures.learning_curves(self._conditions, self._references),
            "aggregate": figures.aggregate(self._conditions),
        }
        methods = list(dict.fromkeys(tables.one_line(each.method) for each in self._conditions))
        return {name: plots.draw_panels(each, methods, forms) if each else {} for name, each in panels.items()}

    def _page(self, drawn: Mapping[str, Mapping[str, bytes]], *, whole: bool) -> str:
        return page.render(
            whole=whole,
            metric=" or ".join(self._metrics),
            runs=sum(len(each.runs) for each in self._conditions),
            episodes=len(self._conditions[0].runs[0].scores.returns),
            unfair=self._unfair,
            tables=self.tables,
            videos=self._videos[0],
            notes=self._remarks + self._videos[1],
            **{name: each.get("svg") for name, each in drawn.items()},
        )


def report(
    runs: Place | Sequence[Place],
    *,
    out: Place | None = None,
    metric: str | None = None,
    minimize: bool = False,
    episodes: int = scores.EPISODES,
    deterministic: bool | None = None,
    reference: Place | Sequence[Place] = (),
    videos: int = 12,
    code: Mapping[str, Any] | None = None,
) -> Report:
    """Compare runs, with statistics over their seeds. Each is scored on episodes that did not choose its weights.

    Args:
        runs: A folder, or several. Every finished run under them counts.
        out: A folder for the page, the tables and the curves. Without it, nothing is written.
        metric: A name from the runs' metrics, such as ``"success_rate"`` or ``"info/makespan"``. By default,
            ``"info/team_return"`` for each task that has it, and ``"return_mean"`` for the others.
        minimize: Whether a lower score is better, as with a time or a count of collisions.
        episodes: For each run's score. A sweep has scored its runs on 200 already.
        deterministic: Whether to score greedy actions, or sampled ones. By default, each method on each task acts in
            the way that earns its seeds more on other episodes.
        reference: Curves to draw beside these: covey's ``"presets"`` or ``"algorithms"``, or a report's curves.json.
        videos: The most that the page may show.
        code: Your own scenarios, algorithms and so on, by the name of their class, as in `covey.load`.
    """
    metric = options.read("metric", metric, str | None)
    if (minimize := options.read("minimize", minimize, bool)) and metric is None:
        raise ValueError("minimize needs metric, since a higher return is always better")
    episodes = options.read("episodes", episodes, int, least=1)
    videos, folder = options.read("videos", videos, int, least=0), None if out is None else _folder(out)
    if not isinstance(code, Mapping | None):
        raise ValueError(f"code must map names to classes or functions, got {code!r}")
    sets, notes = [curves.read(each) for each in _several(reference)], list[str]()
    deterministic = options.read("deterministic", deterministic, bool | None)
    trained = gathering.gather(find_runs(_several(runs)), episodes, code or {}, notes, deterministic)
    trained = gathering.having("return_mean" if metric is None else metric, _greedy_or_sampled(trained, notes), notes)
    conditions = with_metrics(conditions_of(trained, []), metric, minimize=minimize)
    untried = [each.name for each in conditions if any(run.scores.trial_return is None for run in each.runs)]
    if untried and deterministic is None:
        names = "; ".join(untried) if len(untried) < len(conditions) else "every method"
        notes.append(
            f"An older sweep scored only greedy actions, for {names}. For sampled ones, which may earn more, "
            "pass deterministic=False, or --deterministic false"
        )
    references = [(f"{name}: {each.method}", each) for name, found in sets for each in found]
    for rivals in split(conditions, lambda each: each.task) if sets else ():
        if not any(curve.fits(rivals) for _, curve in references):
            notes.append(f"The reference has no curve of {rivals[0].metric} for {rivals[0].task} with these options")
    by_team = metric is None and scores.TEAM_METRIC in metrics_of(conditions)
    result = Report(conditions, notes, references, videos, code or {}, names_metrics=by_team)
    if folder is not None:
        result.save(folder)
    return result


def _greedy_or_sampled(runs: Sequence[Trained], notes: list[str]) -> list[Trained]:
    """Each with the scores of the way that earned more in the trials of its condition. Copies are left out."""
    found = dict[int, Trained]()
    for condition in conditions_of(runs, notes):
        way = prefers_greedy(*(scores.trial_of([run.ways.get(way) for run in condition.runs]) for way in (True, False)))
        found |= {id(each): replace(each, scores=each.ways.get(way, each.scores)) for each in condition.runs}
    return [found[id(each)] for each in runs if id(each) in found]


def _remarks(conditions: Sequence[Condition]) -> Iterator[str]:
    for task in dict.fromkeys(each.task for each in conditions if any(run.scores.contest for run in each.runs)):
        yield f"On {task}, a policy played against itself, so it is scored against a random opponent, from each side"
    for rivals in split(conditions, lambda each: each.task):
        some = any(curves.column_of([each]) != each.metric for each in rivals)
        if some and curves.column_of(rivals) == rivals[0].metric:
            yield f"On {rivals[0].task}, only some methods had evaluations, so all the curves show training episodes"
    counts = [len(each.runs) for each in conditions]
    if min(counts) < max(counts):
        fewer = [f"{each.name} has {len(each.runs)}" for each in conditions if len(each.runs) < max(counts)]
        yield f"Some have fewer than {max(counts)} seeds: {'; '.join(fewer)}"
    if count := marl_eval.left_out(conditions):
        yield f"marl-eval needs equally many seeds of each method, so its file lacks {count} of the runs"
    if min(counts) == 1:
        yield "One seed says nothing of how much runs vary, so it has no interval"


def _several(places: Any) -> list[Any]:
    return list(places) if isinstance(places, list | tuple) else [places]


def _folder(out: Place) -> Path:
    if (path := Run(out).path).is_file():
        raise ValueError(f"{path} is a file, but a report needs a folder")
    return path
