"""A GRU or an LSTM over whole sequences, as one launch forwards and one backwards. compiler/sequences.h is its twin.

Tensors are ``[run, time * sequence, agent, ...]``, and weights ``[run, member, gate * unit, ...]``, with one member or
one for each agent, and any number of axes for the runs. A program takes a few of one member's sequences through
all of time.
"""

import math
from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from covey.fused import launching

_SEQUENCES = tl.constexpr(16)  # for each program: the fewest that a product takes
_DEPTH = 32  # Products are summed in slices this deep, which keeps their operands in registers.


def forward(given: Sequence[Tensor], time: int, clears_after: bool, for_gradients: bool) -> list[Tensor]:
    """Each row's new state, the state that it began with, and if it is `for_gradients`, ``[..., 4 * unit]`` for those.

    It is `given` the input's part of the gates, the first state, the weight, the bias, `acting` and `clears`.
    """
    inputs, start, weight, *_ = given
    sizes = [start.shape[-1], start.shape[-1], 4 * weight.shape[-1]][: 2 + for_gradients]
    results = [inputs.new_empty(*inputs.shape[:-1], size) for size in sizes]
    _launch(_forward, [*given, *results, *[None] * (not for_gradients)], results, start, weight, time, clears_after)
    return results


def backward(
    given: Sequence[Tensor], previous: Tensor, saved: Tensor, changes: Tensor, time: int, clears_after: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """From the states' gradients: those of the gates' parts from the input and the state, and the first state's."""
    inputs, start, weight, _, acting, clears = given
    of_inputs, of_start = inputs.new_empty(inputs.shape), start.new_empty(start.shape)
    of_hidden = inputs.new_empty(inputs.shape) if start.shape[-1] == weight.shape[-1] else of_inputs
    results = of_inputs, of_hidden, of_start
    tensors = [changes, previous, saved, weight, acting, clears, *results]
    _launch(_backward, tensors, results, start, weight, time, clears_after)
    return results


def _launch(
    kernel: Any, tensors: Any, written: Sequence[Tensor], start: Tensor, weight: Tensor, time: int, clears_after: bool
) -> None:
    runs, (members, gates, units), count = weight.shape[:-3].numel(), weight.shape[-3:], start.shape[-3:-1].numel()
    width = max(16, 1 << (units - 1).bit_length())
    launching.launch(
        kernel,
        (runs * members * math.ceil(count / members / _SEQUENCES.value),),
        *(None if each is None else each.contiguous() for each in tensors),
        time,
        count,
        members,
        written=written,
        UNITS=units,
        WIDTH=width,
        DEPTH=min(width, _DEPTH),
        IS_LSTM=gates == 4 * units,
        CLEARS_AFTER=clears_after,
        PRECISION=launching.precision(weight.device),
        num_warps=8 if width > 64 else 4,
        num_stages=1,
    )


@triton.jit
def _share(count, members):
    """This program's run, its member among those of all runs, and ``[sequence, 1]`` places among one time's `count`."""
    blocks = (count // members + _SEQUENCES - 1) // _SEQUENCES
    member, block = tl.program_id(0).to(tl.int64) // blocks, tl.program_id(0) % blocks
    return (
        member // members,
        member,
        (block * _SEQUENCES + tl.arange(0, _SEQUENCES))[:, None] * members + member % members,
    )


@triton.jit
def _begins(clears, row, exists, t, count, CLEARS_AFTER: tl.constexpr):
    """Whether the state is cleared before that row, which is at time `t`."""
    return tl.load(clears + row - CLEARS_AFTER * count, exists & (t + tl.zeros_like(row) >= CLEARS_AFTER), False)


@triton.jit
def _tanh(x):
    return 2 / (1 + tl.exp(-2 * x)) - 1


@triton.jit
def _forward(
    inputs, start, weight, bias, acting, clears, states, previous, saved, time, count, members,
    UNITS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    IS_LSTM: tl.constexpr, CLEARS_AFTER: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = (1 + IS_LSTM) * UNITS
    GATES: tl.constexpr = (3 + IS_LSTM) * UNITS
    run, member, place = _share(count, members)
    unit, exists = tl.arange(0, WIDTH)[None, :], place < count
    is_unit = unit < UNITS
    real, zero = exists & is_unit, tl.zeros((_SEQUENCES, WIDTH), tl.float32)
    weight, bias = weight + (member * GATES + unit) * UNITS, bias + member * GATES + unit
    start += (run * count + place) * SIZE + unit
    output, cell = tl.load(start, real, 0.0), tl.load(start + UNITS, real, 0.0) if IS_LSTM else zero
    for t in range(time):
        row = (run * time + t) * count + place
        begins = _begins(clears, row, exists, t, count, CLEARS_AFTER)
        acts, at = tl.load(acting + row, exists, False), row * SIZE + unit
        output = tl.where(begins, 0.0, output)
        tl.store(previous + at, output, real)
        given = inputs + row * GATES + unit
        first = tl.load(given, real, 0.0) + tl.load(bias, is_unit, 0.0)
        second = tl.load(given + UNITS, real, 0.0) + tl.load(bias + UNITS, is_unit, 0.0)
        third_given, third = tl.load(given + 2 * UNITS, real, 0.0), zero + tl.load(bias + 2 * UNITS, is_unit, 0.0)
        fourth = tl.load(given + 3 * UNITS, real, 0.0) + tl.load(bias + 3 * UNITS, is_unit, 0.0) if IS_LSTM else zero
        tl.debug_barrier()  # Each thread reads what the others have just stored.
        for top in range(0, UNITS, DEPTH):
            k = top + tl.arange(0, DEPTH)
            old = tl.load(previous + row * SIZE + k[None, :], exists & (k < UNITS)[None, :], 0.0)
            part, within = weight + k[:, None], is_unit & (k < UNITS)[:, None]
            first = tl.dot(old, tl.load(part, within, 0.0), first, PRECISION)
            second = tl.dot(old, tl.load(part + UNITS * UNITS, within, 0.0), second, PRECISION)
            third = tl.dot(old, tl.load(part + 2 * UNITS * UNITS, within, 0.0), third, PRECISION)
            if IS_LSTM:
                fourth = tl.dot(old, tl.load(part + 3 * UNITS * UNITS, within, 0.0), fourth, PRECISION)
        first, keep = 1 / (1 + tl.exp(-first)), 1 / (1 + tl.exp(-second))
        if IS_LSTM:  # The first gate writes, and the fourth shows.
            fresh, fourth = _tanh(third_given + third), 1 / (1 + tl.exp(-fourth))
            cell = tl.where(begins, 0.0, cell)
            new_cell = keep * cell + first * fresh
            tl.store(previous + at + UNITS, cell, real)
            tl.store(states + at + UNITS, new_cell, real)
            new, cell = fourth * _tanh(new_cell), tl.where(acts, new_cell, cell)
        else:  # The first gate resets.
            fresh, fourth = _tanh(third_given + first * third), third
            new = fresh + keep * (output - fresh)
        tl.store(states + at, new, real)
        output = tl.where(acts, new, output)
        if saved is not None:
            kept = saved + row * (4 * UNITS) + unit
            tl.store(kept, first, real)
            tl.store(kept + UNITS, keep, real)
            tl.store(kept + 2 * UNITS, fresh, real)
            tl.store(kept + 3 * UNITS, fourth, real)


@triton.jit
def _backward(
    changes, previous, saved, weight, acting, clears, of_inputs, of_hidden, of_start, time, count, members,
    UNITS: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    IS_LSTM: tl.constexpr, CLEARS_AFTER: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = (1 + IS_LSTM) * UNITS
    GATES: tl.constexpr = (3 + IS_LSTM) * UNITS
    run, member, place = _share(count, members)
    unit, exists = tl.arange(0, WIDTH)[None, :], place < count
    is_unit = unit < UNITS
    real, weight = exists & is_unit, weight + member * GATES * UNITS + unit
    # The gradients of what is carried to the next time.
    of_output, of_cell = tl.zeros((_SEQUENCES, WIDTH), tl.float32), tl.zeros((_SEQUENCES, WIDTH), tl.float32)
    for back in range(time):
        t = time - 1 - back
        row = (run * time + t) * count + place
        begins = _begins(clears, row, exists, t, count, CLEARS_AFTER)
        acts, at, gate = tl.load(acting + row, exists, False), row * SIZE + unit, row * GATES + unit
        kept = saved + row * (4 * UNITS) + unit
        first, keep = tl.load(kept, real, 0.0), tl.load(kept + UNITS, real, 0.0)
        fresh, fourth = tl.load(kept + 2 * UNITS, real, 0.0), tl.load(kept + 3 * UNITS, real, 0.0)
        change = tl.load(changes + at, real, 0.0) + tl.where(acts, of_output, 0.0)
        of_output, old = tl.where(acts, 0.0, of_output), tl.load(previous + at + IS_LSTM * UNITS, real, 0.0)
        if IS_LSTM:
            shown = _tanh(keep * old + first * fresh)
            cell_change = tl.load(changes + at + UNITS, real, 0.0) + tl.where(acts, of_cell, 0.0)
            cell_change += change * fourth * (1 - shown * shown)
            of_first, of_keep, of_third = (
                cell_change * fresh,
                cell_change * old,
                cell_change * first * (1 - fresh * fresh),
            )
            of_cell = tl.where(begins, 0.0, cell_change * keep + tl.where(acts, 0.0, of_cell))
            tl.store(of_inputs + gate + 3 * UNITS, change * shown * fourth * (1 - fourth), real)
        else:
            of_third = change * (1 - keep) * (1 - fresh * fresh)
            of_first, of_keep = of_third * fourth, change * (old - fresh)
            of_output += change * keep
        of_first, of_keep = of_first * first * (1 - first), of_keep * keep * (1 - keep)
        tl.store(of_inputs + gate, of_first, real)
        tl.store(of_inputs + gate + UNITS, of_keep, real)
        tl.store(of_inputs + gate + 2 * UNITS, of_third, real)
        if not IS_LSTM:  # An LSTM's `of_hidden` is its `of_inputs`.
            tl.store(of_hidden + gate, of_first, real)
            tl.store(of_hidden + gate + UNITS, of_keep, real)
            tl.store(of_hidden + gate + 2 * UNITS, of_third * first, real)
        tl.debug_barrier()
        for top in range(0, UNITS, DEPTH):
            k = top + tl.arange(0, DEPTH)
            for offset in tl.static_range(0, GATES, UNITS):
                slopes = tl.load(of_hidden + row * GATES + offset + k[None, :], exists & (k < UNITS)[None, :], 0.0)
                part = tl.load(weight + (offset + k[:, None]) * UNITS, is_unit & (k < UNITS)[:, None], 0.0)
                of_output = tl.dot(slopes, part, of_output, PRECISION)
        of_output = tl.where(begins, 0.0, of_output)
    of_start += (run * count + place) * SIZE + unit
    tl.store(of_start, of_output, real)
    if IS_LSTM:
        tl.store(of_start + UNITS, of_cell, real)
