"""Queries between the surfaces of bodies."""

import warp as wp

from covey.sim.kernels import geometry, pieces
from covey.sim.kernels.geometry import SKIN, TIE, ordered, outline_of
from covey.sim.kernels.grid import Grid, candidate, first_after, grid_of, is_crowd, largest, no_grid, search
from covey.sim.kernels.types import DISC, FORWARD_ONLY, LINE, EnvBodies, State, Team, bodies_of, fill, row

wp.set_module_options(FORWARD_ONLY)


@wp.kernel
def clearance(first: int, state: State, pairs: wp.array2d[wp.vec2i], kinds: wp.vec2i, out: wp.array2d[float]) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    for k in range(pairs.shape[1]):
        pair = pairs[0, k]
        a, b = ordered(outline_of(bodies, pair[0], kinds[0]), outline_of(bodies, pair[1], kinds[1]))
        out[env, k] = pieces.clearance(bodies.layouts, a, b)


@wp.kernel
def clearance_at(
    first: int,
    state: State,
    team: Team,
    points: wp.array2d[wp.vec2],  # [env, point]
    out: wp.array3d[float],  # [env, point, body]
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    for i in range(team.first, team.last):
        a = outline_of(bodies, i, team.kind)
        for k in range(points.shape[1]):
            out[env, k, i - team.first] = pieces.clearance(bodies.layouts, a, geometry.point_outline(points[env, k]))


@wp.func(inline=True)
def _count_touching(
    bodies: EnvBodies, one: Team, others: Grid, kinds: wp.vec2i, margin: float, counts: wp.array[float]
) -> None:
    same = one.first == others.first  # Then each pair is tested once, and counts for both.
    i = one.first
    while i < one.last:
        me = outline_of(bodies, i, kinds[0])
        count = search(others, me.centre)
        k = wp.where(same, first_after(others, i), 0)
        while k < count:
            j = candidate(others, k)
            a, b = ordered(me, outline_of(bodies, j, kinds[1]))
            near = (
                not pieces.farther_than(bodies.layouts, a, b, wp.abs(margin)) and bodies.active[i] and bodies.active[j]
            )
            if near and (j > i or not same):  # noqa: SIM102 (Warp evaluates both sides)
                if pieces.clearance(bodies.layouts, a, b) <= margin:
                    counts[i - one.first] = counts[i - one.first] + 1.0
                    if same:
                        counts[j - one.first] = counts[j - one.first] + 1.0
            k += 1
        i += 1


@wp.kernel
def touching(first: int, state: State, one: Team, other: Team, margin: float, out: wp.array2d[float]) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    counts = row(out, env)
    fill(counts, out.shape[1], 0.0)
    kinds = wp.vec2i(one.kind, other.kind)
    if is_crowd(one, other):
        reach = largest(bodies, one) + largest(bodies, other) + wp.abs(margin) + SKIN + TIE
        _count_touching(bodies, one, grid_of(bodies, other, reach), kinds, margin, counts)
    elif one.kind == DISC and other.kind == DISC:
        _count_touching(bodies, one, no_grid(bodies, other), wp.vec2i(DISC, DISC), margin, counts)
    elif other.kind == DISC:  # Kinds that the compiler can tell apart give each case a loop of its own.
        _count_touching(bodies, one, no_grid(bodies, other), wp.vec2i(wp.max(one.kind, LINE), DISC), margin, counts)
    else:
        _count_touching(bodies, one, no_grid(bodies, other), kinds, margin, counts)
