"""Nearest points and clearances between discs, lines and boxes.

One record serves all three: a rectangle, grown by a radius. A line has no width; a disc has only its radius.
For a polygon or map, the rectangle only bounds it, and `pieces` has the rest.
"""

import warp as wp

from covey.sim.kernels.forms import PUSHED_DISCS, form, is_layout
from covey.sim.kernels.types import BOX, DISC, HOLLOW_BOX, LINE, MAP, POLYGON, EnvBodies

SKIN = 1.0 / 150.0  # m: the thickness of lines and of box outlines
TIE = 1.0e-5  # m: nearest points that agree this closely lie along parallel faces
QUARTER_TURN = 1.5707963705062866  # rad, as float32 has it
UNBOUNDED = 1.0e9  # m
STANDOFF = 1.0e-3  # m left between two outlines that were stopped; and how deep a stopped disc or flat face presses in
FLAT = 0.02  # rad: faces that are this nearly parallel lie flat on each other


@wp.struct
class Outline:
    kind: int
    centre: wp.vec2  # m
    axis: wp.vec2  # the unit vector along its length
    half: wp.vec2  # m: half its length and half its width
    radius: float  # m
    layout: int  # of a polygon or map
    scale: float  # m per unit of that layout


@wp.struct
class Nearest:
    """The best candidate so far for the nearest points of two outlines, a and b."""

    distance: float  # m
    gap: wp.vec2  # m: from the point on b to the point on a
    start: wp.vec2  # m: the point on a; along parallel faces, one end of their overlap
    end: wp.vec2  # m: the other end


@wp.func
def cross(a: wp.vec2, b: wp.vec2) -> float:
    return a[0] * b[1] - a[1] * b[0]


@wp.func
def rotate(v: wp.vec2, axis: wp.vec2) -> wp.vec2:
    """From a frame whose x axis is `axis`, to the world's."""
    return wp.vec2(v[0] * axis[0] - v[1] * axis[1], v[0] * axis[1] + v[1] * axis[0])


@wp.func
def unrotate(v: wp.vec2, axis: wp.vec2) -> wp.vec2:
    return wp.vec2(wp.dot(axis, v), cross(axis, v))


@wp.func
def right_of(v: wp.vec2) -> wp.vec2:
    return wp.vec2(v[1], -v[0])


@wp.func
def heading(angle: float) -> wp.vec2:
    # Most bodies never turn, and most walls are upright. These are the tangents there, so derivatives stay right.
    if angle == 0.0:
        return wp.vec2(1.0, angle)
    if angle == QUARTER_TURN:
        return wp.vec2(QUARTER_TURN - angle - 4.371139e-8, 1.0)
    return wp.vec2(wp.cos(angle), wp.sin(angle))


@wp.func
def rectangle(kind: int, centre: wp.vec2, axis: wp.vec2, half: wp.vec2) -> Outline:
    return Outline(kind, centre, axis, half, 0.0, 0, 0.0)


@wp.func
def outline(kind: int, pos: wp.vec2, angle: float, size: wp.vec2) -> Outline:
    """Of a disc, line or box."""
    if form() == PUSHED_DISCS or kind == DISC:
        return Outline(kind, pos, wp.vec2(1.0, 0.0), wp.vec2(0.0, 0.0), size[0], 0, 0.0)
    return rectangle(kind, pos, heading(angle), 0.5 * wp.vec2(size[0], wp.where(kind == LINE, 0.0, size[1])))


@wp.func(inline=True)
def outline_at(bodies: EnvBodies, i: int, kind: int, pos: wp.vec2, angle: float) -> Outline:
    """Body `i`, if it had that pose. A map's centre and axis are those of its grid."""
    size = bodies.size[i]
    if not is_layout(kind):
        return outline(kind, pos, angle, size)
    choices = bodies.layouts.of_body[i]
    if kind == POLYGON:
        return Outline(kind, pos, heading(angle), wp.vec2(size[0], size[0]), 0.0, choices[0], size[0])
    layout = choices[0] + wp.clamp(bodies.layout[i], 0, choices[1] - 1)
    frame = bodies.layouts.frames[layout]
    corner = pos + rotate(wp.vec2(frame[0], frame[1]), heading(angle))
    return Outline(kind, corner, heading(angle + frame[2]), wp.vec2(UNBOUNDED), 0.0, layout, frame[3])


@wp.func(inline=True)
def outline_of(bodies: EnvBodies, i: int, kind: int) -> Outline:
    return outline_at(bodies, i, kind, bodies.pos[i], bodies.angle[i])


@wp.func
def in_layout(a: Outline, point: wp.vec2) -> wp.vec2:
    """From the world's frame to that of the layout of a polygon or map."""
    return unrotate(point - a.centre, a.axis) / a.scale


@wp.func
def from_layout(a: Outline, point: wp.vec2) -> wp.vec2:
    return a.centre + rotate(a.scale * point, a.axis)


@wp.func
def point_outline(pos: wp.vec2) -> Outline:
    return outline(DISC, pos, 0.0, wp.vec2(0.0, 0.0))


@wp.func
def seen_from(a: Outline, origin: wp.vec2, axis: wp.vec2) -> Outline:
    """`a` in the frame at `origin` whose x axis is `axis`."""
    return Outline(
        a.kind, unrotate(a.centre - origin, axis), unrotate(a.axis, axis), a.half, a.radius, a.layout, a.scale
    )


@wp.func
def bounding_radius(kind: int, size: wp.vec2) -> float:
    if kind == DISC or kind == POLYGON:
        return size[0]
    return wp.where(kind == MAP, UNBOUNDED, 0.5 * wp.where(kind == LINE, size[0], wp.length(size)))


@wp.func
def reach_of(a: Outline) -> float:
    """m: its bounding radius."""
    if a.kind == DISC:
        return a.radius
    return wp.where(a.kind == POLYGON, a.scale, wp.length(a.half))


@wp.func
def extent(a: Outline, direction: wp.vec2) -> float:
    """How far a's rectangle reaches from its centre, along a unit vector."""
    return wp.dot(a.half, wp.abs(unrotate(direction, a.axis)))


@wp.func
def tilt(a: Outline, b: Outline) -> float:
    """About the rad by which two rectangles are turned from having parallel faces."""
    return wp.dot(a.axis, b.axis) * cross(a.axis, b.axis)


@wp.func
def _overhang(a: Outline, b: Outline, side: float) -> float:
    """How far b's rectangle lies beyond a's, along a's axes: its near side for -1, its far side for +1."""
    turn = wp.abs(unrotate(b.axis, a.axis))
    spread = wp.vec2(wp.dot(b.half, turn), b.half[0] * turn[1] + b.half[1] * turn[0])
    return wp.max(wp.abs(unrotate(b.centre - a.centre, a.axis)) + side * spread - a.half)


@wp.func
def contains(a: Outline, b: Outline) -> bool:
    """Whether b's rectangle (a disc's centre) is strictly inside a's."""
    return _overhang(a, b, 1.0) < 0.0


@wp.func(inline=True)
def separation(a: Outline, b: Outline) -> float:
    """At most the distance from a line or box to b's rectangle (a disc's centre). Needs a.kind >= b.kind.

    It looks for a separating axis, so a long wall is near only what really is near it.
    """
    if b.kind == DISC:
        beyond = wp.max(wp.abs(unrotate(b.centre - a.centre, a.axis)) - a.half)
        return wp.where(a.kind == HOLLOW_BOX, wp.abs(beyond), beyond)
    outside = wp.max(_overhang(a, b, -1.0), _overhang(b, a, -1.0))
    if a.kind == HOLLOW_BOX:
        return wp.max(outside, -_overhang(a, b, 1.0))
    return outside


@wp.func(inline=True)
def least_clearance(a: Outline, b: Outline) -> float:
    """A quick lower bound on the `clearance`. Needs a.kind >= b.kind."""
    if a.kind == DISC:
        return wp.length(a.centre - b.centre) - a.radius - b.radius
    return separation(a, b) - b.radius - SKIN


@wp.func
def farther_than(a: Outline, b: Outline, margin: float) -> bool:
    """The broad phase: true only if the clearance surely exceeds `margin`. Needs a.kind >= b.kind."""
    if a.kind == DISC:
        reach = a.radius + b.radius + margin + TIE
        return wp.length_sq(a.centre - b.centre) > reach * reach
    return separation(a, b) > b.radius + SKIN + margin + TIE


@wp.func
def project(a: Outline, point: wp.vec2) -> wp.vec2:
    """The point of a line or of a box's outline that is nearest to `point`, inside or outside."""
    local = unrotate(point - a.centre, a.axis)
    room = a.half - wp.abs(local)
    x = wp.clamp(local[0], -a.half[0], a.half[0])
    y = wp.clamp(local[1], -a.half[1], a.half[1])
    if room[0] > 0.0 and room[1] > 0.0:
        if room[0] <= room[1]:
            x = wp.sign(local[0]) * a.half[0]
        else:
            y = wp.sign(local[1]) * a.half[1]
    return a.centre + rotate(wp.vec2(x, y), a.axis)


@wp.func
def side_of(a: Outline, k: int) -> Outline:
    """Of a box: the line at +x, -x, +y or -y of its frame."""
    sign = wp.where(k % 2 == 0, 1.0, -1.0)
    shift = wp.where(k < 2, wp.vec2(sign * a.half[0], 0.0), wp.vec2(0.0, sign * a.half[1]))
    half = wp.where(k < 2, wp.vec2(0.0, a.half[1]), wp.vec2(a.half[0], 0.0))
    return rectangle(LINE, a.centre + rotate(shift, a.axis), a.axis, half)


@wp.func
def line_between(kind: int, start: wp.vec2, end: wp.vec2) -> Outline:
    return rectangle(kind, 0.5 * (start + end), wp.normalize(end - start), wp.vec2(0.5 * wp.length(end - start), 0.0))


@wp.func
def _corner(a: Outline, x: float, y: float) -> wp.vec2:
    return a.centre + rotate(wp.vec2(x * a.half[0], y * a.half[1]), a.axis)


@wp.func
def _consider(best: Nearest, on_a: wp.vec2, on_b: wp.vec2) -> Nearest:
    gap = on_a - on_b
    if wp.length(gap - best.gap) < TIE:
        if wp.length_sq(on_a - best.start) > wp.length_sq(best.end - best.start):
            return Nearest(best.distance, best.gap, best.start, on_a)
        return best
    if wp.length(gap) < best.distance:
        return Nearest(wp.length(gap), gap, on_a, on_a)
    return best


@wp.func
def _consider_corners(best: Nearest, a: Outline, b: Outline, x: float, y: float) -> Nearest:
    of_a = _corner(a, x, y)
    of_b = _corner(b, x, y)
    return _consider(_consider(best, of_a, project(b, of_a)), project(a, of_b), of_b)


@wp.func
def nearest_points(a: Outline, b: Outline) -> tuple[wp.vec2, wp.vec2]:
    """The nearest points of a and b, a disc counting as its centre. Needs a.kind >= b.kind.

    Crossing outlines give one point twice. Parallel faces give the middle of their overlap, so that a body
    lying flat on another is not spun.
    """
    if form() == PUSHED_DISCS or a.kind == DISC:
        return a.centre, b.centre
    if b.kind == DISC:
        return project(a, b.centre), b.centre
    meet = _overhang(a, b, -1.0) <= 0.0 and _overhang(b, a, -1.0) <= 0.0
    if meet and not contains(a, b) and not contains(b, a):
        return b.centre, b.centre
    # Of two outlines that do not cross, one comes nearest to the other at a corner.
    none = Nearest(1.0e18, wp.vec2(1.0e18, 0.0), a.centre, a.centre)
    ends = _consider_corners(_consider_corners(none, a, b, 1.0, 1.0), a, b, -1.0, 1.0)
    best = _consider_corners(_consider_corners(ends, a, b, 1.0, -1.0), a, b, -1.0, -1.0)
    on_a = 0.5 * (best.start + best.end)
    return on_a, on_a - best.gap


@wp.func
def thickness(a: Outline, b: Outline) -> float:
    """The distance between the nearest points at which a and b touch. Needs a.kind >= b.kind."""
    return wp.where(a.kind == DISC, a.radius, SKIN) + b.radius


@wp.func
def ordered(a: Outline, b: Outline) -> tuple[Outline, Outline]:
    """The greater kind first."""
    if a.kind >= b.kind:
        return a, b
    return b, a


@wp.func
def clearance(a: Outline, b: Outline) -> float:
    """The distance between two surfaces, negative when the bodies overlap. Needs a.kind >= b.kind."""
    on_a, on_b = nearest_points(a, b)
    inside = (a.kind == BOX and contains(a, b)) or (b.kind == BOX and contains(b, a))
    return wp.where(inside, -1.0, 1.0) * wp.length(on_a - on_b) - thickness(a, b)
