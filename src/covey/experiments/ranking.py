"""Comparing methods over several tasks, whose scores have different scales."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from covey.experiments import curves
from covey.experiments.estimates import Estimate, interquartile_mean
from covey.experiments.grouping import Condition
from covey.experiments.tasks import split

ByTask: TypeAlias = dict[str, np.ndarray]

_POINTS = 41


class AggregateCurves(NamedTuple):
    steps: int | None
    """The length of the tasks, unless they differ in it."""
    by_method: dict[str, tuple[np.ndarray, Estimate]]
    """Shares of each task's length ``[point]``, and the interquartile mean of the normalised values there."""


def normalised(conditions: Sequence[Condition]) -> dict[str, ByTask]:
    """By method, its scores ``[run]`` on each task: from 0 for that task's worst run to 1 for its best."""
    found: dict[str, ByTask] = {each.method: {} for each in conditions}
    for rivals in split(conditions, lambda each: each.task):
        for each, scores in zip(rivals, _from_0_to_1([each.merits() for each in rivals]), strict=True):
            found[each.method][each.task] = scores
    return found


def on_every_task(conditions: Sequence[Condition]) -> dict[str, list[np.ndarray]]:
    """The `normalised` scores of the methods that ran on every task. None, if there are not two tasks and two such."""
    tasks = len({each.task for each in conditions})
    whole = {method: [*own.values()] for method, own in normalised(conditions).items() if len(own) == tasks}
    return whole if tasks > 1 and len(whole) > 1 else {}


def ranked(scores: dict[str, ByTask]) -> list[str]:
    """The best method first. Of two that ran on different numbers of tasks, the one with more goes first."""
    return sorted(scores, key=lambda it: (-len(scores[it]), -interquartile_mean([*scores[it].values()]).value))


def aggregate_curves(conditions: Sequence[Condition]) -> AggregateCurves | None:
    """Of the methods `on_every_task`. A task's values go from 0 at the worst point of any run to 1 at the best."""
    logs: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {method: [] for method in on_every_task(conditions)}
    lengths = set()
    for rivals in split(conditions, lambda each: each.task) if logs else ():
        column, whole = curves.column_of(rivals), [each for each in rivals if each.method in logs]
        if len(sampled := [log for each in whole if (log := curves.sampled(each, column))]) < len(whole):
            return None
        lengths.add(length := max(each.config.steps for each in whole))
        scaled = _from_0_to_1([values * whole[0].sign for _, values in sampled])
        for each, (steps, _), values in zip(whole, sampled, scaled, strict=True):
            logs[each.method].append((steps / length, values))
    found = {}
    for method, tasks in logs.items():
        if (start := max(shares[0] for shares, _ in tasks)) <= (end := min(shares[-1] for shares, _ in tasks)):
            x = np.linspace(start, end, _POINTS)
            found[method] = x, interquartile_mean([np.array([np.interp(x, at, y) for y in runs]) for at, runs in tasks])
    return AggregateCurves(lengths.pop() if len(lengths) == 1 else None, found) if found else None


def _from_0_to_1(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    lowest, highest = min(each.min() for each in arrays), max(each.max() for each in arrays)
    return [(each - lowest) / (highest - lowest or 1) for each in arrays]
