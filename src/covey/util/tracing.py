"""Whether this code is being traced, for export or for compiling. It must then not branch on a tensor's value."""

import contextlib
import contextvars
from collections.abc import Iterator

from torch import Tensor
from torch.compiler import is_exporting

from covey.util import members

_COMPILING = contextvars.ContextVar("compiling", default=False)


def is_tracing() -> bool:
    return _COMPILING.get() or is_exporting()


def avoids_reads() -> bool:
    """Whether a check must go straight to `finds`, with no quick look at a sum or a range."""
    return is_tracing() or members.current().is_active


def finds(faults: Tensor) -> bool:
    """Whether any is true, so that the caller raises an error. Compiled code raises a flag instead."""
    return not is_exporting() and not (~faults)._is_all_true()


@contextlib.contextmanager
def underway() -> Iterator[None]:
    token = _COMPILING.set(True)
    try:
        yield
    finally:
        _COMPILING.reset(token)
