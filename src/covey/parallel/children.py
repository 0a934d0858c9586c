"""Child processes that answer requests over their standard streams.

Unlike `multiprocessing`, this never runs the user's script a second time, so that needs no ``__main__`` guard.
"""

import contextlib
import math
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
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import IO, Any, TypeAlias

import cloudpickle

Server: TypeAlias = Callable[[Iterator[Any]], Generator[Any, None, None]]
"""A function of covey's that runs in the child. It takes the requests as they come, and yields the replies."""

_POLL_SECONDS = 0.2
_CLOSING_SECONDS = 2.0


class WorkerError(ChildProcessError):
    """A child process has died or stalled; or it has failed, and the message has its traceback."""


class Child:
    """A process that runs `serve`, with more environment `variables`. Errors call it by its `name`.

    When it is stopped or its parent dies, its requests run out, so that `serve` can clean up. If it is `abrupt`, it
    ends at once instead, even within a request; and likewise when `serve` returns.
    """

    def __init__(self, name: str, serve: Server, variables: Mapping[str, str], *, abrupt: bool = False) -> None:
        self._name = name
        program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import main; main()"
        self.process = subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-c", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **variables},
            start_new_session=True,  # Ctrl-C is for the parent, which needs its children to finish the round.
        )
        self.stop = weakref.finalize(self, _stop, self.process)
        self._replies = queue.SimpleQueue[tuple[bool, Any]]()
        self._listener = threading.Thread(target=_listen, args=(self.process.stdout, self._replies), daemon=True)
        self._listener.start()
        self.send((serve, abrupt))

    def send(self, request: Any) -> None:
        assert self.process.stdin is not None
        _write(self.process.stdin, pickle.dumps(request))

    def receive(self, timeout: float = math.inf) -> Any:
        """Its next reply, within `timeout` seconds. After a `WorkerError`, its process has ended."""
        deadline = time.monotonic() + timeout
        while True:
            if ended := self.process.poll() is not None:
                self._listener.join(_CLOSING_SECONDS)  # Not for ever: a process that it forked may hold the stream.
            with contextlib.suppress(queue.Empty):
                ok, reply = self._replies.get(timeout=0 if ended else _POLL_SECONDS)
                if ok:
                    return reply
                self.stop()
                raise WorkerError(f"{self._name} failed:\n\n{reply}")
            if ended:
                raise WorkerError(f"{self._name} died, with exit code {self.process.returncode}")
            if time.monotonic() > deadline:
                self.process.kill()
                self.stop()
                raise WorkerError(f"{self._name} gave no answer in {timeout:g} s. If it is that slow, raise timeout")


def main() -> None:
    """The child's whole life. Whatever it prints goes to the standard error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A scheduler signals every process of a job, and the parent needs this one until it has saved. Unlike SIG_IGN, a
    # handler does not pass to the programs that an env starts, and may want to terminate.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    requests, replies = _messages(os.fdopen(os.dup(0), "rb")), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    serve, abrupt = next(requests)
    try:
        with contextlib.closing(serve(_read_ahead(requests) if abrupt else requests)) as answers:
            for answer in answers:
                _write(replies, cloudpickle.dumps((True, answer)))
    except KeyboardInterrupt:  # A scheduler has signalled the whole job.
        os._exit(1)
    except Exception:
        _write(replies, pickle.dumps((False, traceback.format_exc())))
    if abrupt:
        os._exit(0)
    with contextlib.suppress(OSError):
        replies.close()


def _read_ahead(requests: Iterator[Any]) -> Iterator[Any]:
    """The same requests, from a thread that ends the process as soon as they run out."""
    waiting = queue.SimpleQueue[Any]()

    def read() -> None:
        try:
            for request in requests:
                waiting.put(request)
        finally:
            os._exit(0)

    threading.Thread(target=read, daemon=True).start()
    return iter(waiting.get, object())


def _messages(stream: IO[bytes]) -> Iterator[Any]:
    with stream, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(stream)


def _listen(stream: IO[bytes], replies: queue.SimpleQueue[tuple[bool, Any]]) -> None:
    try:
        for reply in _messages(stream):
            replies.put(reply)
    except Exception:
        replies.put((False, traceback.format_exc()))


def _write(stream: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(OSError):  # The other side has died, which shows when it is next read from.
        stream.write(data)
        stream.flush()


def _stop(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin is not None
    with contextlib.suppress(OSError):
        process.stdin.close()
    try:
        process.wait(_CLOSING_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
