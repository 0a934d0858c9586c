"""The kernels of `terms`. Each gives values; or if it is given their `gradient`, those of its inputs."""

import math

import triton
import triton.language as tl

_HALF_LOG_2PI, _LOG_2 = tl.constexpr(0.5 * math.log(2 * math.pi)), tl.constexpr(math.log(2))


@triton.jit
def _log_density(normal, mean, log_std, SQUASHED: tl.constexpr):
    scale = tl.exp(-log_std)
    z = (normal - mean) * scale
    value, by_mean = -0.5 * z * z - (log_std + _HALF_LOG_2PI), z * scale
    by_normal = -by_mean
    if SQUASHED:
        decay = tl.exp(-2 * tl.abs(normal))
        value -= 2 * (_LOG_2 - tl.abs(normal) - tl.log(1 + decay))
        by_normal += 2 * tl.where(normal < 0, decay - 1, 1 - decay) / (1 + decay)
    return value, by_normal, by_mean, z * z - 1


@triton.jit
def _clipped_surrogate(log_ratio, advantage, clip):
    """As in torch, a tie splits the gradient evenly, and a NaN passes."""
    ratio = tl.exp(log_ratio)
    clipped = tl.where(ratio < 1 - clip, 1 - clip, tl.where(ratio > 1 + clip, 1 + clip, ratio))
    free, bounded = ratio * advantage, clipped * advantage
    share = tl.where(free > bounded, 0.0, tl.where(free == bounded, 0.5, 1.0))
    by_log_ratio = -tl.where(clipped == ratio, 1.0, share) * advantage * ratio
    return -tl.where(free > bounded, bounded, free), by_log_ratio, -(share * ratio + (1 - share) * clipped)


@triton.jit(do_not_specialize=["size"])
def elementwise(
    a, b, c, gradient, out_a, out_b, out_c, size, setting,
    FORMULA: tl.constexpr, PERIOD_B: tl.constexpr, PERIOD_C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Values go to `out_a`. An input with a period is that short, and repeats. What is not needed is None."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < size
    first, second = tl.load(a + at, live, 0.0), tl.load(b + (at % PERIOD_B if PERIOD_B else at), live, 0.0)
    if FORMULA == "clipped_surrogate":
        if c is not None:
            setting = tl.load(c)
        value, by_a, by_b = _clipped_surrogate(first, second, setting)
    else:
        third = tl.load(c + (at % PERIOD_C if PERIOD_C else at), live, 0.0)
        value, by_a, by_b, by_c = _log_density(first, second, third, FORMULA == "squashed_log_density")
    if gradient is None:
        tl.store(out_a + at, value, live)
    else:
        g = tl.load(gradient + at, live, 0.0)
        if out_a is not None:
            tl.store(out_a + at, g * by_a, live)
        if out_b is not None:
            tl.store(out_b + at, g * by_b, live)
        if out_c is not None:
            tl.store(out_c + at, g * by_c, live)


@triton.jit(do_not_specialize=["rows"])
def categorical(
    logits, mask, chosen, gradient, out, rows, stride, N: tl.constexpr, PADDED: tl.constexpr, TILE: tl.constexpr
):
    """For each row: the log-probability of what is `chosen`, or if that is None, the entropy."""
    row, choice = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, PADDED)[None, :]
    live = row < rows
    exists, at = live[:, None] & (choice < N), row[:, None] * N + choice
    legal = tl.broadcast_to(choice < N, (TILE, PADDED))
    if mask is not None:
        legal = tl.load(mask + at, exists, 0) != 0
        legal = legal | ((choice == 0) & (tl.max(legal.to(tl.int32), 1)[:, None] == 0))
    scores = tl.where(legal, tl.load(logits + row[:, None] * stride + choice, exists, 0.0), float("-inf"))
    scores -= tl.max(scores, 1)[:, None]
    log_p = scores - tl.log(tl.sum(tl.exp(scores), 1))[:, None]
    p = tl.exp(log_p)
    if chosen is None:
        finite = tl.where(legal, log_p, 0.0)
        value = -tl.sum(p * finite, 1)
        slope = -p * (finite + value[:, None])
    else:
        index = tl.load(chosen + row, live, 0)
        is_chosen = choice == index[:, None]
        value = tl.where((index >= 0) & (index < N), tl.sum(tl.where(is_chosen, log_p, 0.0), 1), float("nan"))
        slope = tl.where(is_chosen, 1.0, 0.0) - p
    if gradient is None:
        tl.store(out + row, value, live)
    else:
        tl.store(out + at, tl.where(legal, tl.load(gradient + row, live, 0.0)[:, None] * slope, 0.0), exists)
