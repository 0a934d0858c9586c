"""Where a ray from the origin first meets a body. Distances are in metres; a miss is infinite."""

import warp as wp

from covey.sim.kernels.geometry import Outline, cross, unrotate
from covey.sim.kernels.types import BOX, DISC

PARALLEL = 1.0e-12


@wp.func
def _hit_disc(centre: wp.vec2, radius: float, direction: wp.vec2) -> float:
    along = wp.dot(centre, direction)
    beyond = wp.length_sq(centre) - radius * radius
    if beyond < 0.0:
        return 0.0
    aside = cross(direction, centre)
    if wp.where(along > 0.0, wp.abs(aside), radius) < radius:
        return wp.abs(along - wp.sqrt(radius * radius - aside * aside))
    return wp.inf


@wp.func
def _slab(origin: float, direction: float, half: float) -> wp.vec2:
    """The distances at which a ray enters and leaves the strip |x| < half."""
    if wp.abs(direction) < PARALLEL:
        return wp.where(wp.abs(origin) < half, wp.vec2(-wp.inf, wp.inf), wp.vec2(wp.inf, -wp.inf))
    near = -wp.sign(direction) * half
    return wp.vec2((near - origin) / direction, (-near - origin) / direction)


@wp.func
def hit(body: Outline, direction: wp.vec2) -> float:
    """From inside a solid body the distance is 0. From inside a hollow box it is that of the wall."""
    if body.kind == DISC:
        return _hit_disc(body.centre, body.radius, direction)
    start = unrotate(-body.centre, body.axis)
    way = unrotate(direction, body.axis)
    x = _slab(start[0], way[0], body.half[0])
    y = _slab(start[1], way[1], body.half[1])
    enter = wp.max(x[0], y[0])
    leave = wp.min(x[1], y[1])
    if leave < enter or leave < 0.0:
        return wp.inf
    if enter >= 0.0:
        return enter
    return wp.where(body.kind == BOX, 0.0, leave)
