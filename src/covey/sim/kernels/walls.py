"""Fixed lines and boxes hold at any speed.

A soft contact can be outrun, so each move is also swept against the walls. What may not touch one is the body's
core: a box's outline, or a disc's centre, which no ordinary contact reaches. A move that would touch is pushed
back along the wall's normal, and tried again. After three walls, the body stays where it was.
"""

import warp as wp

from covey.sim.kernels.forces import share_a_pin
from covey.sim.kernels.geometry import (
    Outline,
    bounding_radius,
    extent,
    outline,
    outline_of,
    point_outline,
    rotate,
    separation,
)
from covey.sim.kernels.motion import Motion, cut_short, motion_of
from covey.sim.kernels.types import BOX, DISC, FORCE, HOLLOW_BOX, LINE, VELOCITY, Bodies, Model, Team

STANDOFF = 1.0e-3  # m left between a core and the wall that stopped it
DRIVEN_CORE = 0.7  # of its radius. A motor would bury a disc up to its centre, so its core is the square inside it.
NEVER = 2.0  # as a share of a move


@wp.struct
class Hit:
    time: float  # the share of the move made before it; 1 if only turning causes it
    body: int  # the wall
    kind: int
    edge: int  # of a hollow box
    axis: int  # the normal lies along this of `_axis`


@wp.func
def piece(bodies: Bodies, j: int, kind: int, edge: int) -> Outline:
    """A convex part of a wall: all of it, or one edge of a hollow box."""
    wall = outline_of(bodies, j, kind)
    if kind != HOLLOW_BOX:
        return wall
    side = wp.where(edge % 2 == 0, 1.0, -1.0)
    shift = wp.where(edge < 2, wp.vec2(side * wall.half[0], 0.0), wp.vec2(0.0, side * wall.half[1]))
    half = wp.where(edge < 2, wp.vec2(0.0, wall.half[1]), wp.vec2(wall.half[0], 0.0))
    return Outline(LINE, wall.centre + rotate(shift, wall.axis), wall.axis, half, 0.0)


@wp.func
def _axis(wall: Outline, core: Outline, k: int) -> wp.vec2:
    along = wp.where(k < 2, wall.axis, core.axis)
    return wp.where(k % 2 == 0, along, wp.vec2(-along[1], along[0]))


@wp.func
def _gap(wall: Outline, core: Outline, direction: wp.vec2) -> float:
    """m: how far `core` lies beyond `wall` in that direction."""
    return wp.dot(core.centre - wall.centre, direction) - extent(wall, direction) - extent(core, direction)


@wp.func
def _core(team: Team, size: wp.vec2, wall: Outline, start: Motion, at: Motion) -> Outline:
    """The body's core when it is `at` a pose. If that crossed the wall at the `start`, it is just the centre."""
    core = outline(BOX, start.pos, start.angle, size)
    moved = outline(BOX, at.pos, at.angle, size)
    if team.kind == DISC:
        half = wp.vec2(wp.where(team.drive == FORCE, 0.0, DRIVEN_CORE * size[0]))
        core = Outline(BOX, start.pos, wall.axis, half, 0.0)
        moved = Outline(BOX, at.pos, wall.axis, half, 0.0)
    apart = separation(core, wall)
    if apart > 0.0:
        return moved
    if apart > -STANDOFF and wp.min(moved.half) > STANDOFF:  # It was put down on the wall.
        return Outline(BOX, moved.centre, moved.axis, moved.half - wp.vec2(STANDOFF), 0.0)
    return Outline(BOX, at.pos, wall.axis, wp.vec2(0.0, 0.0), 0.0)


@wp.func
def _sweep(wall: Outline, start: Outline, end: Outline) -> tuple[float, int]:
    """When a core first touches a wall, and along which axis: it slides from `start`, then turns into `end`."""
    enter = float(-wp.inf)
    leave = float(wp.inf)
    widest = float(-wp.inf)
    entry = int(0)
    way_out = int(0)
    for k in range(4):
        axis = _axis(wall, start, k)
        normal = wp.sign(wp.dot(start.centre - wall.centre, axis)) * axis
        gap = _gap(wall, start, normal)
        closing = wp.dot(start.centre - end.centre, normal)
        depth = 2.0 * (extent(wall, normal) + extent(start, normal))
        if closing > 0.0:
            leave = wp.min(leave, (gap + depth) / closing)
        elif closing < 0.0 and gap <= 0.0:
            leave = wp.min(leave, gap / closing)
        time = wp.where(closing > 0.0, gap / closing, wp.inf)
        if gap > 0.0 and time > enter:
            enter = time
            entry = k
        if gap > widest:
            widest = gap
            way_out = k
    if widest <= 0.0:  # It began inside: let it out.
        return NEVER, 0
    if enter <= wp.min(leave + 1.0e-5, 1.0):
        return enter, entry
    return wp.where(separation(end, wall) <= 0.0, 1.0, NEVER), way_out


@wp.func
def _first_hit(model: Model, team: Team, bodies: Bodies, i: int, new: Motion) -> Hit:
    old = motion_of(bodies, i)
    size = bodies.size[i]
    reach = wp.length(new.pos - old.pos) + bounding_radius(team.kind, size) + STANDOFF
    first = Hit(NEVER, -1, 0, 0, 0)
    for pair in range(model.walls.shape[0]):
        walls = model.walls[pair, 0]
        if model.walls[pair, 1].first != team.first:
            continue
        for j in range(walls.first, walls.last):
            if not bodies.active[j] or separation(outline_of(bodies, j, walls.kind), point_outline(old.pos)) > reach:
                continue
            if share_a_pin(model, i, j):
                continue
            for edge in range(wp.where(walls.kind == HOLLOW_BOX, 4, 1)):
                wall = piece(bodies, j, walls.kind, edge)
                time, axis = _sweep(wall, _core(team, size, wall, old, old), _core(team, size, wall, old, new))
                if time < first.time:
                    first = Hit(time, j, walls.kind, edge, axis)
    return first


@wp.func_grad(_first_hit)
def _no_gradient(model: Model, team: Team, bodies: Bodies, i: int, new: Motion, adjoint: Hit):  # type: ignore[no-untyped-def]  # noqa: ANN202
    """Which wall is hit is a choice, not a quantity."""


@wp.func
def _stopped(team: Team, bodies: Bodies, i: int, new: Motion, hit: Hit) -> Motion:
    old = motion_of(bodies, i)
    wall = piece(bodies, hit.body, hit.kind, hit.edge)
    start = _core(team, bodies.size[i], wall, old, old)
    axis = _axis(wall, start, hit.axis)
    normal = wp.sign(wp.dot(old.pos - wall.centre, axis)) * axis
    before = _gap(wall, start, normal)
    closing = wp.dot(old.pos - new.pos, normal)
    after = wp.min(before - closing, _gap(wall, _core(team, bodies.size[i], wall, old, new), normal))
    if team.drive > VELOCITY:
        share = wp.clamp((before - STANDOFF) / wp.max(before - after, 1.0e-9), 0.0, 1.0)
        return cut_short(team, old, new, share)
    vel = new.vel - wp.min(wp.dot(new.vel, normal), 0.0) * normal
    return Motion(new.pos + (STANDOFF - after) * normal, vel, new.angle, new.spin)


@wp.func
def held(model: Model, team: Team, bodies: Bodies, i: int, free: Motion) -> Motion:
    """Where body `i` ends up, given where it would go if there were no walls."""
    new = free
    hit = _first_hit(model, team, bodies, i, new)
    for _ in range(3):  # Warp unrolls this, so it can be differentiated.
        if hit.body >= 0:
            new = _stopped(team, bodies, i, new, hit)
            hit = _first_hit(model, team, bodies, i, new)
    if hit.body >= 0:
        return Motion(bodies.pos[i], wp.vec2(0.0, 0.0), bodies.angle[i], 0.0)
    return new
