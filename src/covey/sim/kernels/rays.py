"""Where a ray from the origin first meets a body. Distances are in metres; a miss is infinite."""

import warp as wp

from covey.sim.kernels.cells import Face, march
from covey.sim.kernels.forms import is_layout
from covey.sim.kernels.geometry import Outline, cross, in_layout, right_of, unrotate
from covey.sim.kernels.types import BOX, DISC, POLYGON, Layouts

PARALLEL = 1.0e-12


@wp.func
def _hit_disc(centre: wp.vec2, radius: float, direction: wp.vec2) -> float:
    along = wp.dot(centre, direction)
    beyond = wp.length_sq(centre) - radius * radius
    if beyond < 0.0:
        return 0.0
    lateral = cross(direction, centre)
    if wp.where(along > 0.0, wp.abs(lateral), radius) < radius:
        return wp.abs(along - wp.sqrt(radius * radius - lateral * lateral))
    return wp.inf


@wp.func
def _slab(origin: float, direction: float, half: float) -> wp.vec2:
    """The distances at which a ray enters and leaves the strip |x| < half."""
    if wp.abs(direction) < PARALLEL:
        return wp.where(wp.abs(origin) < half, wp.vec2(-wp.inf, wp.inf), wp.vec2(wp.inf, -wp.inf))
    near = -wp.sign(direction) * half
    return wp.vec2((near - origin) / direction, (-near - origin) / direction)


@wp.func
def _hit_simple(body: Outline, direction: wp.vec2) -> float:
    """Of a disc, line or box."""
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


@wp.func
def _first_edge(layouts: Layouts, layout: int, origin: wp.vec2, direction: wp.vec2) -> Face:
    """Of a polygon. A ray that crosses an odd number of edges began inside."""
    first = Face(wp.inf, origin, direction)
    inside = bool(False)
    only_bin = layouts.grids[layout][3]
    for k in range(layouts.starts[only_bin], layouts.starts[only_bin + 1]):
        edge = layouts.edges[k]
        start = wp.vec2(edge[0], edge[1]) - origin
        end = wp.vec2(edge[2], edge[3]) - origin
        if (cross(direction, start) > 0.0) != (cross(direction, end) > 0.0):  # A corner counts for one edge only.
            distance = cross(start, end) / (cross(direction, end) - cross(direction, start))
            if distance >= 0.0:
                inside = not inside
                if distance < first.distance:
                    first = Face(distance, start + origin, right_of(end - start))
    return wp.where(inside, Face(0.0, origin, direction), first)


@wp.func
def first_face(layouts: Layouts, body: Outline, origin: wp.vec2, direction: wp.vec2, reach: float) -> Face:
    """Of a polygon or map. The ray is in the frame and the units of its layout."""
    if body.kind == POLYGON:
        return _first_edge(layouts, body.layout, origin, direction)
    return march(layouts.room, layouts.grids[body.layout], origin, direction, reach)


@wp.func_grad(first_face)
def _choice(layouts: Layouts, body: Outline, origin: wp.vec2, direction: wp.vec2, reach: float, adjoint: Face):  # type: ignore[no-untyped-def]  # noqa: ANN202
    """Which face is hit is a choice, not a quantity."""


@wp.func
def _hit_layout(layouts: Layouts, body: Outline, direction: wp.vec2, reach: float) -> float:
    origin = in_layout(body, wp.vec2(0.0, 0.0))
    way = unrotate(direction, body.axis)
    face = first_face(layouts, body, origin, way, reach / body.scale)
    if face.distance == 0.0 or face.distance == wp.inf:
        return face.distance
    return body.scale * wp.max(wp.dot(face.point - origin, face.normal) / wp.dot(way, face.normal), 0.0)


@wp.func(inline=True)
def hit(layouts: Layouts, body: Outline, direction: wp.vec2, reach: float) -> float:
    """From inside a solid body it is 0, and from inside a hollow box, that of the wall. Beyond `reach` it may miss."""
    if is_layout(body.kind):
        return _hit_layout(layouts, body, direction, reach)
    return _hit_simple(body, direction)
