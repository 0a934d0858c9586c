"""The kernel of the bird's-eye sensor."""

import warp as wp

from covey.sim.kernels import pieces
from covey.sim.kernels.forms import is_layout
from covey.sim.kernels.geometry import Outline, extent, heading, outline_of, project, seen_from, unrotate
from covey.sim.kernels.grid import candidate, search, within_reach
from covey.sim.kernels.types import BOX, DISC, FORWARD_ONLY, Layouts, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)


@wp.func
def _cover_by_layout(layouts: Layouts, body: Outline, point: wp.vec2, pixel: float) -> float:
    nearest = 0.5 * pixel  # m to its outline, as far as that matters
    found = pieces.near(layouts, body, point, nearest)
    for n in range(found.count):
        edge = pieces.piece(layouts, body, pieces.nth(layouts, body, found, n))
        nearest = wp.min(nearest, wp.length(project(edge, point) - point))
    return 0.5 + wp.where(pieces.covers(layouts, body, point), nearest, -nearest) / pixel


@wp.func(inline=True)
def _cover(layouts: Layouts, body: Outline, point: wp.vec2, pixel: float) -> float:
    """About how much of the pixel at `point` the body covers. A line, or a hollow box's wall, is a pixel wide."""
    if body.kind == DISC:
        return wp.min(0.5 + (body.radius - wp.length(point - body.centre)) / pixel, 1.0)
    if is_layout(body.kind):
        return _cover_by_layout(layouts, body, point, pixel)
    beyond = wp.max(wp.abs(unrotate(point - body.centre, body.axis)) - body.half) / pixel
    return wp.min(wp.where(body.kind == BOX, 0.5 - beyond, 1.0 - wp.abs(beyond)), 1.0)


@wp.func
def _paint(
    layouts: Layouts, body: Outline, reach: float, pixels: int, image: wp.array[wp.uint8], start: int, channels: int
) -> None:
    pixel = 2.0 * reach / float(pixels)  # m
    spread = wp.vec2(extent(body, wp.vec2(1.0, 0.0)), extent(body, wp.vec2(0.0, 1.0))) + wp.vec2(body.radius + pixel)
    middle = wp.vec2(reach + body.centre[0], reach - body.centre[1])  # from the top left corner
    low = wp.max((middle - spread) / pixel, wp.vec2(0.0))
    high = wp.min((middle + spread) / pixel + wp.vec2(1.0), wp.vec2(float(pixels)))
    if low[0] < high[0] and low[1] < high[1]:
        for y in range(int(low[1]), int(high[1])):
            for x in range(int(low[0]), int(high[0])):
                point = wp.vec2((float(x) + 0.5) * pixel - reach, reach - (float(y) + 0.5) * pixel)
                k = start + (y * pixels + x) * channels
                image[k] = wp.uint8(wp.max(255.0 * _cover(layouts, body, point, pixel) + 0.5, float(image[k])))


@wp.kernel
def paint(
    first: int,
    state: State,
    team: Team,
    seen: wp.array[Team],
    reach: float,  # m from the centre to each edge
    pixels: int,
    body_frame: wp.bool,
    out: wp.array2d[wp.uint8],  # [env, body * row * column * team], which starts as zeros
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    channels = seen.shape[0]
    for t in range(channels):
        other = seen[t]
        carriers = within_reach(bodies, team, other, 1.5 * reach * (1.0 + 2.0 / float(pixels)))
        for j in range(other.first, other.last):
            body = outline_of(bodies, j, other.kind)
            for c in range(wp.where(bodies.active[j], search(carriers, body.centre), 0)):
                i = candidate(carriers, c)
                if i != j and bodies.active[i]:
                    target = seen_from(body, bodies.pos[i], heading(wp.where(body_frame, bodies.angle[i], 0.0)))
                    start = (i - team.first) * pixels * pixels * channels + t
                    _paint(bodies.layouts, target, reach, pixels, row(out, env), start, channels)
