"""The training loop: rounds of a `Trainer`, with logging, checkpoints and a clean stop on Ctrl-C."""

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from torch import Tensor

from covey.parallel.watchdog import watching
from covey.policy.facade import Policy
from covey.training.checkpointer import Checkpointer
from covey.training.metrics import Row
from covey.training.stopping import StopRequests
from covey.util import seeds

Callback: TypeAlias = Callable[[dict[str, Any], Policy], object]

_ROWS_PER_RUN = 100
_MOST_STEPS_PER_ROW = 20_000


class Reporter(Protocol):
    def start(self, steps: int, *, finished: bool) -> None:
        """Training begins, or resumes, after `steps`."""

    def report(self, row: Row) -> None: ...


def fit(
    checkpointer: Checkpointer, stop: StopRequests, reporters: Sequence[Reporter], callbacks: Sequence[Callback]
) -> None:
    """Train its trainer to the end, resuming its run if that was begun. Every worker calls this.

    Ctrl-C or SIGTERM finishes the round in hand, saves, and raises KeyboardInterrupt. A second one stops at
    once, which costs only the steps since the last checkpoint.
    """
    trainer = checkpointer.trainer
    alone, interrupted = trainer.group.size == 1, False
    with watching(trainer.group), checkpointer.claimed():
        stop.listen(alone=alone)
        watcher = RoundWatcher(checkpointer, reporters, callbacks)
        while not (interrupted or watcher.is_over):
            try:
                before = trainer.steps
                trainer.advance(watcher.intervals)
                watcher.take_in(before)
            except Exception as error:
                if not (alone and trainer.can_save and stop.explain(error)):
                    raise
                warnings.warn(f"the last round was cut short by {error!r}", stacklevel=1)
            interrupted, watcher.called_off, due = trainer.group.any(stop.made, watcher.called_off, checkpointer.is_due)
            if interrupted or due or watcher.is_over:
                checkpointer.save()
    if interrupted:
        raise KeyboardInterrupt


class RoundWatcher:
    """What follows a run's rounds: evaluations, rows of metrics, callbacks and the curriculum."""

    def __init__(
        self, checkpointer: Checkpointer, reporters: Sequence[Reporter], callbacks: Sequence[Callback]
    ) -> None:
        """The `checkpointer` has claimed its run, whose clock now starts."""
        self.checkpointer, self._reporters, self._callbacks = checkpointer, reporters, callbacks
        self.trainer, self._evaluator = trainer, evaluator = checkpointer.trainer, checkpointer.evaluator
        spacing = min(max(trainer.config.steps // _ROWS_PER_RUN, 1), _MOST_STEPS_PER_ROW)
        self.intervals = [spacing] if evaluator is None else [spacing, evaluator.every]
        """Steps between rows, and between evaluations."""
        self.called_off = False
        """Whether a callback has asked to stop."""
        self._streams = seeds.SeparateStreams(trainer.config.seed, f"callbacks {trainer.steps}")
        for reporter in reporters:
            reporter.start(trainer.steps, finished=self.is_over)
        checkpointer.begin()

    @property
    def is_over(self) -> bool:
        return self.called_off or self.trainer.finished or (self._evaluator is not None and self._evaluator.satisfied)

    def needs_weights(self, before: int) -> bool:
        """Whether `take_in` will use the policy."""
        return any(self._is_due(before, each) for each in self.intervals[0 if self._callbacks else 1 :])

    def take_in(self, before: int) -> None:
        """After a round that began at that many steps."""
        trainer, checkpointer, evaluator, scores = self.trainer, self.checkpointer, self._evaluator, {}
        if evaluator is not None and self._is_due(before, evaluator.every):
            scores = evaluator.assess(trainer.mapping)
            checkpointer.keep_snapshot()
        if scores or self._is_due(before, self.intervals[0]):
            row = {"steps": trainer.steps, "seconds": round(checkpointer.seconds, 3), **trainer.metrics(), **scores}
            try:
                if self._callbacks:
                    with self._streams.in_use():
                        self.called_off = _call_back(self._callbacks, row, trainer.policy)
            finally:
                checkpointer.write(row)
            for reporter in self._reporters:
                reporter.report(row)
            if trainer.curriculum is not None:
                trainer.curriculum.advance(min(trainer.steps / trainer.config.steps, 1.0), row)

    def _is_due(self, before: int, interval: int) -> bool:
        return self.trainer.finished or self.trainer.steps // interval > before // interval


def _call_back(callbacks: Sequence[Callback], row: dict[str, Any], policy: Policy) -> bool:
    """Whether any asks to stop. `row` gains the numbers that they add, but they cannot change covey's own."""
    own, called_off = set(row), False
    for callback in callbacks:
        answer = callback(given := dict(row), policy)
        called_off |= isinstance(answer, bool | np.bool_ | Tensor) and bool(answer)
        for key in [key for key in given if key not in own]:
            value = given[key].item() if math.prod(getattr(given[key], "shape", [0])) == 1 else given[key]
            if isinstance(key, str) and isinstance(value, numbers.Real | None):
                row[key] = None if value is None else float(value)
            else:
                warnings.warn(f"a callback added {key!r} to the metrics, but only numbers are logged", stacklevel=1)
    return called_off
