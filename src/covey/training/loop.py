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
    trainer, evaluator = checkpointer.trainer, checkpointer.evaluator

    def finished() -> bool:
        return trainer.finished or (evaluator is not None and evaluator.satisfied)

    def play_round() -> bool:
        """Whether a callback asks to stop."""
        before, scores, called_off = trainer.steps, {}, False
        trainer.advance([spacing] if evaluator is None else [spacing, evaluator.every])
        if evaluator is not None and (trainer.finished or trainer.steps // evaluator.every > before // evaluator.every):
            scores = evaluator.assess(trainer.mapping)
            checkpointer.keep_snapshot()
        if scores or trainer.finished or trainer.steps // spacing > before // spacing:
            row = {"steps": trainer.steps, "seconds": round(checkpointer.seconds, 3), **trainer.metrics(), **scores}
            try:
                if callbacks:
                    with callback_streams.in_use():
                        called_off = _call_back(callbacks, row, trainer.policy)
            finally:
                checkpointer.write(row)
            for reporter in reporters:
                reporter.report(row)
            if trainer.curriculum is not None:
                trainer.curriculum.advance(min(trainer.steps / trainer.config.steps, 1.0), row)
        return called_off

    spacing = min(max(trainer.config.steps // _ROWS_PER_RUN, 1), _MOST_STEPS_PER_ROW)
    alone, interrupted, called_off = trainer.group.size == 1, False, False
    with watching(trainer.group), checkpointer.claimed():
        stop.listen(alone=alone)
        callback_streams = seeds.SeparateStreams(trainer.config.seed, f"callbacks {trainer.steps}")
        for reporter in reporters:
            reporter.start(trainer.steps, finished=finished())
        checkpointer.begin()
        while not (interrupted or called_off or finished()):
            try:
                called_off = play_round()
            except Exception as error:
                if not (alone and trainer.can_save and stop.explain(error)):
                    raise
                warnings.warn(f"the last round was cut short by {error!r}", stacklevel=1)
            interrupted, called_off, due = trainer.group.any(stop.made, called_off, checkpointer.is_due)
            if interrupted or called_off or due or finished():
                checkpointer.save()
    if interrupted:
        raise KeyboardInterrupt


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
