"""An algorithm's settings as one worker needs them, and as they are at one point of a run."""

import math
import operator
from dataclasses import replace
from typing import TypeVar

from covey.algos.base import Algorithm
from covey.algos.off_policy import Replaying
from covey.compiler.numbers import of_numbers
from covey.util import members, options

A = TypeVar("A", bound=Algorithm)

_TOTALS = ("minibatch_size", "buffer_size", "warmup_steps", "imagined_starts")


def share_of(algorithm: A, workers: int) -> A:
    """The settings of one of that many workers. Those that count steps are totals, so each gets its share."""
    totals = {name: total for name, total in options.values(algorithm).items() if name in _TOTALS and total}
    if workers == 1:
        return algorithm
    try:
        return replace(algorithm, **{name: -(-total // workers) for name, total in totals.items()})
    except ValueError as error:
        raise ValueError(f"each of {workers} workers has only its share of the settings, and so: {error}") from None


def values_after(algorithm: Algorithm, steps: int, total: int) -> dict[str, float]:
    """Of the options that change as a run goes, after `steps` of the `total`: by a schedule, or by `lr_decay`."""
    values = {k: v.at(steps) for k, v in vars(algorithm).items() if type(v) is options.Schedule}
    if getattr(algorithm, "lr_decay", False) and "lr" not in values:
        values["lr"] = members.mapped(operator.mul, algorithm.lr, 1 - steps / total)
    return values


@of_numbers  # So that its branch needs no new trace.
def falling(first: float, last: float, share: float, progress: float) -> float:
    """A value that moves in a straight line over that `share` of the run."""
    return last if progress >= share else first + (last - first) * progress / share


def rollout_turns(algorithm: Algorithm, num_envs: int) -> int:
    return algorithm.rollout_steps or max(16, math.ceil(2048 / num_envs))


def gradient_steps(algorithm: Algorithm, steps: int, num_envs: int) -> float:
    """About how many a run takes. A user's algorithm is judged by the options that it has of the usual names."""
    if isinstance(algorithm, Replaying):
        return (steps - algorithm.warmup_steps) / num_envs * algorithm.updates_per_step
    known = {name: value for name, value in options.values(algorithm).items() if type(value) is int and value > 0}
    rollout = rollout_turns(algorithm, num_envs) * num_envs
    return known.get("epochs", 1) * steps / min(rollout, known.get("minibatch_size", rollout))
