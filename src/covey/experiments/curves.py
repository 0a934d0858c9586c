"""Learning curves over seeds: for a report's plots, and as a file that another report can draw."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from covey.experiments.estimates import interquartile_mean
from covey.experiments.gathering import Trained
from covey.experiments.grouping import Condition
from covey.scenarios import built_in
from covey.util import options

SHIPPED = Path(__file__).with_name("reference")
POINTS = 40

_MOST_EVALUATIONS = 200  # in a curve


@dataclass(frozen=True, kw_only=True)
class Curve(options.Checked):
    """Of one metric: the interquartile mean over the seeds, with its 95% interval."""

    env: str
    env_args: dict[str, Any]
    method: str
    metric: str
    seeds: int
    steps: list[int]
    iqm: list[float]
    low: list[float]
    high: list[float]
    evaluated: bool = False
    """Whether it is from evaluations, rather than from the episodes that were trained on."""

    def fits(self, rivals: Sequence[Condition]) -> bool:
        """Whether it is of their task and their metric."""
        return self.metric.removeprefix("eval/") == rivals[0].metric.removeprefix("eval/") and any(
            map(self._is_for, rivals)
        )

    def _is_for(self, condition: Condition) -> bool:
        """Whether it is of that task. A scenario may have gained options since, and either kind of action will do."""
        ours, theirs = condition.config.env_args, self.env_args
        keys = ours.keys() & theirs.keys() if built_in(self.env) else ours.keys() | theirs.keys()
        same = all(ours.get(key) == theirs.get(key) for key in keys - {"continuous_actions"})
        return same and self.env == condition.config.env


def column_of(rivals: Sequence[Condition], metric: str | None = None) -> str:
    """The logged figure that a task's curves show: the evaluations of its metric, if each of its runs had several."""
    metric = metric or rivals[0].metric
    is_evaluated = all(len(logged(run, f"eval/{metric}")) > 1 for each in rivals for run in each.runs)
    return f"eval/{metric}" if is_evaluated else metric


def curves_of(rivals: Sequence[Condition], metric: str) -> list[Curve]:
    """For those methods on one task that have one."""
    column, found = column_of(rivals, metric), []
    for each in rivals:
        if points := sampled(each, column):
            iqm, low, high = ([float(f"{x:.4g}") for x in line] for line in interquartile_mean([points[1]], metric))
            parts: dict[str, Any] = {"env": each.config.env, "env_args": dict(each.config.env_args)}
            parts |= {"method": each.method, "metric": metric, "seeds": len(each.runs), "steps": points[0].tolist()}
            found.append(Curve(**parts, iqm=iqm, low=low, high=high, evaluated=column.startswith("eval/")))
    return found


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


def logged(run: Trained, column: str) -> np.ndarray:
    """``[point, 2]``: the steps, and the value."""
    points = [(row["steps"], row[column]) for row in run.rows if row.get(column) is not None]
    return np.array(points, float).reshape(-1, 2)


def sampled(condition: Condition, column: str) -> tuple[np.ndarray, np.ndarray] | None:
    """Steps ``[point]`` in the stretch in which every run logged it, and its values ``[run, point]``.

    Evaluations keep their own steps. Anything else is interpolated at even ones.
    """
    logs = [logged(each, column) for each in condition.runs]
    if not all(map(len, logs)):
        return None
    if (start := max(each[0, 0] for each in logs)) > (end := min(each[-1, 0] for each in logs)):
        return None
    steps = np.unique(np.concatenate(logs)[:, 0].clip(start, end)).astype(int)
    if not column.startswith("eval/") or len(steps) > _MOST_EVALUATIONS:
        steps = np.linspace(start, end, POINTS).round().astype(int)
    return steps, np.array([np.interp(steps, *each.T) for each in logs])
