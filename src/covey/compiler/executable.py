"""A graph as native code, and the record of addresses that a call of it reads."""

import copy
import ctypes
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from covey.compiler import codegen, native
from covey.compiler.graph import Graph, Untraceable
from covey.compiler.schedule import KernelSchedule
from covey.compiler.threads import Threaded, openmp
from covey.util import members

MOST_NODES = 3000
"""Beyond this, compiling takes too long."""
SECOND_ADDRESS = 2
"""From a buffer's `slot`."""
_MOST_SCRATCH_BYTES = 2**21  # Beyond this, a tile of rows no longer stays in a core's cache.
_MOST_SHARED_BYTES = 2**24
_FIELDS = "rows chunks threads index first where shared partial scratch parallel thread team flags mark run next"
INDEX = _FIELDS.split().index("index")
"""The slot of the numbers of the rows that a call takes."""


class _Header(ctypes.Structure):
    """runtime.h's Call, before its buffers."""

    _fields_ = tuple((name, ctypes.c_int64) for name in _FIELDS.split())


class Program:
    """A native function of a `NativeCall`. Its calls share one work space, so one thread at a time may make them."""

    shared_bytes = kept_bytes = sum_bytes = scratch_bytes = 0
    function: Callable[[int], None]

    def __init__(self, tensors: Sequence[Tensor | None], target: native.BuildTarget) -> None:
        """`tensors` has one for each buffer that always lies there, and None for the others."""
        self.tensors, self.target = tensors, target
        self.space = torch.empty(0, dtype=torch.uint8)

    def call(self, flags: Tensor, mark: int = 1) -> "NativeCall":
        """`flags` are int32. A check that fails sets the first to `mark`, and nothing runs until that is lowered."""
        return NativeCall(self, flags, mark)


class Executable(Program):
    def __init__(self, graph: Graph, target: native.BuildTarget, most_scratch: int = _MOST_SCRATCH_BYTES) -> None:
        super().__init__(graph.buffers, target)
        self.schedule = schedule = KernelSchedule(graph, target.tile)
        self.shared_bytes, self.kept_bytes = schedule.shared_bytes, schedule.kept_bytes
        self.scratch_bytes = schedule.scratch_bytes
        self.sum_bytes = max(stage.sum_bytes for stage in schedule.stages)
        too_wide = self.scratch_bytes > most_scratch or schedule.shared_bytes > _MOST_SHARED_BYTES
        if too_wide or len(graph.nodes) > MOST_NODES:
            raise Untraceable("its networks or teams are too large to gain from it")
        self.source = codegen.source_of(schedule)

    def load(self, announce: Callable[[], None] | None = None) -> None:
        """Find it in the cache, or else `announce` that and compile it. Only then can it be called."""
        self.function = native.load(self.source, announce=announce, target=self.target)


class NativeCall(Threaded):
    """Where each of a program's buffers lies."""

    def __init__(self, program: Program, flags: Tensor, mark: int) -> None:
        self.program, self._flags = program, flags
        self.slots = (ctypes.c_int64 * slot(len(program.tensors)))()
        """From a buffer's `slot` on: its address, whether it is indexed, and its second address."""
        self.header = header = _Header.from_buffer(self.slots)
        header.parallel, header.thread, header.team = openmp() or (0, 0, 0)
        header.flags, header.mark = flags.data_ptr(), mark
        for buffer, tensor in enumerate(program.tensors):
            self.slots[slot(buffer)] = 0 if tensor is None else tensor.data_ptr()
        self.address = ctypes.addressof(self.slots)
        self._following: NativeCall | None = None

    def set_rows(self, rows: int) -> None:
        tiles = -(-rows // self.program.target.tile)
        self.header.rows = rows
        self.header.chunks = min(-(-tiles // 2), 2 ** (1 + tiles.bit_length() // 2))  # Each costs a set of sums.
        self._threads, self._quickest = 0, math.inf  # s

    def take_some_rows(self) -> None:
        """From now on it reads and writes only the rows that the flags at ``header.where`` pick."""
        self._chosen = torch.empty(self.header.rows, dtype=torch.int64)
        self.header.index = self._chosen.data_ptr()
        for buffer in range(len(self.program.tensors)):
            self.slots[slot(buffer) + 1] = True

    def lead(self, following: "NativeCall", *, row_by_row: bool = False) -> None:
        """Each `run` goes on to that one, without a return to Python; `row_by_row` if no row need wait for the rest."""
        following.header.run = native.address_of(following.program.function)
        self._following, self.header.next = following, following.address

    def build(self) -> None:
        """Once it leads all that it will, and before it first runs. It raises `BuildError`."""

    def chain(self) -> Iterator["NativeCall"]:
        """This call, and those that it leads."""
        call: NativeCall | None = self
        while call is not None:
            yield call
            call = call._following

    def launches(self) -> "list[NativeCall | Callable[[], None]]":
        """What `run` does now, in a form that later changes to this call do not reach."""
        return [call.alone() for call in self.chain()]

    def alone(self) -> Self:
        """A copy that leads no other."""
        single = copy.copy(self)
        single.slots = type(self.slots).from_buffer_copy(self.slots)
        single.header, single.address = _Header.from_buffer(single.slots), ctypes.addressof(single.slots)
        single._following, single.header.next = None, 0
        return single

    def for_members(self) -> "list[NativeCall]":
        """What does its work in a batch of runs: a copy of its chain for each member, or one call for them all."""
        chains = []
        for call in self.chain():
            chains.append(copies := [call.alone() for _ in range(members.current().count)])
            for each, slots in zip(copies, members.current().addresses(np.array(copies[0].slots)), strict=True):
                each.slots[:] = slots.tolist()
        for earlier, later in itertools.pairwise(chains):
            for call, following in zip(earlier, later, strict=True):
                call.lead(following)
        return [*chains[0]]

    def make_room(self, threads: int) -> None:
        for call in self.chain():
            header, program, call._threads = call.header, call.program, threads
            header.threads = threads if header.parallel else 1
            partial = program.shared_bytes + -(-header.rows // program.target.tile) * program.kept_bytes
            scratch = partial + max(header.chunks - 1, 0) * program.sum_bytes
            if (size := scratch + header.threads * program.scratch_bytes) > len(program.space):
                program.space = torch.zeros(size, dtype=torch.uint8)
            call._space, start = program.space, program.space.data_ptr()  # The program may move on to a larger one.
            header.shared, header.partial, header.scratch = start, start + partial, start + scratch

    def _start(self) -> None:
        self.program.function(self.address)

    _space: Tensor


def slot(buffer: int) -> int:
    return len(_Header._fields_) + 3 * buffer
