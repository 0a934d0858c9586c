"""Looking into a map's grid. Lengths are in cells, from its corner. What lies beyond it is like its outermost cells."""

import warp as wp


@wp.struct
class Face:
    """Where a ray first meets a polygon or map."""

    distance: float  # infinite for a miss, and 0 from inside
    point: wp.vec2  # on the line of the edge that it meets
    normal: wp.vec2  # to that line; of any length, and to either side


@wp.func
def floor_of(point: wp.vec2) -> wp.vec2:
    return wp.vec2(wp.floor(point[0]), wp.floor(point[1]))


@wp.func
def nearest_cell(grid: wp.vec4i, point: wp.vec2) -> wp.vec2:
    """Its column and row. `grid` is one of `Layouts.grids`."""
    return wp.min(wp.max(floor_of(point), wp.vec2(0.0, 0.0)), wp.vec2(float(grid[1] - 1), float(grid[2] - 1)))


@wp.func
def index_of(grid: wp.vec4i, cell: wp.vec2) -> int:
    return grid[0] + int(cell[1]) * grid[1] + int(cell[0])


@wp.func
def room_at(room: wp.array[wp.int16], grid: wp.vec4i, point: wp.vec2) -> float:
    """See `Layouts.room`. The outline is no nearer to the `point` than its size, less 1."""
    cell = nearest_cell(grid, point)
    inner = float(int(room[index_of(grid, cell)]))
    return wp.sign(inner) * wp.max(wp.abs(inner), wp.max(wp.abs(floor_of(point) - cell)))


@wp.func
def march(room: wp.array[wp.int16], grid: wp.vec4i, origin: wp.vec2, direction: wp.vec2, reach: float) -> Face:
    """A ray crosses the whole square of free cells around its own at once, so open floor costs little."""
    sign = wp.vec2(wp.sign(direction[0]), wp.sign(direction[1]))
    speed = wp.max(wp.abs(direction), wp.vec2(1.0e-20))
    start = wp.cw_mul(sign, origin)  # Mirrored, so that it heads up and to the right.
    cell = wp.cw_mul(sign, floor_of(origin) + wp.vec2(0.5)) - wp.vec2(0.5)
    distance = float(0.0)
    upright = bool(False)
    free = room_at(room, grid, origin)
    while free > 0.0 and distance < reach:
        beyond = cell + wp.vec2(free)
        across = (beyond[0] - start[0]) / speed[0]
        up = (beyond[1] - start[1]) / speed[1]
        upright = across < up
        distance = wp.min(across, up)
        passed = wp.min(wp.max(floor_of(start + distance * speed), cell), beyond - wp.vec2(1.0))
        cell = wp.where(upright, wp.vec2(beyond[0], passed[1]), wp.vec2(passed[0], beyond[1]))
        free = room_at(room, grid, wp.cw_mul(sign, cell + wp.vec2(0.5)))
    normal = wp.where(upright, wp.vec2(1.0, 0.0), wp.vec2(0.0, 1.0))
    return Face(wp.where(free < 0.0 and distance < reach, distance, wp.inf), wp.cw_mul(sign, cell), normal)
