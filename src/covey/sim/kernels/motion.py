"""One body through one substep: pushed by forces (semi-implicit Euler), or driven at a velocity."""

import warp as wp

from covey.sim.kernels import forces
from covey.sim.kernels.forms import SIMPLE_SHAPES, form
from covey.sim.kernels.geometry import bounding_radius, heading
from covey.sim.kernels.types import DISC, FORCE, POLYGON, STEERING, VELOCITY, EnvBodies, Model, Team


@wp.struct
class Motion:
    pos: wp.vec2  # m
    vel: wp.vec2  # m/s
    angle: float  # rad
    spin: float  # rad/s


@wp.func(inline=True)
def motion_of(bodies: EnvBodies, i: int) -> Motion:
    return Motion(bodies.pos[i], bodies.vel[i], bodies.angle[i], bodies.spin[i])


@wp.func(inline=True)
def store(bodies: EnvBodies, i: int, motion: Motion) -> None:
    bodies.pos[i] = motion.pos
    bodies.vel[i] = motion.vel
    bodies.angle[i] = motion.angle
    bodies.spin[i] = motion.spin


@wp.func(inline=True)
def pose_of(bodies: EnvBodies, i: int) -> wp.vec3:
    """x, y and angle."""
    return wp.vec3(bodies.pos[i][0], bodies.pos[i][1], bodies.angle[i])


@wp.func
def at_rest(pose: wp.vec3) -> Motion:
    return Motion(wp.vec2(pose[0], pose[1]), wp.vec2(0.0, 0.0), pose[2], 0.0)


@wp.func(inline=True)
def travel(bodies: EnvBodies, i: int, kind: int, start: wp.vec3) -> float:
    """m: at least how far any point of a body has come from its pose at the `start`."""
    way = wp.abs(pose_of(bodies, i) - start)
    if kind == DISC:
        return way[0] + way[1]
    return way[0] + way[1] + way[2] * bounding_radius(kind, bodies.size[i])


@wp.func
def cut_short(team: Team, old: Motion, new: Motion, share: float) -> Motion:
    """Only a share of the way. Wheels cannot slide along an obstacle, so this is how it stops them."""
    turned = wp.where(team.drive == STEERING, share, 1.0)
    angle = wp.lerp(old.angle, new.angle, turned)
    return Motion(wp.lerp(old.pos, new.pos, share), share * new.vel, angle, turned * new.spin)


@wp.func(inline=True)
def _pushed(model: Model, team: Team, bodies: EnvBodies, i: int, load: wp.vec3, first: bool, turns: bool) -> Motion:
    pos = bodies.pos[i]
    vel = bodies.vel[i]
    angle = bodies.angle[i]
    spin = bodies.spin[i]
    mass = bodies.mass[i]
    own = forces.constants_of(team, bodies, i)
    kept = wp.where(first, 1.0 - own.drag, 1.0)
    if team.movable:
        force = bodies.force[i]
        if team.limited:
            force = forces.own_force(own, force, vel, mass, model.h)
        vel = kept * vel + (model.h / mass) * (force + mass * bodies.gravity[i] + wp.vec2(load[0], load[1]))
        if team.limited:
            vel = forces.limit(vel, own.max_speed, own.max_axis_speed)
        pos = pos + model.h * vel
    if turns and team.rotatable:
        moment = forces.inertia(bodies, i, team.kind)
        torque = bodies.torque[i]
        if team.limited:
            torque = forces.own_torque(own, torque, spin, moment, model.h)
        spin = kept * spin + model.h * (torque + load[2]) / moment
        angle = angle + model.h * spin
    return Motion(pos, vel, angle, spin)


@wp.func
def _driven(model: Model, team: Team, bodies: EnvBodies, i: int, load: wp.vec3) -> Motion:
    """Its motor gives way to a load by what that would do to a free body in a step, and stalls when deep in contact.

    Neither closes more than half of an overlap in a substep, so two such bodies cannot overshoot together.
    """
    old = motion_of(bodies, i)
    own = forces.constants_of(team, bodies, i)
    command = bodies.command[i]
    size = bodies.size[i]
    force = wp.vec2(load[0], load[1])
    stiffness = wp.max(wp.max(model.stiffness, wp.where(model.pins.shape[0] > 0, model.joint_stiffness, 0.0)), 1.0e-6)
    give = wp.min(model.h * float(model.substeps) / bodies.mass[i], 0.5 / (model.h * stiffness)) * force  # m/s
    half_width = wp.where(team.kind == DISC, size[0], 0.5 * wp.where(team.kind == POLYGON, size[0], wp.min(size)))
    deepest = 0.5 * half_width  # m
    overlap = wp.length(force) / stiffness  # m
    away = wp.normalize(force)
    allowed = wp.where(overlap > 0.6 * deepest, 0.5 * (deepest - overlap) / model.h, 1.0e9)  # m/s against the load
    if team.drive == VELOCITY:
        wanted = wp.vec2(command[0], command[1]) + give
        stalled = wanted + wp.max(-wp.dot(wanted, away) - allowed, 0.0) * away
        vel = forces.limit(stalled, own.max_speed, own.max_axis_speed)
        return Motion(old.pos + model.h * vel, vel, old.angle + model.h * command[2], command[2])
    course = old.angle + wp.where(team.drive == STEERING, command[1], 0.0)
    free = command[0] + wp.dot(give, heading(course))
    facing = wp.dot(away, heading(course))
    share = 1.0
    if -free * facing > wp.max(allowed, 0.0):
        share = wp.max(allowed, 0.0) / (-free * facing)
    most = wp.min(own.max_speed, own.max_axis_speed)
    speed = wp.clamp(share * free + wp.max(-allowed, 0.0) * facing, -most, most)
    spin = wp.where(team.drive == STEERING, speed * command[2], command[1])
    half = 0.5 * model.h * spin  # rad. The body follows the arc exactly, by crossing its chord.
    chord = 1.0 - half * half / 6.0
    if wp.abs(half) > 0.05:
        chord = wp.sin(half) / half
    pos = old.pos + model.h * speed * chord * heading(course + half)
    return Motion(pos, speed * heading(course + 2.0 * half), old.angle + 2.0 * half, spin)


@wp.func
def _bounded(model: Model, team: Team, old: Motion, free: Motion) -> Motion:
    pos = wp.min(wp.max(free.pos, model.low), model.high)
    way = free.pos - old.pos
    if team.drive > VELOCITY and not pos == free.pos:  # noqa: SIM201 (Warp's vectors have no !=)
        x = wp.clamp((pos[0] - old.pos[0]) / wp.where(way[0] == 0.0, 1.0, way[0]), 0.0, 1.0)
        y = wp.clamp((pos[1] - old.pos[1]) / wp.where(way[1] == 0.0, 1.0, way[1]), 0.0, 1.0)
        share = wp.min(wp.where(pos[0] == free.pos[0], 1.0, x), wp.where(pos[1] == free.pos[1], 1.0, y))
        cut = cut_short(team, old, free, share)
        return Motion(wp.min(wp.max(cut.pos, model.low), model.high), cut.vel, cut.angle, cut.spin)
    if model.stop_at_bounds or team.drive == VELOCITY:
        vx = wp.where(pos[0] == free.pos[0], free.vel[0], 0.0)
        vy = wp.where(pos[1] == free.pos[1], free.vel[1], 0.0)
        return Motion(pos, wp.vec2(vx, vy), free.angle, free.spin)
    return Motion(pos, free.vel, free.angle, free.spin)


@wp.func(inline=True)
def move(
    model: Model, team: Team, bodies: EnvBodies, i: int, load: wp.vec3, first_substep: bool, turns: bool
) -> Motion:
    """Where a body goes if no impact stops it. `turns` may be false if nothing could turn it."""
    if form() < SIMPLE_SHAPES or team.drive == FORCE:
        free = _pushed(model, team, bodies, i, load, first_substep, turns)
    else:
        free = _driven(model, team, bodies, i, load)
    if model.bounded and team.movable:
        return _bounded(model, team, motion_of(bodies, i), free)
    return free
