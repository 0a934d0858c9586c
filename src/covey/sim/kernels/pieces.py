"""Bodies as convex pieces: the sides of a hollow box, the edges of a polygon or map, or else the whole body.

A map keeps its edges in square bins, so finding those near a point costs the same however large it is.
"""

import warp as wp

from covey.sim.kernels import geometry
from covey.sim.kernels.cells import nearest_cell, room_at
from covey.sim.kernels.forms import PUSHED_DISCS, form, is_layout, is_map
from covey.sim.kernels.geometry import (
    SKIN,
    TIE,
    Outline,
    from_layout,
    in_layout,
    line_between,
    nearest_points,
    reach_of,
    rotate,
    side_of,
    thickness,
)
from covey.sim.kernels.rays import first_face
from covey.sim.kernels.types import EDGE, HOLLOW_BOX, POLYGON, Layouts

WHOLE = -1  # as the number of a piece


@wp.struct
class Found:
    """Some of a body's pieces. Those of a polygon or map fill a rectangle of bins."""

    count: int
    first: int  # bin
    width: int  # bins in each of its rows
    stride: int  # bins from one row to the next


@wp.func(inline=False)
def _near_on_map(layouts: Layouts, a: Outline, point: wp.vec2, reach: float) -> Found:
    grid = layouts.grids[a.layout]
    middle = in_layout(a, point)
    low = nearest_cell(grid, middle - wp.vec2(reach / a.scale))
    high = nearest_cell(grid, middle + wp.vec2(reach / a.scale))
    stride = (grid[1] - 1) // layouts.bin_cells + 1
    left = int(low[0]) // layouts.bin_cells
    bottom = int(low[1]) // layouts.bin_cells
    first = grid[3] + bottom * stride + left
    width = int(high[0]) // layouts.bin_cells - left + 1
    count = int(0)
    for y in range(int(high[1]) // layouts.bin_cells - bottom + 1):
        count += layouts.starts[first + y * stride + width] - layouts.starts[first + y * stride]
    return Found(count, first, width, stride)


@wp.func(inline=True)
def near(layouts: Layouts, a: Outline, point: wp.vec2, reach: float) -> Found:
    """They include each piece that comes within `reach` metres of the `point`."""
    if is_map(a.kind):
        return _near_on_map(layouts, a, point, reach)
    if is_layout(a.kind):
        only = layouts.grids[a.layout][3]
        return Found(layouts.starts[only + 1] - layouts.starts[only], only, 1, 0)
    return Found(wp.where(a.kind == HOLLOW_BOX, 4, 1), 0, 0, 0)


@wp.func
def _nth_on_map(layouts: Layouts, found: Found, n: int) -> int:
    first = int(found.first)
    k = layouts.starts[first] + n
    stop = layouts.starts[first + found.width]
    while k >= stop:
        first += found.stride
        k += layouts.starts[first] - stop
        stop = layouts.starts[first + found.width]
    return k


@wp.func(inline=True)
def nth(layouts: Layouts, a: Outline, found: Found, n: int) -> int:
    """The number of one of those pieces."""
    if is_map(a.kind):
        return _nth_on_map(layouts, found, n)
    if is_layout(a.kind):
        return layouts.starts[found.first] + n
    return wp.where(a.kind == HOLLOW_BOX, n, WHOLE)


@wp.func(inline=False)
def _edge(a: Outline, ends: wp.vec4) -> Outline:
    return line_between(EDGE, from_layout(a, wp.vec2(ends[0], ends[1])), from_layout(a, wp.vec2(ends[2], ends[3])))


@wp.func(inline=True)
def piece(layouts: Layouts, a: Outline, k: int) -> Outline:
    if is_layout(a.kind):
        return _edge(a, layouts.edges[k])
    if form() != PUSHED_DISCS and a.kind == HOLLOW_BOX:
        return side_of(a, k)
    return a


@wp.func(inline=True)
def face(layouts: Layouts, a: Outline, k: int) -> Outline:
    """Like `piece`, but an edge of a map goes on beyond its bin for as far as it is straight."""
    if is_map(a.kind):
        return _edge(a, layouts.runs[k])
    return piece(layouts, a, k)


@wp.func
def inner_point(layouts: Layouts, a: Outline) -> wp.vec2:
    """A point that is part of the body, which is not a map."""
    if is_layout(a.kind):
        interior = layouts.interiors[a.layout]
        return from_layout(a, wp.vec2(interior[0], interior[1]))
    return wp.where(a.kind == HOLLOW_BOX, a.centre + rotate(a.half, a.axis), a.centre)


@wp.func(inline=False)
def covers(layouts: Layouts, a: Outline, point: wp.vec2) -> bool:
    """Whether the `point` is inside a polygon, or in a blocked cell of a map."""
    return first_face(layouts, a, in_layout(a, point), wp.vec2(1.0, 0.0), 1.0e-6).distance == 0.0


@wp.func
def is_nested(layouts: Layouts, a: Outline, b: Outline) -> bool:
    """Whether a polygon or map covers the `inner_point` of another body, or the reverse."""
    if b.kind == POLYGON and a.kind == POLYGON and covers(layouts, b, inner_point(layouts, a)):
        return True
    return covers(layouts, a, inner_point(layouts, b))


@wp.func(inline=True)
def least_clearance(layouts: Layouts, a: Outline, b: Outline) -> float:
    """A quick lower bound on the `clearance`; for a map, only while that is positive. Needs a.kind >= b.kind."""
    if is_map(a.kind):
        return (
            (room_at(layouts.room, layouts.grids[a.layout], in_layout(a, b.centre)) - 1.0) * a.scale
            - reach_of(b)
            - SKIN
        )
    return geometry.least_clearance(a, b)


@wp.func(inline=True)
def farther_than(layouts: Layouts, a: Outline, b: Outline, margin: float) -> bool:
    """The broad phase: true only if the clearance surely exceeds `margin`. Needs a.kind >= b.kind."""
    if is_map(a.kind):
        return least_clearance(layouts, a, b) > margin + TIE
    return geometry.farther_than(a, b, margin)


@wp.func(inline=False)
def nearest_pieces(layouts: Layouts, a: Outline, b: Outline) -> wp.vec3i:
    """Of a polygon or map, and of another body; and 1 if they are nested. The first is `WHOLE` if it has none."""
    reach = float(0.0)
    if is_map(a.kind):
        grid = layouts.grids[a.layout]
        middle = in_layout(a, b.centre)
        cells = wp.abs(room_at(layouts.room, grid, middle)) + wp.length(middle - nearest_cell(grid, middle))
        reach = 1.42 * cells * a.scale + 2.0 * reach_of(b)
    ours = near(layouts, a, b.centre, reach)
    theirs = near(layouts, b, b.centre, 0.0)
    best = wp.vec2i(WHOLE, WHOLE)
    least = float(wp.inf)
    for m in range(ours.count):
        for n in range(theirs.count):
            pair = wp.vec2i(nth(layouts, a, ours, m), nth(layouts, b, theirs, n))
            on_a, on_b = nearest_points(piece(layouts, a, pair[0]), piece(layouts, b, pair[1]))
            if wp.length_sq(on_a - on_b) < least:
                least = wp.length_sq(on_a - on_b)
                best = pair
    return wp.vec3i(best[0], best[1], wp.where(is_nested(layouts, a, b), 1, 0))


@wp.func_grad(nearest_pieces)
def _choice(layouts: Layouts, a: Outline, b: Outline, adjoint: wp.vec3i):  # type: ignore[no-untyped-def]  # noqa: ANN202
    """Which pieces are nearest is a choice, not a quantity."""


@wp.func
def _clearance_by_pieces(layouts: Layouts, a: Outline, b: Outline) -> float:
    found = nearest_pieces(layouts, a, b)
    if found[0] == WHOLE:
        return wp.inf
    edge = piece(layouts, a, found[0])
    other = piece(layouts, b, found[1])
    apart = geometry.clearance(edge, other)
    return wp.where(found[2] == 1, wp.min(apart, -apart - 2.0 * thickness(edge, other)), apart)


@wp.func(inline=True)
def clearance(layouts: Layouts, a: Outline, b: Outline) -> float:
    """The distance between two surfaces, negative when the bodies overlap. Needs a.kind >= b.kind."""
    if is_layout(a.kind):
        return _clearance_by_pieces(layouts, a, b)
    return geometry.clearance(a, b)
