"""Indexing by tensors, and sorting. An index costs the same however long its axis is."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from covey.compiler import products
from covey.compiler.graph import Candidates, Ordering, Placing, Untraceable, Value, affine, broadcast
from covey.compiler.operators.call import Call, operator
from covey.compiler.operators.elementwise import add, full
from covey.compiler.operators.reductions import as_number

_COMBINED = {  # by torch's name: the function for numbers, and that for flags
    **dict.fromkeys(("add", "sum"), ("add", "bit_or")),
    **dict.fromkeys(("multiply", "prod"), ("mul", "bit_and")),
    "amax": ("maximum", "bit_or"),
    "amin": ("minimum", "bit_and"),
}
_ALWAYS_STABLE = 16  # Torch sorts up to this many by insertion.


class _Chosen(NamedTuple):
    """Elements of a tensor, as its indices choose them."""

    starts: Value
    """Those that indices of 0 would choose."""
    steps: Value
    """How much further on each lies."""
    candidates: Candidates


def _strided(call: Call, x: Value) -> Value:
    """In a form whose axes all lead forwards through its node's memory."""
    found = affine(x.index)
    if found is not None and min(found.strides, default=0) >= 0:
        return x
    return replace(call.graph.copy(Value(x.node, x.index)), row=x.row)


def _in_order(x: Value) -> Value:
    """With the places that its elements would have in a copy."""
    return replace(x, index=np.arange(x.index.size).reshape(x.shape))


def _steps(call: Call, x: Value, indices: Mapping[int, Value]) -> tuple[Value, Candidates]:
    """One index for those of several axes of `x`, which has strides."""
    whole, layout = functools.partial(call.map, dtype=torch.int64), affine(x.index)
    assert layout is not None
    if not x.index.size:
        raise Untraceable("it indexes an empty axis")
    step = math.gcd(*(layout.strides[axis] for axis in indices)) or 1
    weights = {axis: layout.strides[axis] // step for axis in indices}
    terms = [
        index if weights[axis] == 1 else whole("mul", index, call.size(weights[axis]))
        for axis, index in indices.items()
    ]
    length = 1 + sum((x.shape[axis] - 1) * weight for axis, weight in weights.items())
    return functools.reduce(functools.partial(whole, "add"), terms), Candidates(length, step)


def _along(call: Call, x: Value, dim: int, index: Value) -> _Chosen:
    """As `gather` and `scatter` choose."""
    dim = x.short_axis(dim)
    same_rows = index.row == x.row and (x.row is None or index.shape[x.row] == x.shape[x.row])
    if len(index.shape) != len(x.shape) or not (same_rows or (x.row is None and index.row == dim)):
        raise Untraceable("it picks or reorders rows")
    corner = x.index[tuple(slice(1 if axis == dim else n) for axis, n in enumerate(index.shape))]
    steps, candidates = _steps(call, x, {dim: index})
    starts, steps = broadcast(Value(x.node, corner), steps)
    return _Chosen(starts, steps, candidates)


def _indexed(call: Call, x: Value, indices: Sequence[Value | None]) -> _Chosen:
    """As ``x[indices]`` chooses."""
    whole = functools.partial(call.map, dtype=torch.int64)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype == torch.bool for index in given.values()):
        raise Untraceable("it makes a tensor whose shape depends on values")
    for axis, index in given.items():
        if axis == x.row and index.node.op == "row_number" and x.shape[axis] == 1:
            given[axis] = call.graph.table(np.zeros(index.shape, int), index.row)
            continue
        length = x.shape[x.short_axis(axis)]
        given[axis] = call.where(whole("lt", index, 0), whole("add", index, call.size(length)), index, torch.int64)
        call.require_within(given[axis], length)
    steps, candidates = _steps(call, x, given)
    rest = [axis for axis in range(x.index.ndim) if axis not in given]
    corner = np.asarray(x.index[tuple(0 if axis in given else slice(None) for axis in range(x.index.ndim))])
    starts = Value(x.node, corner, rest.index(x.row) if x.row in rest else None)
    first = min(given) if max(given) - min(given) < len(given) else 0  # As in numpy: axes that are apart come first.
    for _ in steps.shape:
        starts = starts.unsqueeze(first)
    for _ in rest[first:]:
        steps = steps.unsqueeze(-1)
    starts, steps = broadcast(starts, steps)
    return _Chosen(starts, steps, candidates)


def _picked(call: Call, x: Value, chosen: _Chosen) -> Value:
    starts, index, candidates = chosen
    reach = Value(x.node, np.arange(x.index.min(), x.index.max() + 1))
    return call.graph.add("pick", x.dtype, index.shape, [starts, index, reach], index.row, candidates)


def _placed(call: Call, x: Value, chosen: _Chosen, source: Any, reduce: str | None) -> Value:
    """`chosen` is of `x` in order. The writes are made one after another, so of two to one place, the last stays."""
    index, source = broadcast(chosen.steps, call.value(source))
    if (index.row is None) != (x.row is None) or index.shape != chosen.steps.shape:
        raise Untraceable("it writes rows to a tensor that has none")
    if reduce is not None and reduce not in _COMBINED:
        raise Untraceable(f"it scatters with {reduce}")
    combine = reduce and _COMBINED[reduce][x.dtype == torch.bool]
    starts = affine(chosen.starts.index)
    assert starts is not None
    data = Placing(starts, chosen.candidates, combine, call.result.dtype)
    return call.graph.add("place", x.dtype, x.shape, [x, index, source], x.row, data)


def _taken(call: Call, x: Value, dim: int, index: Value) -> Value:
    return _picked(call, x := _strided(call, x), _along(call, x, dim, index))


@operator("gather")
def _gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    call.require_within(index, x.shape[x.short_axis(dim)])
    return _taken(call, x, dim, index)


@operator("scatter")
def _scatter(call: Call, x: Value, dim: int, index: Value, source: Any, *, reduce: str | None = None) -> Value:
    if isinstance(source, Value):
        if source.row != index.row or (index.row is not None and source.shape[index.row] != index.shape[index.row]):
            raise Untraceable("it picks or reorders rows")
        source = replace(source, index=source.index[tuple(map(slice, index.shape))])
    call.require_within(index, x.shape[x.short_axis(dim)])
    return _placed(call, x, _along(call, _in_order(x), dim, index), source, reduce)


operator("scatter_add")(functools.partial(_scatter, reduce="add"))


@operator("scatter_reduce")
def _scatter_reduce(
    call: Call, x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    if not include_self:
        x = _scatter(call, x, dim, index, {"sum": 0, "prod": 1}.get(reduce, source))
    return _scatter(call, x, dim, index, source, reduce=reduce)


@operator("index", "_unsafe_index")
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    return _picked(call, x := _strided(call, x), _indexed(call, x, indices))


@operator("index_select")
def _index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    call.require_within(index, x.shape[x.short_axis(dim)])
    return _index(call, x, [*[None] * x.short_axis(dim), index if index.shape else index.unsqueeze(0)])


@operator("index_put", "_unsafe_index_put")
def _index_put(call: Call, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool = False) -> Value:
    mask, *others = indices
    if (
        mask is not None
        and mask.dtype == torch.bool
        and not (others or accumulate)
        and len(source.shape) <= len(x.shape) - len(mask.shape)
    ):
        while len(mask.shape) < len(x.shape):
            mask = mask.unsqueeze(-1)
        return call.where(mask, source, x)
    chosen = _indexed(call, _in_order(x), indices)
    if accumulate and x.row is None and chosen.steps.row is not None and x.dtype == torch.float32:
        return add(call, x, _summed_over_rows(call, x, chosen, source))
    return _placed(call, x, chosen, source, "add" if accumulate else None)


def _summed_over_rows(call: Call, table: Value, chosen: _Chosen, source: Value) -> Value:
    """What all rows add to a table that they share, as in the gradient of ``weights[index]``."""
    graph, (starts, index, candidates) = call.graph, chosen
    steps = graph.map("mul", torch.int64, index, call.size(candidates.step))
    places, source = broadcast(graph.map("add", torch.int64, steps, graph.table(starts.index)), source)
    sums = products.scatter_rows(graph, source.unsqueeze(-1), places, table.index.size)
    return Value(sums.node, sums.index.reshape(table.shape))


@operator("unfold_backward")
def _unfold_backward(call: Call, gradient: Value, _: Any, dim: int, size: int, step: int) -> Value:
    zeros = full(call, 0)
    dim = zeros.short_axis(dim)
    places = call.graph.table(step * np.arange(gradient.shape[dim])[:, None] + np.arange(size))
    return _index_put(call, zeros, [*[None] * dim, places], gradient.move(-1, dim + 1), accumulate=True)


def _order(call: Call, x: Value, dim: int, ordering: Ordering) -> Value:
    """The places of the first few along `dim`, as floats if `x` has those. NaN is the greatest."""
    keys = call.value(x, as_number(x)).move(x.short_axis(dim), -1)
    *runs, count = keys.shape
    if not (size := math.prod(runs) * ordering.wanted):
        raise Untraceable("it sorts an empty tensor")
    node = call.graph.add("sort", keys.dtype, (size + 3 * count,), [keys], None, ordering).node
    return Value(node, np.arange(size).reshape(*runs, -1), keys.row).move(-1, dim)


def _ordered(call: Call, x: Value, dim: int, ordering: Ordering) -> list[Value]:
    """The values and their places. To break ties as torch does is slow, and only the places show it."""
    quickest = ordering if ordering.ties == "UNSORTED_TOP" else ordering._replace(ties="STABLE")
    values = _taken(call, x, dim, _order(call, x, dim, quickest))
    return [values, call.graph.cast(_order(call, x, dim, ordering), torch.int64)]


@operator("sort")
def _sort(call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    count = x.shape[x.short_axis(dim)]
    ties = "STABLE" if stable or count <= _ALWAYS_STABLE else "QUICKSORT"
    return _ordered(call, x, dim, Ordering(count, descending, ties))


@operator("topk")
def _topk(call: Call, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    return _ordered(call, x, dim, Ordering(k, largest, "TOP" if sorted else "UNSORTED_TOP"))


def _triangle(upper: bool, call: Call, x: Value, diagonal: int = 0) -> Value:
    kept = np.tri(x.shape[x.short_axis(-2)], x.shape[x.short_axis(-1)], k=diagonal - upper, dtype=bool) ^ upper
    return call.where(call.graph.table(kept), x, 0)


operator("tril")(functools.partial(_triangle, False))
operator("triu")(functools.partial(_triangle, True))


@operator("embedding")
def _embedding(
    call: Call, table: Value, index: Value, padding: int = -1, scaled: bool = False, sparse: bool = False
) -> Value:
    call.require_within(index, table.shape[0])
    return products.lookup(call.graph, table, index)


@operator("embedding_dense_backward")
def _embedding_backward(call: Call, gradient: Value, index: Value, length: int, padding: int, scaled: bool) -> Value:
    if padding >= 0 or scaled:
        raise Untraceable("it has an embedding with a padding index or scaled gradients")
    return products.scatter_rows(call.graph, gradient, index, length)
