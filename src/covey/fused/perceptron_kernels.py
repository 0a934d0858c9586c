"""The kernels of a `Perceptron`. A program takes tiles of one member's rows through all its layers.

A tensor comes as a pair: its address, and its strides along three axes of members and then its rows. `WIDTHS` has the
size of the input and of each layer, and `PADDED` the powers of two that hold them. What pads them is zero throughout.
With `HOLD`, a program keeps its weights in shared memory. Otherwise it reads each layer's again as it needs them.

Triton 3.6 can pass neither a tuple's string to a function unless it is wrapped, nor its numbers to `tl.zeros`.
"""

import triton
import triton.language as tl


@triton.jit
def _activated(z, ACTIVATION: tl.constexpr):
    """A NaN stays one."""
    if ACTIVATION == "relu":
        z = tl.where(z < 0, 0.0, z)
    elif ACTIVATION == "tanh":
        decay = tl.exp(-2 * tl.abs(z))
        z = tl.where(z < 0, decay - 1, 1 - decay) / (1 + decay)
    elif ACTIVATION == "elu":
        z = tl.where(z > 0, z, tl.exp(-tl.abs(z)) - 1)
    elif ACTIVATION == "silu":
        z = z * tl.sigmoid(z)
    return z


@triton.jit
def _before_activation(gradient, z, h, ACTIVATION: tl.constexpr):
    """The gradient of `z`, from that of `h`, which is `z` activated."""
    if ACTIVATION == "relu":
        gradient = tl.where(h <= 0, 0.0, gradient)
    elif ACTIVATION == "tanh":
        gradient = gradient * (1 - h * h)
    elif ACTIVATION == "elu":
        gradient = tl.where(h > 0, gradient, gradient * (h + 1))
    elif ACTIVATION == "silu":
        gate = tl.sigmoid(z)
        gradient = gradient * (gate + h * (1 - gate))
    return gradient


@triton.jit
def _member(middle, inner):
    """This program's place along each axis of members, from the sizes of the last two."""
    place = tl.program_id(1).to(tl.int64)
    return place // (middle * inner), place // inner % middle, place % inner


@triton.jit
def _own(tensor, member):
    return tensor[0] + member[0] * tensor[1][0] + member[1] * tensor[1][1] + member[2] * tensor[1][2]


@triton.jit
def _tile(tensor, member, row, live, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """The addresses of those rows, and which of them exist."""
    unit = tl.arange(0, PADDED)[None, :]
    return _own(tensor, member) + row[:, None] * tensor[1][3] + unit, live[:, None] & (unit < WIDTH)


@triton.jit
def _load(tensor, member, row, live, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    at, exists = _tile(tensor, member, row, live, WIDTH, PADDED)
    return tl.load(at, exists, 0.0)


@triton.jit
def _store(values, tensor, member, row, live, WIDTH: tl.constexpr):
    at, exists = _tile(tensor, member, row, live, WIDTH, values.shape[1])
    tl.store(at, values, exists)


@triton.jit
def _matrix(first, K: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, BY_INPUT: tl.constexpr):
    """The addresses of layer `K`'s weights as ``[input, output]``, and which of them exist."""
    i, o = tl.arange(0, PADDED[K])[:, None], tl.arange(0, PADDED[K + 1])[None, :]
    at = i * WIDTHS[K + 1] + o if BY_INPUT else i + o * WIDTHS[K]
    return first + at, (i < WIDTHS[K]) & (o < WIDTHS[K + 1])


@triton.jit
def _vector(first, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    return first + tl.arange(0, PADDED), tl.arange(0, PADDED) < WIDTH


@triton.jit
def _weight(weights, member, K: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, BY_INPUT: tl.constexpr):
    at, exists = _matrix(_own(weights[K], member), K, WIDTHS, PADDED, BY_INPUT)
    return tl.load(at, exists, 0.0)


@triton.jit
def _layers(
    x, offset, weights, held, biases, member, row, live, repeat,
    LAYERS: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, ACTIVATIONS: tl.constexpr, BY_INPUT: tl.constexpr,
    OFFSET: tl.constexpr, HOLD: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For those rows: each layer's units before their activation; and the input, and those units after it."""
    zs, hs = (), (_load(x, member, row, live, WIDTHS[0], PADDED[0]),)
    for k in tl.static_range(LAYERS):
        weight = held[k] if HOLD else _weight(weights, member, k, WIDTHS, PADDED, BY_INPUT)
        at, exists = _vector(_own(biases[k], member), WIDTHS[k + 1], PADDED[k + 1])
        z = tl.dot(hs[k], weight, input_precision=PRECISION) + tl.load(at, exists, 0.0)[None, :]
        if OFFSET and k == 0:
            z += _load(offset, member, row // repeat, live, WIDTHS[1], PADDED[1])
        zs, hs = zs + (z,), hs + (_activated(z, tl.constexpr(ACTIVATIONS[k])),)
    return zs, hs


@triton.jit(do_not_specialize=["rows"])
def perceptron_forward(
    x, offset, weights, biases, y, middle, inner, rows, repeat,
    LAYERS: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, ACTIVATIONS: tl.constexpr, BY_INPUT: tl.constexpr,
    OFFSET: tl.constexpr, HOLD: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    member, held = _member(middle, inner), ()
    for k in tl.static_range(LAYERS):  # Unless they are to be held, they are never used, and so never read.
        held = held + (_weight(weights, member, k, WIDTHS, PADDED, BY_INPUT),)
    for first in tl.range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE, disable_licm=not HOLD):
        row = first + tl.arange(0, TILE).to(tl.int64)
        live = row < rows
        _zs, hs = _layers(
            x, offset, weights, held, biases, member, row, live, repeat,
            LAYERS, WIDTHS, PADDED, ACTIVATIONS, BY_INPUT, OFFSET, HOLD, PRECISION,
        )  # fmt: skip
        _store(hs[LAYERS], y, member, row, live, WIDTHS[LAYERS])


@triton.jit(do_not_specialize=["rows"])
def perceptron_backward(
    x, offset, weights, biases, d_y, d_x, d_offset, d_weights, d_biases, middle, inner, rows, repeat,
    LAYERS: tl.constexpr, WIDTHS: tl.constexpr, PADDED: tl.constexpr, ACTIVATIONS: tl.constexpr, BY_INPUT: tl.constexpr,
    OFFSET: tl.constexpr, HOLD: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, D_X: tl.constexpr,
):  # fmt: skip
    """It works out the forward pass again, so that no activation goes to memory.

    The rows of `d_weights` and `d_biases` are the programs, each of which has its own sums.
    """
    member, held, matrix_sums, vector_sums = _member(middle, inner), (), (), ()
    for k in tl.static_range(LAYERS):
        held = held + (_weight(weights, member, k, WIDTHS, PADDED, BY_INPUT),)
        matrix_sums = matrix_sums + (tl.full((PADDED[k], PADDED[k + 1]), 0.0, tl.float32),)
        vector_sums = vector_sums + (tl.full((PADDED[k + 1],), 0.0, tl.float32),)
    for first in tl.range(tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE, disable_licm=not HOLD):
        row = first + tl.arange(0, TILE).to(tl.int64)
        live = row < rows
        zs, hs = _layers(
            x, offset, weights, held, biases, member, row, live, repeat,
            LAYERS, WIDTHS, PADDED, ACTIVATIONS, BY_INPUT, OFFSET, HOLD, PRECISION,
        )  # fmt: skip
        g, matrices, vectors = _load(d_y, member, row, live, WIDTHS[LAYERS], PADDED[LAYERS]), (), ()
        for k in tl.static_range(LAYERS - 1, -1, -1):
            g = _before_activation(g, zs[k], hs[k + 1], tl.constexpr(ACTIVATIONS[k]))
            matrices = (tl.dot(tl.trans(hs[k]), g, matrix_sums[k], input_precision=PRECISION),) + matrices
            vectors = (vector_sums[k] + tl.sum(g, 0),) + vectors
            if OFFSET and k == 0:
                _store(g, d_offset, member, row, live, WIDTHS[1])
            if D_X or k > 0:
                matrix = held[k] if HOLD else _weight(weights, member, k, WIDTHS, PADDED, BY_INPUT)
                g = tl.dot(g, tl.trans(matrix), input_precision=PRECISION)
        if D_X:
            _store(g, d_x, member, row, live, WIDTHS[0])
        matrix_sums, vector_sums = matrices, vectors
    program = tl.program_id(0).to(tl.int64)
    for k in tl.static_range(LAYERS):
        at, exists = _matrix(_own(d_weights[k], member) + program * d_weights[k][1][3], k, WIDTHS, PADDED, BY_INPUT)
        tl.store(at, matrix_sums[k], exists)
        at, exists = _vector(_own(d_biases[k], member) + program * d_biases[k][1][3], WIDTHS[k + 1], PADDED[k + 1])
        tl.store(at, vector_sums[k], exists)
