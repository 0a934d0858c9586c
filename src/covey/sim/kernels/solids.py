"""Keeping bodies out of each other at any speed, which springs alone cannot do.

After a substep has moved every body, its impacts are resolved in rounds, until none is left. A round surveys all pairs,
noting each body's `lead`: by how much of the move its first impact precedes `NEVER`. Then it resolves those first ones,
so that nothing is hit through a wall. Those are its two turns. A body's `latest` is the turn after that of its latest
impact, and pairs that have had none since the last turn are skipped.

A body's `support` says how nearly it rests on something fixed. After a few rounds the better supported of two no longer
yields, which settles a stack from the bottom up. Bodies that are still in conflict in the end stay where they were.
"""

import warp as wp

from covey.sim.kernels import events, forces, impacts, impulses, motion, pieces, sweeps
from covey.sim.kernels.events import BOTH_STOPPED, BOTH_YIELDED, FIRST_YIELDED, SECOND_YIELDED, Event
from covey.sim.kernels.forms import SIMPLE_SHAPES, form
from covey.sim.kernels.geometry import SKIN
from covey.sim.kernels.grid import candidate, first_after, grid_of, is_crowd, largest, no_grid, search
from covey.sim.kernels.impacts import NEVER
from covey.sim.kernels.sweeps import Meeting, Move
from covey.sim.kernels.types import DISC, FORCE, HOLLOW_BOX, VELOCITY, EnvBodies, Model, Team, Work, is_fixed

_EVEN_ROUNDS = 4  # in which two bodies yield by their masses alone
_FLAT_ROUNDS = 16  # in which flat faces are held. That only stops rocking, and is no reason to stop a body.
_ROUNDS = 32
_TOGETHER = 0.02  # of a move: impacts this close count as simultaneous

# Levels of support. Each body in between counts one less.
_STILL = 1000.0  # It is fixed, or has been put back.
_STALLED = 999.0  # Its wheels have no more of their move to give up.


@wp.func(inline=True)
def _start(team: Team, bodies: EnvBodies, work: Work, i: int) -> wp.vec3:
    if is_fixed(team):
        return motion.pose_of(bodies, i)
    return work.start[i]


@wp.func(inline=True)
def _travel(team: Team, bodies: EnvBodies, work: Work, i: int) -> float:
    if is_fixed(team):
        return 0.0
    return motion.travel(bodies, i, team.kind, work.start[i])


@wp.func(inline=True)
def _support(team: Team, work: Work, i: int) -> float:
    if is_fixed(team):
        return _STILL
    return work.support[i]


@wp.func(inline=True)
def _measured(team: Team, bodies: EnvBodies, work: Work) -> wp.vec3:
    """A team's least radius, if it is of discs; one over its greatest mass, if it can move; and its most travel."""
    radius = float(wp.inf)
    mass = float(0.0)
    most = float(0.0)
    i = team.first
    while i < team.last:
        radius = wp.where(bodies.size[i][0] < radius, bodies.size[i][0], radius)
        mass = wp.where(bodies.mass[i] > mass, bodies.mass[i], mass)
        moved = _travel(team, bodies, work, i)
        most = wp.where(moved > most, moved, most)
        i += 1
    return wp.vec3(radius, wp.where(team.movable, 1.0 / mass, 0.0), most)


@wp.func(inline=True)
def measure(team: Team, bodies: EnvBodies, work: Work) -> float:
    """Call it when a team has moved. Returns its most `motion.travel`."""
    extremes = _measured(team, bodies, work)
    work.extremes[team.first] = extremes
    return extremes[2]


@wp.func(inline=True)
def _extremes(team: Team, bodies: EnvBodies, work: Work) -> wp.vec3:
    if is_fixed(team):
        return _measured(team, bodies, work)
    return work.extremes[team.first]


@wp.func(inline=True)
def _deepest_in(posts: Team, due: float, closed: float) -> float:
    """m: at most how far a disc overlaps one of the `posts` itself, without its skin."""
    return closed - due - wp.where(posts.kind == DISC, 0.0, SKIN)


@wp.func(inline=True)
def _may_squeeze(model: Model, work: Work, pair: int, closed: float) -> bool:
    """In a slit, a disc is deeper in one side than it is clear of the other."""
    posts = model.contacts[pair, 0]
    ours = _deepest_in(posts, work.due[pair][0], closed)
    theirs = wp.where(posts.kind >= HOLLOW_BOX, ours, _deepest_in(posts, work.due[pair][1], closed))
    for k in range(model.contacts.shape[0]):
        if k != pair and sweeps.has_posts(model, k, model.contacts[pair, 1]):
            theirs = wp.max(theirs, _deepest_in(model.contacts[k, 0], work.due[k][0], closed))
    return ours > 0.0 and ours + theirs > 0.0


@wp.func(inline=True)
def may_strike(model: Model, bodies: EnvBodies, work: Work, pair: int, closed: float, farthest: float) -> bool:
    """False only if that pair of teams has no impact in this substep, in which no body went beyond the `farthest`."""
    one = model.contacts[pair, 0]
    other = model.contacts[pair, 1]
    depth = closed - work.due[pair][0]
    if not sweeps.is_hard(model, one, other) or depth + 2.0 * farthest < 0.0:
        return False
    a = _extremes(one, bodies, work)
    b = _extremes(other, bodies, work)
    closing = a[2] + b[2]
    if other.kind != DISC or depth + closing < 0.0:
        return depth + closing >= 0.0
    allowed = impacts.deepest(one.kind, wp.where(one.kind == DISC, a[0], SKIN) + b[0], other.drive != FORCE)
    resistance = sweeps.resistance(model, one, other, wp.vec2(a[1], 0.0), wp.vec2(b[1], 0.0))
    gentle = impacts.is_gentle(wp.max(depth, 0.0), closing, allowed, resistance[0])
    return not gentle or (is_fixed(one) and _may_squeeze(model, work, pair, closed + closing))


@wp.func
def _outcome(ours: float, theirs: float, rounds: int) -> int:
    """For two bodies with that support."""
    if rounds >= _ROUNDS or wp.min(ours, theirs) >= _STALLED:
        return BOTH_STOPPED
    if ours == theirs or (rounds < _EVEN_ROUNDS and wp.max(ours, theirs) < _STALLED):
        return BOTH_YIELDED
    return wp.where(ours < theirs, FIRST_YIELDED, SECOND_YIELDED)


@wp.func(inline=True)
def _settle(
    team: Team, bodies: EnvBodies, work: Work, i: int, new: motion.Motion, what: int, away: wp.vec2, by: float
) -> None:
    """Give a body its `new` motion, after an impact that pushed it `away` from one with the support `by`."""
    if not is_fixed(team):
        motion.store(bodies, i, new)
        support = wp.max(work.support[i], wp.min(by, _STALLED) - 1.0)
        if team.drive > VELOCITY and wp.dot(motion.at_rest(work.start[i]).pos - new.pos, away) <= 0.0:
            support = wp.max(support, _STALLED)
        work.support[i] = wp.where(what == BOTH_STOPPED, _STILL, support)


@wp.func(inline=False)
def _resolve_one(
    model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team, i: int, j: int, meeting: Meeting, rounds: int
) -> None:
    ours = _support(one, work, i)
    theirs = _support(other, work, j)
    event = Event(_outcome(ours, theirs, rounds), i, j, meeting.choice)
    start_a = _start(one, bodies, work, i)
    a, b = impulses.after(model, bodies, one, other, event, start_a, _start(other, bodies, work, j), meeting.impact)
    _settle(one, bodies, work, i, a, event.what, -meeting.impact.normal, theirs)
    _settle(other, bodies, work, j, b, event.what, meeting.impact.normal, ours)
    events.note(work, event)


@wp.func(inline=True)
def _is_first(team: Team, work: Work, i: int, time: float, turn: int) -> bool:
    """Whether that is the time of the body's first impact. It notes the impact too."""
    if is_fixed(team):
        return True
    lead = work.lead[i]
    work.lead[i] = wp.max(lead, NEVER - time)
    work.latest[i] = float(turn + 1)
    return NEVER - time + _TOGETHER >= lead


@wp.func(inline=True)
def _is_unsettled(team: Team, work: Work, i: int, turn: int) -> bool:
    return not is_fixed(team) and work.latest[i] >= float(turn)


@wp.func(inline=True)
def _meet(model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team, a: Move, j: int, turn: int) -> bool:
    """Whether those two bodies have an impact. Even turns only survey it, and odd ones resolve it."""
    i = a.body
    b = sweeps.move_of(bodies, other, j, _start(other, bodies, work, j))
    moved = _travel(one, bodies, work, i) + _travel(other, bodies, work, j)
    if pieces.farther_than(bodies.layouts, a.start, b.start, moved) or moved == 0.0:
        return False
    if (other.kind != DISC and not sweeps.may_meet(a.start, a.end, b.start, b.end)) or forces.share_a_pin(model, i, j):
        return False
    meeting = sweeps.first_meeting(model, bodies, one, other, a, b, moved, turn // 2 < _FLAT_ROUNDS)
    if meeting.impact.time == NEVER:
        return False
    ours = _is_first(one, work, i, meeting.impact.time, turn)
    theirs = _is_first(other, work, j, meeting.impact.time, turn)
    if turn % 2 == 1 and ((ours and theirs) or turn // 2 >= _ROUNDS):
        _resolve_one(model, bodies, work, one, other, i, j, meeting, turn // 2)
    return True


@wp.func(inline=True)
def _meet_all(model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team, farthest: float, turn: int) -> bool:
    """Whether any two of their bodies have an impact."""
    others = no_grid(bodies, other)
    if form() >= SIMPLE_SHAPES and is_crowd(one, other):
        others = grid_of(bodies, other, largest(bodies, one) + largest(bodies, other) + SKIN + 2.0 * farthest)
    teammates = one.first == other.first
    some = bool(False)
    i = one.first
    while i < one.last:
        a = sweeps.move_of(bodies, one, i, _start(one, bodies, work, i))
        count = search(others, bodies.pos[i])
        k = wp.where(teammates, first_after(others, i), 0)
        while k < count:
            j = candidate(others, k)
            unsettled = _is_unsettled(one, work, i, turn) or _is_unsettled(other, work, j, turn)
            if unsettled and (j > i or not teammates) and bodies.active[i] and bodies.active[j]:  # noqa: SIM102
                if _meet(model, bodies, work, one, other, a, j, turn):  # Its move may have changed.
                    a = sweeps.move_of(bodies, one, i, _start(one, bodies, work, i))
                    some = True
            k += 1
        i += 1
    return some


@wp.func
def _end_round(model: Model, bodies: EnvBodies, work: Work, finished: bool) -> float:
    """Returns the farthest `motion.travel`."""
    farthest = float(0.0)
    for k in range(model.dynamic.shape[0]):
        team = model.dynamic[k]
        for i in range(team.first, team.last):
            work.lead[i] = 0.0
            work.support[i] = wp.where(finished, 0.0, work.support[i])
            work.latest[i] = wp.where(finished, 0.0, work.latest[i])
        farthest = wp.max(farthest, measure(team, bodies, work))
    return farthest


@wp.func(inline=False)
def resolve(model: Model, bodies: EnvBodies, work: Work, closed: float, free: float) -> float:
    """`free` is the farthest `motion.travel` of any body. This returns what that is afterwards."""
    farthest = float(free)
    turn = int(0)
    going = bool(True)
    while going:
        some = bool(False)
        for pair in range(model.contacts.shape[0]):
            if may_strike(model, bodies, work, pair, closed, farthest):  # noqa: SIM102 (Warp evaluates both sides)
                if _meet_all(model, bodies, work, model.contacts[pair, 0], model.contacts[pair, 1], farthest, turn):
                    some = True
        going = some or turn % 2 == 1
        if turn % 2 == 1 or (turn > 0 and not going):
            farthest = _end_round(model, bodies, work, not going)
        turn += 1
    return farthest
