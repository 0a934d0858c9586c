"""Views, and joining tensors."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.compiler.graph import Untraceable, Value
from covey.compiler.operators.call import Call, operator
from covey.compiler.operators.elementwise import full


@operator("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
def _view(call: Call, x: Value, *given: Any) -> Value:
    shape = list(call.result.shape)
    if call.result.dtype != call.arguments[0].dtype:
        raise Untraceable("it views a tensor as another dtype")
    if x.row is None:
        return Value(x.node, x.index.reshape(shape))
    for axis, length in enumerate(shape):
        if length % call.rows == 0 and math.prod(shape[:axis]) == math.prod(x.shape[: x.row]):
            shape[axis] //= call.rows
            return Value(x.node, x.index.reshape(shape), axis)
    raise Untraceable("it reshapes the axis of rows")


@operator("expand")
def _expand(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    return call.expand(x, call.result.shape)


@operator("permute")
def _permute(call: Call, x: Value, order: Sequence[int]) -> Value:
    return x.permute(order)


@operator("transpose", "t")
def _transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    if order := list(range(len(x.shape))):
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@operator("select")
def _select(call: Call, x: Value, axis: int, place: int) -> Value:
    return x.take(axis, place)


@operator("slice")
def _slice(
    call: Call, x: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    whole = call.result.shape == call.arguments[0].shape
    if whole and axis % len(x.shape) == x.row and (end or 2**62) < 2**62 and end != call.result.shape[axis]:
        raise Untraceable("it picks or reorders rows")
    return x if whole else x.take(axis, slice(start, end, step))


@operator("split", "split_with_sizes", "unsafe_split")
def _split(call: Call, x: Value, _: Any, dim: int = 0) -> list[Value]:
    edges = itertools.accumulate((part.shape[dim] for part in call.result), initial=0)
    return [x.take(dim, slice(start, end)) for start, end in itertools.pairwise(edges)]


@operator("unbind")
def _unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [x.take(dim, place) for place in range(len(call.result))]


@operator("flip")
def _flip(call: Call, x: Value, axes: Sequence[int]) -> Value:
    return functools.reduce(lambda value, axis: value.take(axis, slice(None, None, -1)), axes, x)


@operator("roll")
def _roll(call: Call, x: Value, shifts: Sequence[int], axes: Sequence[int] = ()) -> Value:
    if not axes and x.row is None:
        return Value(x.node, np.roll(x.index, shifts))
    if not axes:
        raise Untraceable("it picks or reorders rows")
    for shift, axis in zip(shifts, axes, strict=True):
        x = x.take(axis, np.roll(np.arange(x.shape[axis]), shift))
    return x


@operator("diagonal")
def _diagonal(call: Call, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    axes = x.short_axis(first), x.short_axis(second)
    row = None if x.row is None else x.row - sum(axis < x.row for axis in axes)
    return Value(x.node, np.diagonal(x.index, offset, *axes), row)


@operator("unfold")
def _unfold(call: Call, x: Value, axis: int, size: int, step: int) -> Value:
    windows = np.lib.stride_tricks.sliding_window_view(x.index, size, x.short_axis(axis))
    return Value(x.node, windows, x.row).take(x.short_axis(axis), slice(None, None, step))


@operator("constant_pad_nd")
def _pad(call: Call, x: Value, sizes: Sequence[int], value: Any = 0) -> Value:
    padded = full(call, value)
    places = np.arange(padded.index.size).reshape(padded.shape)
    for k, (before, after) in enumerate(zip(sizes[::2], sizes[1::2], strict=True)):
        if before or after:  # A negative size cuts.
            axis = x.short_axis(-1 - k)
            x = x.take(axis, slice(max(-before, 0), x.shape[axis] + min(after, 0)))
            places = places.take(max(before, 0) + np.arange(x.shape[axis]), axis)
    rest = np.setdiff1d(np.arange(padded.index.size), places)
    return call.graph.assemble(
        padded.shape, x.row, [(places, x), (rest, Value(padded.node, padded.index.ravel()[rest]))]
    )


@operator("cat")
def _cat(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    parts = [call.value(part) for part in parts if part.shape != (0,)]
    row = next((part.row for part in parts if part.row is not None), None)
    shape, dim = list(call.result.shape), dim % call.result.ndim
    if any(part.row != row for part in parts) or dim == row:
        raise Untraceable("it joins tensors along their rows")
    shape = [n // call.rows if axis == row else n for axis, n in enumerate(shape)]
    edges = list(itertools.accumulate(part.shape[dim] for part in parts))
    places = np.split(np.arange(math.prod(shape)).reshape(shape), edges[:-1], dim)
    return call.graph.assemble(shape, row, list(zip(places, parts, strict=False)))


@operator("stack")
def _stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(call, [part.unsqueeze(dim) for part in parts], dim)


def _overwritten(call: Call, x: Value, part: Value, axis: int, which: Any) -> Value:
    places = np.arange(x.index.size).reshape(x.shape)
    chosen = np.asarray(places[(slice(None),) * x.short_axis(axis) + (which,)])
    return call.graph.assemble(x.shape, x.row, [(places, x), (chosen, call.value(part))])


@operator("slice_backward")
def _slice_backward(call: Call, gradient: Value, _: Any, axis: int, start: int, end: int, step: int) -> Value:
    whole = call.result.shape == call.arguments[0].shape
    return gradient if whole else _overwritten(call, full(call, 0), gradient, axis, slice(start, end, step))


@operator("select_backward")
def _select_backward(call: Call, gradient: Value, _: Any, axis: int, place: int) -> Value:
    return _overwritten(call, full(call, 0), gradient, axis, place)
