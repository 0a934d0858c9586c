"""The training loop: rounds of a `Trainer`, with logging, checkpoints and a clean stop on Ctrl-C."""

import contextlib
import math
import numbers
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from torch import Tensor

from covey.policy.facade import Policy
from covey.training.checkpointer import Checkpointer
from covey.training.evaluator import Evaluator
from covey.training.metrics import Row
from covey.training.run import Run
from covey.training.trainer import Trainer

Callback: TypeAlias = Callable[[dict[str, Any], Policy], object]

_ROWS_PER_RUN = 100
_MOST_STEPS_PER_ROW = 20_000


class Reporter(Protocol):
    def start(self, steps: int, *, finished: bool) -> None:
        """Training begins, or resumes, after `steps`."""

    def report(self, row: Row) -> None: ...


def fit(
    trainer: Trainer,
    run: Run | None,
    evaluator: Evaluator | None,
    *,
    reporters: Sequence[Reporter],
    callbacks: Sequence[Callback],
    checkpoint_seconds: float,
) -> None:
    """Train to the end, resuming `run` if it was begun. Every worker calls this, but only the first has a `run`.

    Ctrl-C or SIGTERM finishes the round in hand, saves, and raises KeyboardInterrupt. A second one stops at
    once, which costs only the steps since the last checkpoint.
    """

    def finished() -> bool:
        return trainer.finished or (evaluator is not None and evaluator.satisfied)

    with contextlib.ExitStack() as stack:
        checkpointer = stack.enter_context(Checkpointer(trainer, evaluator, run, checkpoint_seconds))
        stop = stack.enter_context(_stop_requests())
        for reporter in reporters:
            reporter.start(trainer.steps, finished=finished())
        checkpointer.begin()
        spacing = min(max(trainer.config.steps // _ROWS_PER_RUN, 1), _MOST_STEPS_PER_ROW)
        while not finished():
            before, scores, called_off = trainer.steps, {}, False
            trainer.advance([spacing] if evaluator is None else [spacing, evaluator.every])
            if evaluator is not None and (
                trainer.finished or trainer.steps // evaluator.every > before // evaluator.every
            ):
                scores = evaluator.assess(trainer.mapping)
            if scores or trainer.finished or trainer.steps // spacing > before // spacing:
                row = {"steps": trainer.steps, "seconds": round(checkpointer.seconds, 3), **trainer.metrics(), **scores}
                try:
                    called_off = _call_back(callbacks, row, trainer.policy)
                finally:
                    checkpointer.write(row)
                for reporter in reporters:
                    reporter.report(row)
            interrupted, called_off, due = trainer.group.any(stop.is_set(), called_off, checkpointer.is_due)
            if interrupted or called_off or due or finished():
                checkpointer.save()
            if interrupted:
                raise KeyboardInterrupt
            if called_off:
                return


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


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    requested = threading.Event()

    def handle(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    previous = {number: signal.signal(number, handle) for number in signals}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
