"""The kernel of the nearest-neighbours sensor."""

import warp as wp

from covey.sim.kernels.geometry import heading, unrotate
from covey.sim.kernels.grid import candidate, grid_of, is_crowd, no_grid, search
from covey.sim.kernels.sight import is_clear
from covey.sim.kernels.types import FORWARD_ONLY, EnvBodies, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)


@wp.func(inline=True)
def _insert(bodies: EnvBodies, i: int, j: int, square: float, ranks: wp.array[int], start: int, count: int) -> None:
    """Insert body `j` into the ranking of the neighbours of `i`. Of two that are equally far, the earlier wins."""
    k = int(count)
    while k > 0:
        ranked = ranks[start + k - 1]
        if ranked >= 0:
            theirs = wp.length_sq(bodies.pos[ranked] - bodies.pos[i])
            if theirs < square or (theirs == square and ranked < j):
                break
        if k < count:
            ranks[start + k] = ranked
        k -= 1
    if k < count:
        ranks[start + k] = j


@wp.kernel
def rank(
    first: int,
    state: State,
    team: Team,
    seen: wp.array[Team],
    blockers: wp.array[Team],
    reach: float,  # m
    body_frame: wp.bool,
    found: wp.array2d[int],  # [env, body * count]: the neighbours, nearest first, and then -1
    out: wp.array2d[wp.vec2],  # [env, body * count * 2]: each one's relative position and velocity
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    ranks = row(found, env)
    count = found.shape[1] // (team.last - team.first)
    for k in range(found.shape[1]):
        ranks[k] = -1
    for t in range(seen.shape[0]):
        others = no_grid(bodies, seen[t])
        if is_crowd(team, seen[t]):
            others = grid_of(bodies, seen[t], reach)
        for i in range(team.first, team.last):
            for c in range(wp.where(bodies.active[i], search(others, bodies.pos[i]), 0)):
                j = candidate(others, c)
                square = wp.length_sq(bodies.pos[j] - bodies.pos[i])
                if square <= reach * reach and j != i and bodies.active[j]:  # noqa: SIM102 (Warp evaluates both sides)
                    if blockers.shape[0] == 0 or is_clear(bodies, blockers, i, j):
                        _insert(bodies, i, j, square, ranks, (i - team.first) * count, count)
    for i in range(team.first, team.last):
        axis = heading(wp.where(body_frame, bodies.angle[i], 0.0))
        for k in range((i - team.first) * count, (i + 1 - team.first) * count):
            j = wp.where(ranks[k] < 0, i, ranks[k])  # Relative to itself, a body reads zeros.
            row(out, env)[2 * k] = unrotate(bodies.pos[j] - bodies.pos[i], axis)
            row(out, env)[2 * k + 1] = unrotate(bodies.vel[j] - bodies.vel[i], axis)
