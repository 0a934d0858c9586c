"""A linear recurrence over time, in one launch. A thread takes one number through all of time."""

import math

import triton
import triton.language as tl
from torch import Tensor

from covey.fused import launching

_BLOCK = tl.constexpr(128)
_AHEAD = tl.constexpr(8)  # times that are on their way from memory


def running_sums(start: Tensor, values: Tensor, keeps: Tensor, reverse: bool) -> Tensor:
    """As in data/sequences.py, of contiguous tensors that need no broadcasting."""
    sums, count = values.new_empty(len(values) + 1, *start.shape), start.numel()
    grid = (math.ceil(count / _BLOCK.value),)
    launching.launch(
        _running_sums, grid, start, values, keeps, sums, len(values), count, written=[sums], REVERSE=reverse
    )
    return sums


@triton.jit
def _running_sums(start, values, keeps, sums, time, count, REVERSE: tl.constexpr):
    place = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    exists, stride = place < count, tl.cast(count, tl.int64)
    total = tl.load(start + place, exists, 0.0)
    tl.store(sums + REVERSE * time * stride + place, total, exists)
    for step in tl.range(time, num_stages=_AHEAD):
        at = (time - 1 - step if REVERSE else step) * stride + place
        total = tl.load(values + at, exists, 0.0) + tl.load(keeps + at, exists, 0.0) * total
        tl.store(sums + (1 - REVERSE) * stride + at, total, exists)
