"""Compiling a function of rows, and calling the result."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from covey.compiler import native, recording
from covey.compiler.executable import INDEX, Executable, slot
from covey.compiler.graph import SUMS_OVER_ROWS, Untraceable
from covey.compiler.guards import Guard
from covey.compiler.purity import is_plain, same
from covey.compiler.tracing import Rehearsal, Tracer

_FEWEST_TRIAL_ROWS = 101


class _Output(NamedTuple):
    buffer: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    has_rows: bool


class Kernel:
    """A traced function. One thread at a time may call it."""

    def __init__(self, tracer: Tracer, result: Any) -> None:
        graph, self._slots, self._draws = tracer.graph, [*map(slot, tracer.inputs)], tracer.draws
        self.script, self.generators = tracer.script, [draw.generator for draw in tracer.draws]
        self._leaves, self._structure = optree.tree_flatten(result)
        self._outputs: dict[int, _Output] = {}  # by the place among the leaves
        for place, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor):
                if (value := tracer.value_of(leaf)).row:
                    raise Untraceable("it returns a tensor that does not lead with its rows")
                self._outputs[place] = _Output(graph.output(value, leaf.dtype), value.shape, leaf.dtype, value.row == 0)
                self._leaves[place] = None
            elif not is_plain(leaf):
                raise Untraceable(f"it returns a {type(leaf).__name__}")

        halved = tracer.example_rows <= native.TILE // 2 and not any(node.op in SUMS_OVER_ROWS for node in graph.nodes)
        self._executable = executable = Executable(graph, native.for_learning(native.TILE >> halved))
        self.source, stages = executable.source, executable.schedule.stages
        self.multiply_adds = sum(executable.schedule.multiply_adds(node) for stage in stages for node in stage.per_tile)
        """In matrix products, for each row."""
        self._read = [graph.buffers[buffer] for buffer in sorted(executable.schedule.read)]
        self._rows = 0

    def is_like(self, other: "Kernel") -> bool:
        mine, theirs = ((each.source, each._structure, each._outputs, each._draws) for each in (self, other))
        if mine != theirs:
            return False
        return all(map(_alike, self._read, other._read)) and all(map(same, self._leaves, other._leaves))

    def load(self, flags: Tensor, announce: Callable[[], None] | None = None) -> None:
        """Find it in the cache, or else `announce` that and compile it. `flags` are as for `Program.call`."""
        self._executable.load(announce)
        self._call = self._executable.call(flags)

    def __call__(self, inputs: Sequence[tuple[Tensor, bool]], rows: int, index: Tensor | int = 0) -> Any:
        """What the function returns; unless it would raise an error, and so has raised the flag.

        Each input is contiguous, and like the example that the tracer was given, but for its length. Its flag says
        whether to take only the rows at `index`, or those from there on. The caller makes sure that they exist.
        """
        call, leaves = self._call, self._leaves.copy()
        if rows != self._rows:
            call.set_rows(rows)
            self._rows = rows
        call.header.index, call.header.first = 0, index if isinstance(index, int) else 0
        places = {} if isinstance(index, int) else {INDEX: index}
        for at, (tensor, indexed) in zip(self._slots, inputs):  # noqa: B905 (strict is slow)
            places[at], call.slots[at + 1] = tensor, indexed
        for buffer, fill, shape, generator in self._draws:
            places[slot(buffer)] = fill(torch.empty(rows * shape[0], *shape[1:]), generator=generator)
        for place, (buffer, shape, dtype, has_rows) in self._outputs.items():
            size = (rows * shape[0], *shape[1:]) if has_rows else shape
            leaves[place] = places[slot(buffer)] = torch.empty(size, dtype=dtype)
        recording.launch(call, places)
        return self._structure.unflatten(leaves)


def trace(function: Callable[[Tracer], Any], guard: Guard | None = None, sizes: Collection[int] = ()) -> Kernel:
    """`function` asks the tracer for its inputs, and returns any nesting of tensors. It is called more than once.

    A tensor that it reads from elsewhere is read anew at each call. With a `guard`, the rest of what the user's code
    reads is noted there. `sizes` are those of its short axes, as far as they are known, so that none is taken for rows.
    It raises `Untraceable`.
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


def _alike(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.data_ptr() == b.data_ptr():
        return (a is None) == (b is None)
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
