"""Compiling a function of rows, and calling the result."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor

from covey.compiler import native, recording
from covey.compiler.executable import INDEX, Executable, slot
from covey.compiler.graph import SUMS_OVER_ROWS, Untraceable
from covey.compiler.guards import Guard
from covey.compiler.purity import is_plain, same
from covey.compiler.tracing import Rehearsal, Tracer
from covey.util.resources import allocator

Function: TypeAlias = Callable[[Tracer], Any]
"""It asks the tracer for its inputs, and returns any nesting of tensors. One from elsewhere is read at each call."""

_MOST_TRACES = 4  # Two may have to agree, and the others are for coincidences.
_MOST_CONVOLVING_BYTES = 2**25  # of scratch. A convolution works on a small part of it at a time.


class Output(NamedTuple):
    place: int
    """Among the leaves of the result."""
    slot: int
    shape: tuple[int, ...]
    """For one row, if it has rows."""
    dtype: torch.dtype
    has_rows: bool


class Kernel:
    """A traced function. One thread at a time may call it."""

    def __init__(self, function: Function, tracer: Tracer, build: Callable[[Tracer], Executable]) -> None:
        self.leaves, self.structure = optree.tree_flatten(tracer.run(function))
        """Of the result, with None for each tensor."""
        self.inputs, self.outputs = [*map(slot, tracer.inputs)], list[Output]()
        self.draws, self.device, self._log = tracer.draws, tracer.graph.device, tracer.log
        self.spills = tracer.graph.spills
        for place, leaf in enumerate(self.leaves):
            if isinstance(leaf, Tensor):
                if (value := tracer.value_of(leaf)).row:
                    raise Untraceable("it returns a tensor that does not lead with its rows")
                at = slot(tracer.graph.output(value, leaf.dtype))
                self.outputs.append(Output(place, at, value.shape, leaf.dtype, value.row == 0))
                self.leaves[place] = None
        self.executable = build(tracer)
        self.rehearsed: set[int] = set()
        """The numbers of rows with which the function is known to do what was traced."""

    def rehearse(self, function: Function, rows: int) -> bool:
        """It raises `Untraceable` unless `function` makes the same calls with that many rows as when it was traced.

        True if torch then also gives the same numbers to the same operators, and the result has the same form.
        """
        rehearsal = Rehearsal(rows, self._log, [draw.generator for draw in self.draws])
        leaves, structure = optree.tree_flatten(rehearsal.run(function))
        self.rehearsed.add(rows)
        alike = all(isinstance(leaf, Tensor) or same(leaf, own) for leaf, own in zip(leaves, self.leaves, strict=False))
        return alike and structure == self.structure and rehearsal.log.operands == self._log.operands

    def is_like(self, other: "Kernel") -> bool:
        mine, theirs = ((each.executable.source, each.structure, each.outputs, each.draws) for each in (self, other))
        if mine != theirs:
            return False
        return all(map(_alike, self._read(), other._read())) and all(map(same, self.leaves, other.leaves))

    def _read(self) -> list[Tensor | None]:
        return [self.executable.tensors[buffer] for buffer in sorted(self.executable.schedule.read)]


class Binding:
    """A call of a kernel, and the tensors that it takes and gives."""

    def __init__(self, kernel: Kernel, flags: Tensor, rows: int, mark: int = 1) -> None:
        """The kernel's executable has been loaded. `flags` and `mark` are as for `Program.call`."""
        self.kernel, self.call = kernel, kernel.executable.call(flags, mark)
        self._set_rows(rows)

    def point(self, inputs: Iterable[Tensor], first: int = 0) -> None:
        """Give the call its inputs from the `first` on. They are contiguous, and the caller keeps them alive."""
        for at, tensor in zip(self.kernel.inputs[first:], inputs):  # noqa: B905 (they may be only some)
            self.call.slots[at] = tensor.data_ptr()

    def new_results(self) -> Any:
        """Like what the function returns, with fresh tensors that the call will fill."""
        return self.kernel.structure.unflatten(self._new_leaves())

    def __call__(self, inputs: Sequence[tuple[Tensor, bool]], rows: int, index: Tensor | int = 0) -> Any:
        """What the function returns; unless it would raise an error, and so has raised the flag. It can be recorded.

        Each input is contiguous, and like the example that the tracer was given, but for its length. Its flag says
        whether to take only the rows at `index`, or those from there on. The caller makes sure that they exist.
        """
        kernel, call = self.kernel, self.call
        if rows != call.header.rows:
            self._set_rows(rows)
        call.header.index, call.header.first = 0, index if isinstance(index, int) else 0
        by_slot = {} if isinstance(index, int) else {INDEX: index}
        for at, (tensor, indexed) in zip(kernel.inputs, inputs):  # noqa: B905 (strict is slow)
            by_slot[at], call.slots[at + 1] = tensor, indexed
        for buffer, fill, shape, generator in kernel.draws:
            by_slot[slot(buffer)] = fill(torch.empty(rows * shape[0], *shape[1:]), generator=generator)
        for buffer, (width, dtype) in kernel.spills.items():
            by_slot[slot(buffer)] = torch.empty(rows, width, dtype=dtype)
        leaves = self._new_leaves()
        recording.launch(call, by_slot | {at: leaves[place] for place, at, _ in self._outputs})
        return kernel.structure.unflatten(leaves)

    def _set_rows(self, rows: int) -> None:
        self.call.set_rows(rows)
        self._outputs = [
            (place, at, allocator((rows * shape[0], *shape[1:]) if has_rows else shape, dtype, self.kernel.device))
            for place, at, shape, dtype, has_rows in self.kernel.outputs
        ]

    def _new_leaves(self) -> list[Any]:
        slots, leaves = self.call.slots, self.kernel.leaves.copy()
        for place, at, allocate in self._outputs:
            leaves[place] = tensor = allocate()
            slots[at] = tensor.data_ptr()
        return leaves


def for_learning(tracer: Tracer) -> Executable:
    graph = tracer.graph
    halved = tracer.example_rows <= native.TILE // 2 and not any(node.op in SUMS_OVER_ROWS for node in graph.nodes)
    target = native.for_learning(native.TILE >> halved)
    if any(node.op == "dense" and len(node.inputs[1].shape) == 4 for node in graph.nodes):
        return Executable(graph, target, _MOST_CONVOLVING_BYTES)
    return Executable(graph, target)


def trace(
    function: Function,
    guards: Collection[Guard] = (),
    *,
    sizes: Collection[int] = (),
    least: int = 101,
    rows: int | None = None,
    build: Callable[[Tracer], Executable] = for_learning,
    device: torch.device | None = None,
) -> Kernel:
    """`function` is called more than once, on stand-ins for a prime number of rows. It raises `Untraceable`.

    That prime is `least` or more, and divides none of the known `sizes` of short axes, so that none is taken for rows.
    A kernel that is only for a given number of `rows`, and does not sum over them, is rehearsed with that many. Any
    other needs two traces that agree; or if the `guards` have seen none of the user's code, an exact rehearsal.
    """
    kernels, has_failed = list[Kernel](), False
    for trial in itertools.islice(_primes(least, sizes), _MOST_TRACES):
        try:
            kernel = Kernel(function, Tracer(trial, device=device), build)
            if rows is not None:
                kernel.rehearse(function, rows)
                return kernel
            require_plain(kernel.leaves)
        except Untraceable:
            if has_failed or any(guard.failed for guard in guards):
                raise
            has_failed = True  # Perhaps a size or a constant is a multiple of this prime.
            continue
        with contextlib.suppress(Untraceable):
            trusted = not any(guard.runs_users_code for guard in guards)
            if any(map(kernel.is_like, kernels)) or (trusted and kernel.rehearse(function, next(_primes(trial + 1)))):
                return kernel
        kernels.append(kernel)
    raise Untraceable("it does not do the same for every batch, whatever the number of rows")


def _primes(least: int, sizes: Collection[int] = ()) -> Iterator[int]:
    found = (n for n in itertools.count(least) if all(n % k for k in range(2, n)))
    return (prime for prime in found if all(size % prime for size in sizes if size))


def require_plain(leaves: Iterable[Any]) -> None:
    """Of a result. Those that are not tensors are handed out again at each call."""
    for leaf in leaves:
        if not (isinstance(leaf, Tensor) or is_plain(leaf)):
            raise Untraceable(f"it returns a {type(leaf).__name__}")


def _alike(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None or a.data_ptr() == b.data_ptr():
        return (a is None) == (b is None)
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
