"""Running the parts of a launch side by side on the CPU."""

import ctypes
import functools
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def run_together(parts: Sequence[Callable[[], None]]) -> None:
    """Call each of `parts` once, on a thread each. They must be native calls that release the GIL."""
    if (parallel := _openmp()) is None:
        _run_in_pool(parts)
        return
    # torch's OpenMP threads spin between its operators, so threads of our own would find no core free.
    # Borrow torch's. The task runs no Python bytecode, so Ctrl-C cannot land (and get lost) inside it.
    pending = map(operator.call, parts)
    parallel(_Task(functools.partial(next, pending)), None, torch.get_num_threads(), 0)
    list(pending)  # OpenMP may grant fewer threads than were asked for.


@functools.cache
def _openmp() -> Any:
    """The entry point of the OpenMP runtime that torch is linked to, where it has the GNU one."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


def _run_in_pool(parts: Sequence[Callable[[], None]]) -> None:
    others = [_pool(os.getpid()).submit(part) for part in parts[1:]]
    try:
        parts[0]()
    finally:  # Even after Ctrl-C: the other threads are writing to the caller's tensors.
        wait(others)


@functools.cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """One pool per process: a forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="covey")
