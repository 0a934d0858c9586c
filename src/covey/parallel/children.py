"""Child processes that talk over their standard streams.

Unlike `multiprocessing`, this never runs the user's script a second time, so that needs no ``__main__`` guard.
"""

import contextlib
import io
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import IO, TypeAlias

Child: TypeAlias = "subprocess.Popen[bytes]"

_CLOSING_SECONDS = 2.0


def start(serve: Callable[[], None], variables: Mapping[str, str]) -> Child:
    """A process that calls `serve`, which is a function of covey's."""
    program = f"import sys; sys.path[:] = {sys.path!r}; from {serve.__module__} import {serve.__name__} as f; f()"
    return subprocess.Popen(
        [sys.executable, "-X", "faulthandler", "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, **variables},
        start_new_session=True,  # Ctrl-C is for the parent, which needs its children to finish the round.
    )


def streams() -> tuple[io.BufferedReader, IO[bytes]]:
    """In the child: its orders and its replies. Whatever else it prints goes to the standard error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A scheduler signals every process of a job, and the parent needs this one until it has saved. Unlike SIG_IGN, a
    # handler does not pass to the programs that an env starts, and may want to terminate.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    orders, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return orders, replies


def send(child: Child, data: bytes) -> None:
    assert child.stdin is not None
    with contextlib.suppress(OSError):  # It has died, which shows when its reply is awaited.
        child.stdin.write(data)
        child.stdin.flush()


def stop(child: Child) -> None:
    assert child.stdin is not None
    with contextlib.suppress(OSError):
        child.stdin.close()
    try:
        child.wait(_CLOSING_SECONDS)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
