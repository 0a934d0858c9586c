"""The length of the shortest path on a map, from the tables that `sim.roadmaps` makes."""

import warp as wp

from covey.sim.kernels.cells import floor_of, index_of, march, nearest_cell, room_at
from covey.sim.kernels.geometry import Outline, in_layout, outline_of
from covey.sim.kernels.types import FORWARD_ONLY, MAP, EnvBodies, Layouts, Roadmap, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)

NEARBY = 9  # waypoints that each cell knows its way to
_SIGHT = 4  # blocks of cells, within which a straight line to the goal is taken if it is free

# What `_from_cell` gives in place of a length.
_IN_SIGHT = -1.0
_BLOCKED = -2.0


@wp.func
def _by_waypoints(roads: Roadmap, choice: int, start: int, end: int) -> float:
    """Between the free cells with those numbers."""
    first = roads.grids[choice][3]
    count = roads.counts[choice][0]
    least = float(wp.inf)
    for m in range(NEARBY * start, NEARBY * start + NEARBY):
        lengths = first + count * int(roads.waypoints[m])
        approach = roads.approaches[m]
        for n in range(NEARBY * end, NEARBY * end + NEARBY):
            least = wp.min(least, approach + roads.lengths[lengths + int(roads.waypoints[n])] + roads.approaches[n])
    return least


@wp.func
def _from_cell(roads: Roadmap, choice: int, centre: wp.vec2, goal: wp.vec2) -> float:
    grid = roads.grids[choice]
    ours = roads.nearest_free[index_of(grid, nearest_cell(grid, centre))]
    theirs = roads.nearest_free[index_of(grid, nearest_cell(grid, goal))]
    start = wp.vec2(float(ours[0]) + 0.5, float(ours[1]) + 0.5)
    way = wp.vec2(float(theirs[0] - ours[0]), float(theirs[1] - ours[1]))
    # Far from the goal, a lone cell that sees it would be a local minimum, as its neighbours' paths are less exact.
    if wp.length(way) <= float(_SIGHT * roads.counts[choice][1]):  # noqa: SIM102 (Warp evaluates both sides)
        if march(roads.room, grid, start, wp.normalize(way), wp.length(way)).distance == wp.inf:
            return _IN_SIGHT
    return _by_waypoints(roads, choice, ours[2], theirs[2]) + wp.length(start - centre) + wp.length(start + way - goal)


@wp.func
def _from_corners(
    layouts: Layouts, roads: Roadmap, floor: Outline, choice: int, point: wp.vec2, goal: wp.vec2
) -> wp.vec4:
    """From the centres of four cells: that of the `point`, the nearest two beside it, and the one between those."""
    grid = layouts.grids[floor.layout]
    own = floor_of(point) + wp.vec2(0.5)
    lengths = wp.vec4(_BLOCKED)
    for k in range(4):
        centre = own + wp.vec2(float(k % 2) * wp.sign(point[0] - own[0]), float(k // 2) * wp.sign(point[1] - own[1]))
        length = float(_BLOCKED)
        reachable = k < 3 or lengths[0] != _BLOCKED or lengths[1] != _BLOCKED
        if k == 0 or (reachable and room_at(layouts.room, grid, centre) > 0.0):
            length = _from_cell(roads, choice, centre, goal)
        lengths = wp.vec4(length, lengths[0], lengths[1], lengths[2])
    return wp.vec4(lengths[3], lengths[2], lengths[1], lengths[0])


@wp.func_grad(_from_corners)
def _choice(  # type: ignore[no-untyped-def]  # noqa: ANN202
    layouts: Layouts, roads: Roadmap, floor: Outline, choice: int, point: wp.vec2, goal: wp.vec2, adjoint: wp.vec4
):
    """The tables are constants."""


@wp.func
def _weighted(length: float, straight: float, weight: float) -> wp.vec2:
    """A term of the mean, and its weight. A cell with no path has none, so that it cannot spoil its neighbours'."""
    if length == _BLOCKED or length == wp.inf:
        return wp.vec2(0.0, 0.0)
    return weight * wp.vec2(wp.where(length == _IN_SIGHT, straight, length), 1.0)


@wp.func
def length_of(bodies: EnvBodies, roads: Roadmap, body: int, start: wp.vec2, end: wp.vec2) -> float:
    """m, on the map that is that `body`. It is bilinear between the centres of cells."""
    if not bodies.active[body]:
        return wp.length(end - start)
    floor = outline_of(bodies, body, MAP)
    point = in_layout(floor, start)
    goal = in_layout(floor, end)
    lengths = _from_corners(bodies.layouts, roads, floor, floor.layout - bodies.layouts.of_body[body][0], point, goal)
    if lengths[0] == wp.inf:
        return wp.inf
    far = wp.abs(point - floor_of(point) - wp.vec2(0.5))
    near = wp.vec2(1.0) - far
    straight = wp.length(goal - point)
    total = _weighted(lengths[0], straight, near[0] * near[1]) + _weighted(lengths[1], straight, far[0] * near[1])
    total += _weighted(lengths[2], straight, near[0] * far[1]) + _weighted(lengths[3], straight, far[0] * far[1])
    return floor.scale * total[0] / total[1]


@wp.kernel
def distance(
    first: int,
    state: State,
    roads: Roadmap,
    body: int,  # the map
    goals: Team,
    each: int,
    points: wp.array2d[wp.vec2],  # [env, goal * each]
    out: wp.array2d[float],  # [env, goal * each] m
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    for k in range(out.shape[1]):
        row(out, env)[k] = length_of(bodies, roads, body, row(points, env)[k], bodies.pos[goals.first + k // each])
