"""Seeing each call that a function makes to torch: its methods, and below those, its operators."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import optree
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from covey.compiler.failures import as_untraceable, blame_compiler, is_bug
from covey.compiler.graph import Untraceable
from covey.compiler.guards import unwatched
from covey.compiler.methods import checked_name
from covey.compiler.numbers import call_with_numbers, is_number
from covey.util import tracing

T = TypeVar("T")


class Interceptor:
    """What a `Tracer` and a `Recorder` share."""

    def __init__(self) -> None:
        self.failure: Exception | None = None
        """The error of the compiler's work within the function is kept, since torch or the function may catch it."""
        self.is_paused = False

    def require(self, flags: Tensor) -> None:
        """A check that all of them are true."""
        raise NotImplementedError

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Operators run as usual meanwhile, and are not recorded."""
        before, self.is_paused = self.is_paused, True
        try:
            with unwatched():
                yield
        finally:
            self.is_paused = before

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """For the compiler's own code."""
        try:
            yield
        except Exception as error:
            self._keep(error)
            raise

    @contextlib.contextmanager
    def _running(self, watching: contextlib.AbstractContextManager[None]) -> Iterator[None]:
        """For the function, within a guard's `watching`. It raises `Untraceable`, unless the compiler has a bug."""
        try:
            with as_untraceable(), watching, tracing.underway(), _Methods(self), Operators(self):
                yield
        except Untraceable:
            if self.failure is None:
                raise
        if self.failure is not None:
            raise self.failure

    def _record(self, operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Carry out an operator."""
        raise NotImplementedError

    def _call(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        """Carry out a method, whose operators then come to `_record`."""
        name, has_numbers = self._run_paused(self._inspect, function, arguments, keywords)
        if name == "_is_all_true":  # So torch.distributions checks its arguments.
            self.require(arguments[0])
            return True
        if has_numbers:
            return call_with_numbers(self._rewritten(function), arguments, keywords, self.paused)
        return self._rewritten(function)(*arguments, **keywords)

    def _inspect(self, function: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> tuple[str, bool]:
        """The name of a method that is about to be called, and whether it is given any `Number`."""
        given: Any = [arguments, keywords]
        return checked_name(function, arguments, keywords), any(map(is_number, optree.tree_leaves(given)))

    def _rewritten(self, function: Callable[..., T]) -> Callable[..., T]:
        return function

    def _run_paused(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call it `paused` and `working`. A guard would inspect each frame of those, which doubles a trace's time."""
        watcher, self.is_paused = sys.getprofile(), True
        sys.setprofile(None)
        try:
            return work(*arguments)
        except Exception as error:
            self._keep(error)
            raise
        finally:
            self.is_paused = False
            sys.setprofile(watcher)

    def _keep(self, error: Exception) -> None:
        blame_compiler(error)
        self.failure = self.failure if is_bug(self.failure) else error


class Operators(TorchDispatchMode):
    def __init__(self, interceptor: Interceptor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._interceptor = interceptor

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its own compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (interceptor := self._interceptor).is_paused:
            return func(*args, **kwargs or {})
        return interceptor._run_paused(interceptor._record, func, args, kwargs or {})


class _Methods(TorchFunctionMode):
    def __init__(self, interceptor: Interceptor) -> None:
        self._interceptor = interceptor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._interceptor.is_paused:
            return func(*args, **kwargs or {})
        return self._interceptor._call(func, args, kwargs or {})
