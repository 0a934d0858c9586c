"""Whether this code is being traced, for export or for compiling. It must then not branch on a tensor's value."""

import contextlib
import contextvars
from collections.abc import Iterator

from torch.compiler import is_exporting

_COMPILING = contextvars.ContextVar("compiling", default=False)


def is_tracing() -> bool:
    return _COMPILING.get() or is_exporting()


@contextlib.contextmanager
def underway() -> Iterator[None]:
    token = _COMPILING.set(True)
    try:
        yield
    finally:
        _COMPILING.reset(token)
