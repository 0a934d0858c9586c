"""Racks in subprocesses, for slow envs. A worker that fails, dies or stalls becomes an error, never a wait."""

import contextlib
import os
import pickle
import queue
import threading
import time
import traceback
import weakref
from typing import IO, Any

import cloudpickle

from covey.adapters.rack import Rack, Recipe
from covey.parallel import children

_POLL_SECONDS = 0.2


class WorkerError(ChildProcessError):
    """An env failed in a subprocess. The message has its traceback."""


class LocalWorker:
    """A rack in this process, behind the same two calls."""

    def __init__(self, recipe: Recipe, size: int) -> None:
        self._rack = Rack(recipe, size)
        self._result: Any = None

    def send(self, method: str, *arguments: Any) -> None:
        self._result = getattr(self._rack, method)(*arguments)

    def receive(self) -> Any:
        return self._result

    def close(self) -> None:
        self._rack.close()


class Worker:
    def __init__(self, recipe: Recipe, size: int, offset: int, timeout: float) -> None:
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
        with contextlib.closing(Rack(*pickle.load(orders))) as rack:
            while orders.peek(1):
                method, arguments = pickle.load(orders)
                replies.write(cloudpickle.dumps((True, getattr(rack, method)(*arguments))))
                replies.flush()
    except Exception:
        with contextlib.suppress(OSError), replies:
            replies.write(pickle.dumps((False, traceback.format_exc())))


def _listen(stream: IO[bytes], replies: "queue.SimpleQueue[tuple[bool, Any]]") -> None:
    with stream:
        try:
            while True:
                replies.put(pickle.load(stream))
        except (EOFError, pickle.UnpicklingError):
            pass
        except Exception:
            replies.put((False, traceback.format_exc()))
