"""Games in subprocesses, for slow envs. A worker that fails, dies or stalls becomes an error, never a wait."""

import contextlib
import itertools
import os
import pickle
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Mapping, Sequence
from typing import IO, Any

import cloudpickle
import numpy as np

from covey.adapters.game_batch import Description, GameBatch, GameBatchSpec, StepArrays
from covey.parallel import children
from covey.util import nested
from covey.util.resources import require_memory

_POLL_SECONDS = 0.2
_LEAST_BYTES_PER_PROCESS = 2**27  # Each imports torch.


class WorkerError(ChildProcessError):
    """An env failed in a subprocess. The message has its traceback."""


class RemoteGameBatch:
    """What a `GameBatch` does, shared among workers."""

    def __init__(self, recipe: GameBatchSpec, size: int, processes: int, timeout: float) -> None:
        count = min(processes, size)
        require_memory(count * _LEAST_BYTES_PER_PROCESS, f"processes={count:,}")
        self._spans = list(itertools.pairwise(size * i // count for i in range(count + 1)))
        self._workers = [Worker(recipe, stop - start, start, timeout) for start, stop in self._spans]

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
            worker.close()

    def _ask(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        if not self._workers:
            raise ValueError("this env is closed")
        try:
            for worker, each in zip(self._workers, arguments, strict=True):
                worker.send(method, *each)
            return [worker.receive() for worker in self._workers]
        except BaseException:
            self.close()  # Some may still owe an answer, so none can be asked again.
            raise


class Worker:
    def __init__(self, recipe: GameBatchSpec, size: int, offset: int, timeout: float) -> None:
        try:
            order = cloudpickle.dumps((recipe, size, offset))
        except (pickle.PicklingError, TypeError) as error:
            raise ValueError(
                f"this env cannot be sent to a subprocess ({error}): pass a function that makes it"
            ) from None
        self._name = f"the process for envs {offset} to {offset + size - 1}"
        self._timeout = timeout
        self._process = children.start(serve, {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")})
        self._replies: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self._process.stdout, self._replies), daemon=True).start()
        self.close = weakref.finalize(self, children.stop, self._process)
        children.send(self._process, order)

    def send(self, method: str, *arguments: Any) -> None:
        children.send(self._process, pickle.dumps((method, arguments)))

    def receive(self) -> Any:
        deadline = time.monotonic() + self._timeout
        while True:
            ended = self._process.poll() is not None
            with contextlib.suppress(queue.Empty):
                ok, result = self._replies.get(timeout=_POLL_SECONDS)
                if ok:
                    return result
                raise WorkerError(f"{self._name} failed:\n\n{result}")
            if ended:
                raise WorkerError(f"{self._name} died, with exit code {self._process.returncode}")
            if time.monotonic() > deadline:
                self._process.kill()
                raise WorkerError(
                    f"{self._name} gave no answer in {self._timeout:g} s. If it is that slow, raise timeout"
                )


def serve() -> None:
    """A worker's whole life: build a rack, then answer calls until the parent closes the stream."""
    orders, replies = children.streams()
    try:
        with contextlib.closing(GameBatch(*pickle.load(orders))) as rack:
            while orders.peek(1):
                method, arguments = pickle.load(orders)
                replies.write(cloudpickle.dumps((True, getattr(rack, method)(*arguments))))
                replies.flush()
    except Exception:
        with contextlib.suppress(OSError), replies:
            replies.write(pickle.dumps((False, traceback.format_exc())))


def _joined(sheets: Sequence[StepArrays]) -> StepArrays:
    arrays = [(sheet.frames, sheet.state) for sheet in sheets]
    frames, state = nested.apply(lambda *parts: np.concatenate(parts), *arrays)
    done = [flag for sheet in sheets for flag in sheet.done]
    return StepArrays(frames, done, state, [info for sheet in sheets for info in sheet.infos])


def _listen(stream: IO[bytes], replies: "queue.SimpleQueue[tuple[bool, Any]]") -> None:
    with stream:
        try:
            while True:
                replies.put(pickle.load(stream))
        except (EOFError, pickle.UnpicklingError):
            pass
        except Exception:
            replies.put((False, traceback.format_exc()))
