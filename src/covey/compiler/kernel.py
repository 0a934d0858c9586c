"""Compiling a function of rows, and calling the result."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from torch import Tensor

from covey.compiler import codegen, native
from covey.compiler.graph import DTYPES, Untraceable
from covey.compiler.guards import Guard
from covey.compiler.purity import is_plain, same
from covey.compiler.schedule import TILE, Schedule
from covey.compiler.tracing import Rehearsal, Tracer

_FEWEST_TRIAL_ROWS = 101
_MOST_SCRATCH_BYTES = 2**21  # Beyond this, a tile of rows no longer stays in a core's cache.
_MOST_SHARED_BYTES = 2**24
_MOST_NODES = 3000  # Beyond this, compiling takes too long.
_HEADER = 11  # the fields of runtime.h's Call, before its buffers
_IN_NUMPY = {dtype: torch.empty(0, dtype=dtype).numpy().dtype for dtype in DTYPES}


class _Output(NamedTuple):
    buffer: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_rows: bool


class Kernel:
    """A traced function. One thread at a time may call it."""

    def __init__(self, tracer: Tracer, result: Any) -> None:
        graph, self._slots, self._draws = tracer.graph, [*map(_slot, tracer.inputs)], tracer.draws
        self.script, self.generators = tracer.script, [draw.generator for draw in tracer.draws]
        self._leaves, self._structure = optree.tree_flatten(result)
        self._outputs: dict[int, _Output] = {}  # by the place among the leaves
        for place, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor):
                if (value := tracer.value_of(leaf)).row or value.dtype != leaf.dtype:
                    raise Untraceable(f"it returns a tensor of {leaf.dtype}, or one that does not lead with its rows")
                self._outputs[place] = _Output(graph.output(value), value.shape, leaf.dtype, value.row == 0)
                self._leaves[place] = None
            elif not is_plain(leaf):
                raise Untraceable(f"it returns a {type(leaf).__name__}")
        counts = (graph.cast(flags, torch.float32) for flags in tracer.checks)
        totals = [graph.reduce("sum", count, range(len(count.shape))) for count in counts]
        while len(totals) > 1:
            totals.append(graph.map("add", torch.float32, totals.pop(), totals.pop()))
        self._faults, faults = ctypes.c_float(0), [graph.output(total) for total in totals]

        schedule = Schedule(graph)
        self._scratch_bytes = max(stage.scratch_bytes for stage in schedule.stages)
        self._sum_bytes = max(stage.sum_bytes for stage in schedule.stages)
        self._shared_bytes = schedule.shared_bytes
        if (
            self._scratch_bytes > _MOST_SCRATCH_BYTES
            or self._shared_bytes > _MOST_SHARED_BYTES
            or len(graph.nodes) > _MOST_NODES
        ):
            raise Untraceable("its networks or teams are too large to gain from it")
        self.source = codegen.source_of(schedule)
        self.multiply_adds = sum(codegen.multiply_adds(node) for stage in schedule.stages for node in stage.per_tile)
        """In matrix products, for each row."""
        self.tensors = graph.buffers
        self._read = [graph.buffers[buffer] for buffer in sorted(schedule.read)]
        self._call = call = (ctypes.c_int64 * (_HEADER + 2 * len(graph.buffers)))()
        call[8:_HEADER] = list(native.openmp() or (0, 0, 0))
        for buffer, tensor in enumerate(graph.buffers):
            call[_slot(buffer)] = ctypes.addressof(self._faults) if buffer in faults else _pointer(tensor)
        self._space, self._plan = torch.empty(0, dtype=torch.uint8), (0, 0)
        self._address = ctypes.addressof(call)

    def is_like(self, other: "Kernel") -> bool:
        mine, theirs = ((each.source, each._structure, each._outputs, each._draws) for each in (self, other))
        if mine != theirs:
            return False
        return all(map(_alike, self._read, other._read)) and all(map(same, self._leaves, other._leaves))

    def load(self, announce: Callable[[], None] | None = None) -> None:
        """Find it in the cache, or else `announce` that and compile it. Only then can it be called."""
        self._run = native.load(self.source, announce=announce)

    def __call__(self, inputs: Sequence[tuple[Tensor, bool]], rows: int, index: Tensor | int = 0) -> Any:
        """What the function returns; or None, if it would raise an error for an index that is out of range.

        Each input is contiguous, and like the example that the tracer was given, but for its length. Its flag says
        whether to take only the rows at `index`, or those from there on. The caller makes sure that they exist.
        """
        call, threads = self._call, torch.get_num_threads() if self._call[8] else 1
        if self._plan != (rows, threads):
            self._make_room(rows, threads)
        call[3], call[4] = (0, index) if isinstance(index, int) else (index.data_ptr(), 0)
        for slot, (tensor, indexed) in zip(self._slots, inputs):  # noqa: B905 (strict is slow)
            call[slot], call[slot + 1] = tensor.data_ptr(), indexed
        for draw in self._drawing:
            draw()
        leaves = self._leaves.copy()
        for place, slot, shape, dtype in self._allocations:
            leaves[place] = output = torch.from_numpy(np.empty(shape, dtype))  # Quicker than torch.empty.
            call[slot] = output.data_ptr()
        self._run(self._address)
        return None if self._faults.value else self._structure.unflatten(leaves)

    def _make_room(self, rows: int, threads: int) -> None:
        tiles = -(-rows // TILE)
        chunks = min(-(-tiles // 2), 2 ** (1 + tiles.bit_length() // 2))  # Each costs a set of sums.
        partial, scratch = self._shared_bytes, self._shared_bytes + max(chunks - 1, 0) * self._sum_bytes
        if (size := scratch + threads * self._scratch_bytes) > len(self._space):
            self._space = torch.zeros(size, dtype=torch.uint8)
        start = self._space.data_ptr()
        self._call[:3], self._call[5:8] = [rows, chunks, threads], [start, start + partial, start + scratch]
        self._drawing = []
        for buffer, fill, shape, generator in self._draws:
            self._call[_slot(buffer)] = (numbers := torch.empty(rows * shape[0], *shape[1:])).data_ptr()
            self._drawing.append(functools.partial(fill, numbers, generator=generator))
        self._allocations = [
            (place, _slot(buffer), (rows * shape[0], *shape[1:]) if has_rows else shape, _IN_NUMPY[dtype])
            for place, (buffer, shape, dtype, has_rows) in self._outputs.items()
        ]
        self._plan = rows, threads


def trace(function: Callable[[Tracer], Any], guard: Guard | None = None, sizes: Collection[int] = ()) -> Kernel:
    """`function` asks the tracer for its inputs, and returns any nesting of tensors. It is called more than once.

    A tensor that it reads from elsewhere is read anew at each call. With a `guard`, the rest of what the user's code
    reads is noted there. `sizes` are those of its short axes, as far as they are known, so that none is taken for rows.
    It raises `Untraceable`, or whatever the function does.
    """
    kernels, failures = list[Kernel](), list[Untraceable]()
    # Two traces must agree, which shows that nothing depends on the number of rows. More are for coincidences.
    for rows in itertools.islice(_primes_dividing_none(sizes), 4):
        tracer = Tracer(rows, guard)
        try:
            kernel = Kernel(tracer, tracer.run(function))
        except Untraceable as error:
            if failures or (guard and guard.failed):
                raise
            failures.append(error)
            continue
        if any(map(kernel.is_like, kernels)):
            return kernel
        kernels.append(kernel)
    raise Untraceable("it does not do the same for every batch, whatever the number of rows")


def rehearse(function: Callable[[Tracer], Any], kernel: Kernel, guard: Guard, rows: int) -> None:
    """It raises `Untraceable` unless `function` does with that many rows what it did when it was traced."""
    Rehearsal(rows, guard, kernel.script, kernel.generators).run(function)


def _primes_dividing_none(sizes: Collection[int]) -> Iterator[int]:
    primes = (n for n in itertools.count(_FEWEST_TRIAL_ROWS) if all(n % k for k in range(2, n)))
    return (prime for prime in primes if all(size % prime for size in sizes if size))


def _slot(buffer: int) -> int:
    return _HEADER + 2 * buffer


def _pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _alike(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.data_ptr() == b.data_ptr():
        return (a is None) == (b is None)
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
