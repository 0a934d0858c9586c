"""Lines of sight for a body with a radius, through a grid of distances to the walls. Lengths are in its spacings."""

import warp as wp

from covey.sim.kernels.geometry import cross
from covey.sim.kernels.types import FORWARD_ONLY

wp.set_module_options(FORWARD_ONLY)

TIGHTEST = 0.75  # of the radius: how near a line of sight may pass to a wall. So it can follow a simplified outline.
_FREED = 1.25  # of the radius: a point with this clearance lies outside the simplified outline
_STRIDE = 0.3  # of the radius: a step falls this far short of the clearance
RAY_SPACING = 2.0 / 3.0  # of a block: the most between two rays from a corner, and between two points on one


@wp.struct
class Survey:
    """One layout, and one size of body.

    A path bends at a corner only along a line that brushes it. Those lines fill a wedge to either side of the corner.
    Rays that are cast across the wedges tell with one look-up that most points are out of its sight.
    """

    clearances: wp.array[float]
    grid: wp.vec4i  # one of `Roadmap.grids`
    radius: float
    block: float  # the side of a block
    corners: wp.array[wp.vec2]
    wedges: wp.array[wp.vec3]  # [corner]: x and y of their axis, and the sine of half their angle
    ray_starts: wp.array[
        int
    ]  # [corner + 1]: its first ray. Rays are even in that sine, and alternate between the sides
    reaches: wp.array[wp.int16]  # [ray]: how far this one or the next on its side gets, whichever is farther


@wp.func(inline=True)
def _within(survey: Survey, point: wp.vec2) -> wp.vec2:
    last = wp.vec2(float(survey.grid[1]), float(survey.grid[2])) - wp.vec2(1.01)
    return wp.min(wp.max(point, wp.vec2(0.0, 0.0)), last)


@wp.func(inline=True)
def _clearance(survey: Survey, point: wp.vec2) -> wp.vec3:
    """It is bilinear between the samples. Its slopes along x and y follow it."""
    inner = _within(survey, point)
    x = inner[0] - float(int(inner[0]))
    y = inner[1] - float(int(inner[1]))
    k = survey.grid[0] + int(inner[1]) * survey.grid[1] + int(inner[0])
    left = wp.vec2(survey.clearances[k], survey.clearances[k + survey.grid[1]])
    rise = wp.vec2(survey.clearances[k + 1], survey.clearances[k + survey.grid[1] + 1]) - left
    level = left + x * rise
    return wp.vec3(wp.lerp(level[0], level[1], y), wp.lerp(rise[0], rise[1], y), level[1] - level[0])


@wp.func
def depth(survey: Survey, point: wp.vec2) -> float:
    """By how much it is nearer to a wall than a line of sight may pass; or 0."""
    return wp.max(TIGHTEST * survey.radius - _clearance(survey, point)[0], 0.0)


@wp.func
def freed(survey: Survey, point: wp.vec2) -> wp.vec2:
    """Moved onto the grid, and away from any wall that is too near."""
    moved = _within(survey, point)
    found = _clearance(survey, moved)
    stride = float(1.0)
    tries = int(0)
    while tries < 5 and found[0] < (_FREED - 0.05) * survey.radius:
        tried = moved + stride * (_FREED * survey.radius - found[0]) * wp.normalize(wp.vec2(found[1], found[2]))
        there = _clearance(survey, tried)
        moved = wp.where(there[0] > found[0], tried, moved)
        stride = wp.where(there[0] > found[0], stride, 0.5 * stride)  # In a tight gap, it would overshoot the middle.
        found = wp.where(there[0] > found[0], there, found)
        tries += 1
    return moved


@wp.func(inline=True)
def sees(survey: Survey, start: wp.vec2, end: wp.vec2) -> bool:
    """The points that it looks at depend only on the direction, so an `end` that comes nearer stays in sight."""
    way = wp.normalize(end - start)
    length = wp.length(end - start)
    gone = float(0.0)
    clearance = survey.radius
    while gone < length and clearance >= TIGHTEST * survey.radius:
        clearance = _clearance(survey, start + gone * way)[0]
        gone += clearance - _STRIDE * survey.radius
    return clearance >= TIGHTEST * survey.radius


@wp.func(inline=True)
def may_brush(survey: Survey, corner: int, point: wp.vec2) -> bool:
    """Whether a path from the `point` may lead straight to the corner, and bend there. Only `sees` can be sure."""
    way = point - survey.corners[corner]
    length = wp.length(way)
    wedge = survey.wedges[corner]
    behind = wp.dot(wp.vec2(wedge[0], wedge[1]), way) < 0.0
    share = wp.where(behind, -1.0, 1.0) * cross(wp.vec2(wedge[0], wedge[1]), way) / wp.max(length * wedge[2], 1.0e-9)
    first = survey.ray_starts[corner]
    gaps = (survey.ray_starts[corner + 1] - first) // 2 - 1
    ray = first + 2 * int(0.5 * (wp.clamp(share, -1.0, 1.0) + 1.0) * float(gaps)) + int(behind)
    return length < 3.0 * survey.radius or (wp.abs(share) <= 1.0 and length < float(int(survey.reaches[ray])))


@wp.func(inline=True)
def block_of(survey: Survey, point: wp.vec2) -> int:
    block = _within(survey, point) / survey.block
    return survey.grid[3] + int(block[1]) * (int(float(survey.grid[1]) / survey.block) + 1) + int(block[0])


@wp.func(inline=True)
def _cast(survey: Survey, start: wp.vec2, way: wp.vec2, marks: wp.array2d[wp.bool], marked: int) -> float:
    """How far the ray gets. It marks each block that is within half the `RAY_SPACING` of it."""
    spacing = RAY_SPACING * survey.block
    gone = float(0.0)
    due = float(0.0)
    is_free = bool(True)
    while is_free:
        point = start + gone * way
        clearance = _clearance(survey, point)[0]
        is_free = clearance >= TIGHTEST * survey.radius and wp.length_sq(point - _within(survey, point)) < 1.0
        gone += wp.where(is_free, wp.min(clearance - _STRIDE * survey.radius, spacing), 0.0)
        if gone >= due or not is_free:
            due = wp.length(point - start) + spacing
            for k in range(4):
                aside = spacing * wp.vec2(float(k % 2) - 0.5, float(k // 2) - 0.5)
                marks[marked, block_of(survey, point + aside)] = True
    return gone


@wp.kernel
def cast_rays(first: int, survey: Survey, corners: wp.array[int], marks: wp.array2d[wp.bool]) -> None:
    """It fills in the `reaches` of those corners, and `marks` ``[corner, block]`` where they may be brushed from."""
    k = first + wp.tid()
    wedge = survey.wedges[corners[k]]
    start = survey.ray_starts[corners[k]]
    count = survey.ray_starts[corners[k] + 1] - start
    for ray in range(count):
        sine = wedge[2] * (2.0 * float(ray // 2) / float(count // 2 - 1) - 1.0)
        way = wp.sqrt(1.0 - sine * sine) * wp.vec2(wedge[0], wedge[1]) + sine * wp.vec2(-wedge[1], wedge[0])
        gone = _cast(survey, survey.corners[corners[k]], wp.where(ray % 2 == 0, way, -way), marks, k)
        reach = wp.int16(wp.min(gone + 2.0 * survey.radius + 1.0, 32767.0))
        survey.reaches[start + ray] = reach
        if ray >= 2:
            survey.reaches[start + ray - 2] = wp.max(survey.reaches[start + ray - 2], reach)


@wp.kernel
def join(first: int, survey: Survey, starts: wp.array[int], ends: wp.array[int], out: wp.array[wp.bool]) -> None:
    """Whether a path may lead straight between each two corners."""
    k = first + wp.tid()
    start = survey.corners[starts[k]]
    end = survey.corners[ends[k]]
    if may_brush(survey, starts[k], end) and may_brush(survey, ends[k], start):
        out[k] = sees(survey, start, end)
