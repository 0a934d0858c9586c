"""The training loop: rounds of a `Trainer`, with logging, checkpoints and a clean stop on Ctrl-C."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import torch

from covey.training.judge import Judge
from covey.training.metrics import MetricsLog, Row
from covey.training.policy import Policy
from covey.training.run import Run
from covey.training.trainer import Trainer

Callback: TypeAlias = Callable[[dict[str, Any], Policy], object]

_ROWS_PER_RUN = 100
_MOST_STEPS_PER_ROW = 20_000
_SAVING_SHARE = 0.05  # Checkpoints that are slow to write come less often, to keep within this share of time.


class Reporter(Protocol):
    def start(self, steps: int, *, finished: bool) -> None:
        """Training begins, or resumes, after `steps`."""

    def report(self, row: Row) -> None: ...


def fit(
    trainer: Trainer,
    *,
    run: Run | None,
    judge: Judge | None,
    reporter: Reporter | None,
    callbacks: Sequence[Callback],
    checkpoint_seconds: float,
) -> None:
    """Train to the end, resuming `run` if it was begun.

    Ctrl-C or SIGTERM finishes the round in hand, saves, and raises KeyboardInterrupt. A second one stops at
    once, which costs only the steps since the last checkpoint.
    """
    with contextlib.ExitStack() as stack:
        log, seconds = None, 0.0
        if run is not None:
            if (saved := stack.enter_context(run.claim(trainer.config))) is not None:
                trainer.restore(saved)
                if judge is not None:
                    judge.restore(saved)
                seconds = saved["seconds"].item()
            log = stack.enter_context(contextlib.closing(MetricsLog(run.path, trainer.steps)))

        def finished() -> bool:
            return trainer.finished or (judge is not None and judge.satisfied)

        stop = stack.enter_context(_stop_requests())
        if reporter is not None:
            reporter.start(trainer.steps, finished=finished())
        origin = time.monotonic() - seconds

        def save() -> float:
            """Returns when the next checkpoint is due."""
            start = time.monotonic()
            if run is not None and log is not None:
                log.sync()
                elapsed = torch.tensor(start - origin, dtype=torch.float64)
                run.write_checkpoint(
                    trainer.steps, trainer.state() | (judge.state() if judge else {}) | {"seconds": elapsed}
                )
            return start + max(checkpoint_seconds, (time.monotonic() - start) / _SAVING_SHARE)

        due = save() if trainer.steps == 0 else time.monotonic() + checkpoint_seconds
        spacing = min(max(trainer.config.steps // _ROWS_PER_RUN, 1), _MOST_STEPS_PER_ROW)
        while not finished():
            before, scores, called_off = trainer.steps, {}, False
            trainer.advance()
            if judge is not None and (trainer.finished or trainer.steps // judge.every > before // judge.every):
                scores = judge.assess(trainer.policy)
            if scores or trainer.finished or trainer.steps // spacing > before // spacing:
                row = {
                    "steps": trainer.steps,
                    "seconds": round(time.monotonic() - origin, 3),
                    **trainer.metrics(),
                    **scores,
                }
                if log is not None:
                    log.write(row)
                if reporter is not None:
                    reporter.report(row)
                answers = [callback(dict(row), trainer.policy) for callback in callbacks]
                called_off = any(answers)
            interrupted = stop.is_set()
            if interrupted or called_off or finished() or time.monotonic() >= due:
                due = save()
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
