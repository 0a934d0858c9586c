"""Copying and summing ``[env, ...]`` tensors whose other axes are too short for torch to be quick."""

import warp as wp

from covey.sim.kernels.types import FORWARD_ONLY, row

wp.set_module_options(FORWARD_ONLY)

PARTS = 6  # that `join` takes at once


_LOCATE = "const size_t at = start + (size_t)env * size; char *x = (char*)a.data + at, *y = (char*)b.data + at;"


@wp.func_native(f"{_LOCATE} memcpy(y, x, size);")
def _copy_field(a: wp.array[wp.int64], b: wp.array[wp.int64], env: int, start: wp.int64, size: wp.int64) -> None: ...


@wp.func_native(f"{_LOCATE} char odd = 0; for (int k = 0; k < size; ++k) odd |= x[k] ^ y[k]; return odd != 0;")
def _field_differs(a: wp.array[wp.int64], b: wp.array[wp.int64], env: int, start: wp.int64, size: wp.int64) -> bool: ...


@wp.kernel
def copy_envs(
    first: int, spans: wp.array2d[wp.int64], where: wp.array[wp.bool], a: wp.array[wp.int64], b: wp.array[wp.int64]
) -> None:
    """Copy the envs `where` from storage buffer `a` to `b`. `spans` lists the fields; see `Storage.spans`."""
    env = first + wp.tid()
    if where[env]:
        for k in range(spans.shape[0]):
            _copy_field(a, b, env, spans[k, 0], spans[k, 1])


@wp.kernel
def compare_envs(
    first: int,
    spans: wp.array2d[wp.int64],
    a: wp.array[wp.int64],
    b: wp.array[wp.int64],
    flags: wp.array[int],
    where: wp.array[wp.bool],
) -> None:
    """Sets ``flags[0]`` if storage buffers `a` and `b` differ in those fields, in an env among `where`."""
    env = first + wp.tid()
    if where[env]:
        for k in range(spans.shape[0]):
            if _field_differs(a, b, env, spans[k, 0], spans[k, 1]):
                flags[0] = 1


@wp.func(inline=True)
def _paste(part: wp.array3d[float], env: int, out: wp.array[float], width: int, start: int) -> int:
    """Copy `part` into `out` ``[agent * width]`` at column `start`, and return the next column."""
    count = part.shape[2]
    if count > 0:
        agent = int(0)
        while agent < part.shape[1]:
            _copy_floats(part, env, agent, out, agent * width + start)
            agent += 1
    return start + count


@wp.func_native(
    """
    const float* source = (const float*)((char*)part.data + (size_t)env * part.strides[0] + agent * part.strides[1]);
    float* target = out.data + start;
    int left = part.shape[2];
    if (left == 2) { memcpy(target, source, 8); return; }
    _Pragma("unroll 1") for (; left >= 4; left -= 4, source += 4, target += 4) memcpy(target, source, 16);
    if (left & 2) memcpy(target, source, 8);
    if (left & 1) target[left - 1] = source[left - 1];
    """
)
def _copy_floats(part: wp.array3d[float], env: int, agent: int, out: wp.array[float], start: int) -> None:
    """``out[start:] = part[env, agent]``. A compiler's own vector loop is slow to start for so few values."""


@wp.kernel
def join(
    first: int,
    width: int,
    a: wp.array3d[float],  # [env, agent, feature]; the last axis is contiguous, and may be empty
    b: wp.array3d[float],
    c: wp.array3d[float],
    d: wp.array3d[float],
    e: wp.array3d[float],
    f: wp.array3d[float],
    out: wp.array2d[float],  # [env, agent * width]
) -> None:
    env = first + wp.tid()
    target = row(out, env)
    start = _paste(c, env, target, width, _paste(b, env, target, width, _paste(a, env, target, width, 0)))
    _paste(f, env, target, width, _paste(e, env, target, width, _paste(d, env, target, width, start)))


@wp.func(inline=True)
def _accumulate(total: wp.array[float], k: int, value: float, fresh: bool) -> None:
    total[k] = wp.where(fresh, value, total[k] + value)


@wp.kernel
def add_numbers(first: int, fresh: wp.bool, weight: float, term: wp.array2d[float], out: wp.array2d[float]) -> None:
    """Add `weight` times `term`, ``[env, agent or 1]``, to `out` ``[env, agent]``; or to nothing, if `fresh`."""
    env = first + wp.tid()
    stride = wp.where(term.shape[1] == 1, 0, 1)
    k = int(0)
    while k < out.shape[1]:
        _accumulate(row(out, env), k, weight * row(term, env)[k * stride], fresh)
        k += 1


@wp.kernel
def add_flags(first: int, fresh: wp.bool, weight: float, term: wp.array2d[wp.bool], out: wp.array2d[float]) -> None:
    """`add_numbers`, for a term that is true or false."""
    env = first + wp.tid()
    stride = wp.where(term.shape[1] == 1, 0, 1)
    k = int(0)
    while k < out.shape[1]:
        _accumulate(row(out, env), k, wp.where(row(term, env)[k * stride], weight, 0.0), fresh)
        k += 1
