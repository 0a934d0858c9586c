"""Where two bodies, or two of their pieces, press on each other. Each function needs a.kind >= b.kind."""

import warp as wp

from covey.sim.kernels.forms import PUSHED_DISCS, form
from covey.sim.kernels.geometry import (
    FLAT,
    SKIN,
    STANDOFF,
    TIE,
    Outline,
    extent,
    nearest_points,
    project,
    reach_of,
    right_of,
    rotate,
    side_of,
    thickness,
    tilt,
    unrotate,
)
from covey.sim.kernels.pieces import inner_point, piece
from covey.sim.kernels.types import BOX, DISC, EDGE, HOLLOW_BOX, POLYGON, Layouts

MIN_DISTANCE = 1.0e-6  # m: points closer than this give a force no direction
_SQUARE = 1.0e-3  # rad: directions this near to a right angle count as one


@wp.struct
class Touch:
    overlap: float  # m; negative if they do not touch
    normal: wp.vec2  # the direction of the force on a
    on_a: wp.vec2  # m: where it acts, or a disc's centre
    on_b: wp.vec2


@wp.func
def _no_touch() -> Touch:
    return Touch(-1.0, wp.vec2(0.0, 0.0), wp.vec2(0.0, 0.0), wp.vec2(0.0, 0.0))


@wp.func
def _depth(a: Outline, surface: wp.vec2, towards_a: wp.vec2) -> float:
    """How far to move from a solid box's surface to draw level with its centre; 0 for other shapes."""
    return wp.where(a.kind == BOX, wp.dot(a.centre - surface, towards_a), 0.0)


@wp.func
def _uncrossed(a: Outline, b: Outline, on_a: wp.vec2, on_b: wp.vec2, hold_flat: bool) -> Touch:
    """A solid box pushes from a point deep inside it, so that it also expels what is past its outline.

    If impacts `hold_flat` faces, no spring acts on those at the depth at which they are held.
    """
    gap = wp.length(on_a - on_b)
    towards_a = (on_a - on_b) / gap
    depth_a = _depth(a, on_a, towards_a)
    depth_b = _depth(b, on_b, -towards_a)
    apart = gap + depth_a + depth_b  # between the two inner points, along towards_a
    overlap = thickness(a, b) + wp.abs(depth_a) + wp.abs(depth_b) - wp.abs(apart)
    held = hold_flat and wp.abs(tilt(a, b)) < FLAT and overlap < 1.5 * STANDOFF
    return Touch(wp.where(held or wp.abs(apart) < MIN_DISTANCE, -1.0, overlap), wp.sign(apart) * towards_a, on_a, on_b)


@wp.func
def _shorter(best: wp.vec3, a: Outline, b: Outline, axis: wp.vec2, apart: wp.vec2) -> wp.vec3:
    """`best` is a way out for a, and its length in metres. This tries `axis`, on the side of `apart`."""
    way = wp.sign(wp.dot(apart, axis)) * axis
    depth = extent(a, axis) + extent(b, axis) - wp.dot(a.centre - b.centre, way)
    return wp.where(depth < best[2], wp.vec3(way[0], way[1], depth), best)


@wp.func(inline=False)
def _crossed(a: Outline, b: Outline, apart: wp.vec2) -> Touch:
    """Outlines that cross are pushed apart the shortest way. `apart` leads from the body of b to that of a."""
    of_a = _shorter(_shorter(wp.vec3(1.0e18), a, b, a.axis, apart), a, b, right_of(a.axis), apart)
    way = _shorter(_shorter(of_a, a, b, b.axis, apart), a, b, right_of(b.axis), apart)
    point = 0.5 * (project(a, b.centre) + project(b, a.centre))
    return Touch(wp.max(way[2], 0.0) + SKIN, wp.vec2(way[0], way[1]), point, point)


@wp.func
def _nearest_side(a: Outline, point: wp.vec2) -> Outline:
    local = unrotate(point - a.centre, a.axis)
    beyond = wp.abs(local) - a.half
    return side_of(a, wp.where(beyond[0] > beyond[1], wp.where(local[0] > 0.0, 0, 1), wp.where(local[1] > 0.0, 2, 3)))


@wp.func
def _takes_in(a: Outline, b: Outline) -> bool:
    """Whether a is a hollow box that has room for b. Its sides then push b in or out, by where it mostly is."""
    return a.kind == HOLLOW_BOX and reach_of(b) < wp.min(a.half)


@wp.func
def of_bodies(a: Outline, b: Outline, solid: bool, hold_flat: bool) -> Touch:
    """Discs, lines and boxes. Unless they are `solid`, outlines that cross exert no force, as in VMAS."""
    on_a, on_b = nearest_points(a, b)
    if wp.length_sq(on_a - on_b) > 0.0:
        return _uncrossed(a, b, on_a, on_b, hold_flat)
    if form() == PUSHED_DISCS or b.kind == DISC or not solid:
        return _no_touch()
    if _takes_in(a, b):
        side = _nearest_side(a, b.centre)
        return _crossed(side, b, side.centre - b.centre)
    if _takes_in(b, a):
        side = _nearest_side(b, a.centre)
        return _crossed(a, side, a.centre - side.centre)
    return _crossed(a, b, a.centre - b.centre)


@wp.func
def _owns(layouts: Layouts, a: Outline, k: int, edge: Outline, point: wp.vec2, outward: wp.vec2) -> bool:
    """Whether piece `k` of `a` is the one to push `outward` at that `point`. At a corner, only one edge does."""
    if edge.kind != EDGE:
        return True
    at_start = wp.dot(edge.centre - point, edge.axis) > edge.half[0] - TIE
    facing = wp.where(at_start, rotate(layouts.before[k], a.axis), right_of(edge.axis))
    return wp.dot(outward, edge.axis) <= _SQUARE and wp.dot(outward, facing) > _SQUARE


@wp.func(inline=False)
def of_pieces(layouts: Layouts, a: Outline, b: Outline, ours: int, theirs: int, hold_flat: bool) -> Touch:
    """Of a polygon or map, and of any other body."""
    edge = piece(layouts, a, ours)
    other = piece(layouts, b, theirs)
    on_a, on_b = nearest_points(edge, other)
    if wp.length_sq(on_a - on_b) > 0.0:
        touch = _uncrossed(edge, other, on_a, on_b, hold_flat)
        if _owns(layouts, a, ours, edge, on_a, -touch.normal) and _owns(layouts, b, theirs, other, on_b, touch.normal):
            return touch
        return _no_touch()
    if b.kind == DISC:
        return _no_touch()
    if a.kind == POLYGON and (b.kind == HOLLOW_BOX or (b.kind < POLYGON and reach_of(b) > reach_of(a))):
        return _crossed(edge, other, inner_point(layouts, a) - wp.where(_takes_in(b, a), other.centre, b.centre))
    outward = right_of(edge.axis)  # The larger body pushes from its edge, unless the other is mostly behind that.
    if wp.dot(wp.where(b.kind == POLYGON, inner_point(layouts, b), b.centre) - edge.centre, outward) <= 0.0:
        return _no_touch()
    crossed = _crossed(edge, other, -outward)
    return Touch(crossed.overlap, -outward, crossed.on_a, crossed.on_b)


@wp.func
def expelling(layouts: Layouts, a: Outline, b: Outline, ours: int) -> Touch:
    """A polygon or map pushes what is inside it towards its nearest edge, no harder for being deep inside."""
    point = inner_point(layouts, b)
    way_out = project(piece(layouts, a, ours), point) - point
    return Touch(reach_of(b) + SKIN, -wp.normalize(way_out), point, point)
