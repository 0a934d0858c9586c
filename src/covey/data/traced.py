"""A function of a `Batch`, as a kernel. The columns that it reads are its inputs."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.kernel import rehearse, trace
from covey.compiler.purity import is_plain, same
from covey.compiler.tracing import Tracer
from covey.data.batch import Batch, added_columns, selection_of, stored_column

_ABSENT: Any = object()


class _Kind(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    """After the rows."""


class _Read(NamedTuple):
    """A column that the function read, and what it was like."""

    owner: int
    """Which batch has it: 0 is the function's argument, and the rest are numbered as they were met."""
    name: str
    structure: optree.PyTreeSpec | None
    """None if it is a single leaf."""
    leaves: list[Any]
    """A `_Kind` for a tensor, the class for a batch, and anything else as it was."""


class BatchKernel:
    """`function` returns a tuple, any of whose items may be its batch with further columns; or any nested tensors."""

    def __init__(self, function: Callable[[Batch], Any], example: Batch, guard: Guard, sizes: Collection[int]) -> None:
        """It raises `Untraceable`, or whatever the function does. `guard` and `sizes` are as for `trace`."""
        self._reads: list[_Read] = []
        self._extended: list[int] = []  # the places of the results that are batches
        self.kernel = trace(functools.partial(self._traced, function, example), guard, sizes)
        if self.inputs(example) is None:
            raise Untraceable("it reads no column, or columns of different lengths")

    def rehearse(self, function: Callable[[Batch], Any], batch: Batch, guard: Guard, rows: int) -> None:
        """It raises `Untraceable` unless the kernel is right for that many rows."""
        rehearse(functools.partial(self._traced, function, batch), self.kernel, guard, rows)

    def inputs(self, batch: Batch) -> tuple[list[tuple[Tensor, bool]], int, Tensor | int] | None:
        """The arguments for the kernel; or None, if `batch` is not like the example."""
        inputs, batches, lengths = [], [(batch, False)], [0, 0]
        index, lengths[False], lengths[True] = selection_of(batch)
        for owner, name, structure, kinds in self._reads:
            source, indexed = batches[owner]
            column, indexed = (
                (getattr(source, name, _ABSENT), indexed) if owner else stored_column(batch, name, _ABSENT)
            )
            leaves, found = ([column], None) if structure is None else optree.tree_flatten(column)
            if found != structure:
                return None
            for leaf, kind in zip(leaves, kinds):  # noqa: B905 (strict is slow)
                if type(kind) is _Kind:
                    if not isinstance(leaf, Tensor) or leaf.dtype is not kind[0] or not leaf.is_cpu:
                        return None
                    if not (shape := leaf.shape) or shape[1:] != kind[1] or shape[0] != (lengths[indexed] or shape[0]):
                        return None
                    lengths[indexed] = shape[0]
                    inputs.append((leaf.contiguous(), indexed))
                elif kind is Batch and isinstance(leaf, Batch):
                    batches.append((leaf, indexed))
                elif not same(leaf, kind):
                    return None
        return (inputs, lengths[False], index) if lengths[False] else None

    def run(self, batch: Batch, arguments: tuple[list[tuple[Tensor, bool]], int, Tensor | int]) -> Any:
        """What the function gives for `batch`; or None, if it would raise an error."""
        result = self.kernel(*arguments)
        if result is not None and self._extended:
            result = tuple(_with(batch, each) if i in self._extended else each for i, each in enumerate(result))
        return result

    def _traced(self, function: Callable[[Batch], Any], example: Batch, tracer: Tracer) -> Any:
        self._reads, examples = [], list[Batch]()

        def stand_in(leaf: Any) -> Any:
            if isinstance(leaf, Batch):
                examples.append(leaf)
                return Batch(functools.partial(read, len(examples) - 1))
            if not isinstance(leaf, Tensor) and not is_plain(leaf) and leaf is not _ABSENT:
                raise Untraceable(f"it reads a column that holds a {type(leaf).__name__}")
            return tracer.input(leaf) if isinstance(leaf, Tensor) else leaf

        def read(owner: int, name: str) -> Any:
            with tracer.paused():
                tracer.script.note([owner, name])
                leaves, structure = optree.tree_flatten(getattr(examples[owner], name, _ABSENT))
                self._reads.append(
                    _Read(owner, name, None if structure.is_leaf() else structure, [*map(_kind, leaves)])
                )
                column = structure.unflatten(map(stand_in, leaves))
            return getattr(Batch(), name) if column is _ABSENT else column

        result = function(batch := stand_in(example))
        items = list(result) if type(result) is tuple else []
        self._extended = [i for i, each in enumerate(items) if isinstance(each, Batch)]
        for i in self._extended:
            if (columns := added_columns(batch, items[i])) is None:
                raise Untraceable("it makes a batch in another way than by replace")
            items[i] = columns
        return tuple(items) if self._extended else result


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Kind(leaf.dtype, tuple(leaf.shape[1:]))
    return Batch if isinstance(leaf, Batch) else leaf


def _with(batch: Batch, columns: dict[str, Any]) -> Batch:
    return batch.replace(**columns) if columns else batch
