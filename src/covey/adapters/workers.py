"""Racks in subprocesses, for slow envs. A worker that fails, dies or stalls becomes an error, never a wait.

Workers are plain child processes that talk over their standard streams. Unlike `multiprocessing`, that never
runs the user's script a second time, so the script needs no ``if __name__ == "__main__"``.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from typing import IO, Any

import cloudpickle

from covey.adapters.rack import Rack, Recipe

_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 2.0


class WorkerError(RuntimeError):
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
        start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-c", start],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"OMP_NUM_THREADS": "1", **os.environ},
            start_new_session=True,  # Ctrl-C is for the trainer, which needs its envs to finish the round.
        )
        self._replies: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()
        threading.Thread(target=_listen, args=(self._process.stdout, self._replies), daemon=True).start()
        self.close = weakref.finalize(self, _stop, self._process)
        self._write(order)

    def send(self, method: str, *arguments: Any) -> None:
        self._write(pickle.dumps((method, arguments)))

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

    def _write(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # It has died, and `receive` will say how.
            self._process.stdin.write(data)
            self._process.stdin.flush()


def serve() -> None:
    """A worker's whole life: build a rack, then answer calls until the parent closes the stream."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    orders, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the env prints must not get among the replies.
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


def _stop(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):
        process.stdin.close()
    try:
        process.wait(_CLOSING_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
