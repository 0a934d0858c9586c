"""An algorithm's settings as one worker needs them, and as they are at one point of a run."""

import copy
from dataclasses import replace
from typing import TypeVar

from covey.algos.base import Algorithm
from covey.core import options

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


def after(algorithm: A, steps: int, total: int) -> A:
    """With each schedule replaced by its value after `steps` of the `total`, and `lr_decay` applied."""
    current = copy.copy(algorithm)
    if getattr(algorithm, "lr_decay", False) and not isinstance(algorithm.lr, options.Schedule):
        vars(current)["lr"] *= 1 - steps / total
    vars(current).update({k: v.at(steps) for k, v in vars(algorithm).items() if isinstance(v, options.Schedule)})
    return current


def falling(first: float, last: float, share: float, progress: float) -> float:
    """A value that moves in a straight line over that `share` of the run."""
    return last if progress >= share else first + (last - first) * progress / share
