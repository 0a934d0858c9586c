"""An error of the traced function is a reason to leave that eager. An error of the compiler is a bug, and is raised."""

import contextlib
from collections.abc import Iterator

from covey.compiler.graph import Untraceable

_BUG = "This is a bug in covey's compiler. Please report it, and meanwhile pass compile=False"


@contextlib.contextmanager
def own_work() -> Iterator[None]:
    """For the compiler's code. No `as_untraceable` around it takes its exceptions for the function's."""
    try:
        yield
    except Exception as error:
        blame_compiler(error)
        raise


def blame_compiler(error: Exception) -> None:
    if not isinstance(error, Untraceable) and not is_bug(error):
        error.add_note(_BUG)


@contextlib.contextmanager
def as_untraceable() -> Iterator[None]:
    """For the function's code, and for torch's on its behalf. Unless the stand-ins caused an error, it comes again."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Untraceable) or is_bug(error):
            raise
        raise Untraceable(f"on stand-ins for its inputs, it fails with {type(error).__name__}: {error}") from error


def is_bug(error: Exception | None) -> bool:
    return _BUG in getattr(error, "__notes__", ())
