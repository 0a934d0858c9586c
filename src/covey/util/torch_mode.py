"""Running covey's code under torch's usual settings, whatever the caller has set."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

_AUTOCAST_DEVICES = ("cpu", "cuda")
# The public ways to ask take longer than all the rest of an entry.
_any_autocast = torch._C._is_any_autocast_enabled
_function_modes = torch._C._len_torch_function_stack  # A default device is one of these.

_Undo = contextlib.ExitStack | None


class standard_mode:
    """A context manager and decorator: no autocast, float32 as the default dtype, and the CPU as the default device.

    With `gradients`, it also leaves inference mode and enables grad. All is put back afterwards. The default dtype
    belongs to the whole process, so it is put back when the last thread leaves.
    """

    __slots__ = ("_gradients", "_undos")

    def __init__(self, *, gradients: bool = False) -> None:
        self._gradients = gradients
        self._undos: list[_Undo] = []

    def __enter__(self) -> None:
        self._undos.append(_enter(self._gradients))

    def __exit__(self, *_: object) -> None:
        _leave(self._undos.pop())

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        gradients = self._gradients

        @functools.wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            undo = _enter(gradients)
            try:
                return function(*arguments, **keywords)
            finally:
                _leave(undo)

        return call


_entries: list[None] = []  # One for each entry in any thread: a list counts them without a lock.
_callers_dtype: torch.dtype | None = None  # It is set before the default is replaced, and cleared after that is back.
_dtype_lock = threading.Lock()


def _enter(gradients: bool) -> _Undo:
    global _callers_dtype
    undo = _set_for_thread(gradients) if gradients or _any_autocast() or _function_modes() else None
    _entries.append(None)
    if _callers_dtype is not None or torch.get_default_dtype() is not torch.float32:
        with _dtype_lock:
            if (dtype := torch.get_default_dtype()) is not torch.float32:
                _callers_dtype = dtype
                torch.set_default_dtype(torch.float32)
    return undo


def _leave(undo: _Undo) -> None:
    global _callers_dtype
    _entries.pop()
    if _callers_dtype is not None:
        with _dtype_lock:
            if _callers_dtype is not None and not _entries:
                torch.set_default_dtype(_callers_dtype)
                _callers_dtype = None
    if undo is not None:
        undo.close()


def _set_for_thread(gradients: bool) -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        for device in filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES):
            torch.set_autocast_enabled(device, False)
            undo.callback(torch.set_autocast_enabled, device, True)
        if _function_modes() and torch.empty(0).device.type != "cpu":  # torch 2.7 overlooks `with torch.device`.
            undo.enter_context(torch.device("cpu"))
        if gradients:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.enable_grad())
        return undo.pop_all()
