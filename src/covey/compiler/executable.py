"""A graph as native code, and the record of addresses that a call of it reads."""

import ctypes
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor

from covey.compiler import codegen, cores, native
from covey.compiler.graph import Graph, Untraceable
from covey.compiler.schedule import Schedule

MOST_NODES = 3000
"""Beyond this, compiling takes too long."""
TWIN = 2
"""From a buffer's `slot`."""
_MOST_SCRATCH_BYTES = 2**21  # Beyond this, a tile of rows no longer stays in a core's cache.
_MOST_SHARED_BYTES = 2**24
_CLOSE_CALLS = 10  # Slow calls that are further apart may just have had more to do, such as restarting every env.
_FIELDS = "rows chunks threads index first where shared partial scratch parallel thread team flags mark run next"


class _Header(ctypes.Structure):
    """runtime.h's Call, before its buffers."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS.split())


class Executable:
    def __init__(self, graph: Graph, target: native.Target) -> None:
        self.schedule = schedule = Schedule(graph, target.tile)
        self.target, self.tensors = target, graph.buffers
        self.scratch_bytes = max(stage.scratch_bytes for stage in schedule.stages)
        self.sum_bytes = max(stage.sum_bytes for stage in schedule.stages)
        too_wide = self.scratch_bytes > _MOST_SCRATCH_BYTES or schedule.shared_bytes > _MOST_SHARED_BYTES
        if too_wide or len(graph.nodes) > MOST_NODES:
            raise Untraceable("its networks or teams are too large to gain from it")
        self.source = codegen.source_of(schedule)

    def load(self, announce: Callable[[], None] | None = None) -> None:
        """Find it in the cache, or else `announce` that and compile it. Only then can it be called."""
        self.function = native.load(self.source, announce=announce, target=self.target)

    def call(self, flags: Tensor, mark: int = 1) -> "Call":
        """`flags` are int32. A check that fails sets the first to `mark`, and nothing runs until that is lowered."""
        return Call(self, flags, mark)


class Call:
    """Where each of a graph's buffers lies. One thread at a time may use it."""

    def __init__(self, executable: Executable, flags: Tensor, mark: int) -> None:
        self._executable, self._flags = executable, flags
        self.slots = (ctypes.c_int64 * slot(len(executable.tensors)))()
        """From a buffer's `slot` on: its address, whether it is indexed, and the address of its twin."""
        self.header = header = _Header.from_buffer(self.slots)
        header.parallel, header.thread, header.team = native.openmp() or (0, 0, 0)
        header.flags, header.mark = flags.data_ptr(), mark
        for buffer, tensor in enumerate(executable.tensors):
            self.slots[slot(buffer)] = 0 if tensor is None else tensor.data_ptr()
        self._space, self._address = torch.empty(0, dtype=torch.uint8), ctypes.addressof(self.slots)
        self._following: Call | None = None
        self._calls_since_slow = _CLOSE_CALLS
        self._threads = 0

    def set_rows(self, rows: int) -> None:
        tiles = -(-rows // self._executable.target.tile)
        self.header.rows = rows
        self.header.chunks = min(-(-tiles // 2), 2 ** (1 + tiles.bit_length() // 2))  # Each costs a set of sums.
        self._threads, self._quickest = 0, math.inf  # s

    def take_some_rows(self) -> None:
        """From now on it reads and writes only the rows that the flags at ``header.where`` pick."""
        self._chosen = torch.empty(self.header.rows, dtype=torch.int64)
        self.header.index = self._chosen.data_ptr()
        for buffer in range(len(self._executable.tensors)):
            self.slots[slot(buffer) + 1] = True

    def lead(self, following: "Call") -> None:
        """Each `run` goes on to that one, without a return to Python."""
        following.header.run = native.address_of(following._executable.function)
        self._following, self.header.next = following, following._address

    def run(self) -> None:
        start = time.perf_counter()
        if (threads := torch.get_num_threads() if start >= cores.alone_until else 1) != self._threads:
            self._make_room(threads)
        self._executable.function(self._address)
        if threads > 1:
            self._look_for_stalls(start, time.perf_counter() - start)

    def _look_for_stalls(self, start: float, spent: float) -> None:
        self._calls_since_slow += 1
        if spent < self._quickest:
            self._quickest = spent
        elif (waited := spent - 2 * self._threads * self._quickest - cores.STALL_SECONDS) > 0:
            if self._calls_since_slow <= _CLOSE_CALLS:
                cores.note_stall(start + spent, waited)
            self._calls_since_slow = 0

    def _make_room(self, threads: int) -> None:
        header, executable = self.header, self._executable
        header.threads = threads if header.parallel else 1
        partial = executable.schedule.shared_bytes
        scratch = partial + max(header.chunks - 1, 0) * executable.sum_bytes
        if (size := scratch + header.threads * executable.scratch_bytes) > len(self._space):
            self._space = torch.zeros(size, dtype=torch.uint8)
        start = self._space.data_ptr()
        header.shared, header.partial, header.scratch = start, start + partial, start + scratch
        self._threads = threads
        if self._following is not None:
            self._following._make_room(threads)


def slot(buffer: int) -> int:
    return len(_Header._fields_) + 3 * buffer
