"""Summing the contacts between two teams into each body's `load`.

Each function returns their slack: how many metres nearer any two could come and still fail the broad phase, or 0 if
some passed it. Along the way it notes each body's `room`: how near its core may be to a line or box, if one is within
the lookout.
"""

import warp as wp

from covey.sim.kernels import forces
from covey.sim.kernels.geometry import SKIN, TIE, Outline, cross, farther_than, least_clearance, outline_of, separation
from covey.sim.kernels.grid import Grid, candidate, first_after, grid_of, largest, no_grid, search
from covey.sim.kernels.types import DISC, EVERYTHING, FORCE, Bodies, Model, Team

LOOKOUT = 0.05  # m beyond touching, within which the contacts note how near a wall is


@wp.func(inline=True)
def lookout_of(team: Team) -> float:
    """A pushed disc needs none: its core is its centre, which is a radius from any wall that it does not touch."""
    return wp.where(team.walled and (team.kind != DISC or team.drive != FORCE), LOOKOUT, 0.0)


@wp.func(inline=True)
def is_driven(model: Model, one: Team, other: Team) -> bool:
    return model.needs == EVERYTHING and (one.drive != FORCE or other.drive != FORCE)


@wp.func(inline=True)
def _least(a: float, b: float) -> float:
    """Like wp.min, which is slower for its care with NaN."""
    return wp.where(a < b, a, b)


@wp.func(inline=True)
def _lesser(a: wp.vec2, b: wp.vec2) -> wp.vec2:
    return wp.vec2(_least(a[0], b[0]), _least(a[1], b[1]))


@wp.func(inline=True)
def _add_for(
    model: Model,
    bodies: Bodies,
    i: int,
    a: Outline,
    others: Grid,
    kind: int,
    teammates: bool,
    lookout: float,
    driven: bool,
    load: wp.array[wp.vec3],
    room: wp.array[float],
) -> float:
    """For body `i`, whose outline is `a`."""
    slack = float(wp.inf)
    count = search(others, a.centre)
    k = wp.where(teammates, first_after(others, i), 0)
    while k < count:
        j = candidate(others, k)
        b = outline_of(bodies, j, kind)
        beyond = least_clearance(a, b) - lookout - TIE
        if beyond > 0.0:
            slack = _least(slack, beyond)
        elif (j > i or not teammates) and bodies.active[i] and bodies.active[j]:
            slack = 0.0
            if a.kind != DISC:
                apart = separation(a, b)
                room[i] = wp.min(room[i], apart)
                room[j] = wp.min(room[j], apart)
            if (lookout == 0.0 or not farther_than(a, b, 0.0)) and not forces.share_a_pin(model, i, j):
                on_a, on_b = forces.contact(a, b, model.stiffness, model.margin, driven)
                load[i] = load[i] + on_a
                load[j] = load[j] + on_b
        k += 1
    return slack


@wp.func(inline=True)
def add(
    model: Model,
    bodies: Bodies,
    one: Team,
    others: Grid,
    kinds: wp.vec2i,
    lookout: float,
    driven: bool,
    load: wp.array[wp.vec3],
    room: wp.array[float],
) -> float:
    slack = float(wp.inf)
    i = one.first
    while i < one.last:
        a = outline_of(bodies, i, kinds[0])
        same = one.first == others.first
        slack = _least(slack, _add_for(model, bodies, i, a, others, kinds[1], same, lookout, driven, load, room))
        i += 1
    return slack


@wp.func(inline=True)
def add_with_discs(
    model: Model, bodies: Bodies, one: Team, discs: Team, load: wp.array[wp.vec3], room: wp.array[float]
) -> float:
    """Between lines or boxes, and discs. A wall that has all the discs well to one side costs a single test."""
    low = wp.vec2(wp.inf)
    high = wp.vec2(-wp.inf)
    j = discs.first
    while j < discs.last:
        rim = wp.vec2(bodies.size[j][0])
        low = _lesser(low, bodies.pos[j] - rim)
        high = -_lesser(-high, -bodies.pos[j] - rim)
        j += 1
    lookout = lookout_of(discs)
    middle = 0.5 * (low + high)
    half = 0.5 * (high - low)
    slack = float(wp.inf)
    i = one.first
    while i < one.last:
        a = outline_of(bodies, i, one.kind)
        across = wp.abs(cross(a.axis, middle - a.centre)) - half[0] * wp.abs(a.axis[1]) - half[1] * wp.abs(a.axis[0])
        beyond = across - (a.half[1] + SKIN + TIE + lookout)
        if beyond <= 0.0:
            beyond = _add_for(model, bodies, i, a, no_grid(bodies, discs), DISC, False, lookout, False, load, room)
        slack = _least(slack, beyond)
        i += 1
    return slack


@wp.func
def add_in_crowds(
    model: Model, bodies: Bodies, one: Team, other: Team, load: wp.array[wp.vec3], room: wp.array[float]
) -> float:
    """Its slack counts only the neighbours in the grid."""
    reach = largest(bodies, one) + largest(bodies, other) + TIE
    if one.kind == DISC:
        return add(model, bodies, one, grid_of(bodies, other, reach), wp.vec2i(DISC, DISC), 0.0, False, load, room)
    grid = grid_of(bodies, other, reach + SKIN + LOOKOUT)
    return add(
        model, bodies, one, grid, wp.vec2i(one.kind, other.kind), LOOKOUT, is_driven(model, one, other), load, room
    )
