"""Matrix products and table lookups: which node each becomes depends on where its rows lie."""

import torch

from covey.compiler.graph import Graph, Untraceable, Value, affine
from covey.compiler.native import vector_lanes

_TRANSPOSING_COST = 6  # of one vector, in multiply-adds
_THINNEST = 2  # A product over no more terms than this is quicker as elementwise code, which fuses with what follows.


def batched(graph: Graph, a: Value, b: Value) -> Value:
    """``[batch, m, k] @ [batch, k, n]``"""
    if a.dtype == torch.float32 and a.index.size and b.index.size:
        if a.row == 2 and b.row == 1:
            return outer(graph, a.permute([0, 2, 1]), b)
        if a.row is None and b.row == 2:
            return batched(graph, b.permute([0, 2, 1]), a.permute([0, 2, 1])).permute([0, 2, 1])
        if a.row == 1 and b.row is None and a.shape[2] > _THINNEST:
            return dense(graph, a, b)
        if a.row == 0 and not b.node.varying and affine(b.index) and (b.index == b.index[:1]).all():
            flat = Value(a.node, a.index.reshape(1, -1, a.shape[2]), 1)  # Each row is multiplied by the same matrix.
            product = dense(graph, flat, Value(b.node, b.index[:1]))
            return Value(product.node, product.index.reshape(*a.shape[:2], -1), 0)
    return graph.reduce("sum", graph.map("mul", a.dtype, a.unsqueeze(3), b.unsqueeze(1)), [2])


def lookup(graph: Graph, table: Value, index: Value) -> Value:
    """``table[index]``, for a table ``[entry, width]``."""
    if table.row is not None or table.dtype != torch.float32 or index.row is None:
        raise Untraceable("it has an embedding that is not a table of float32 with an index for each row")
    inputs = [_strided(graph, table), graph.copy(index)]
    return graph.add("lookup", table.dtype, (*index.shape, table.shape[1]), inputs, index.row)


def scatter_rows(graph: Graph, gradient: Value, index: Value, length: int) -> Value:
    """The gradient of `lookup`, for a table of that `length`."""
    inputs = [graph.copy(gradient), graph.copy(index)]
    return graph.add("scatter_rows", gradient.dtype, (length, gradient.shape[-1]), inputs, None)


def dense(graph: Graph, x: Value, weights: Value) -> Value:
    """A layer: each row's ``[batch, m, ..., k]``, times a ``[batch, k, n]`` that all share. `k` may be two axes."""
    shape = (*x.shape[: 2 - len(weights.shape)], weights.shape[-1])
    return graph.add("dense", x.dtype, shape, [_strided(graph, x), _strided(graph, weights)], 1)


def outer(graph: Graph, a: Value, b: Value) -> Value:
    """A weight's gradient ``[batch, p, q]``, from ``[batch, m, ..., p]`` and ``[batch, m, ..., q]`` of all rows.

    The rows have to leave the lanes for that, so one side is transposed, and padded to whole vectors.
    """
    lanes = vector_lanes()
    p, q = a.shape[-1], b.shape[-1]
    if (q + _TRANSPOSING_COST) * -(-p // lanes) < (p + _TRANSPOSING_COST) * -(-q // lanes):
        return outer(graph, b, a).permute([0, 2, 1])
    padded = (len(a.index), p, -(-q // lanes) * lanes)
    return graph.add("outer", a.dtype, padded, [_strided(graph, a), _strided(graph, b)], None).take(2, slice(q))


def _strided(graph: Graph, value: Value) -> Value:
    """In a form that runtime.h can walk with strides."""
    fits = affine(value.index) is not None and value.node.varying == (value.row is not None)
    return value if fits else graph.copy(value)
