"""Whether the moves of two pieces in a substep must be cut short, and where they meet.

Outlines never cross. A disc may sink into what it meets, as long as the spring between them can stop it in time; if
not, it is stopped at the surface. Each function takes the pieces a and b at the start of the move, and at its end.
"""

import warp as wp

from covey.sim.kernels.geometry import (
    FLAT,
    SKIN,
    STANDOFF,
    TIE,
    Outline,
    cross,
    extent,
    line_between,
    project,
    rectangle,
    right_of,
    rotate,
    tilt,
    unrotate,
)
from covey.sim.kernels.types import DISC, EDGE, LINE

SLOP = 1.0e-4  # m: a stop leaves this much to spare, so that a small disturbance does not call for another
CROSSED = -0.5 * STANDOFF  # m: outlines with less of a gap were put down across each other, and not just on each other
UNYIELDING = 1.0e9  # as the resistance of a spring
_ALIGNED = 0.995  # the cosine of 0.1 rad
NEVER = 2.0  # as a share of a move
_DEEPEST_DISCS = 0.8  # of the sum of their radii. Default robots that meet head on at top speed stay within it.
_DEEPEST_DRIVEN = 0.3  # of its radius, into an outline. A motor would bury a disc up to its centre.


@wp.struct
class Impact:
    """Two points along a face, which may be one."""

    time: float  # the share of the move made before it; 1 if only turning causes it; or NEVER
    normal: wp.vec2  # from a to b
    levers: wp.vec2  # m: of a push along the normal at the first point, about the centres of a and of b
    span: float  # m: how much greater both are at the second point
    gaps: wp.vec2  # m: at the two points after the move, less what they should be


@wp.func
def no_impact() -> Impact:
    return Impact(NEVER, wp.vec2(0.0, 0.0), wp.vec2(0.0, 0.0), 0.0, wp.vec2(0.0, 0.0))


@wp.func
def deepest(kind: int, thick: float, driven: bool) -> float:
    """m: how far a disc may sink into a body of that `kind`. `thick` is the `thickness` of the two."""
    if kind == DISC:
        return _DEEPEST_DISCS * thick
    return wp.where(driven, SKIN + _DEEPEST_DRIVEN * (thick - SKIN), thick - STANDOFF)


@wp.func
def is_gentle(depth: float, closing: float, allowed: float, resistance: float) -> bool:
    """Whether a disc stays within the `allowed` depth, both in this substep and until the spring has stopped it.

    It is `closing` by that many metres in a substep. `resistance` is the square of the spring's rad in a substep.
    """
    return depth + closing <= allowed and closing * closing <= resistance * (allowed * allowed - depth * depth)


@wp.func
def _beyond(point: wp.vec2, half: wp.vec2) -> wp.vec2:
    """From the nearest point of a rectangle at the origin."""
    return point - wp.min(wp.max(point, -half), half)


@wp.func(inline=False)
def of_disc(
    a0: Outline, a1: Outline, b0: wp.vec2, b1: wp.vec2, thick: float, allowed: float, resistance: wp.vec2
) -> Impact:
    """b is a disc's centre. `resistance` is as for `is_gentle`; and what a lever of 1 m on a would add to that."""
    start = unrotate(b0 - a0.centre, a0.axis)
    way = unrotate(b1 - a1.centre, a1.axis) - start
    depth = wp.max(thick - wp.length(_beyond(start, a0.half)), 0.0)
    if is_gentle(depth, wp.length(way), allowed, resistance[0]):
        return no_impact()
    time = 0.0
    for _ in range(4):  # Newton's method. The distance is convex, so it never overshoots.
        offset = _beyond(start + time * way, a0.half)
        rate = wp.max(-wp.dot(way, wp.normalize(offset)), 1.0e-9)
        time = wp.min(time + wp.max(wp.length(offset) - thick, 0.0) / rate, NEVER)
    centre = start + time * way
    normal = wp.normalize(_beyond(centre, a0.half))
    closing = -wp.dot(way, normal)
    after = wp.length(_beyond(centre, a0.half)) - thick - (1.0 - time) * closing
    lever = cross(centre, normal)
    if time >= 1.0 or closing <= 0.0 or after >= -wp.max(depth, STANDOFF + SLOP):
        return no_impact()
    if is_gentle(depth, closing, allowed, resistance[0] + resistance[1] * lever * lever):
        return no_impact()
    gap = after + wp.max(depth - SLOP, STANDOFF)
    return Impact(time, rotate(normal, a1.axis), wp.vec2(lever, 0.0), 0.0, wp.vec2(gap, gap))


@wp.func
def of_point(a0: Outline, a1: Outline, b0: wp.vec2, b1: wp.vec2) -> Impact:
    """b is a point that may not cross a."""
    return of_disc(a0, a1, b0, b1, 2.0 * STANDOFF, 1.5 * STANDOFF, wp.vec2(UNYIELDING, 0.0))


@wp.func
def turns_far(a0: Outline, a1: Outline) -> bool:
    return wp.dot(a0.axis, a1.axis) < _ALIGNED


@wp.func
def reversed_of(impact: Impact) -> Impact:
    """With a and b exchanged."""
    return Impact(impact.time, -impact.normal, -wp.vec2(impact.levers[1], impact.levers[0]), -impact.span, impact.gaps)


@wp.func
def _rim(a: Outline, point: wp.vec2) -> wp.vec2:
    if a.kind == DISC:
        return a.centre + a.radius * wp.normalize(point - a.centre)
    return project(a, point)


@wp.func(inline=False)
def of_slit(a: Outline, post: Outline, b0: wp.vec2, b1: wp.vec2, radius: float, from_end: bool) -> Impact:
    """A disc's centre may not cross a line between two fixed pieces that is shorter than its diameter.

    The shortest is looked for from one end of the move, by going back and forth between the two.
    """
    seed = wp.where(post.kind == DISC, post.centre, wp.where(a.kind == DISC, a.centre, wp.where(from_end, b1, b0)))
    ours = _rim(a, _rim(post, _rim(a, seed)))
    theirs = _rim(post, ours)
    gate = line_between(LINE, ours, theirs)
    start = unrotate(b0 - gate.centre, gate.axis)
    end = unrotate(b1 - gate.centre, gate.axis)
    closing = wp.abs(start[1]) - wp.sign(start[1]) * end[1]
    if gate.half[0] >= radius or closing <= 0.0 or wp.abs(start[1]) - closing >= STANDOFF - SLOP:
        return no_impact()
    if wp.abs(wp.lerp(start[0], end[0], wp.min(wp.abs(start[1]) / closing, 1.0))) >= gate.half[0]:
        return no_impact()
    kept = wp.min(wp.abs(start[1]) + SLOP, wp.sqrt(radius * radius - gate.half[0] * gate.half[0]))
    gap = wp.abs(start[1]) - closing - wp.max(kept, wp.min(wp.abs(start[1]) + SLOP, STANDOFF))
    normal = -wp.sign(start[1]) * right_of(gate.axis)
    return Impact(wp.clamp(1.0 + gap / closing, 0.0, 1.0), normal, wp.vec2(0.0, 0.0), 0.0, wp.vec2(gap, gap))


@wp.func
def _axis(a: Outline, b: Outline, k: int) -> wp.vec2:
    """One of the four that may separate two rectangles."""
    along = wp.where(k < 2, a.axis, b.axis)
    return wp.where(k % 2 == 0, along, right_of(along))


@wp.func
def _gap(a: Outline, b: Outline, axis: wp.vec2) -> float:
    return wp.abs(wp.dot(b.centre - a.centre, axis)) - extent(a, axis) - extent(b, axis)


@wp.func(inline=False)
def _widest(a: Outline, b: Outline) -> tuple[float, int]:
    """The widest gap between two rectangles along any `_axis`, and which that is."""
    most = _gap(a, b, a.axis)
    which = 0
    for k in range(1, 4):
        gap = _gap(a, b, _axis(a, b, k))
        which = wp.where(gap > most, k, which)
        most = wp.max(gap, most)
    return most, which


@wp.func
def _sweep(a: Outline, b: Outline, way: wp.vec2, least: float) -> tuple[float, int]:
    """When b, sliding that `way` past a, comes within `least` of it along every `_axis`; and which is the last."""
    enter = -1.0
    leave = NEVER
    entry = 0
    for k in range(4):
        axis = _axis(a, b, k)
        offset = wp.dot(b.centre - a.centre, axis)
        gap = _gap(a, b, axis) - least
        closing = -wp.sign(offset) * wp.dot(way, axis)
        speed = wp.max(wp.abs(closing), 1.0e-9)
        leave = wp.min(leave, wp.where(closing > 0.0, 2.0 * wp.abs(offset) - gap, -gap) / speed)
        time = wp.where(closing > 0.0, gap / speed, NEVER)
        entry = wp.where(gap >= 0.0 and time > enter, k, entry)
        enter = wp.where(gap >= 0.0, wp.max(time, enter), enter)
    return wp.where(enter >= 0.0 and enter < 1.0 and enter <= leave + 1.0e-5, enter, NEVER), entry


@wp.func
def parting(impact: Impact, of_a: wp.vec3, of_b: wp.vec3) -> wp.vec2:
    """How much the gaps at the two points grow, if a and b change their x, y and angle by that much."""
    way = of_b - of_a
    first = wp.dot(wp.vec2(way[0], way[1]), impact.normal) + of_b[2] * impact.levers[1] - of_a[2] * impact.levers[0]
    return wp.vec2(first, first + way[2] * impact.span)


@wp.func
def _against_face(a: Outline, b: Outline, end_on: bool) -> Impact:
    """The part of b's nearest face that lies over a face of a, with its present gaps."""
    axis = wp.where(end_on, a.axis, right_of(a.axis))
    half = wp.where(end_on, a.half, wp.vec2(a.half[1], a.half[0]))
    normal = wp.sign(wp.dot(b.centre - a.centre, axis)) * axis
    # From here on, a vector is (height over that face, lever).
    centre = wp.vec2(wp.dot(b.centre - a.centre, normal) - half[0], cross(b.centre - a.centre, normal))
    length = wp.vec2(wp.dot(b.axis, normal), cross(b.axis, normal))
    width = right_of(length)
    upright = wp.abs(length[0]) > wp.abs(width[0])
    down = wp.where(upright, b.half[0] * length, b.half[1] * width)
    along = wp.where(upright, b.half[1] * width, b.half[0] * length)
    middle = centre - wp.sign(down[0]) * down
    run = wp.sign(along[1]) * along
    first = middle + wp.clamp((-half[1] - middle[1]) / wp.max(run[1], 1.0e-9), -1.0, 1.0) * run
    second = middle + wp.clamp((half[1] - middle[1]) / wp.max(run[1], 1.0e-9), -1.0, 1.0) * run
    levers = wp.vec2(first[1], first[1] - centre[1])
    return Impact(0.0, normal, levers, second[1] - first[1], wp.vec2(first[0], second[0]))


@wp.func
def _part_way(a0: Outline, a1: Outline, time: float) -> tuple[Outline, wp.vec3]:
    """Where a piece is at that time; and about how much its x, y and angle change afterwards."""
    then = rectangle(
        a0.kind, wp.lerp(a0.centre, a1.centre, time), wp.normalize(wp.lerp(a0.axis, a1.axis, time)), a0.half
    )
    way = a1.centre - then.centre
    return then, wp.vec3(way[0], way[1], cross(then.axis, a1.axis))


@wp.func(inline=False)
def _along_axis(a0: Outline, a1: Outline, b0: Outline, b1: Outline, k: int, time: float) -> Impact:
    """With the gaps themselves, after the move."""
    a, of_a = _part_way(a0, a1, time)
    b, of_b = _part_way(b0, b1, time)
    found = _against_face(wp.where(k < 2, a, b), wp.where(k < 2, b, a), k % 2 == 0)
    if k >= 2:
        found = reversed_of(found)
    # Until all impacts are resolved, a stack's boxes tilt a little. Pushing along that tilt would slide them apart.
    at_first = wp.sign(wp.dot(_axis(a0, b0, k), found.normal)) * _axis(a0, b0, k)
    normal = wp.where(wp.dot(at_first, found.normal) > _ALIGNED, at_first, found.normal)
    return Impact(time, normal, found.levers, found.span, found.gaps + parting(found, of_a, of_b))


@wp.func
def _shrunk(a: Outline, to_centre: bool) -> Outline:
    return rectangle(a.kind, a.centre, a.axis, wp.where(to_centre and a.kind != EDGE, wp.vec2(0.0, 0.0), a.half))


@wp.func
def _of_rectangles(a0: Outline, a1: Outline, b0: Outline, b1: Outline, hold_flat: bool) -> Impact:
    gap, _ = _widest(a0, b0)
    if gap < CROSSED:
        return no_impact()
    flat = hold_flat and (
        tilt(a0, b0) * tilt(a1, b1) < 0.0 or wp.min(wp.abs(tilt(a0, b0)), wp.abs(tilt(a1, b1))) < FLAT
    )
    standoff = wp.where(flat, SKIN - STANDOFF, STANDOFF)
    slop = wp.where(flat, TIE, SLOP)  # With no friction, the least tilt makes a stack slide.
    least = wp.min(gap, standoff - slop)
    wanted = wp.min(gap + SLOP, standoff)
    time, entry = _sweep(a0, b0, b1.centre - b0.centre - (a1.centre - a0.centre), least)
    found = no_impact()
    if time < NEVER:
        found = _along_axis(a0, a1, b0, b1, entry, time)
    if found.time == NEVER or wp.min(found.gaps) >= least:
        left, widest = _widest(a1, b1)
        if left >= least:
            return no_impact()
        found = _along_axis(a0, a1, b0, b1, widest, 1.0)
        if wp.min(found.gaps) >= least:
            found = Impact(1.0, found.normal, found.levers, 0.0, wp.vec2(left, left))
    return Impact(found.time, found.normal, found.levers, found.span, found.gaps - wp.vec2(wanted))


@wp.func(inline=False)
def of_outlines(a0: Outline, a1: Outline, b0: Outline, b1: Outline, hold_flat: bool) -> Impact:
    """Lines, boxes and edges. Of two that were put down across each other, the smaller counts as its centre.

    A spring that acts at one corner would rock a body that lies flat on another. So if they may `hold_flat`, faces
    that are parallel at some moment of the move are stopped as soon as they touch.
    """
    gap, _ = _widest(a0, b0)
    smaller = wp.length_sq(a0.half) < wp.length_sq(b0.half) and a0.kind != EDGE
    ours = gap < CROSSED and smaller
    theirs = gap < CROSSED and not smaller
    return _of_rectangles(_shrunk(a0, ours), _shrunk(a1, ours), _shrunk(b0, theirs), _shrunk(b1, theirs), hold_flat)
