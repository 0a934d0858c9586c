"""A compiled graph with a row in each thread, as a Warp kernel: the form that a GPU runs."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import warp as wp
from torch import Tensor

from covey.compiler import codegen, native
from covey.compiler.executable import Executable, NativeCall
from covey.compiler.graph import Graph
from covey.sim.kernels import cache
from covey.sim.kernels.launch import Launch
from covey.sim.kernels.types import FORWARD_ONLY
from covey.util import members

MOST_SCRATCH_BYTES = 2**20
"""For an env, in this form or any other."""
_TARGET = native.BuildTarget(lanes=1, tile=1, fused=False)
_FIND_ROW = """const int rows = (int)((const covey::Call*)slots.data)->rows, row = thread % rows;
const long long* own = (const long long*)slots.data + thread / rows * {width};"""
_RUN = """{{
    const covey::Call* call = (const covey::Call*)(own + {start});
    if (!call->flags[0] && (!call->where || call->where[row])) covey::part{number}::run(call, row);
}}"""


class PerThread(Executable):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph, _TARGET, MOST_SCRATCH_BYTES)
        self.device = graph.device

    def load(self, announce: Callable[[], None] | None = None) -> None:
        """Warp compiles it when a call is built, together with those that it leads."""

    def call(self, flags: Tensor, mark: int = 1) -> NativeCall:
        return _Launches(self, flags, mark)


class _Launches(NativeCall):
    """Calls that follow each other row by row are one launch, also for a batch of runs: each member has its slots."""

    program: PerThread

    def __init__(self, program: PerThread, flags: Tensor, mark: int) -> None:
        super().__init__(program, flags, mark)
        self._waits = False  # for all its rows, before the next call begins
        self._members = members.Members()
        self._launches: list[tuple[list[Any], Launch, Tensor, list[bytes]]] = []

    def set_rows(self, rows: int) -> None:
        super().set_rows(rows)
        program = self.program
        if (size := rows * codegen.lent_bytes(program.schedule)) > len(program.space):
            program.space = torch.empty(size, dtype=torch.uint8, device=program.device)
        self._space, self.header.scratch = program.space, program.space.data_ptr()

    def lead(self, following: NativeCall, *, row_by_row: bool = False) -> None:
        self._following, self._waits = following, not row_by_row

    def build(self) -> None:
        for kernel in map(_kernel_for, self._groups()):
            with native.LOADING, native.building():
                cache.load(kernel, str(self.program.device))

    def for_members(self) -> list[NativeCall]:
        if self._members is not members.current():
            self._members, self._launches = members.current(), []
        return [self]

    def launches(self) -> list[NativeCall | Callable[[], None]]:
        return [self._launch_of(calls)[0] for calls in self._groups()]

    def run(self) -> None:
        self._launches = self._launches or [(calls, *self._launch_of(calls), [b""]) for calls in self._groups()]
        for calls, launch, addresses, uploaded in self._launches:
            if (slots := self._slots_of(calls)) != uploaded[0]:  # Those that hold still cost no transfer.
                addresses.copy_(torch.frombuffer(bytearray(slots), dtype=torch.int64))
                uploaded[0] = slots
            launch()

    def _groups(self) -> list[list[Any]]:
        calls: list[Any] = list(self.chain())
        edges = [0, *(place for place, call in enumerate(calls, 1) if call._waits), len(calls)]
        return [calls[start:stop] for start, stop in itertools.pairwise(edges)]

    def _slots_of(self, calls: Sequence[NativeCall]) -> bytes:
        first = np.frombuffer(b"".join(bytes(call.slots) for call in calls), np.int64)
        return self._members.addresses(first).tobytes()

    def _launch_of(self, calls: Sequence[Any]) -> tuple[Launch, Tensor]:
        """With the addresses that it reads, which begin as those that the `calls` have now."""
        addresses = torch.frombuffer(bytearray(self._slots_of(calls)), dtype=torch.int64).to(self.program.device)
        threads = self._members.count * calls[0].header.rows
        return Launch(_kernel_for(calls), threads, addresses.device, addresses), addresses


def _kernel_for(calls: Sequence[_Launches]) -> Any:
    return kernel_of(tuple((call.program.source, len(call.slots)) for call in calls))


@functools.cache
def kernel_of(parts: Sequence[tuple[str, int]]) -> Any:
    """Each part is a source, and how many slots its call has."""
    sources = (f"namespace part{number} {{\n{source}\n}}" for number, (source, _) in enumerate(parts))
    source = "\n".join(["namespace covey {", _TARGET.preamble(), *sources, "}"])
    options = wp.ModuleBuildOptions(extra_cuda_preamble=source, extra_cpu_preamble=source)
    *starts, width = itertools.accumulate((size for _, size in parts), initial=0)
    runs = (_RUN.format(start=start, number=number) for number, start in enumerate(starts))

    @wp.func_native("\n".join([_FIND_ROW.format(width=width), *runs]))
    def run_row(slots: wp.array[wp.int64], thread: int) -> None: ...

    def run_rows(first: int, slots: wp.array[wp.int64]) -> None:
        run_row(slots, first + wp.tid())

    with native.LOADING:
        return wp.kernel(run_rows, module="unique", module_options=FORWARD_ONLY | {"extra_build_options": options})
