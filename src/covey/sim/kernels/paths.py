"""The shortest path on a map, from the tables that `sim.roadmaps` makes."""

import warp as wp

from covey.sim.kernels.clearances import Survey, block_of, depth, freed, may_brush, sees
from covey.sim.kernels.geometry import Outline, from_layout, in_layout, outline_of
from covey.sim.kernels.types import FORWARD_ONLY, MAP, EnvBodies, Roadmap, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)


@wp.struct
class Path:
    first: int  # the corners at which it first and last bends; -1 if it is straight, or if there is none
    last: int
    length: float  # infinite if there is none


@wp.struct
class Four:
    """Corners that a start sees. Holding them side by side spares a query most of its look-ups."""

    corners: wp.vec4i
    hubs: wp.vec4i  # the first of their `Roadmap.rows`
    distances: wp.vec4  # from the start; infinite for a place that is empty


@wp.struct
class Sixteen:
    a: Four
    b: Four
    c: Four
    d: Four


@wp.func(inline=True)
def _between(roads: Roadmap, start: int, hub: int, rows: wp.vec2i, to_hub: float) -> float:
    """From the corner `start`, whose first row is `hub`, to the corner that has those `rows`."""
    together = hub == rows[0]
    return roads.lengths[wp.where(together, rows[1], rows[0]) + start] + wp.where(together, 0.0, to_hub)


@wp.func(inline=True)
def _with(held: Four, corner: int, hub: int, distance: float) -> Four:
    return Four(
        wp.vec4i(corner, held.corners[0], held.corners[1], held.corners[2]),
        wp.vec4i(hub, held.hubs[0], held.hubs[1], held.hubs[2]),
        wp.vec4(distance, held.distances[0], held.distances[1], held.distances[2]),
    )


@wp.func(inline=True)
def _through(roads: Roadmap, held: Four, rows: wp.vec2i, to_hub: float, known: Path) -> Path:
    """The shorter of the `known` path to its last corner, and of those that begin with one of these."""
    first = known.first
    least = known.length
    if held.distances[0] < wp.inf:
        for k in range(4):
            length = held.distances[k] + _between(roads, held.corners[k], held.hubs[k], rows, to_hub)
            first = wp.where(length < least, held.corners[k], first)
            least = wp.min(length, least)
    return Path(first, known.last, least)


@wp.func(inline=True)
def _next_brushed(
    roads: Roadmap, survey: Survey, start: int, end: int, point: wp.vec2, ends: wp.vec4, bound: float
) -> int:
    """The first of `Roadmap.nearby` from `start` on that the `point` may brush; or else the `end`.

    It passes over those by which even straight lines between the path's `ends` are longer than the `bound`.
    """
    n = start
    found = bool(False)
    while n < end and not found:
        at = roads.corners[roads.nearby[n]]
        if wp.length(at - wp.vec2(ends[0], ends[1])) + wp.length(at - wp.vec2(ends[2], ends[3])) < bound:
            found = may_brush(survey, roads.nearby[n], point)
        n += int(not found)
    return n


@wp.func(inline=True)
def _improved(roads: Roadmap, survey: Survey, held: Sixteen, ends: wp.vec4, free_goal: wp.vec2, known: Path) -> Path:
    """A line of sight costs most, so it is followed only for a path that would be shorter."""
    goal = wp.vec2(ends[2], ends[3])
    block = block_of(survey, free_goal)
    n = roads.block_starts[block]
    end = roads.block_starts[block + 1]
    best = known
    while n < end:
        tried = best
        while n < end and tried.length >= best.length:
            n = _next_brushed(roads, survey, n, end, free_goal, ends, best.length)
            last = roads.nearby[n]
            rows = roads.rows[last]
            to_hub = roads.to_hub[last]
            tried = _through(roads, held.b, rows, to_hub, _through(roads, held.a, rows, to_hub, Path(-1, last, wp.inf)))
            tried = _through(roads, held.d, rows, to_hub, _through(roads, held.c, rows, to_hub, tried))
            tried = Path(
                tried.first, last, wp.where(n < end, tried.length + wp.length(goal - roads.corners[last]), wp.inf)
            )
            n += 1
        if tried.length < best.length:  # noqa: SIM102 (Warp evaluates both sides)
            if sees(survey, roads.corners[tried.last], free_goal):
                best = tried
    return best


@wp.func(inline=True)
def _search(roads: Roadmap, survey: Survey, ends: wp.vec4, start: wp.vec2, goal: wp.vec2, sure: bool) -> Path:
    """`start` and `goal` are the freed `ends`. Unless it is to be `sure`, the first corner may be out of sight."""
    block = block_of(survey, start)
    m = roads.block_starts[block]
    end = roads.block_starts[block + 1]
    best = Path(-1, -1, wp.inf)
    while m < end:
        empty = Four(wp.vec4i(roads.nearby[m]), wp.vec4i(roads.rows[roads.nearby[m]][0]), wp.vec4(wp.inf))
        held = Sixteen(empty, empty, empty, empty)
        while m < end and held.d.distances[0] == wp.inf:
            four = empty
            while m < end and four.distances[3] == wp.inf:
                m = _next_brushed(roads, survey, m, end, start, ends, best.length)
                corner = roads.nearby[m]
                counts = m < end
                if counts and sure:
                    counts = sees(survey, roads.corners[corner], start)
                if counts:
                    distance = wp.length(roads.corners[corner] - wp.vec2(ends[0], ends[1]))
                    four = _with(four, corner, roads.rows[corner][0], distance)
                m += 1
            held = Sixteen(four, held.a, held.b, held.c)
        best = _improved(roads, survey, held, ends, goal, best)
    return best


@wp.func
def _shortest(roads: Roadmap, choice: int, point: wp.vec2, goal: wp.vec2) -> Path:
    scales = roads.scales[choice]
    survey = Survey(
        roads.clearances,
        roads.grids[choice],
        scales[2],
        scales[3],
        roads.corners,
        roads.wedges,
        roads.ray_starts,
        roads.reaches,
    )
    start = freed(survey, point)
    free_goal = freed(survey, goal)
    best = Path(-1, -1, wp.inf)
    way_out = wp.max(depth(survey, point) - depth(survey, goal), 0.0)  # So a descent keeps away from the walls.
    is_settled = depth(survey, start) + depth(survey, free_goal) > 0.0
    if not is_settled and sees(survey, free_goal, start):
        return Path(-1, -1, wp.length(goal - point) + way_out)
    sure = bool(False)
    while not is_settled:
        best = _search(roads, survey, wp.vec4(point[0], point[1], goal[0], goal[1]), start, free_goal, sure)
        is_settled = sure or best.first < 0 or sees(survey, roads.corners[wp.max(best.first, 0)], start)
        sure = True
    return Path(best.first, best.last, best.length + way_out)


@wp.func
def _first_leg(roads: Roadmap, choice: int, point: wp.vec2, goal: wp.vec2) -> wp.vec3:
    """x and y of where the shortest path leads first, and its length from there."""
    path = _shortest(roads, choice, point, goal)
    aim = wp.where(path.first < 0, goal, roads.corners[wp.max(path.first, 0)])
    return wp.vec3(aim[0], aim[1], path.length - wp.length(aim - point))


@wp.func_grad(_first_leg)
def _choice(roads: Roadmap, choice: int, point: wp.vec2, goal: wp.vec2, adjoint: wp.vec3):  # type: ignore[no-untyped-def]  # noqa: ANN202
    """The way on from there is a constant."""


@wp.func
def _on_grid(floor: Outline, scales: wp.vec4, point: wp.vec2) -> wp.vec2:
    return scales[0] * in_layout(floor, point) + wp.vec2(scales[1], scales[1])


@wp.func
def length_of(bodies: EnvBodies, roads: Roadmap, body: int, start: wp.vec2, end: wp.vec2) -> float:
    """m, on the map that is that `body`."""
    if not bodies.active[body]:
        return wp.length(end - start)
    floor = outline_of(bodies, body, MAP)
    choice = floor.layout - bodies.layouts.of_body[body][0]
    scales = roads.scales[choice]
    point = _on_grid(floor, scales, start)
    leg = _first_leg(roads, choice, point, _on_grid(floor, scales, end))
    return floor.scale / scales[0] * (wp.length(wp.vec2(leg[0], leg[1]) - point) + leg[2])


@wp.func
def _next_corner(roads: Roadmap, corner: int, last: int) -> int:
    """On the way to the `last`; or -1 after that."""
    chosen = int(-1)
    least = float(wp.inf)
    if corner != last:
        for n in range(roads.edge_starts[corner], roads.edge_starts[corner + 1]):
            other = roads.neighbors[n]
            length = wp.length(roads.corners[other] - roads.corners[corner])
            length += _between(roads, other, roads.rows[other][0], roads.rows[last], roads.to_hub[last])
            chosen = wp.where(length < least, other, chosen)
            least = wp.min(length, least)
    return chosen


@wp.func
def _along(roads: Roadmap, path: Path, start: wp.vec2, goal: wp.vec2, distance: float) -> wp.vec2:
    point = start
    left = wp.where(path.length < wp.inf, distance, 0.0)
    corner = path.first
    bends = int(0)
    while bends < roads.corners.shape[0] and corner >= 0 and wp.length(roads.corners[corner] - point) < left:
        left -= wp.length(roads.corners[corner] - point)
        point = roads.corners[corner]
        corner = _next_corner(roads, corner, path.last)
        bends += 1
    way = wp.where(corner < 0, goal, roads.corners[wp.max(corner, 0)]) - point
    return point + wp.min(left, wp.length(way)) * wp.normalize(way)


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


@wp.kernel
def waypoint(
    first: int,
    state: State,
    roads: Roadmap,
    body: int,  # the map
    goals: Team,
    each: int,
    ahead: float,  # m
    points: wp.array2d[wp.vec2],  # [env, goal * each]
    out: wp.array2d[wp.vec2],  # [env, goal * each] m
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    floor = outline_of(bodies, body, MAP)
    choice = floor.layout - bodies.layouts.of_body[body][0]
    scales = roads.scales[choice]
    for k in range(out.shape[1]):
        start = _on_grid(floor, scales, row(points, env)[k])
        goal = _on_grid(floor, scales, bodies.pos[goals.first + k // each])
        path = Path(-1, -1, 0.0)
        if bodies.active[body]:
            path = _shortest(roads, choice, start, goal)
        found = _along(roads, path, start, goal, ahead * scales[0] / floor.scale)
        row(out, env)[k] = from_layout(floor, (found - wp.vec2(scales[1], scales[1])) / scales[0])
