"""Ctrl-C and SIGTERM as requests to stop, which the loop heeds once it has saved."""

import signal
import threading
import time
from contextlib import AbstractContextManager
from typing import Any

_ECHO_SECONDS = 5.0


class StopRequests(AbstractContextManager["StopRequests"]):
    """From `listen` until it is left. A request that nothing has heeded by then is raised as KeyboardInterrupt.

    A second request stops at once. But launchers such as torchrun and timeout pass on a signal that the whole job has
    had already, so one that follows closely is no second request, unless it is Ctrl-C to a lone worker.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        self._previous: dict[int, Any] = {}
        self._alone = True

    def __exit__(self, kind: object, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        if kind is None and self.made:
            raise KeyboardInterrupt

    @property
    def made(self) -> bool:
        return self._since is not None

    def listen(self, *, alone: bool) -> None:
        self._alone = alone
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}

    def explain(self, error: Exception) -> bool:
        """Whether `error` came with a request. The signal may have reached an env's own processes first."""
        if not self.made and isinstance(error, EOFError | ConnectionError | ChildProcessError):
            time.sleep(0.5)
        return self.made

    def _handle(self, number: int, _: object) -> None:
        if self._since is None:
            self._since = time.monotonic()
        elif (self._alone and number == signal.SIGINT) or time.monotonic() > self._since + _ECHO_SECONDS:
            raise KeyboardInterrupt
