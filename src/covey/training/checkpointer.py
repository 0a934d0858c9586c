"""A run's record as it trains: its clock, its metrics and its checkpoints. The first worker keeps it for all."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Self

import torch

from covey.parallel import transfer
from covey.parallel.process_group import LostWorkerError
from covey.training import migration
from covey.training.metrics import MetricsLog, Row
from covey.training.periodic_evaluation import Evaluator
from covey.training.run import Run
from covey.training.trainer import Trainer
from covey.util.tensor_files import Stream

_SAVING_SHARE = 0.05  # Checkpoints that are slow to write come less often, to keep within this share of time.


def changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Between two provenances. What follows a ``|`` in a name is not shown, and with nothing to show it is skipped."""
    return sorted(name.partition("|")[0] for name in now if name[0] != "|" and before.get(name, now[name]) != now[name])


class Checkpointer:
    """Entering it claims the folder, and resumes from the newest checkpoint there."""

    def __init__(
        self,
        trainer: Trainer,
        evaluator: Evaluator | None,
        run: Run | None,
        provenance: Mapping[str, str],
        checkpoint_seconds: float,
    ) -> None:
        """`provenance` has digests by name, which are saved."""
        self._trainer, self._evaluator, self._run, self._interval = trainer, evaluator, run, checkpoint_seconds
        self._group, self._provenance = trainer.group, provenance
        self._saves = self._group.lead(lambda: run is not None)
        self._log: MetricsLog | None = None
        self._earlier = 0.0  # s of training before this process

    def __enter__(self) -> Self:
        run, config = self._run, self._trainer.config
        with contextlib.ExitStack() as stack:
            if self._group.lead(lambda: run is not None and stack.enter_context(run.claim(config))):
                self._resume()
            self._group.lead(lambda: run.write_config(config) if run else None)
            if run is not None:
                self._log = stack.enter_context(contextlib.closing(MetricsLog(run.path, self._trainer.steps)))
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

    def keep_snapshot(self) -> None:
        if self._run is not None:
            with self._writing():
                folder = Run(self._run.path / "snapshots" / f"step-{self._trainer.steps:012d}")
                folder.write_policy(self._trainer.mapping, self._trainer.steps)

    def save(self) -> None:
        """No worker returns before the checkpoint is on disk."""
        if not self._saves:
            return
        start = time.monotonic()
        self._trainer.require_sound()
        transfer.collect(self._group, self._trainer.state(), self._write_checkpoint)
        self._due = start + (self._interval and max(self._interval, (time.monotonic() - start) / _SAVING_SHARE))

    def _write_checkpoint(self, states: list[dict[str, Stream]]) -> None:
        assert self._run is not None
        assert self._log is not None
        shared = self._trainer.weights() | (self._evaluator.state() if self._evaluator else {})
        shared["seconds"] = torch.tensor(self.seconds, dtype=torch.float64)
        streams = {name: Stream.of(tensor) for name, tensor in shared.items()}
        streams |= {f"workers/{rank}/{name}": each for rank, own in enumerate(states) for name, each in own.items()}
        with self._writing():
            self._log.sync()
            self._run.write_checkpoint(self._trainer.steps, streams, self._provenance)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        assert self._run is not None
        try:
            yield
        except LostWorkerError:
            raise
        except OSError as error:
            kept = "".join(
                f". Once that is mended, it can resume from {path.name}" for path in self._run.checkpoints()[-1:]
            )
            raise OSError(f"could not write to the run in {self._run.path}: {error.strerror or error}{kept}") from error

    def _resume(self) -> None:
        shares: list[dict[str, Stream]] = []

        def open_checkpoint() -> list[str]:
            assert self._run is not None
            streams, before = stack.enter_context(self._run.open_checkpoint())
            for own in (f"workers/{rank}/" for rank in range(self._group.size)):
                names = [name for name in streams if name.startswith(own) or not name.startswith("workers/")]
                shares.append({name.removeprefix(own): streams[name] for name in names})
            return changes(before, self._provenance)

        with contextlib.ExitStack() as stack:
            changed = self._group.lead(open_checkpoint)
            saved = transfer.hand_out(self._group, shares, self._trainer.place_for)
        self._trainer.restore(migration.room_for_masks(saved, self._trainer.weights() | self._trainer.state()))
        self._earlier = saved["seconds"].item()
        if changed and self._run is not None:
            what = ", ".join(changed[:3]) + f" and {len(changed) - 3} more" * (len(changed) > 3)
            again = ", and its best weights are scored again" * (self._evaluator is not None)
            warnings.warn(
                f"changed since {self._run.path} was saved: {what}. The run goes on with that change{again}. "
                "To keep the two apart, start a new run with init_from",
                stacklevel=1,
            )
        if self._evaluator is not None and (not self._evaluator.restore(saved) or changed):
            self._evaluator.reassess(self._trainer.mapping)
