"""Line of sight between the centres of two bodies."""

import warp as wp

from covey.sim.kernels import rays
from covey.sim.kernels.geometry import outline_of, seen_from
from covey.sim.kernels.types import FORWARD_ONLY, EnvBodies, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)


@wp.func
def is_clear(bodies: EnvBodies, blockers: wp.array[Team], i: int, j: int) -> bool:
    """Whether no active body of the `blockers`, but for the two themselves, lies between bodies `i` and `j`."""
    way = bodies.pos[j] - bodies.pos[i]
    length = wp.length(way)
    direction = wp.where(length > 0.0, wp.normalize(way), wp.vec2(1.0, 0.0))
    clear = bool(True)
    for t in range(blockers.shape[0]):
        team = blockers[t]
        for k in range(team.first, team.last):
            body = seen_from(outline_of(bodies, k, team.kind), bodies.pos[i], wp.vec2(1.0, 0.0))
            if rays.hit(bodies.layouts, body, direction, length) < length and bodies.active[k] and k != i and k != j:
                clear = False
    return clear


@wp.kernel
def visible(
    first: int,
    state: State,
    team: Team,
    blockers: wp.array[Team],
    targets: wp.array2d[int],  # [env, body * count]: indices on the body axis
    out: wp.array2d[wp.bool],  # [env, body * count]
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    count = targets.shape[1] // (team.last - team.first)
    for i in range(team.first, team.last):
        for k in range((i - team.first) * count, (i + 1 - team.first) * count):
            j = row(targets, env)[k]
            row(out, env)[k] = is_clear(bodies, blockers, i, j) and bodies.active[i] and bodies.active[j]
