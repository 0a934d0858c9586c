"""Summing the contacts between two teams into each body's load.

A body's slack is a lower bound in metres on its clearance from any of the other team. Each public function returns the
two least slacks in the first team.
"""

import warp as wp

from covey.sim.kernels import events, forces, pieces, touches
from covey.sim.kernels.events import EXPELLED, TOUCHED, Choice, Event
from covey.sim.kernels.forms import is_layout
from covey.sim.kernels.geometry import SKIN, TIE, Outline, cross, farther_than, outline_of, point_outline, reach_of
from covey.sim.kernels.grid import Grid, candidate, first_after, grid_of, largest, no_grid, search
from covey.sim.kernels.pieces import WHOLE
from covey.sim.kernels.sweeps import holds_flat
from covey.sim.kernels.touches import Touch
from covey.sim.kernels.types import DISC, FORCE, EnvBodies, Layouts, Model, Team, Work


@wp.func(inline=True)
def _least(a: float, b: float) -> float:
    """Like wp.min, which is slower for its care with NaN."""
    return wp.where(a < b, a, b)


@wp.func(inline=True)
def _lesser(a: wp.vec2, b: wp.vec2) -> wp.vec2:
    return wp.vec2(_least(a[0], b[0]), _least(a[1], b[1]))


@wp.func(inline=True)
def _two_least(so_far: wp.vec2, slack: float) -> wp.vec2:
    return wp.vec2(_least(so_far[0], slack), _least(so_far[1], -_least(-so_far[0], -slack)))


@wp.func(inline=True)
def touch_of(model: Model, layouts: Layouts, one: Team, other: Team, a: Outline, b: Outline, event: Event) -> Touch:
    flat = b.kind != DISC and holds_flat(model, one, other)
    if not is_layout(a.kind):  # A motor would go straight through an outline that exerts no force.
        return touches.of_bodies(a, b, model.solid or one.drive != FORCE or other.drive != FORCE, flat)
    if event.what == EXPELLED:
        return touches.expelling(layouts, a, b, event.choice.ours)
    return touches.of_pieces(layouts, a, b, event.choice.ours, event.choice.theirs, flat)


@wp.func(inline=True)
def _add_one(
    model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team, a: Outline, b: Outline, event: Event
) -> None:
    touch = touch_of(model, bodies.layouts, one, other, a, b, event)
    if touch.overlap >= 0.0:
        on_a, on_b = forces.contact(model, bodies, one, other, event.first, event.second, touch)
        work.load[event.first] = work.load[event.first] + on_a
        work.load[event.second] = work.load[event.second] + on_b
        events.note(work, event)


@wp.func(inline=False)
def _add_pieces(
    model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team, i: int, j: int, a: Outline, b: Outline
) -> None:
    """Between the polygon or map `i`, and the body `j`."""
    layouts = bodies.layouts
    point = pieces.inner_point(layouts, b)
    if pieces.covers(layouts, a, point):
        way_out = pieces.nearest_pieces(layouts, a, point_outline(point))[0]
        _add_one(model, bodies, work, one, other, a, b, Event(EXPELLED, i, j, Choice(way_out, WHOLE, -1, 0, 0)))
    ours = pieces.near(layouts, a, b.centre, reach_of(b) + SKIN)
    theirs = pieces.near(layouts, b, b.centre, 0.0)
    for m in range(ours.count):
        k = pieces.nth(layouts, a, ours, m)
        edge = pieces.piece(layouts, a, k)
        if not farther_than(edge, b, 0.0):
            for n in range(theirs.count):
                choice = Choice(k, pieces.nth(layouts, b, theirs, n), -1, 0, 0)
                if theirs.count == 1 or not farther_than(edge, pieces.piece(layouts, b, choice.theirs), 0.0):
                    _add_one(model, bodies, work, one, other, a, b, Event(TOUCHED, i, j, choice))


@wp.func(inline=True)
def _add_for(
    model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team, i: int, a: Outline, others: Grid, kind: int
) -> float:
    """For body `i`, whose outline is `a`. `kind` is that of the `other` team."""
    teammates = one.first == other.first
    slack = float(wp.inf)
    nearest = float(wp.inf)  # m^2. Between discs, one square root then serves for all.
    widest = float(0.0)  # m
    count = search(others, a.centre)
    k = wp.where(teammates, first_after(others, i), 0)
    while k < count:
        j = candidate(others, k)
        b = outline_of(bodies, j, kind)
        counts = (j > i or not teammates) and bodies.active[i] and bodies.active[j]
        if a.kind == DISC:
            near = not farther_than(a, b, 0.0)
            nearest = _least(nearest, wp.where(counts, wp.length_sq(a.centre - b.centre), wp.inf))
            widest = -_least(-widest, -b.radius)
        else:
            beyond = pieces.least_clearance(bodies.layouts, a, b) - TIE
            near = beyond <= 0.0
            slack = _least(slack, wp.where(counts, beyond, wp.inf))
        if near and counts and not forces.share_a_pin(model, i, j):
            if is_layout(a.kind):
                _add_pieces(model, bodies, work, one, other, i, j, a, b)
            else:
                _add_one(model, bodies, work, one, other, a, b, Event(TOUCHED, i, j, Choice(WHOLE, WHOLE, -1, 0, 0)))
        k += 1
    if a.kind == DISC:
        return wp.sqrt(nearest) - a.radius - widest - 2.0 * TIE
    return slack


@wp.func(inline=True)
def add(model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team, others: Grid, kinds: wp.vec2i) -> wp.vec2:
    slacks = wp.vec2(wp.inf)
    i = one.first
    while i < one.last:
        a = outline_of(bodies, i, kinds[0])
        slacks = _two_least(slacks, _add_for(model, bodies, work, one, other, i, a, others, kinds[1]))
        i += 1
    return slacks


@wp.func(inline=True)
def add_with_discs(model: Model, bodies: EnvBodies, work: Work, one: Team, kind: int, discs: Team) -> wp.vec2:
    """A wall that has all the discs well to one side costs a single test."""
    low = wp.vec2(wp.inf)
    high = wp.vec2(-wp.inf)
    j = discs.first
    while j < discs.last:
        rim = wp.vec2(bodies.size[j][0])
        low = _lesser(low, bodies.pos[j] - rim)
        high = -_lesser(-high, -bodies.pos[j] - rim)
        j += 1
    middle = 0.5 * (low + high)
    half = 0.5 * (high - low)
    slacks = wp.vec2(wp.inf)
    i = one.first
    while i < one.last:
        a = outline_of(bodies, i, kind)
        across = wp.abs(cross(a.axis, middle - a.centre)) - half[0] * wp.abs(a.axis[1]) - half[1] * wp.abs(a.axis[0])
        beyond = across - (a.half[1] + SKIN + TIE)
        if beyond <= 0.0:
            beyond = _add_for(model, bodies, work, one, discs, i, a, no_grid(bodies, discs), DISC)
        slacks = _two_least(slacks, beyond)
        i += 1
    return slacks


@wp.func
def add_in_crowds(model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team) -> wp.vec2:
    """Its slacks count only the neighbours in the grid."""
    reach = largest(bodies, one) + largest(bodies, other) + TIE
    if one.kind == DISC:
        return add(model, bodies, work, one, other, grid_of(bodies, other, reach), wp.vec2i(DISC, DISC))
    return add(model, bodies, work, one, other, grid_of(bodies, other, reach + SKIN), wp.vec2i(one.kind, other.kind))
