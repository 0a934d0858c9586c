"""Queries between the centres of bodies. `pairs` is ``[1, pair]``, and lists (body, other body)."""

import warp as wp

from covey.sim.kernels.types import FORWARD_ONLY, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)


@wp.func
def _offset(pos: wp.array[wp.vec2], pairs: wp.array2d[wp.vec2i], k: int) -> wp.vec2:
    pair = row(pairs, 0)[k]
    return pos[pair[1]] - pos[pair[0]]


@wp.kernel
def offset(first: int, state: State, pairs: wp.array2d[wp.vec2i], out: wp.array2d[wp.vec2]) -> None:
    env = first + wp.tid()
    pos = row(state.pos, env)
    k = int(0)
    while k < pairs.shape[1]:
        row(out, env)[k] = _offset(pos, pairs, k)
        k += 1


@wp.kernel
def distance(first: int, state: State, pairs: wp.array2d[wp.vec2i], out: wp.array2d[float]) -> None:
    env = first + wp.tid()
    pos = row(state.pos, env)
    k = int(0)
    while k < pairs.shape[1]:
        row(out, env)[k] = wp.length(_offset(pos, pairs, k))
        k += 1


@wp.kernel
def progress(first: int, state: State, pairs: wp.array2d[wp.vec2i], out: wp.array2d[float]) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    k = int(0)
    while k < pairs.shape[1]:
        row(out, env)[k] = wp.length(_offset(bodies.prev_pos, pairs, k)) - wp.length(_offset(bodies.pos, pairs, k))
        k += 1


@wp.kernel
def all_within(first: int, state: State, pairs: wp.array2d[wp.vec2i], reach: float, out: wp.array[wp.bool]) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    within = bool(True)
    k = int(0)
    while within and k < pairs.shape[1]:
        within = wp.length(_offset(bodies.pos, pairs, k)) < reach or not bodies.active[row(pairs, 0)[k][0]]
        k += 1
    out[env] = within


@wp.kernel
def nearest(first: int, state: State, one: Team, other: Team, out: wp.array2d[float]) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    i = one.first
    while i < one.last:
        least = float(wp.inf)
        j = other.first
        while j < other.last:
            if j != i and bodies.active[j]:
                square = wp.length_sq(bodies.pos[j] - bodies.pos[i])
                least = wp.where(square < least, square, least)
            j += 1
        row(out, env)[i - one.first] = wp.sqrt(least)
        i += 1
