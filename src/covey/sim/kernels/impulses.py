"""What an impact does to two bodies. It is inelastic, and it keeps their momentum.

The same impulses are worked out twice: to take back the part of the move that went too far, and for the velocities.
"""

import warp as wp

from covey.sim.kernels import forces
from covey.sim.kernels.events import BOTH_STOPPED, FIRST_YIELDED, SECOND_YIELDED, Event
from covey.sim.kernels.geometry import cross, right_of
from covey.sim.kernels.impacts import Impact, parting
from covey.sim.kernels.motion import Motion, at_rest, cut_short, motion_of, pose_of
from covey.sim.kernels.types import DISC, VELOCITY, EnvBodies, Model, Team

_MOST_TURN = 0.5  # rad that one impact adds to a move. Beyond this, its levers are far from true.


@wp.func
def _pushes(a: wp.vec2, b: wp.vec2, impact: Impact, gaps: wp.vec2) -> wp.vec2:
    """The least impulses at the two points that leave neither of the `gaps` negative."""
    far = impact.levers + wp.vec2(impact.span)
    first = wp.max(forces.response(a, b, impact.levers, impact.levers), 1.0e-9)
    second = wp.max(forces.response(a, b, far, far), 1.0e-9)
    mutual = forces.response(a, b, impact.levers, far)
    determinant = first * second - mutual * mutual
    if determinant > 1.0e-4 * first * second:
        both = wp.vec2(mutual * gaps[1] - second * gaps[0], mutual * gaps[0] - first * gaps[1]) / determinant
        if wp.min(both) > 0.0:
            return both
    alone = wp.max(wp.vec2(-gaps[0] / first, -gaps[1] / second), wp.vec2(0.0, 0.0))
    return wp.where(alone[0] * gaps[0] < alone[1] * gaps[1], wp.vec2(alone[0], 0.0), wp.vec2(0.0, alone[1]))


@wp.func(inline=False)
def _changes(
    model: Model, a: wp.vec2, b: wp.vec2, radii: wp.vec2, impact: Impact, gaps: wp.vec2, of_a: wp.vec3, of_b: wp.vec3
) -> tuple[wp.vec3, wp.vec3]:
    """To the moves or the velocities `of_a` and `of_b`. Friction turns only discs, which have those `radii`."""
    pushes = _pushes(a, b, impact, gaps)
    push = pushes[0] + pushes[1]
    impulse = push * impact.normal
    moments = push * impact.levers + wp.vec2(pushes[1] * impact.span)
    if model.friction > 0.0:
        way = of_b - of_a
        slip = cross(wp.vec2(way[0], way[1]), impact.normal) + of_a[2] * radii[0] + of_b[2] * radii[1]
        most = model.friction * push
        grip = wp.clamp(-slip / wp.max(forces.response(a, b, radii, radii), 1.0e-9), -most, most)
        impulse += grip * right_of(impact.normal)
        moments += grip * wp.vec2(-radii[0], radii[1])
    to_a = -wp.vec3(a[0] * impulse[0], a[0] * impulse[1], a[1] * moments[0])
    return to_a, wp.vec3(b[0] * impulse[0], b[0] * impulse[1], b[1] * moments[1])


@wp.func
def _velocities(bodies: EnvBodies, i: int, team: Team) -> wp.vec3:
    vel = wp.where(team.movable, bodies.vel[i], wp.vec2(0.0, 0.0))
    return wp.vec3(vel[0], vel[1], wp.where(team.rotatable, bodies.spin[i], 0.0))


@wp.func(inline=False)
def _changed(
    model: Model, team: Team, bodies: EnvBodies, i: int, start: wp.vec3, away: wp.vec2, shift: wp.vec3, kick: wp.vec3
) -> Motion:
    now = motion_of(bodies, i)
    if team.drive > VELOCITY:  # Wheels cannot be shoved: they can only give up some of their own move.
        old = at_rest(start)
        closing = wp.dot(old.pos - now.pos, away)
        share = wp.max(1.0 - wp.dot(wp.vec2(shift[0], shift[1]), away) / wp.max(closing, 1.0e-9), 0.0)
        return cut_short(team, old, now, wp.where(closing > 0.0, share, 1.0))
    pos = now.pos + wp.vec2(shift[0], shift[1])
    vel = now.vel + wp.vec2(kick[0], kick[1])
    if team.movable and team.limited:
        own = forces.constants_of(team, bodies, i)
        vel = forces.limit(vel, own.max_speed, own.max_axis_speed)
    if team.movable and model.bounded:
        pos = wp.min(wp.max(pos, model.low), model.high)
    return Motion(pos, vel, now.angle + wp.clamp(shift[2], -_MOST_TURN, _MOST_TURN), now.spin + kick[2])


@wp.func
def after(
    model: Model,
    bodies: EnvBodies,
    one: Team,
    other: Team,
    event: Event,
    start_a: wp.vec3,
    start_b: wp.vec3,
    impact: Impact,
) -> tuple[Motion, Motion]:
    """The motions of the event's two bodies, which had those poses as the substep began."""
    i = event.first
    j = event.second
    if event.what == BOTH_STOPPED:
        return at_rest(start_a), at_rest(start_b)
    a = wp.where(event.what == SECOND_YIELDED, 0.0, 1.0) * forces.mobility(one, bodies, i)
    b = wp.where(event.what == FIRST_YIELDED, 0.0, 1.0) * forces.mobility(other, bodies, j)
    radii = wp.vec2(
        wp.where(one.kind == DISC, bodies.size[i][0], 0.0), wp.where(other.kind == DISC, bodies.size[j][0], 0.0)
    )
    rest = 1.0 - wp.where(impact.time < 1.0, impact.time, 0.0)
    moved_a = rest * (pose_of(bodies, i) - start_a)
    shift_a, shift_b = _changes(model, a, b, radii, impact, impact.gaps, moved_a, rest * (pose_of(bodies, j) - start_b))
    left = wp.max(impact.gaps + parting(impact, shift_a, shift_b), wp.vec2(0.0, 0.0))  # One point may still be open.
    of_a = _velocities(bodies, i, one)
    of_b = _velocities(bodies, j, other)
    rates = parting(impact, of_a, of_b) + (left - wp.vec2(wp.min(left))) / model.h
    kick_a, kick_b = _changes(model, a, b, radii, impact, rates, of_a, of_b)
    motion_a = _changed(model, one, bodies, i, start_a, -impact.normal, shift_a, kick_a)
    return motion_a, _changed(model, other, bodies, j, start_b, impact.normal, shift_b, kick_b)
