"""The workers of a data-parallel run, and all that they say to each other. `torch.distributed` carries it.

Every worker must make the same calls in the same order. For a lone worker, none of them costs anything.
"""

import contextlib
import contextvars
import datetime
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

PATIENCE = datetime.timedelta(hours=24)
"""How long workers wait for a slow one, such as the first while it evaluates. `watchdog` notices a death."""


class LostWorkerError(ConnectionError):
    """Another worker has failed, died or stopped answering."""


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """The first worker evaluates, logs and writes the run's files."""
        return self.rank == 0

    def add(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` with its sum over the workers."""
        if self.size > 1:
            with _talking():
                dist.all_reduce(tensor)
        return tensor

    def average(self, tensor: Tensor) -> Tensor:
        return tensor if self.size == 1 else self.add(tensor).div_(self.size)

    def any(self, *flags: bool) -> list[bool]:
        """Whether each flag is true for any worker."""
        return list(flags) if self.size == 1 else self.add(torch.tensor(flags).int()).bool().tolist()

    def gather(self, value: T) -> list[T]:
        """Every worker's value, for the first worker. The others get only their own."""
        values = [value] * (self.size if self.leads else 1)
        if self.size > 1:
            with _talking():
                dist.gather_object(value, values if self.leads else None)
        return values

    def lead(self, job: Callable[[], T]) -> T:
        """The first worker does the job. All get its result, or its error."""
        return self.deal(lambda: [job()] * self.size)

    def deal(self, job: Callable[[], Sequence[T]]) -> T:
        """Likewise, for a job that gives each worker a result of its own."""
        if self.size == 1:
            return job()[0]
        shares: list[Any] | None = None
        try:
            shares = [(None, share) for share in job()] if self.leads else None
        except Exception as error:
            self._scatter([(portable(error), None)] * self.size)
            raise
        failure, share = self._scatter(shares)
        if failure is not None:
            raise failure
        return share  # type: ignore[no-any-return]

    def send(self, tensor: Tensor, rank: int) -> None:
        """To one worker, which must `receive` it."""
        with _talking():
            dist.send(tensor, rank)

    def receive(self, tensor: Tensor, rank: int) -> Tensor:
        with _talking():
            dist.recv(tensor, rank)
        return tensor

    def _scatter(self, shares: list[Any] | None) -> Any:
        received: list[Any] = [None]
        with _talking():
            dist.scatter_object_list(received, shares)
        return received[0]


_CURRENT = contextvars.ContextVar("process_group", default=ProcessGroup())  # noqa: B039 (it is frozen)


def current() -> ProcessGroup:
    """The process group of the run that is being trained."""
    return _CURRENT.get()


@contextlib.contextmanager
def working_in(group: ProcessGroup) -> Iterator[ProcessGroup]:
    token = _CURRENT.set(group)
    try:
        yield group
    finally:
        _CURRENT.reset(token)


def pickled_job(job: Callable[[], object]) -> bytes:
    """`job`, for another process to unpickle and call."""
    try:
        return cloudpickle.dumps(job)  # type: ignore[no-any-return]
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise ValueError(f"this run cannot be sent to workers ({error}): give envs as names or functions") from None


def portable(error: BaseException) -> BaseException:
    """`error`, or if it would not survive being sent to another process, the nearest that would."""
    with contextlib.suppress(Exception):
        if str(copy := pickle.loads(pickle.dumps(error))) == str(error):
            return copy  # type: ignore[no-any-return]
    return ValueError(str(error)) if isinstance(error, ValueError) else RuntimeError(f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostWorkerError(f"another worker has stopped: {error}") from None
