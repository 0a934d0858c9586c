"""The training loop: rounds of a `Trainer`, with logging, checkpoints and a clean stop on Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from torch import Tensor

from covey.training.journal import Journal
from covey.training.judge import Judge
from covey.training.metrics import Row
from covey.training.policy import Policy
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
    judge: Judge | None,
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
        return trainer.finished or (judge is not None and judge.satisfied)

    with contextlib.ExitStack() as stack:
        journal = stack.enter_context(Journal(trainer, judge, run, checkpoint_seconds))
        stop = stack.enter_context(_stop_requests())
        for reporter in reporters:
            reporter.start(trainer.steps, finished=finished())
        journal.begin()
        spacing = min(max(trainer.config.steps // _ROWS_PER_RUN, 1), _MOST_STEPS_PER_ROW)
        while not finished():
            before, scores, called_off = trainer.steps, {}, False
            trainer.advance()
            if judge is not None and (trainer.finished or trainer.steps // judge.every > before // judge.every):
                scores = judge.assess(trainer.policy)
            if scores or trainer.finished or trainer.steps // spacing > before // spacing:
                row = {"steps": trainer.steps, "seconds": round(journal.seconds, 3), **trainer.metrics(), **scores}
                journal.write(row)
                for reporter in reporters:
                    reporter.report(row)
                answers = [callback(dict(row), trainer.policy) for callback in callbacks]
                called_off = any(isinstance(answer, bool | np.bool_ | Tensor) and bool(answer) for answer in answers)
            interrupted, called_off, due = trainer.crew.any(stop.is_set(), called_off, journal.is_due)
            if interrupted or called_off or due or finished():
                journal.save()
            if interrupted:
                raise KeyboardInterrupt
            if called_off:
                return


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
