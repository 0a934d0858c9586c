"""Random numbers and random placement.

A draw is a hash of (seed, env, episode, step, stream, counter), so there is no generator state to share or
to save. The hash is the SplitMix64 generator of Steele, Lea and Flood.
"""

import warp as wp

from covey.sim.kernels import pieces
from covey.sim.kernels.forms import is_layout
from covey.sim.kernels.geometry import SKIN, bounding_radius, contains, outline_of, point_outline, project
from covey.sim.kernels.grid import CROWD, Grid, candidate, empty_grid, insert, search
from covey.sim.kernels.types import BOX, DISC, FORWARD_ONLY, POLYGON, EnvBodies, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)

TRIES = 4096  # for one body, before the whole placement starts again


@wp.func
def _mix(key: wp.uint64, counter: wp.uint64) -> wp.uint64:
    z = key + (counter + wp.uint64(1)) * wp.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> wp.uint64(30))) * wp.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> wp.uint64(27))) * wp.uint64(0x94D049BB133111EB)
    return z ^ (z >> wp.uint64(31))


@wp.func
def stream_key(state: State, env: int, stream: wp.int64) -> wp.uint64:
    """A negative `stream` gives the same draws throughout an episode."""
    key = _mix(wp.uint64(0), wp.uint64(state.seed[env]))
    key = _mix(key, wp.uint64(state.env_id[env]))
    key = _mix(key, wp.uint64(state.episode[env]))
    key = _mix(key, wp.uint64(wp.where(stream < wp.int64(0), 0, state.steps[env])))
    return _mix(key, wp.uint64(stream))


@wp.func
def uniform_pair(key: wp.uint64, counter: int) -> wp.vec2:
    """Two independent numbers in [0, 1), of 24 bits each."""
    bits = _mix(key, wp.uint64(counter))
    high = float(int(bits >> wp.uint64(40)))
    return wp.vec2(high, float(int(bits & wp.uint64(0xFFFFFF)))) / 16777216.0


@wp.func
def normal(key: wp.uint64, counter: int) -> float:
    """Box and Muller's transform."""
    u = uniform_pair(key, counter)
    return wp.sqrt(-2.0 * wp.log(1.0 - u[0])) * wp.cos(2.0 * wp.pi * u[1])


@wp.kernel
def sample(first: int, state: State, gaussian: wp.bool, stream: wp.int64, out: wp.array2d[float]) -> None:
    env = first + wp.tid()
    key = stream_key(state, env, stream)
    for k in range(out.shape[1]):
        if gaussian:
            out[env, k] = normal(key, k)
        else:
            out[env, k] = uniform_pair(key, k)[0]


@wp.struct
class Placement:
    order: wp.array[wp.vec2i]  # the bodies to place, each with its kind
    avoid: wp.array[Team]  # Centres keep the gap from their outlines.
    obstacles: wp.array[Team]  # polygons and maps, which no part of a body may touch
    polygons: wp.bool  # whether any of those to place is one


@wp.func
def _too_close(bodies: EnvBodies, point: wp.vec2, team: Team, gap: float) -> bool:
    """Whether `point` is inside one of the team's active bodies, or within `gap` of its outline."""
    spot = point_outline(point)
    for j in range(team.first, team.last):
        body = outline_of(bodies, j, team.kind)
        if pieces.farther_than(bodies.layouts, body, spot, gap) or not bodies.active[j]:
            continue
        if team.kind == DISC or (team.kind == BOX and contains(body, spot)):
            return True
        if not is_layout(team.kind):
            if wp.length(project(body, point) - point) < gap:
                return True
        elif pieces.covers(bodies.layouts, body, point) or pieces.clearance(bodies.layouts, body, spot) + SKIN < gap:
            return True
    return False


@wp.func
def _start(bodies: EnvBodies, placement: Placement, gap: float) -> Grid:
    """Where to look up the bodies that are placed, by their index in the order."""
    count = placement.order.shape[0]
    if count >= CROWD and not placement.polygons and gap > 0.0:
        return empty_grid(bodies, 0, count, gap)
    return Grid(0, 0.0, 0, count, bodies.scratch)


@wp.func
def _is_near(
    bodies: EnvBodies, point: wp.vec2, placement: Placement, me: wp.vec2i, other: wp.vec2i, gap: float
) -> bool:
    """`me` and `other` are of the order. A polygon may be turned later, so it takes its whole bounding circle."""
    least = gap
    if placement.polygons and (me[1] == POLYGON or other[1] == POLYGON):
        reach = bounding_radius(me[1], bodies.size[me[0]]) + bounding_radius(other[1], bodies.size[other[0]])
        least = wp.max(gap, reach + SKIN)
    return wp.length_sq(bodies.pos[other[0]] - point) < least * least


@wp.func
def _is_free(
    bodies: EnvBodies, point: wp.vec2, placement: Placement, me: wp.vec2i, grid: Grid, placed: int, gap: float
) -> bool:
    if gap > 0.0 or placement.polygons:
        for k in range(wp.min(search(grid, point), placed)):
            if _is_near(bodies, point, placement, me, placement.order[candidate(grid, k)], gap):
                return False
    reach = bounding_radius(me[1], bodies.size[me[0]]) + SKIN
    for t in range(placement.avoid.shape[0]):
        if _too_close(bodies, point, placement.avoid[t], wp.where(me[1] == POLYGON, wp.max(gap, reach), gap)):
            return False
    for t in range(placement.obstacles.shape[0]):
        if _too_close(bodies, point, placement.obstacles[t], reach):
            return False
    return True


@wp.func
def _is_clear_of_the_rest(
    bodies: EnvBodies, point: wp.vec2, placement: Placement, chosen: wp.array[wp.bool], placed: int, gap: float
) -> bool:
    """The rest are the chosen bodies that are already placed, and the active ones that stay."""
    for k in range(placement.order.shape[0]):
        counts = wp.where(chosen[k], k < placed, bodies.active[placement.order[k][0]])
        if counts and _is_near(bodies, point, placement, placement.order[placed], placement.order[k], gap):
            return False
    return True


@wp.kernel
def scatter(
    first: int,
    state: State,
    placement: Placement,
    flags: wp.array[int],
    rounds: float,  # A float is data to a compiled step, so a rehearsal's has the same code.
    left: float,  # m
    bottom: float,  # m
    width: float,  # m
    height: float,  # m
    gap: float,  # m
    stream: wp.int64,
    chosen: wp.array2d[wp.bool],  # [env, index in order]: the bodies to place; or [env, 0] for all
) -> None:
    """Place the bodies in order, redrawing each until it is free. Flags an env that used up its `rounds`."""
    env = first + wp.tid()
    key = stream_key(state, env, stream)
    bodies = bodies_of(state, env)
    counter = int(0)
    placed = int(0)
    tries = int(0)
    rounds_left = int(rounds)
    order = placement.order
    grid = _start(bodies, placement, gap)
    some = chosen.shape[1] > 0
    while placed < order.shape[0] and flags[0] == 0:
        if some and not chosen[env, placed]:
            placed += 1
            continue
        point = wp.vec2(left, bottom) + wp.cw_mul(wp.vec2(width, height), uniform_pair(key, counter))
        counter += 1
        tries += 1
        free = _is_free(bodies, point, placement, order[placed], grid, wp.where(some, 0, placed), gap)
        if free and (not some or _is_clear_of_the_rest(bodies, point, placement, row(chosen, env), placed, gap)):
            bodies.pos[order[placed][0]] = point
            if grid.side > 0:
                insert(grid, placed, point)
            placed += 1
            tries = 0
        elif tries == TRIES:
            grid = _start(bodies, placement, gap)
            placed = 0
            tries = 0
            rounds_left -= 1
            if rounds_left == 0:
                flags[0] = 1
