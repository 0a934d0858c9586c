"""Finding the bodies near a point: a spatial grid for a crowd, and a plain list for a few.

A kernel builds the grid that it needs, in linear time, so none is ever stale. The cells wrap around, so a grid has
no bounds: a far body may share a cell with a near one, which costs only a test.
"""

import warp as wp

from covey.sim.kernels.geometry import bounding_radius
from covey.sim.kernels.types import EnvBodies, Team

CROWD = 32  # bodies in each of two teams, from which a grid is quicker than trying every pair


def scratch_size(bodies: int) -> int:
    """The ints that a world of this many bodies needs for a grid."""
    return 1 if bodies < CROWD else 10 * bodies


@wp.struct
class Grid:
    """In `memory`: for each body, the next one in its cell; the latest search's finds; each cell's first body."""

    side: int  # cells, a power of 2; or 0 for no grid, so that every body is a candidate
    scale: float  # cells per metre
    first: int
    last: int
    memory: wp.array[int]


@wp.func
def is_crowd(one: Team, other: Team) -> bool:
    return one.crowded and other.crowded


@wp.func
def largest(bodies: EnvBodies, team: Team) -> float:
    """m: the greatest bounding radius in the team."""
    most = float(0.0)
    for i in range(team.first, team.last):
        most = wp.max(most, bounding_radius(team.kind, bodies.size[i]))
    return most


@wp.func(inline=True)
def no_grid(bodies: EnvBodies, team: Team) -> Grid:
    return Grid(0, 0.0, team.first, team.last, bodies.scratch)


@wp.func
def empty_grid(bodies: EnvBodies, first: int, last: int, reach: float) -> Grid:
    """For bodies `first` to `last` - 1, and searches of up to `reach` metres."""
    count = last - first
    side = int(4)
    while side * side < 2 * count:
        side *= 2
    for cell in range(side * side):
        bodies.scratch[2 * count + cell] = -1
    return Grid(side, 0.98 / reach, first, last, bodies.scratch)  # A little wider, to allow for rounding.


@wp.func(inline=True)
def _cell(grid: Grid, point: wp.vec2, dx: int, dy: int) -> int:
    x = int(wp.floor(wp.clamp(point[0] * grid.scale, -1.0e9, 1.0e9))) + dx
    y = int(wp.floor(wp.clamp(point[1] * grid.scale, -1.0e9, 1.0e9))) + dy
    return 2 * (grid.last - grid.first) + (y & (grid.side - 1)) * grid.side + (x & (grid.side - 1))


@wp.func(inline=True)
def insert(grid: Grid, body: int, point: wp.vec2) -> None:
    cell = _cell(grid, point, 0, 0)
    grid.memory[body - grid.first] = grid.memory[cell]
    grid.memory[cell] = body


@wp.func
def grid_of(bodies: EnvBodies, team: Team, reach: float) -> Grid:
    """A grid of the team's active bodies."""
    grid = empty_grid(bodies, team.first, team.last, reach)
    for i in range(team.first, team.last):
        if bodies.active[i]:
            insert(grid, i, bodies.pos[i])
    return grid


@wp.func
def within_reach(bodies: EnvBodies, team: Team, other: Team, reach: float) -> Grid:
    """For finding the bodies of `team` whose centres are within `reach` metres of any part of a body of `other`."""
    if is_crowd(team, other):
        return grid_of(bodies, team, reach + largest(bodies, other))
    return no_grid(bodies, team)


@wp.func
def _gather(grid: Grid, point: wp.vec2) -> int:
    count = int(0)
    for dy in range(-1, 2):
        for dx in range(-1, 2):
            body = grid.memory[_cell(grid, point, dx, dy)]
            while body >= 0:
                grid.memory[grid.last - grid.first + count] = body
                count += 1
                body = grid.memory[body - grid.first]
    return count


@wp.func(inline=True)
def search(grid: Grid, point: wp.vec2) -> int:
    """How many candidates there are. They include every active body whose centre is within reach of `point`."""
    if grid.side == 0:
        return grid.last - grid.first
    return _gather(grid, point)


@wp.func(inline=True)
def candidate(grid: Grid, k: int) -> int:
    """The latest search's k-th body."""
    if grid.side == 0:
        return grid.first + k
    return grid.memory[grid.last - grid.first + k]


@wp.func(inline=True)
def first_after(grid: Grid, body: int) -> int:
    """The k at which to start, if only candidates that come after `body` are wanted."""
    return wp.where(grid.side == 0, body + 1 - grid.first, 0)
