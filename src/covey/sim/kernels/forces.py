"""Forces on bodies. A load is (force x, force y, torque)."""

import warp as wp

from covey.sim.kernels.forms import SIMPLE_SHAPES, form
from covey.sim.kernels.geometry import cross, heading, right_of, rotate
from covey.sim.kernels.touches import MIN_DISTANCE, Touch
from covey.sim.kernels.types import DISC, FORCE, LINE, POLYGON, STRIDE, Constants, EnvBodies, Model, Pin, Team

_MOST_BRAKING = 0.5  # of a contact's relative velocity, in a substep. So two contacts together cannot reverse it.


@wp.func(inline=True)
def constants_of(team: Team, bodies: EnvBodies, i: int) -> Constants:
    if form() < SIMPLE_SHAPES or not team.varied:
        return team.constants
    own = bodies.constants
    k = STRIDE * i
    return Constants(own[k], own[k + 1], own[k + 2], own[k + 3], own[k + 4], own[k + 5], own[k + 6], own[k + 7])


@wp.func(inline=True)
def inertia(bodies: EnvBodies, i: int, kind: int) -> float:
    """kg m^2, about the centre."""
    mass = bodies.mass[i]
    size = bodies.size[i]
    if kind == DISC:
        return 0.5 * mass * size[0] * size[0]
    if kind == LINE:
        return mass * size[0] * size[0] / 12.0
    if kind == POLYGON:
        return mass * size[0] * size[0] * bodies.layouts.interiors[bodies.layouts.of_body[i][0]][2]
    return mass * wp.length_sq(size) / 12.0


@wp.func(inline=True)
def can_spin(team: Team) -> bool:
    """Whether a contact can turn its bodies."""
    return team.rotatable and team.drive == FORCE


@wp.func(inline=True)
def mobility(team: Team, bodies: EnvBodies, i: int) -> wp.vec2:
    """One over its mass, and over its moment of inertia; or 0, where a contact cannot move or turn it."""
    turning = 0.0
    if can_spin(team):
        turning = 1.0 / inertia(bodies, i, team.kind)
    return wp.vec2(wp.where(team.movable, 1.0 / bodies.mass[i], 0.0), turning)


@wp.func
def limit(v: wp.vec2, max_norm: float, max_axis: float) -> wp.vec2:
    scale = 1.0
    if wp.length_sq(v) > max_norm * max_norm:
        scale = max_norm / wp.length(v)
    return wp.vec2(wp.clamp(scale * v[0], -max_axis, max_axis), wp.clamp(scale * v[1], -max_axis, max_axis))


@wp.func
def own_force(own: Constants, applied: wp.vec2, vel: wp.vec2, mass: float, h: float) -> wp.vec2:
    """The applied force and friction. Friction can stop a body but never reverse it."""
    friction = wp.vec2(0.0, 0.0)
    if own.linear_friction > 0.0:
        most = wp.min(wp.vec2(own.linear_friction), wp.abs(vel) / h)
        friction = -mass * wp.cw_mul(wp.normalize(vel), most)
    return limit(applied, own.max_force, own.max_axis_force) + friction


@wp.func
def own_torque(own: Constants, applied: float, spin: float, moment: float, h: float) -> float:
    friction = -moment * wp.clamp(spin / h, -own.angular_friction, own.angular_friction)
    return wp.clamp(applied, -own.max_torque, own.max_torque) + friction


@wp.func
def spring(stretch: float, stiffness: float, margin: float) -> float:
    """stiffness * margin * softplus(stretch / margin) for stretch >= 0, in a form that cannot overflow."""
    return stiffness * (stretch + margin * wp.log(1.0 + wp.exp(-stretch / margin)))


@wp.func
def _velocity_at(team: Team, bodies: EnvBodies, i: int, arm: wp.vec2) -> wp.vec2:
    """m/s"""
    sliding = wp.where(team.movable, bodies.vel[i], wp.vec2(0.0, 0.0))
    return sliding - wp.where(team.rotatable, bodies.spin[i], 0.0) * right_of(arm)


@wp.func
def response(a: wp.vec2, b: wp.vec2, at: wp.vec2, to: wp.vec2) -> float:
    """1/kg: how far two bodies of `mobility` a and b part at one pair of levers, for an impulse at another."""
    return a[0] + b[0] + a[1] * at[0] * to[0] + b[1] * at[1] * to[1]


@wp.func
def _braking(model: Model, a: wp.vec2, b: wp.vec2, arm_a: wp.vec2, arm_b: wp.vec2, direction: wp.vec2) -> float:
    """N s/m: the most that is stable in that direction, between two bodies of `mobility` a and b."""
    levers = wp.vec2(cross(arm_a, direction), cross(arm_b, direction))
    return _MOST_BRAKING / (model.h * wp.max(response(a, b, levers, levers), 1.0e-9))


@wp.func(inline=False)
def _dissipative(
    model: Model, bodies: EnvBodies, one: Team, other: Team, i: int, j: int, touch: Touch, elastic: float
) -> tuple[wp.vec3, wp.vec3]:
    """With damping, which never pulls, and sliding friction."""
    arm_a = touch.on_a - bodies.pos[i] - wp.where(one.kind == DISC, bodies.size[i][0], 0.0) * touch.normal
    arm_b = touch.on_b - bodies.pos[j] + wp.where(other.kind == DISC, bodies.size[j][0], 0.0) * touch.normal
    a = mobility(one, bodies, i)
    b = mobility(other, bodies, j)
    velocity = _velocity_at(one, bodies, i, arm_a) - _velocity_at(other, bodies, j, arm_b)
    damping = wp.min(model.damping, _braking(model, a, b, arm_a, arm_b, touch.normal))
    push = wp.max(elastic - damping * wp.dot(velocity, touch.normal), 0.0)
    along = right_of(touch.normal)
    stopping = _braking(model, a, b, arm_a, arm_b, along) * wp.dot(velocity, along)
    force = push * touch.normal - wp.clamp(stopping, -model.friction * push, model.friction * push) * along
    return wp.vec3(force[0], force[1], cross(arm_a, force)), -wp.vec3(force[0], force[1], cross(arm_b, force))


@wp.func(inline=True)
def contact(
    model: Model, bodies: EnvBodies, one: Team, other: Team, i: int, j: int, touch: Touch
) -> tuple[wp.vec3, wp.vec3]:
    """The loads that a touch puts on body `i` of `one` team, and on body `j` of the `other`."""
    elastic = spring(touch.overlap, model.stiffness, model.margin)
    if form() >= SIMPLE_SHAPES and (model.damping > 0.0 or model.friction > 0.0):
        on_a, on_b = _dissipative(model, bodies, one, other, i, j, touch, elastic)
        return on_a, on_b
    force = elastic * touch.normal
    load_a = wp.vec3(force[0], force[1], cross(touch.on_a - bodies.pos[i], force))
    return load_a, -wp.vec3(force[0], force[1], cross(touch.on_b - bodies.pos[j], force))


@wp.func
def share_a_pin(model: Model, a: int, b: int) -> bool:
    if form() < SIMPLE_SHAPES or model.pinned.shape[0] == 0:
        return False
    key = (wp.int64(a) << wp.int64(32)) | wp.int64(b)
    return model.pinned[wp.lower_bound(model.pinned, key)] == key


@wp.func
def _arm(bodies: EnvBodies, i: int, kind: int, anchor: wp.vec2) -> wp.vec2:
    """m: from a body's centre to an anchor on it."""
    size = bodies.size[i]
    reach = wp.where(kind == DISC or kind == POLYGON, wp.vec2(size[0], size[0]), 0.5 * size)
    return rotate(wp.cw_mul(anchor, reach), heading(bodies.angle[i]))


@wp.func
def joint(model: Model, bodies: EnvBodies, pin: Pin, lock_angle: float) -> tuple[wp.vec3, wp.vec3]:
    """The loads that a pin puts on its two bodies."""
    a = pin.bodies[0]
    b = pin.bodies[1]
    if not bodies.active[a] or not bodies.active[b]:
        return wp.vec3(), wp.vec3()
    arm_a = _arm(bodies, a, pin.kinds[0], pin.on_a)
    arm_b = _arm(bodies, b, pin.kinds[1], pin.on_b)
    gap = (bodies.pos[a] + arm_a) - (bodies.pos[b] + arm_b)
    stretch = wp.length(gap)
    force = wp.vec2(0.0, 0.0)
    if stretch >= MIN_DISTANCE:
        force = -spring(stretch, model.joint_stiffness, model.margin) / stretch * gap
    torque = 0.0
    if pin.locked:
        twist = bodies.angle[a] - bodies.angle[b] - lock_angle
        torque = -model.lock_stiffness * wp.sign(twist) * (wp.exp(wp.sign(twist) * twist) - 1.0)
    on_a = wp.vec3(force[0], force[1], cross(arm_a, force) + torque)
    return on_a, -wp.vec3(force[0], force[1], cross(arm_b, force) + torque)
