"""Indexing by tensors. Along a short axis, comparing with every place is quicker than moving single lanes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from covey.compiler import products
from covey.compiler.graph import Untraceable, Value
from covey.compiler.operators.call import Call, operator
from covey.compiler.operators.elementwise import add
from covey.compiler.operators.reductions import as_number

_MOST_ASSIGNED = 64  # places in each row


def _one_hot(call: Call, x: Value, dim: int, index: Value) -> Value:
    """``[..., index's dim, x's dim, ...]``"""
    if x.shape[:dim] + x.shape[dim + 1 :] != index.shape[:dim] + index.shape[dim + 1 :] or not index.shape:
        raise Untraceable("it indexes a tensor with one that is smaller along another axis")
    call.require_within(index, x.shape[dim])
    index = index.unsqueeze(index.short_axis(dim) + 1)
    return call.map("eq", index, call.count(x.shape[dim], dim + 1, index), dtype=torch.float32)


@operator("gather")
def _gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    dim = x.short_axis(dim)
    picked = call.where(_one_hot(call, x, dim, index), x.unsqueeze(dim), 0, as_number(x))
    return call.value(call.graph.reduce("sum", picked, [dim + 1]))


@operator("scatter_add")
def _scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    dim = x.short_axis(dim)
    if source.shape != index.shape:
        raise Untraceable("it scatters only part of a tensor")
    placed = call.where(_one_hot(call, x, dim, index), source.unsqueeze(dim + 1), 0)
    return add(call, x, call.graph.reduce("sum", placed, [dim]))


@operator("scatter")
def _scatter(call: Call, x: Value, dim: int, index: Value, source: Any) -> Value:
    dim = x.short_axis(dim)
    hot = _one_hot(call, x, dim, index)
    for k in range(index.shape[dim]):
        filling = source.take(dim, slice(k, k + 1)) if isinstance(source, Value) else source
        x = call.where(hot.take(dim, k), filling, x)
    return x


def _places(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    """Where each element of ``x[indices]`` lies in its flattened row."""
    graph, whole = call.graph, functools.partial(call.map, dtype=torch.int64)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype == torch.bool for index in given.values()):
        raise Untraceable("it makes a tensor whose shape depends on values")
    if not all(x.shape[axis] for axis in given):
        raise Untraceable("it indexes an empty axis")
    terms = []
    for axis, index in given.items():
        if axis == x.row and index.node.op == "row_number" and x.shape[axis] == 1:
            terms.append(graph.table(np.zeros(index.shape, int), index.row))
            continue
        length = x.shape[x.short_axis(axis)]
        index = call.where(whole("lt", index, 0), whole("add", index, length), index, torch.int64)
        call.require_within(index, length)
        terms.append(whole("mul", index, math.prod(x.shape[axis + 1 :])))
    offset = functools.reduce(functools.partial(whole, "add"), terms)
    rest = [axis for axis in range(x.index.ndim) if axis not in given]
    corner = np.arange(x.index.size).reshape(x.shape)[
        tuple(0 if a in given else slice(None) for a in range(x.index.ndim))
    ]
    start = graph.table(np.asarray(corner), rest.index(x.row) if x.row in rest else None)
    first = min(given) if max(given) - min(given) < len(given) else 0  # As in numpy: axes that are apart come first.
    for _ in offset.shape:
        start = start.unsqueeze(first)
    for _ in rest[first:]:
        offset = offset.unsqueeze(-1)
    return whole("add", start, offset)


@operator("index")
def _index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    places, source = _places(call, x, indices), call.graph.stored(Value(x.node, x.index))
    return call.graph.add("pick", x.dtype, places.shape, [source, places], places.row)


@operator("index_select")
def _index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    call.require_within(index, x.shape[x.short_axis(dim)])
    return _index(call, x, [*[None] * x.short_axis(dim), index if index.shape else index.unsqueeze(0)])


@operator("index_put")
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
    places = _places(call, x, indices)
    if places.index.size > _MOST_ASSIGNED or (places.row is None) != (x.row is None):
        raise Untraceable("it assigns to many places that a tensor picks")
    sources = call.where(call.map("ge", places, 0, dtype=torch.int64), source, 0)  # This broadcasts it.
    everywhere = call.graph.table(np.arange(x.index.size).reshape(x.shape))
    for k in range(places.index.size):
        place, new = (Value(v.node, np.full([1] * x.index.ndim, v.index.flat[k]), x.row) for v in (places, sources))
        x = call.where(
            call.map("eq", everywhere, place, dtype=torch.int64), add(call, x, new) if accumulate else new, x
        )
    return x


@operator("sort")
def _sort(call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Value]:
    """An element's rank is how many come before it. Equals keep their order, and NaN is the greatest."""
    graph, dim, logic = call.graph, x.short_axis(dim), functools.partial(call.map, dtype=torch.bool)
    keys, length = call.value(x, as_number(x)), x.shape[dim]
    compare = functools.partial(call.map, dtype=keys.dtype)
    mine, other = keys.unsqueeze(dim + 1), keys.unsqueeze(dim)

    def less(a: Value, b: Value) -> Value:
        return logic("bit_or", compare("lt", a, b), logic("bit_and", compare("eq", a, a), compare("ne", b, b)))

    ahead, behind = (less(mine, other), less(other, mine)) if descending else (less(other, mine), less(mine, other))
    earlier = call.lower_triangle(dim, x, -1)
    before = call.where(earlier, logic("bit_not", behind), ahead, torch.float32)
    rank = graph.reduce("sum", before, [dim + 1]).unsqueeze(dim)
    there = call.map("eq", rank, call.count(length, dim, rank), dtype=torch.float32)
    sources = keys.unsqueeze(dim), call.value(call.count(length, dim + 1, rank), torch.float32)
    values, order = (graph.reduce("sum", call.where(there, each, 0, each.dtype), [dim + 1]) for each in sources)
    return [call.value(values), graph.cast(order, torch.int64)]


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
