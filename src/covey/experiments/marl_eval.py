"""A report's runs in the format of marl-eval (Gorsane et al. 2022).

marl-eval does not draw a point at its ``step_count``. It draws a run's Nth entry, counting from 0, at N times the mean
gap between the step counts of its whole environment. It also takes an environment's methods, runs and entries from its
first task, puts every name in lower case, and refuses a comma in the name of a method.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.experiments import curves
from covey.experiments.gathering import Trained
from covey.experiments.grouping import Condition
from covey.experiments.scores import TEAM_METRIC
from covey.experiments.tasks import split

_RESERVED = ("extra",)  # marl-eval adds this key beside the methods.


def data_of(conditions: Sequence[Condition]) -> dict[str, Any]:
    """By environment, task, method and run. Tasks share an environment only if they can share its axes."""
    tasks = _keys({each.task: each.task for each in conditions})
    methods = _keys({each.method: each.method.replace(",", ";") for each in conditions})
    groups = split(split(conditions, lambda each: each.task), _traits)
    traits = [_traits(group[0]) for group in groups]
    kinds = [len({own[:i] for own in traits}) for i in range(len(traits[0]) + 1)]
    telling = [i for i in range(len(traits[0])) if kinds[i + 1] > kinds[i]]
    names = _keys({str(n): ", ".join(["covey", *(own[i] for i in telling)]) for n, own in enumerate(traits)})
    data: dict[str, Any] = {name: {} for name in names.values()}
    for name, group in zip(names.values(), groups, strict=True):
        column, members = curves.column_of(group[0]), [each for rivals in group for each in rivals]
        targets = _targets([run for each in members for run in each.runs], column)
        count = min(len(each.runs) for each in members)
        same_seeds = len({tuple(run.config.seed for run in each.runs[:count]) for each in members}) == 1
        for each in members:
            data[name].setdefault(tasks[each.task], {})[methods[each.method]] = {
                f"seed_{run.config.seed}" if same_seeds else f"run_{i}": _entries(run, each.metric, column, targets)
                for i, run in enumerate(each.runs[:count])
            }
    return data


def left_out(conditions: Sequence[Condition]) -> int:
    """How many runs the data lacks, since the methods on a task must have equally many."""
    tasks = split(conditions, lambda each: each.task)
    return sum(len(each.runs) - min(len(it.runs) for it in rivals) for rivals in tasks for each in rivals)


def _traits(rivals: Sequence[Condition]) -> tuple[str, ...]:
    """In words, all that the tasks of an environment must share."""
    every = max(each.config.plan.get("eval_every") or 0 for each in rivals)
    is_evaluated = curves.column_of(rivals).startswith("eval/")
    return (
        rivals[0].metric,
        f"{min(run.steps for each in rivals for run in each.runs)} steps",
        ("evaluated" + f" every {every}" * bool(every)) if is_evaluated else "training log",
        f"{min(len(each.runs) for each in rivals)} seeds",
        " + ".join(sorted(each.method for each in rivals)),
    )


def _keys(wanted: Mapping[str, str]) -> dict[str, str]:
    """By name, the key that it wants; with a number, if that would equal another key in lower or in upper case."""
    found, taken = {}, {*_RESERVED}
    for name, key in wanted.items():
        found[name], number = key, 1
        while (folded := found[name].upper().casefold()) in taken:
            found[name] = f"{key} ({(number := number + 1)})"
        taken.add(folded)
    return found


def _targets(runs: Sequence[Trained], column: str) -> np.ndarray:
    """Evenly spaced steps ``[point]``, near each of which all the runs have a value of their own. There may be none."""
    logs = [curves.logged(run, column)[:, 0] for run in runs]
    if not all(map(len, logs)):
        return np.zeros(0)
    if column.startswith("eval/"):
        return shared_steps(logs, max(run.config.plan.get("eval_every") or 0 for run in runs))
    end = min(steps[-1] for steps in logs)
    count = min(curves.POINTS, end // max(np.diff(steps, prepend=0).max() for steps in logs))
    return np.linspace(0, end, max(int(count), 1) + 1)[1:]


def shared_steps(logs: Sequence[np.ndarray], every: int) -> np.ndarray:
    """Even steps ``[point]``, to each of which every run has another evaluation as its nearest. `logs` are their steps.

    An evaluation follows the round that passes a multiple of `every`, so a longer round sets the gap. A run's last
    one may have come early, as training ended.
    """
    end = min(steps[-1] for steps in logs)
    gap = max(every, *(np.diff(steps[: max(len(steps) - 1, 1)], prepend=0).min() for steps in logs))
    for multiple in itertools.count(1):
        targets = np.arange(1, max(int(end / (gap * multiple) + 0.01), 1) + 1) * float(gap * multiple)
        if all(np.diff(_nearest(steps, targets)).all() for steps in logs):
            break
    return targets


def _nearest(steps: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each target, the index of the nearest of the `steps`; the later of two."""
    return np.searchsorted((steps[:-1] + steps[1:]) / 2, targets, "right")


def _entries(run: Trained, metric: str, column: str, targets: np.ndarray) -> dict[str, Any]:
    """``start`` takes the place at 0 steps, so that the others are drawn at their own. It has no ``step_count``, which
    would count as a gap. No evaluation precedes training, so its value is from the first episodes that were trained on.
    """
    plain = metric.removeprefix("eval/")
    name = "return" if plain in ("return_mean", TEAM_METRIC) else metric  # One call normalises every environment.
    log, score = curves.logged(run, column), run.figure(metric)
    points = log[_nearest(log[:, 0], targets)].tolist() if len(targets) else [(run.steps, score)]
    early = [] if run.scores.contest else [y for x, y in curves.logged(run, plain).tolist() if x <= points[0][0]]
    return {
        "start": {name: [early[0] if early else points[0][1]]},
        **{f"step_{i}": {"step_count": int(x), name: [y]} for i, (x, y) in enumerate(points, 1)},
        "absolute_metrics": {name: run.scores.returns if plain == "return_mean" else [score]},
    }
