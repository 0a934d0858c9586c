"""Convolutions, as matrix products over windows of the image that are not copied.

With the channels last, each line of a window lies together. So a product can walk it by two strides.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from covey.compiler import products
from covey.compiler.graph import Graph, Untraceable, Value
from covey.compiler.operators.call import Call, operator

_MOST_NUMBERS = 20_000  # in a row's input to one layer. Beyond this, a kernel gains little, and is slow to trace.


class _Windows(NamedTuple):
    """Flat places in the padded image, which is ``[batch, y, x, channel]`` of that `shape`."""

    shape: tuple[int, ...]
    image: np.ndarray
    """Of the image without its padding."""
    taps: np.ndarray
    """``[batch, output y, output x, window y, window x, channel]``"""

    def lines(self, graph: Graph, x: Value) -> Value:
        """``[window y, batch, output y, output x, window x * channel]``, of the image `x`."""
        x = _planar(x).permute([0, 2, 3, 1])
        padded = graph.stored(x) if x.shape == self.shape else _placed(graph, self.shape, self.image, x)
        taps = np.moveaxis(self.taps, 3, 0)
        return Value(padded.node, padded.index.ravel()[taps.reshape(*taps.shape[:4], -1)], 1)


def _planar(x: Value) -> Value:
    """What has one axis in space gets another."""
    return x.unsqueeze(2) if len(x.shape) == 3 else x


def _placed(graph: Graph, shape: Sequence[int], places: np.ndarray, value: Value, rest: Value | None = None) -> Value:
    """`value` at those flat `places`, and elsewhere the `rest`, or zeros."""
    zero = graph.constant(0.0, value.dtype)
    rest = rest or Value(zero.node, np.broadcast_to(zero.index, shape), 0)
    return graph.assemble(shape, 0, [(np.arange(rest.index.size).reshape(shape), rest), (places, value)])


def _windows(
    x: Value,
    weight: Value,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Any,
    groups: int,
) -> _Windows:
    if x.row != 0 or weight.node.varying:
        raise Untraceable("it has a convolution whose images do not lead with the rows, or whose weights have rows")
    if transposed or groups > 1 or len(x.shape) > 4 or x.dtype != torch.float32:
        raise Untraceable("it has a convolution that is transposed, grouped, in three dimensions or not of float32")
    if x.index.size > _MOST_NUMBERS:
        raise Untraceable("its images are too large to gain from it")
    batch, channels, *sides = _planar(x).shape
    stride, padding, dilation = (
        [neutral, *each] if len(x.shape) == 3 else [each[0], each[-1]]
        for each, neutral in ((stride, 1), (padding, 0), (dilation, 1))
    )
    shape = (batch, *(side + 2 * margin for side, margin in zip(sides, padding, strict=True)), channels)
    places = np.arange(np.prod(shape)).reshape(shape)
    spans = [(size - 1) * gap + 1 for size, gap in zip(_planar(weight).shape[2:], dilation, strict=True)]
    taps = np.lib.stride_tricks.sliding_window_view(places, spans, (1, 2))
    taps = np.moveaxis(taps[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]], 3, -1)
    return _Windows(shape, places[:, padding[0] :, padding[1] :][:, : sides[0], : sides[1]], taps)


def _channels_first(value: Value, like: Value) -> Value:
    value = value.permute([0, 3, 1, 2])
    return value.take(2, 0) if len(like.shape) == 3 else value


@operator("convolution")
def _convolution(call: Call, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    graph, kernel = call.graph, _planar(weight).index.transpose(2, 3, 1, 0)
    by_line = Value(weight.node, kernel.reshape(1, len(kernel), -1, kernel.shape[-1]))
    windows = _windows(x, weight, *options).lines(graph, x).permute([1, 2, 3, 0, 4])
    total = products.dense(graph, windows.unsqueeze(0), by_line).take(0, 0)
    return _channels_first(total if bias is None else call.map("add", total, bias), x)


@operator("convolution_backward")
def _convolution_backward(call: Call, gradient: Value, x: Value, weight: Value, _: Any, *options: Any) -> list[Value]:
    """Of the image, the weight and the bias. What nothing needs is never computed."""
    graph, windows, kernel = call.graph, _windows(x, weight, *options[:-1]), _planar(weight).index.transpose(0, 2, 3, 1)
    add, lines = functools.partial(graph.map, "add", x.dtype), windows.lines(graph, x)
    gradient = graph.stored(_planar(gradient).permute([0, 2, 3, 1]))
    each = Value(gradient.node, np.broadcast_to(gradient.index, (len(lines.index), *gradient.shape)), 1)
    sums = products.outer(graph, lines, each)
    of_weight = sums.index.reshape(*kernel.shape[1:], -1).transpose(3, 2, 0, 1).reshape(weight.shape)

    of_taps = products.dense(graph, gradient.unsqueeze(0), Value(weight.node, kernel.reshape(1, len(kernel), -1)))
    total = None
    for y, column in np.ndindex(*kernel.shape[1:3]):  # Windows overlap, but no two have one pixel at the same tap.
        places = windows.taps[:, :, :, y, column]
        part = Value(of_taps.node, of_taps.index.reshape(windows.taps.shape)[:, :, :, y, column], 0)
        part = part if total is None else add(part, Value(total.node, total.index.ravel()[places], 0))
        total = _placed(graph, windows.shape, places, part, total)
    assert total is not None
    of_image = _channels_first(Value(total.node, total.index.ravel()[windows.image], 0), x)
    return [of_image, Value(sums.node, of_weight), graph.reduce("sum", gradient, [0, 1, 2])]
