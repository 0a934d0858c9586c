"""A run's record as it trains: its clock, its metrics and its checkpoints. The first worker keeps it for all."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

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


@dataclass
class Checkpointer:
    """Without a `run`, it only keeps the clock."""

    trainer: Trainer
    evaluator: Evaluator | None = None
    run: Run | None = None
    provenance: Mapping[str, str] = field(default_factory=dict)
    """Digests by name, which are saved."""
    interval: float = 0.0
    """s between checkpoints."""
    keeps_snapshots: bool = False
    runs: int = 1
    """How many train as one batch with it, itself included. Its clock counts only its share of their time."""

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder, and resume from the newest checkpoint there."""
        run, config, lead = self.run, self.trainer.config, self.trainer.group.lead
        self._saves, self._earlier = lead(lambda: run is not None), 0.0  # s of training before this process
        with contextlib.ExitStack() as stack:
            if lead(lambda: run is not None and stack.enter_context(run.claim(config))):
                self._resume()
            lead(lambda: run.write_config(config) if run else None)
            if run is not None:
                self._log = stack.enter_context(contextlib.closing(MetricsLog(run.path, self.trainer.steps)))
            yield

    def begin(self) -> None:
        """Start the clock. `time.monotonic` would tick only every 16 ms on Windows, before Python 3.13."""
        self._origin, self._due = time.perf_counter(), time.perf_counter() + self.interval
        if self.trainer.steps == 0:
            self.save()

    @property
    def seconds(self) -> float:
        return self._earlier + (time.perf_counter() - self._origin) / self.runs

    @property
    def is_due(self) -> bool:
        return self.run is not None and time.perf_counter() >= self._due

    def write(self, row: Row) -> None:
        if self.run is not None:
            with self._writing():
                self._log.write(row)

    def keep_snapshot(self) -> None:
        if self.run is not None and self.keeps_snapshots:
            with self._writing():
                folder = Run(self.run.path / "snapshots" / f"step-{self.trainer.steps:012d}")
                folder.write_policy(self.trainer.mapping, self.trainer.steps)

    def save(self) -> None:
        """No worker returns before the checkpoint is on disk."""
        if not self._saves:
            return
        start = time.perf_counter()
        self.trainer.require_sound()
        transfer.collect(self.trainer.group, self.trainer.state(), self._write_checkpoint)
        spent = (time.perf_counter() - start) * self.runs
        self._due = start + (self.interval and max(self.interval, spent / _SAVING_SHARE))

    def _write_checkpoint(self, states: list[dict[str, Stream]]) -> None:
        assert self.run is not None
        shared = self.trainer.weights() | (self.evaluator.state() if self.evaluator else {})
        shared["seconds"] = torch.tensor(self.seconds, dtype=torch.float64)
        streams = {name: Stream.of(tensor) for name, tensor in shared.items()}
        streams |= {f"workers/{rank}/{name}": each for rank, own in enumerate(states) for name, each in own.items()}
        with self._writing():
            self._log.sync()
            self.run.write_checkpoint(self.trainer.steps, streams, self.provenance)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        assert self.run is not None
        try:
            yield
        except LostWorkerError:
            raise
        except OSError as error:
            kept = "".join(
                f". Once that is mended, it can resume from {path.name}" for path in self.run.checkpoints()[-1:]
            )
            raise OSError(f"could not write to the run in {self.run.path}: {error.strerror or error}{kept}") from error

    def _resume(self) -> None:
        shares: list[dict[str, Stream]] = []

        def open_checkpoint() -> list[str]:
            assert self.run is not None
            streams, before = stack.enter_context(self.run.open_checkpoint())
            for own in (f"workers/{rank}/" for rank in range(self.trainer.group.size)):
                names = [name for name in streams if name.startswith(own) or not name.startswith("workers/")]
                shares.append({name.removeprefix(own): streams[name] for name in names})
            return changes(before, self.provenance)

        with contextlib.ExitStack() as stack:
            changed = self.trainer.group.lead(open_checkpoint)
            saved = transfer.hand_out(self.trainer.group, shares, self.trainer.place_for)
        self.trainer.restore(migration.room_for_masks(saved, self.trainer.weights() | self.trainer.state()))
        self._earlier = saved["seconds"].item()
        if self.run is not None and self.trainer.steps < self.trainer.config.steps:
            migration.warn_of_routes(self.trainer.config)
        if changed and self.run is not None:
            what = ", ".join(changed[:3]) + f" and {len(changed) - 3} more" * (len(changed) > 3)
            again = ", and its best weights are scored again" * (self.evaluator is not None)
            warnings.warn(
                f"changed since {self.run.path} was saved: {what}. The run goes on with that change{again}. "
                "To keep the two apart, start a new run with init_from",
                stacklevel=1,
            )
        if self.evaluator is not None and (not self.evaluator.restore(saved) or changed):
            self.evaluator.reassess(self.trainer.mapping)
