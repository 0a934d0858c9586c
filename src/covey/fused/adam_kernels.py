"""Gradient clipping and Adam, in two launches. algos/optimizer.py says what its tensors are."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from covey.fused import launching

_BLOCK = tl.constexpr(1024)
_PARTS = tl.constexpr(256)  # The most partial sums of the gradient's squares. They are added in a fixed order.
_INFINITY = tl.constexpr(math.inf)


def step(
    state: Sequence[Tensor],
    gradient: Tensor,
    loss: Tensor,
    lr: Tensor,
    limit: Tensor,
    betas: Sequence[float],
    epsilon: float,
) -> None:
    """The `state` is the weights, their two moments, the count of steps, `latest`, and whether that norm is finite."""
    *_, steps, latest, sound = state
    blocks = math.ceil((size := len(gradient)) / _BLOCK.value)
    parts = min(blocks, _PARTS.value)
    # One program of the second launch writes the scalars, so the others read these copies.
    squares, before = gradient.new_empty(parts), gradient.new_empty(2)
    launching.launch(_squares, (parts,), gradient, steps, latest, squares, before, size, written=[squares, before])
    scalars = squares, before, loss, lr, limit, steps, latest, sound
    constants = {"RATE1": 1 - betas[0], "RATE2": 1 - betas[1], "LOG1": math.log(betas[0]), "LOG2": math.log(betas[1])}
    launching.launch(
        _adam, (blocks,), *state[:3], gradient, *scalars, size, parts, written=state, EPSILON=epsilon, **constants
    )


@triton.jit
def _squares(gradient, steps, latest, squares, before, size):
    part, total = tl.program_id(0), tl.zeros((_BLOCK,), tl.float32)
    for first in range(part * _BLOCK, size, tl.num_programs(0) * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        slope = tl.load(gradient + at, at < size, 0.0)
        total += slope * slope
    tl.store(squares + part, tl.sum(total))
    tl.store(before, tl.load(steps), part == 0)
    tl.store(before + 1, tl.load(latest), part == 0)


@triton.jit
def _one_less_exp(x):
    """Near 0, subtracting would lose most of its digits."""
    return tl.where(x > -0.03, -x * (1 + x / 2 + x * x / 6), 1 - tl.exp(x))


@triton.jit
def _adam(
    weights, means, mean_squares, gradient, squares, before, loss, lr, limit, steps, latest, sound, size, parts,
    RATE1: tl.constexpr, RATE2: tl.constexpr, LOG1: tl.constexpr, LOG2: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    count, last_norm, part = tl.load(before) + 1, tl.load(before + 1), tl.arange(0, _PARTS)
    was_sound = last_norm < _INFINITY
    norm = tl.where(was_sound, tl.sqrt_rn(tl.sum(tl.load(squares + part, part < parts, 0.0))), last_norm)
    is_sound, is_first = norm < _INFINITY, tl.program_id(0) == 0
    tl.store(steps, count, is_first)
    tl.store(latest, norm, is_first)
    tl.store(latest + 1, tl.load(loss), tl.where(was_sound, is_first, False))
    tl.store(sound, is_sound, is_first)

    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    exists, moves, most = at < size, at < tl.where(is_sound, size, 0), tl.load(limit)
    slope = tl.load(gradient + at, moves, 0.0) * tl.where(norm > most, most, 1.0) / tl.where(norm > most, norm, 1.0)
    mean, square = tl.load(means + at, exists, 0.0), tl.load(mean_squares + at, exists, 0.0)
    mean += RATE1 * (slope - mean)
    square += RATE2 * (slope * slope - square)
    tl.store(means + at, mean, exists)
    tl.store(mean_squares + at, square, exists)
    move = (
        tl.load(lr) / _one_less_exp(count * LOG1) * mean / (tl.sqrt_rn(square / _one_less_exp(count * LOG2)) + EPSILON)
    )
    tl.store(weights + at, tl.load(weights + at, exists, 0.0) - move, moves)
