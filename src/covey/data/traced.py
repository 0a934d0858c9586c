"""A function of a `Batch`, as a kernel or a graph. The columns that it reads are its inputs."""

import functools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor

from covey.compiler import jit, recording
from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.kernel import Binding, trace
from covey.compiler.purity import is_plain, same
from covey.compiler.tracing import Tracer
from covey.data.batch import Batch, added_columns, own_columns, selection_of, stored_column
from covey.data.named_columns import NamedColumns
from covey.util import members, nested

_ABSENT: Any = object()
_Inputs: TypeAlias = tuple[list[tuple[Tensor, bool]], int, Tensor | int]
"""The arguments of a `Binding`."""


class _Kind(NamedTuple):
    dtype: torch.dtype
    device: torch.device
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


class _Columns(NamedTuple):
    """In place of a batch among a function's results, which has these, and perhaps those of its argument."""

    added: dict[str, Any]
    extends: bool


class _ColumnWatcher:
    """Runs a function on a stand-in for a batch, and notes which columns it reads."""

    def __init__(self) -> None:
        self._reads: list[_Read] = []

    def watch(
        self,
        function: Callable[[Batch], Any],
        example: Batch,
        paused: Callable[[], Any],
        stand_in: Callable[[Tensor], Tensor],
        note: Callable[[Any], object] = id,
    ) -> Any:
        """What `function` returns, with `_Columns` for its batches. A column is worked out while it is `paused`."""
        self._reads, examples = [], list[Batch]()

        def replaced(leaf: Any) -> Any:
            if isinstance(leaf, Batch):
                examples.append(leaf)
                kind = NamedColumns if isinstance(leaf, NamedColumns) else Batch
                return kind(functools.partial(read, len(examples) - 1))
            return stand_in(leaf) if isinstance(leaf, Tensor) else leaf

        def read(owner: int, name: str) -> Any:
            with paused():
                note([owner, name])
                with members.current().resumed():  # The batch keeps it.
                    leaves, structure = optree.tree_flatten(getattr(examples[owner], name, _ABSENT))
                for leaf in () if name == "evaluate" else leaves:
                    if not (isinstance(leaf, Tensor | Batch) or is_plain(leaf) or leaf is _ABSENT):
                        raise Untraceable(f"it reads a column that holds a {type(leaf).__name__}")
                kinds = [*map(_kind, leaves)]
                self._reads.append(_Read(owner, name, None if structure.is_leaf() else structure, kinds))
                column = structure.unflatten(map(replaced, leaves))
            return getattr(Batch(), name) if column is _ABSENT else column

        return _opened(batch := replaced(example), function(batch))

    def tensors(self, batch: Batch, *, in_place: bool) -> list[tuple[Tensor, bool]] | None:
        """Of those columns; or None, if `batch` is not like the example.

        `in_place`, a `Selection` gives those of its whole batch. Each comes with a flag that says so.
        """
        found, batches = [], [(batch, False)]
        for owner, name, structure, kinds in self._reads:
            source, indexed = batches[owner]
            whole = in_place and not owner
            column, indexed = (
                stored_column(batch, name, _ABSENT) if whole else (getattr(source, name, _ABSENT), indexed)
            )
            leaves, nesting = ([column], None) if structure is None else optree.tree_flatten(column)
            if nesting != structure:
                return None
            for leaf, kind in zip(leaves, kinds):  # noqa: B905 (strict is slow)
                if type(kind) is _Kind and _kind(leaf) == kind:
                    found.append((leaf, indexed))
                elif kind is Batch and isinstance(leaf, Batch):
                    batches.append((leaf, indexed))
                elif not same(leaf, kind):
                    return None
        return found


class BatchKernel(jit.Trace):
    """For a function of rows, on a CPU."""

    too_many = "it is another function, or reads other kinds of column, from batch to batch"

    def __init__(
        self,
        function: Callable[[Batch], Any],
        example: Batch,
        guard: Guard,
        sizes: Collection[int],
        tracing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """`function` is only ever traced within `tracing`. `sizes` are as for `trace`. It raises `Untraceable`."""
        self._function, self._guard, self.reads, self._tracing = function, guard, guard.reads, tracing
        self._reader = _ColumnWatcher()
        with tracing():
            self._kernel = trace(functools.partial(self._traced, example), [guard], sizes=sizes)
        if self.inputs(function, example) is None:
            raise Untraceable("it reads no column, or columns of different lengths")

    def load(self, flags: Tensor, announce: Callable[[], None]) -> None:
        self._kernel.executable.load(announce)
        self._binding = Binding(self._kernel, flags, 0)

    def inputs(self, function: Callable[[Batch], Any], batch: Batch) -> _Inputs | None:
        """It raises `Untraceable` if the user's code does something else with this number of rows."""
        if not jit.alike(self._function, function) or not (inputs := self._reader.tensors(batch, in_place=True)):
            return None
        index, *lengths = selection_of(batch)
        for tensor, indexed in inputs:
            if not tensor.ndim or tensor.shape[0] != (lengths[indexed] or tensor.shape[0]):
                return None
            lengths[indexed] = tensor.shape[0]
        if (rows := lengths[False]) and self._guard.runs_users_code and rows not in self._kernel.rehearsed:
            with self._tracing():
                self._kernel.rehearse(functools.partial(self._traced, batch), rows)
        return ([(x.contiguous(), indexed) for x, indexed in inputs], rows, index) if rows else None

    def run(self, batch: Batch, inputs: _Inputs) -> Any:
        return _closed(batch, self._binding(*inputs))

    def _traced(self, example: Batch, tracer: Tracer) -> Any:
        with tracer.watching(self._guard):
            return self._reader.watch(self._function, example, tracer.paused, tracer.input, tracer.log.note)


class BatchGraph(jit.Trace):
    """For any static function, on any device. It has copies of its inputs, and hands out copies of its results."""

    def __init__(self, function: Callable[[Batch], Any]) -> None:
        self._function, self._reader, self._inputs = function, _ColumnWatcher(), list[Tensor]()

    def recorded(self, example: Batch) -> Any:
        """The form of the function that `jit.capture` records."""
        recorder = recording.current()
        assert recorder is not None

        def stand_in(tensor: Tensor) -> Tensor:
            self._inputs.append(tensor.detach().clone())
            return self._inputs[-1]

        return self._reader.watch(self._function, example, recorder.paused, stand_in)

    def plain(self, batch: Batch) -> Any:
        """The form that it runs."""
        batch = Batch(functools.partial(getattr, batch))  # A `Selection` would not tell which columns are added.
        self.returned = self._function(batch)
        return _opened(batch, self.returned, strict=False)

    def adopt(self, captured: jit.Captured) -> None:
        self._captured, self.reads = captured, captured.reads
        del self.returned

    def inputs(self, function: Callable[[Batch], Any], batch: Batch) -> list[Tensor] | None:
        if not jit.alike(self._function, function) or (found := self._reader.tensors(batch, in_place=False)) is None:
            return None
        fits = all(ours.shape == theirs.shape for ours, (theirs, _) in zip(self._inputs, found, strict=True))
        return [tensor for tensor, _ in found] if fits else None

    def run(self, batch: Batch, inputs: list[Tensor]) -> Any:
        if (recorder := recording.current()) is not None:
            with recorder.paused():
                recorder.note_scratch(self._inputs)
        nested.assign(self._inputs, inputs)
        self._captured.replay()
        return _closed(batch, nested.apply(lambda x: x.clone() if isinstance(x, Tensor) else x, self._captured.result))


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        with torch._C.DisableTorchFunction():  # A recording would look into each of these.
            return _Kind(leaf.dtype, leaf.device, leaf.shape[1:])
    return Batch if isinstance(leaf, Batch) else leaf


def _opened(argument: Batch, result: Any, *, strict: bool = True) -> Any:
    def opened(leaf: Any) -> Any:
        if not isinstance(leaf, Batch):
            return leaf
        added = added_columns(argument, leaf)
        if (columns := own_columns(leaf) if added is None else added) is None and strict:
            raise Untraceable("it makes a batch in another way than by replace")
        return _Columns(nested.apply(opened, columns) or {}, added is not None)

    return nested.apply(opened, result)


def _closed(argument: Batch, result: Any) -> Any:
    """The inverse of `_opened`."""

    def closed(leaf: Any) -> Any:
        if type(leaf) is not _Columns:
            return leaf
        columns = _closed(argument, leaf.added)
        return Batch(**columns) if not leaf.extends else argument.replace(**columns) if columns else argument

    return optree.tree_map(closed, result, is_leaf=lambda each: type(each) is _Columns)
