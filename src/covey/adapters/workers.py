"""Games in subprocesses, for slow envs. A worker that fails, dies or stalls becomes an error, never a wait."""

import contextlib
import itertools
import os
import pickle
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

from covey.adapters.game_batch import Description, GameBatch, GameBatchSpec, StepArrays
from covey.parallel import children
from covey.util import nested
from covey.util.resources import require_memory

_LEAST_BYTES_PER_PROCESS = 2**27  # Each imports torch.


class RemoteGameBatch:
    """What a `GameBatch` does, shared among workers. `timeout` is in seconds."""

    def __init__(self, spec: GameBatchSpec, size: int, processes: int, timeout: float) -> None:
        count = min(processes, size)
        require_memory(count * _LEAST_BYTES_PER_PROCESS, f"processes={count:,}")
        try:
            pickled = cloudpickle.dumps(spec)
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(
                f"this env cannot be sent to a subprocess ({error}): pass a function that makes it"
            ) from None
        self._timeout = timeout
        self._spans = list(itertools.pairwise(size * i // count for i in range(count + 1)))
        threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
        self._workers = [children.Child(f"the process for envs {a} to {b - 1}", serve, threads) for a, b in self._spans]
        for worker, (a, b) in zip(self._workers, self._spans, strict=True):
            worker.send((pickled, b - a, a))

    def describe(self) -> Description:
        description: Description = self._ask("describe", [()] * len(self._spans))[0]
        return description

    def reset(self, seeds: Mapping[int, int | None]) -> StepArrays:
        shares = [({i - a: seed for i, seed in seeds.items() if a <= i < b},) for a, b in self._spans]
        return _joined(self._ask("reset", shares))

    def step(self, leaves: Mapping[str, Sequence[np.ndarray]]) -> StepArrays:
        shares = [({name: [part[a:b] for part in parts] for name, parts in leaves.items()},) for a, b in self._spans]
        return _joined(self._ask("step", shares))

    def render(self, env: int) -> Any:
        images = self._ask("render", [(env - a if a <= env < b else None,) for a, b in self._spans])
        return next((image for image in images if image is not None), None)

    def close(self) -> None:
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.stop()

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if not self._workers:
            raise ValueError("this env is closed")
        try:
            for worker, each in zip(self._workers, arguments, strict=True):
                worker.send((method, each))
            return [worker.receive(self._timeout) for worker in self._workers]
        except BaseException:
            self.close()  # Some may still owe an answer, so none can be asked again.
            raise


def serve(requests: Iterator[Any]) -> Generator[Any, None, None]:
    """In a worker: the first request says what batch to build, and the others call its methods."""
    spec, size, offset = next(requests)
    with contextlib.closing(GameBatch(pickle.loads(spec), size, offset)) as batch:
        for method, arguments in requests:
            yield getattr(batch, method)(*arguments)


def _joined(shares: Sequence[StepArrays]) -> StepArrays:
    frames, state = nested.apply(lambda *parts: np.concatenate(parts), *((each.frames, each.state) for each in shares))
    done = [flag for each in shares for flag in each.done]
    return StepArrays(frames, done, state, [info for each in shares for info in each.infos])
