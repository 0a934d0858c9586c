"""Indexing by tensors. Along a short axis, comparing with every place is quicker than moving single lanes."""

from collections.abc import Sequence
from typing import Any

import torch

from covey.compiler import products
from covey.compiler.graph import Untraceable, Value
from covey.compiler.operators.call import Call, operator
from covey.compiler.operators.elementwise import add
from covey.compiler.operators.reductions import as_number


def _one_hot(call: Call, x: Value, dim: int, index: Value) -> Value:
    """``[..., index's dim, x's dim, ...]``"""
    if any(a != b for axis, (a, b) in enumerate(zip(x.shape, index.shape, strict=True)) if axis != dim):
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


@operator("index_put")
def _index_put(call: Call, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool = False) -> Value:
    """Only as in ``x[mask] = number``."""
    mask, *others = indices
    if mask is None or mask.dtype != torch.bool or others or source.shape or accumulate:
        raise Untraceable("it assigns to places that a tensor picks")
    while len(mask.shape) < len(x.shape):
        mask = mask.unsqueeze(-1)
    return call.where(mask, source, x)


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
