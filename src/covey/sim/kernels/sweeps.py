"""The first impact between two bodies in a substep: a search over their pieces, and over the slits that they make."""

import warp as wp

from covey.sim.kernels import forces, impacts, pieces
from covey.sim.kernels.events import Choice
from covey.sim.kernels.forms import PUSHED_DISCS, form, is_layout, is_map
from covey.sim.kernels.geometry import (
    SKIN,
    Outline,
    cross,
    least_clearance,
    outline_at,
    outline_of,
    reach_of,
    right_of,
    thickness,
    unrotate,
)
from covey.sim.kernels.impacts import NEVER, Impact, no_impact
from covey.sim.kernels.types import DISC, FORCE, HOLLOW_BOX, LINE, EnvBodies, Model, Team, is_fixed


@wp.struct
class Move:
    """Of one body."""

    body: int
    start: Outline
    end: Outline


@wp.struct
class Meeting:
    impact: Impact  # with levers about the centres of the bodies
    choice: Choice


@wp.func(inline=True)
def move_of(bodies: EnvBodies, team: Team, i: int, start: wp.vec3) -> Move:
    end = outline_of(bodies, i, team.kind)
    if is_fixed(team):
        return Move(i, end, end)
    return Move(i, outline_at(bodies, i, team.kind, wp.vec2(start[0], start[1]), start[2]), end)


@wp.func(inline=True)
def _is_wall(team: Team) -> bool:
    return is_fixed(team) and team.kind != DISC


@wp.func(inline=True)
def _is_held(team: Team) -> bool:
    """By walls, even in a world that is not solid."""
    return team.movable and team.kind != LINE


@wp.func(inline=True)
def is_hard(model: Model, one: Team, other: Team) -> bool:
    """Whether two teams have impacts."""
    if _is_wall(one) or _is_wall(other):
        return model.hard_walls and (model.solid or _is_held(one) or _is_held(other))
    return model.solid and model.stiffness > 0.0  # With none, bodies are meant to pass through each other.


@wp.func(inline=True)
def holds_flat(model: Model, one: Team, other: Team) -> bool:
    """See `impacts.of_outlines`. What cannot turn cannot rock."""
    return model.solid and is_hard(model, one, other) and (forces.can_spin(one) or forces.can_spin(other))


@wp.func(inline=True)
def has_posts(model: Model, pair: int, discs: Team) -> bool:
    """Whether that pair of teams is the `discs`, and fixed bodies that may be the side of a slit."""
    posts = model.contacts[pair, 0]
    return model.contacts[pair, 1].first == discs.first and is_fixed(posts) and is_hard(model, posts, discs)


@wp.func
def may_meet(a0: Outline, a1: Outline, b0: Outline, b1: Outline) -> bool:
    """Whether the circles around two outlines touch during their moves."""
    start = b0.centre - a0.centre
    way = b1.centre - a1.centre - start
    nearest = start + wp.clamp(-wp.dot(start, way) / wp.max(wp.length_sq(way), 1.0e-18), 0.0, 1.0) * way
    reach = reach_of(a0) + reach_of(b0) + SKIN
    return wp.length_sq(nearest) < reach * reach


@wp.func
def resistance(model: Model, one: Team, other: Team, a: wp.vec2, b: wp.vec2) -> wp.vec2:
    """For `impacts.of_disc`, between bodies of `mobility` a and b. A driven body has no momentum to use up."""
    if one.drive != FORCE or other.drive != FORCE:
        return wp.vec2(impacts.UNYIELDING, 0.0)
    return model.stiffness * model.h * model.h * wp.vec2(a[0] + b[0], a[1])


@wp.func
def of_slit(bodies: EnvBodies, a: Move, b: Move, choice: Choice, post_kind: int) -> Impact:
    wall = pieces.face(bodies.layouts, a.end, choice.ours)
    post = pieces.face(bodies.layouts, outline_of(bodies, choice.post, post_kind), choice.post_piece)
    return impacts.of_slit(wall, post, b.start.centre, b.end.centre, b.end.radius, choice.variant == 1)


@wp.func
def _about(impact: Impact, arm_a: wp.vec2, arm_b: wp.vec2) -> Impact:
    """With levers about the bodies' centres, from which the arms lead to the points that its own are about."""
    levers = impact.levers + wp.vec2(cross(arm_a, impact.normal), cross(arm_b, impact.normal))
    return Impact(impact.time, impact.normal, levers, impact.span, impact.gaps)


@wp.func(inline=False)
def _of_inner_points(bodies: EnvBodies, a: Move, b: Move, a0: Outline, a1: Outline, b0: Outline, b1: Outline) -> Impact:
    """The sweep of two pieces is rough if they turn far. So each is also swept by a point of the other body."""
    point = pieces.inner_point(bodies.layouts, b.end)
    found = impacts.of_point(a0, a1, pieces.inner_point(bodies.layouts, b.start), point)
    if found.time < NEVER or is_map(a.end.kind):
        return _about(found, a1.centre - bodies.pos[a.body], point - bodies.pos[b.body])
    point = pieces.inner_point(bodies.layouts, a.end)
    found = impacts.reversed_of(impacts.of_point(b0, b1, pieces.inner_point(bodies.layouts, a.start), point))
    return _about(found, point - bodies.pos[a.body], b1.centre - bodies.pos[b.body])


@wp.func
def of_pieces(model: Model, bodies: EnvBodies, one: Team, other: Team, a: Move, b: Move, choice: Choice) -> Impact:
    a0 = pieces.face(bodies.layouts, a.start, choice.ours)
    a1 = pieces.face(bodies.layouts, a.end, choice.ours)
    b0 = pieces.face(bodies.layouts, b.start, choice.theirs)
    b1 = pieces.face(bodies.layouts, b.end, choice.theirs)
    if one.kind >= HOLLOW_BOX and not may_meet(a0, a1, b0, b1):
        return no_impact()
    if form() == PUSHED_DISCS or other.kind == DISC:
        thick = thickness(a0, b1)
        spring = resistance(
            model, one, other, forces.mobility(one, bodies, a.body), forces.mobility(other, bodies, b.body)
        )
        allowed = impacts.deepest(one.kind, thick, other.drive != FORCE)
        found = impacts.of_disc(a0, a1, b.start.centre, b1.centre, thick, allowed, spring)
    else:
        found = impacts.of_outlines(a0, a1, b0, b1, choice.variant == 1)
        if found.time == NEVER and (impacts.turns_far(a0, a1) or impacts.turns_far(b0, b1)):
            return _of_inner_points(bodies, a, b, a0, a1, b0, b1)
    return _about(found, a1.centre - bodies.pos[a.body], b1.centre - bodies.pos[b.body])


@wp.func
def _overlaps_on_the_way(a: Outline, b: Move, reach: float) -> bool:
    """False only if the centre of b stays beyond that `reach` of the fixed piece a."""
    start = unrotate(b.start.centre - a.centre, a.axis)
    end = unrotate(b.end.centre - a.centre, a.axis)
    beyond = wp.max(wp.max(wp.min(start, end), -wp.max(start, end)) - a.half)
    way = end - start
    lateral = wp.abs(cross(way, start)) - wp.dot(a.half, wp.abs(right_of(way)))
    return beyond < reach + a.radius and lateral <= (reach + a.radius) * (wp.abs(way[0]) + wp.abs(way[1]))


@wp.func(inline=False)
def _with_posts(bodies: EnvBodies, posts: Team, a: Move, b: Move, ours: int, part: Outline, so_far: Meeting) -> Meeting:
    """The earlier of the meeting `so_far`, and of any with a slit between that `part` of a and one of the `posts`."""
    first = so_far
    width = 2.0 * b.start.radius
    for j in range(posts.first, posts.last):
        post = outline_of(bodies, j, posts.kind)
        another = j != a.body or posts.kind >= HOLLOW_BOX
        if another and bodies.active[j] and _overlaps_on_the_way(post, b, width):
            theirs = pieces.near(bodies.layouts, post, part.centre, reach_of(part) + width)
            for n in range(theirs.count):
                k = pieces.nth(bodies.layouts, post, theirs, n)
                if (j != a.body or k != ours) and _overlaps_on_the_way(pieces.piece(bodies.layouts, post, k), b, width):
                    for end in range(2):
                        choice = Choice(ours, pieces.WHOLE, j, k, end)
                        impact = of_slit(bodies, a, b, choice, posts.kind)
                        if impact.time < first.impact.time:
                            first = Meeting(impact, choice)
    return first


@wp.func
def _first_slit(model: Model, bodies: EnvBodies, discs: Team, a: Move, b: Move, ours: pieces.Found) -> Meeting:
    """To get through one, the disc b must overlap a piece on at least one side."""
    first = Meeting(no_impact(), Choice(0, 0, -1, 0, 0))
    for m in range(ours.count):
        k = pieces.nth(bodies.layouts, a.start, ours, m)
        part = pieces.piece(bodies.layouts, a.start, k)
        if _overlaps_on_the_way(part, b, b.start.radius):
            for pair in range(model.contacts.shape[0]):
                if has_posts(model, pair, discs):
                    first = _with_posts(bodies, model.contacts[pair, 0], a, b, k, part, first)
    return first


@wp.func
def first_meeting(
    model: Model, bodies: EnvBodies, one: Team, other: Team, a: Move, b: Move, moved: float, hold_flat: bool
) -> Meeting:
    """The two have `moved` no more metres than that towards each other.

    A body that was put down in another has none, if that would hook it there.
    """
    layouts = bodies.layouts
    first = Meeting(no_impact(), Choice(0, 0, -1, 0, 0))
    flat = wp.where(hold_flat and holds_flat(model, one, other), 1, 0)
    if is_layout(one.kind) and pieces.is_nested(layouts, a.start, b.start):
        return first
    halfway = 0.5 * (b.start.centre + b.end.centre)  # Only a map, which is fixed, leaves out any pieces.
    ours = pieces.near(layouts, a.start, halfway, reach_of(b.start) + SKIN + wp.length(halfway - b.end.centre))
    theirs = pieces.near(layouts, b.start, b.start.centre, 0.0)
    crossed = bool(False)
    for m in range(ours.count):
        k = pieces.nth(layouts, a.start, ours, m)
        part = pieces.piece(layouts, a.start, k)
        if is_map(one.kind) and not _overlaps_on_the_way(part, b, reach_of(b.start) + SKIN):
            continue
        for n in range(theirs.count):
            choice = Choice(k, pieces.nth(layouts, b.start, theirs, n), -1, 0, flat)
            apart = least_clearance(part, pieces.piece(layouts, b.start, choice.theirs))
            crossed = crossed or (other.kind != DISC and apart + SKIN < impacts.CROSSED)
            if one.kind < HOLLOW_BOX or apart < moved:
                impact = of_pieces(model, bodies, one, other, a, b, choice)
                if impact.time < first.impact.time:
                    first = Meeting(impact, choice)
    if crossed and (other.kind >= HOLLOW_BOX or (one.kind >= HOLLOW_BOX and not _is_wall(one))):
        return Meeting(no_impact(), first.choice)
    if other.kind == DISC and is_fixed(one) and first.impact.time == NEVER:  # Otherwise the move is swept again.
        return _first_slit(model, bodies, other, a, b, ours)
    return first
