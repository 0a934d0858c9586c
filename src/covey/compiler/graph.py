"""The graph: what happens to one row, in a few kinds of node.

A tensor has at most one long axis, whose length is a multiple of the number of rows. The graph leaves that factor out,
so ``[rows * 4, 64]`` is ``[4, 64]`` here. A view is only an array of indices into a node, so it costs nothing.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

DTYPES = (torch.bool, torch.int64, torch.float32, torch.float64)
"""In which it computes. `NARROW` integers are held as int64."""
NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)

SUMS_OVER_ROWS = ("row_sum", "outer", "scatter_rows", "spill")
"""The operators that take a value from each row, and give one for all. A "spill" keeps them all in a buffer."""


class Untraceable(Exception):
    """This function cannot be compiled. The message completes "it is not compiled, because ..."."""


class Routine(NamedTuple):
    """Code that another front end has written with lanes.h, for one tile of rows."""

    body: str
    """Of a function whose parameters p0, p1 and so on are the addresses of its arrays."""
    changes: tuple[bool, ...]
    """For each array."""
    work: int
    """About how many vector operations it takes."""


class Destination(NamedTuple):
    """Where an output goes: into rows of `width` numbers, from the `first` on."""

    buffer: int
    dtype: torch.dtype
    width: int
    first: int = 0


class Candidates(NamedTuple):
    """The elements among which an index chooses: `length` of them, `step` apart."""

    length: int
    step: int


class Placing(NamedTuple):
    """How a "place" node writes to a copy of its first input."""

    starts: "Affine"
    """Where indices of 0 would write."""
    candidates: Candidates
    combine: str | None
    """The function of the old number and the new one, unless that just replaces it."""
    dtype: torch.dtype
    """Torch's, which may be `NARROW`."""


class Ordering(NamedTuple):
    """Which places a "sort" node gives, for each run of keys. Its last elements are room to work in."""

    wanted: int
    descending: bool
    ties: str
    """One of sorting.h's `Ties`."""


@dataclass(eq=False)
class Node:
    op: str
    dtype: torch.dtype
    size: int
    """How many elements it has; if it is `varying`, for each row."""
    inputs: "Sequence[Value]" = ()
    varying: bool = False
    """Whether each row has its own."""
    data: Any = None
    """What else the operator needs. For "input" and "tensor", the place of the buffer and its dtype."""
    passes: int = 0
    """How many passes over the rows must be over before it can be computed."""
    constant: bool = False
    """Whether it is the same at every call."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, as elements of a node."""

    node: Node
    index: np.ndarray
    row: int | None = None
    """Which axis has lost its factor of rows. The rows are the outermost part of that axis."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.index.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def is_whole(self) -> bool:
        """Whether it has all of its node's elements, in order."""
        return np.array_equal(self.index.ravel(), np.arange(self.node.size))

    def permute(self, order: Sequence[int]) -> "Value":
        order = [axis % len(order) for axis in order]
        return Value(self.node, self.index.transpose(order), None if self.row is None else order.index(self.row))

    def move(self, axis: int, to: int) -> "Value":
        order = list(range(self.index.ndim))
        order.insert(to % len(order), order.pop(axis))
        return self.permute(order)

    def unsqueeze(self, axis: int) -> "Value":
        axis %= self.index.ndim + 1
        row = self.row if self.row is None else self.row + (axis <= self.row)
        return Value(self.node, np.expand_dims(self.index, axis), row)

    def take(self, axis: int, which: Any) -> "Value":
        """`which` is a slice or an array of places, or one place, which drops the axis."""
        axis = self.short_axis(axis)
        index = np.asarray(self.index[(slice(None),) * axis + (which,)])
        after = self.row is not None and self.row > axis
        return Value(self.node, index, self.row + index.ndim - self.index.ndim if after and self.row else self.row)

    def short_axis(self, axis: int) -> int:
        if not self.shape:
            raise Untraceable("it works along an axis of a tensor that has none")
        if (axis := axis % self.index.ndim) == self.row:
            raise Untraceable("it picks or reorders rows")
        return axis


@dataclass
class Graph:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    nodes: list[Node] = field(default_factory=list)
    """Each comes after its inputs."""
    buffers: list[Tensor | None] = field(default_factory=list)
    """The tensors that it reads where they lie, such as weights; and None for each input and output."""
    spills: dict[int, tuple[int, torch.dtype]] = field(default_factory=dict)
    """The buffers that a call needs only while it runs, with each one's width for a row."""
    _known: dict[Any, Value] = field(default_factory=dict)

    def add(
        self,
        op: str,
        dtype: torch.dtype,
        shape: Sequence[int],
        inputs: Sequence[Value],
        row: int | None,
        data: Any = None,
    ) -> Value:
        """A node and all its elements. The same is never computed twice."""
        if dtype not in DTYPES:
            raise Untraceable(f"it computes in {dtype}")
        key = (op, dtype, tuple(shape), repr(data), *((v.node, v.shape, v.index.tobytes()) for v in inputs))
        if key not in self._known:
            summed = op in SUMS_OVER_ROWS
            varying = not summed and (op in ("input", "spread", "call") or any(v.node.varying for v in inputs))
            passes = max((v.node.passes for v in inputs), default=0) + summed
            self.nodes.append(node := Node(op, dtype, math.prod(shape), inputs, varying, data, passes))
            node.constant = bool(inputs) and not varying and all(v.node.constant for v in inputs)
            self._known[key] = Value(node, np.arange(node.size).reshape(shape))
        return replace(self._known[key], row=row)

    def input(self, example: Tensor) -> Value:
        """For contiguous tensors ``[row, ...]`` like `example`."""
        self.buffers.append(None)
        data = len(self.buffers) - 1, example.dtype
        return self.add("input", self._computed_as(example), (1, *example.shape[1:]), (), 0, data)

    def tensor(self, tensor: Tensor) -> Value:
        """It is read anew at each call."""
        self.buffers.append(tensor)
        whole = self.add("tensor", self._computed_as(tensor), (), (), None, (len(self.buffers) - 1, tensor.dtype))
        return Value(whole.node, strided(tensor.shape, tensor.stride()))

    def constant(self, number: Any, dtype: torch.dtype) -> Value:
        """It is data, not source, so that other hyperparameters find the same kernel in the cache."""
        if (key := ("constant", repr(number), dtype)) not in self._known:
            self._known[key] = self._fixed(number, dtype)
        return self._known[key]

    def table(self, numbers: np.ndarray, row: int | None = None) -> Value:
        """Constants, the same in each row."""
        if (key := ("table", numbers.dtype, numbers.shape, numbers.tobytes())) not in self._known:
            self._known[key] = self._fixed(numbers.copy())
        return replace(self._known[key], row=row)

    def output(self, value: Value, dtype: torch.dtype) -> int:
        """The place of the buffer of that `dtype` that will receive `value`."""
        self.buffers.append(None)
        self.update(value, Destination(len(self.buffers) - 1, dtype, value.index.size))
        return len(self.buffers) - 1

    def update(self, value: Value, destination: Destination) -> None:
        """It may be part of an input, since all inputs are read first."""
        value = self.copy(value) if value.node.op == "tensor" else self.stored(value)
        self.add("output", value.dtype, value.shape, [value], value.row, destination)

    def flag(self, raised: Value, place: int) -> None:
        """Set the call's flag at `place` if any of `raised` is true. The first stops it, before any later output."""
        spread = raised if raised.node.varying else self.add("spread", raised.dtype, raised.shape, [raised], None)
        self.add("flag", torch.bool, (), [self.cast(spread, torch.bool)], None, place)

    def call(self, routine: Routine, arrays: Sequence[Value]) -> list[Value]:
        """The arrays afterwards. Those that it changes are parts of one node."""
        pairs = list(zip(arrays, routine.changes, strict=True))
        inputs = [array if changes else self.stored(array) for array, changes in pairs]
        *starts, size = word_offsets(inputs, routine)
        whole = self.add("call", torch.float32, (size,), inputs, None, routine)
        return [
            self.add("part", array.dtype, array.shape, [whole], array.row, start) if changes else array
            for (array, changes), start in zip(pairs, starts, strict=True)
        ]

    def across_rows(
        self, routine: str, columns: Sequence[Value], weights: Sequence[Value], shapes: Sequence[Sequence[int]]
    ) -> list[Value]:
        """Call a function of the headers between two passes, when all rows of the `columns` are known.

        It gets the call, and the addresses of those, of the `weights`, and of its float32 results ``[row, *shape]``.
        """
        spilled, buffers = zip(*map(self._spilled, columns), strict=True)
        results = [self._spill_buffer(math.prod(shape), torch.float32) for shape in shapes]
        data = routine, [(buffer, self.spills[buffer][1]) for buffer in buffers], results
        done = self.add("across", torch.float32, (), [*spilled, *map(self.stored, weights)], None, data)
        return [
            self.add("input", torch.float32, (1, *shape), [done], 0, (buffer, torch.float32))
            for buffer, shape in zip(results, shapes, strict=True)
        ]

    def stored(self, value: Value) -> Value:
        """As `copy` gives it, if it does not lie so already."""
        in_order = (np.diff(value.index.ravel()) == 1).all()
        return value if in_order and (value.node.varying or value.row is None) else self.copy(value)

    def copy(self, value: Value) -> Value:
        """In memory of its own, in order; and for each row if it has an axis of rows."""
        return self.add("copy" if value.row is None else "spread", value.dtype, value.shape, [value], value.row)

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if (node := value.node).op == "input" and (node.data[1], dtype) == (torch.uint8, torch.float32):
            # An image is converted as it is read, which takes a third of the space.
            if (key := ("floats", node)) not in self._known:
                self.nodes.insert(self.nodes.index(node), floats := replace(node, dtype=dtype))
                self._known[key] = Value(floats, value.index)
            return replace(value, node=self._known[key].node)
        return value if value.dtype == dtype else self.add("cast", dtype, value.shape, [value], value.row)

    def narrow(self, value: Value, dtype: torch.dtype) -> Value:
        """Wrapped around, as integers of that `dtype` are."""
        if value.node.op == "place" and value.node.data.dtype == dtype:
            return value
        return self.add("narrow", value.dtype, value.shape, [value], value.row, dtype)

    def map(self, op: str, dtype: torch.dtype, *values: Value) -> Value:
        """An elementwise operator, with broadcasting."""
        inputs = broadcast(*values)
        return self.add(op, dtype, inputs[0].shape, inputs, inputs[0].row)

    def put_back(self, where: Value, old: Value, new: Value) -> Value:
        """`new`, but `old` in the rows of the flags ``[1, 1]``. If indices made the change, only theirs are touched."""
        writes, earlier = [], new
        while earlier.node is not old.node and earlier.node.op == "place" and earlier.is_whole:
            writes.append(earlier.node)
            earlier = earlier.node.inputs[0]
        few = 8 * sum(node.inputs[1].index.size for node in writes) < new.index.size
        if not (few and earlier.node is old.node and earlier.is_whole and old.is_whole):
            return self.map("where", old.dtype, where, old, new)
        for node in writes:
            index, placing = Value(node.inputs[1].node, node.inputs[1].index), node.data._replace(combine=None)
            starts = placing.starts.offset + strided(index.shape, placing.starts.strides)
            before, after = (
                self.add("pick", x.dtype, index.shape, [Value(x.node, starts), index, x], None, placing.candidates)
                for x in (old, new)
            )
            kept = self.map("where", old.dtype, Value(where.node, where.index.reshape(())), before, after)
            new = self.add("place", new.dtype, new.shape, [new, index, kept], new.row, placing)
        return new

    def reduce(self, op: str, value: Value, axes: Sequence[int], keep: bool = False) -> Value:
        """`op` is "sum", "amax" or "amin". Only a sum may run over the rows."""
        axes = sorted({axis % len(value.shape) for axis in axes}) if value.shape else []
        kept = [axis for axis in range(len(value.shape)) if axis not in axes]
        shape, over_rows = [value.shape[axis] for axis in kept], value.row in axes
        if over_rows and (op != "sum" or value.dtype != torch.float32):
            raise Untraceable("it combines all rows in another way than by a sum of floats, as any() or max() do")
        row = None if value.row is None or over_rows else kept.index(value.row)
        result = Value(value.node, value.index.transpose([*kept, *axes]))
        if math.prod(value.shape[axis] for axis in axes) == 1:
            result = Value(value.node, result.index.reshape(shape), row)
        else:
            result = self.add(op, value.dtype, shape, [result], row, len(axes))
        if over_rows:
            result = self.add("row_sum", value.dtype, shape, [result], None)
        for axis in axes if keep else ():
            result = result.unsqueeze(axis)
        return result

    def assemble(self, shape: Sequence[int], row: int | None, pieces: Sequence[tuple[np.ndarray, Value]]) -> Value:
        """Each piece is the flat places to fill, and what fills them. Later ones overwrite earlier ones."""
        pieces = [(places, value) for places, value in pieces if places.size]
        if len(pieces) == 1 and np.array_equal(pieces[0][0].ravel(), np.arange(math.prod(shape))):
            return Value(pieces[0][1].node, pieces[0][1].index.reshape(shape), row)
        places = tuple(affine(places) or tuple(places.ravel().tolist()) for places, _ in pieces)
        dtype = pieces[0][1].dtype if pieces else torch.float32
        return self.add("assemble", dtype, shape, [value for _, value in pieces], row, places)

    def _spilled(self, column: Value) -> tuple[Value, int]:
        """What has put all its rows in a buffer, and that buffer."""
        if column.row != 0 or column.shape[0] != 1 or column.dtype not in (torch.float32, torch.bool):
            raise Untraceable("it runs a recurrence over something else than rows of float32")
        node = (column := self.stored(column)).node
        if node.op == "input" and node.inputs and column.is_whole:
            return node.inputs[0], node.data[0]
        if (key := ("spill", node, column.index.tobytes())) not in self._known:
            to = Destination(self._spill_buffer(column.index.size, column.dtype), column.dtype, column.index.size)
            self._known[key] = self.add("spill", torch.float32, (), [column], None, to)
        return self._known[key], self._known[key].node.data.buffer

    def _spill_buffer(self, width: int, dtype: torch.dtype) -> int:
        self.spills[len(self.buffers)] = width, dtype
        self.buffers.append(None)
        return len(self.buffers) - 1

    def _fixed(self, numbers: Any, dtype: torch.dtype | None = None) -> Value:
        value = self.tensor(torch.tensor(numbers, dtype=dtype, device=self.device))
        value.node.constant = True
        return value

    def _computed_as(self, tensor: Tensor) -> torch.dtype:
        readable = tensor.dtype in DTYPES + NARROW and tensor.layout == torch.strided
        if not readable or tensor.device.type != self.device.type:
            raise Untraceable(f"it reads a tensor of {tensor.dtype} on {tensor.device}")
        return held_as(tensor.dtype)


def broadcast(*values: Value) -> list[Value]:
    """All with one shape, and one axis of rows."""
    shape = np.broadcast_shapes(*(value.shape for value in values))
    rows = {value.row + len(shape) - len(value.shape) for value in values if value.row is not None}
    if len(rows) > 1:
        raise Untraceable("it combines each row with every other")
    return [Value(value.node, np.broadcast_to(value.index, shape), min(rows, default=None)) for value in values]


def held_as(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype in NARROW else dtype


def element_bytes(dtype: torch.dtype) -> int:
    """In one lane."""
    return max(dtype.itemsize, 4)


def word_offsets(arrays: Sequence[Value], routine: Routine) -> list[int]:
    """Where in a call's node each array starts, and where the last ends, in words of 4 bytes. All are even."""
    sizes = (
        a.index.size * element_bytes(a.dtype) * changes for a, changes in zip(arrays, routine.changes, strict=True)
    )
    return list(itertools.accumulate((-(-size // 8) * 2 for size in sizes), initial=0))


@dataclass(frozen=True)
class Affine:
    offset: int
    strides: tuple[int, ...]


def affine(index: np.ndarray) -> Affine | None:
    """The offset and strides that give `index`, if any do."""
    if not index.size:
        return Affine(0, (0,) * index.ndim)
    offset = int(index.flat[0])
    strides = tuple(int(index.take(1, axis).flat[0]) - offset if n > 1 else 0 for axis, n in enumerate(index.shape))
    return Affine(offset, strides) if np.array_equal(offset + strided(index.shape, strides), index) else None


def strided(shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    steps: Sequence[np.ndarray] = np.indices(tuple(shape), sparse=True)
    return np.asarray(sum(step * stride for step, stride in zip(steps, strides, strict=True)), int)
