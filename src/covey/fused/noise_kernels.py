"""The kernel of `noise`."""

import math

import triton
import triton.language as tl

_TURN = tl.constexpr(2 * math.pi)
_UNIT24, _UNIT32 = tl.constexpr(2.0**-24), tl.constexpr(2.0**-32)


@triton.jit(do_not_specialize=["size", "start", "width"])
def draw(keys, counters, out, size, start, width, KIND: tl.constexpr, COUNTERS: tl.constexpr, BLOCK: tl.constexpr):
    """Each program moves a counter of its own on, so none waits for another."""
    member = tl.program_id(1).to(tl.int64)
    counter = counters + member * COUNTERS + tl.program_id(0)
    key, count = tl.load(keys + member), tl.load(counter)
    for first in range(tl.program_id(0) * BLOCK, size, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK).to(tl.int64)
        counts = count + 0 * at
        a, b, _c, _d = tl.philox(
            key, at.to(tl.uint32), (at >> 32).to(tl.uint32), counts.to(tl.uint32), (counts >> 32).to(tl.uint32)
        )
        if KIND == "integer":
            value = (((a.to(tl.uint64) << 32) | b.to(tl.uint64)) % width.to(tl.uint64)).to(tl.int64)
        else:
            value = (a >> 8).to(tl.float32) * _UNIT24
            if KIND == "normal":  # By Box and Muller.
                square = -2 * tl.log((b.to(tl.float32) + 1) * _UNIT32)
                value = tl.sqrt(tl.maximum(square, 0.0)) * tl.cos(value * _TURN)
            value *= width
        tl.store(out + member * size + at, start + value, at < size)
    tl.debug_barrier()  # All its threads have read the counter.
    tl.store(counter, count + 1)
