"""Copying and comparing some envs' state."""

import warp as wp

from covey.sim.kernels.types import FORWARD_ONLY

wp.set_module_options(FORWARD_ONLY)

_LOCATE = "const size_t at = start + (size_t)env * size; char *x = (char*)a.data + at, *y = (char*)b.data + at;"


@wp.func_native(f"{_LOCATE} memcpy(y, x, size);")
def _copy_field(a: wp.array[wp.int64], b: wp.array[wp.int64], env: int, start: wp.int64, size: wp.int64) -> None: ...


@wp.func_native(f"{_LOCATE} char odd = 0; for (int k = 0; k < size; ++k) odd |= x[k] ^ y[k]; return odd != 0;")
def _field_differs(a: wp.array[wp.int64], b: wp.array[wp.int64], env: int, start: wp.int64, size: wp.int64) -> bool: ...


@wp.kernel
def copy_envs(
    first: int, spans: wp.array2d[wp.int64], where: wp.array[wp.bool], a: wp.array[wp.int64], b: wp.array[wp.int64]
) -> None:
    """Copy the envs `where` from storage buffer `a` to `b`. `spans` lists the fields; see `WorldState.spans`."""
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
