"""Running native work on torch's threads, or alone while another process holds a core.

torch's threads spin between its operators, so threads of our own would find no core free.
"""

import ctypes
import functools
import math
import sys
import time
from pathlib import Path

import torch

from covey.compiler import native

_STALL_SECONDS = 1e-3  # A shared call that takes this much longer than it could alone has waited for a core.
_PAUSE_PER_STALL = 20  # Kernels then run alone for this many times as long as it waited.
_LONGEST_STALL = 0.05  # s
_CLOSE_CALLS = 10  # Slow calls that are further apart may just have had more to do, such as restarting every env.

# On Windows, torch has Intel's OpenMP, which lacks GOMP_parallel. This makes it of Intel's own entry points.
_GOMP_PARALLEL = """
static struct { int (*thread)(void*); void (*ask)(void*, int, int), (*fork)(void*, int, void*, ...); } intel;
static struct { int reserved, flags, unused[2]; const char* source; } location = {0, 2, {}, ";covey;kernel;0;0;;"};
static void task(int*, int*, void (*work)(void*), void* data) { work(data); }
extern "C" void link(decltype(intel)* entries) { intel = *entries; }
extern "C" void parallel(void (*work)(void*), void* data, unsigned threads, unsigned) {
    intel.ask(&location, intel.thread(&location), threads);
    intel.fork(&location, 2, (void*)task, work, data);
}
"""


@functools.cache
def openmp() -> tuple[int, ...]:
    """The addresses of ``GOMP_parallel``, ``omp_get_thread_num`` and ``omp_get_num_threads``, if torch has OpenMP."""
    try:
        if sys.platform == "win32":
            library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libiomp5md.dll"))
            names = "__kmpc_global_thread_num", "__kmpc_push_num_threads", "__kmpc_fork_call"
            entries = (ctypes.c_int64 * 3)(*(native.address_of(library[name]) for name in names))
            native.load(_GOMP_PARALLEL, "link")(ctypes.addressof(entries))
            parallel = native.load(_GOMP_PARALLEL, "parallel")
        else:
            parallel = (library := ctypes.CDLL(torch._C.__file__)).GOMP_parallel
        return tuple(map(native.address_of, (parallel, library.omp_get_thread_num, library.omp_get_num_threads)))
    except (OSError, AttributeError, native.BuildError):
        return ()


class Threaded:
    """Native work on torch's threads. If they keep waiting for a core, all such work runs alone for a while.

    How many threads it uses changes no result.
    """

    alone_until = 0.0
    """s, by `time.perf_counter`."""
    _threads, _quickest, _calls_since_slow = 0, math.inf, _CLOSE_CALLS

    def run(self) -> None:
        start = time.perf_counter()
        if (threads := torch.get_num_threads() if start >= Threaded.alone_until else 1) != self._threads:
            self.make_room(threads)
        self._start()
        if threads > 1:
            self._look_for_stalls(start, time.perf_counter() - start)

    def make_room(self, threads: int) -> None:
        self._threads = threads

    def _start(self) -> None:
        raise NotImplementedError

    def _look_for_stalls(self, start: float, spent: float) -> None:
        self._calls_since_slow += 1
        if spent < self._quickest:
            self._quickest = spent
        elif (waited := spent - 2 * self._threads * self._quickest - _STALL_SECONDS) > 0:
            if self._calls_since_slow <= _CLOSE_CALLS:
                Threaded.alone_until = start + spent + _PAUSE_PER_STALL * min(waited, _LONGEST_STALL)
            self._calls_since_slow = 0
