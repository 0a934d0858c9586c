"""A run's record as it trains: its clock, its metrics and its checkpoints. The first worker keeps it for all."""

import contextlib
import time
from collections.abc import Iterator
from typing import Self

import torch

from covey.core import nested
from covey.core.nested import Tensors
from covey.training.evaluator import Evaluator
from covey.training.metrics import MetricsLog, Row
from covey.training.run import Run
from covey.training.trainer import Trainer

_SAVING_SHARE = 0.05  # Checkpoints that are slow to write come less often, to keep within this share of time.


class Checkpointer:
    """Entering it claims the folder, and resumes from the newest checkpoint there."""

    def __init__(
        self, trainer: Trainer, evaluator: Evaluator | None, run: Run | None, checkpoint_seconds: float
    ) -> None:
        self._trainer, self._evaluator, self._run, self._interval = trainer, evaluator, run, checkpoint_seconds
        self._group = trainer.group
        self._saves = self._group.lead(lambda: run is not None)
        self._log: MetricsLog | None = None
        self._earlier = 0.0  # s of training before this process

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if (saved := self._group.deal(lambda: self._claim(stack))) is not None:
                self._trainer.restore(saved)
                if self._evaluator is not None:
                    self._evaluator.restore(saved)
                self._earlier = saved["seconds"].item()
            if self._run is not None:
                self._log = stack.enter_context(contextlib.closing(MetricsLog(self._run.path, self._trainer.steps)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def begin(self) -> None:
        """Start the clock."""
        self._origin, self._due = time.monotonic() - self._earlier, time.monotonic() + self._interval
        if self._trainer.steps == 0:
            self.save()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    @property
    def is_due(self) -> bool:
        return self._run is not None and time.monotonic() >= self._due

    def write(self, row: Row) -> None:
        if self._log is not None:
            with self._writing():
                self._log.write(row)

    def save(self) -> None:
        if not self._saves:
            return
        start, elapsed = time.monotonic(), torch.tensor(self.seconds, dtype=torch.float64)
        self._trainer.require_sound()
        states = self._group.gather(self._trainer.state())
        if self._run is not None and self._log is not None:
            shared = (
                self._trainer.weights() | (self._evaluator.state() if self._evaluator else {}) | {"seconds": elapsed}
            )
            with self._writing():
                self._log.sync()
                self._run.write_checkpoint(self._trainer.steps, shared | nested.flatten({"workers": states}))
        self._due = start + (self._interval and max(self._interval, (time.monotonic() - start) / _SAVING_SHARE))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        assert self._run is not None
        try:
            yield
        except OSError as error:
            kept = "".join(
                f". Once that is mended, it can resume from {path.name}" for path in self._run.checkpoints()[-1:]
            )
            raise OSError(f"could not write to the run in {self._run.path}: {error.strerror or error}{kept}") from error

    def _claim(self, stack: contextlib.ExitStack) -> list[Tensors | None]:
        """What each worker resumes from."""
        if self._run is None or (saved := stack.enter_context(self._run.claim(self._trainer.config))) is None:
            return [None] * self._group.size
        shared = {name: tensor for name, tensor in saved.items() if not name.startswith("workers/")}
        return [shared | nested.under(f"workers/{rank}", saved) for rank in range(self._group.size)]
