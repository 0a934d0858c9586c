"""Forces on bodies. A load is (force x, force y, torque)."""

import warp as wp

from covey.sim.kernels.geometry import SKIN, Outline, cross, extent, heading, nearest_points, project, rotate, thickness
from covey.sim.kernels.types import BOX, DISC, EVERYTHING, HOLLOW_BOX, LINE, Bodies, Model, Pin, Team

MIN_DISTANCE = 1.0e-6  # m: points closer than this give a force no direction


@wp.func
def inertia(kind: int, mass: float, size: wp.vec2) -> float:
    """kg m^2, about the centre."""
    if kind == DISC:
        return 0.5 * mass * size[0] * size[0]
    if kind == LINE:
        return mass * size[0] * size[0] / 12.0
    return mass * wp.length_sq(size) / 12.0


@wp.func
def limit(v: wp.vec2, max_norm: float, max_axis: float) -> wp.vec2:
    scale = 1.0
    if wp.length_sq(v) > max_norm * max_norm:
        scale = max_norm / wp.length(v)
    return wp.vec2(wp.clamp(scale * v[0], -max_axis, max_axis), wp.clamp(scale * v[1], -max_axis, max_axis))


@wp.func
def own_force(team: Team, applied: wp.vec2, vel: wp.vec2, mass: float, h: float) -> wp.vec2:
    """The applied force and friction. Friction can stop a body but never reverse it."""
    if not team.limited:
        return applied
    friction = wp.vec2(0.0, 0.0)
    if team.linear_friction > 0.0:
        most = wp.min(wp.vec2(team.linear_friction), wp.abs(vel) / h)
        friction = -mass * wp.cw_mul(wp.normalize(vel), most)
    return limit(applied, team.max_force, team.max_axis_force) + friction


@wp.func
def own_torque(team: Team, applied: float, spin: float, moment: float, h: float) -> float:
    if not team.limited:
        return applied
    friction = -moment * wp.clamp(spin / h, -team.angular_friction, team.angular_friction)
    return wp.clamp(applied, -team.max_torque, team.max_torque) + friction


@wp.func
def spring(stretch: float, stiffness: float, margin: float) -> float:
    """stiffness * margin * softplus(stretch / margin) for stretch >= 0, in a form that cannot overflow."""
    return stiffness * (stretch + margin * wp.log(1.0 + wp.exp(-stretch / margin)))


@wp.func
def _depth(a: Outline, surface: wp.vec2, towards_a: wp.vec2) -> float:
    """How far to move from a solid box's surface to draw level with its centre; 0 for other shapes."""
    return wp.where(a.kind == BOX, wp.dot(a.centre - surface, towards_a), 0.0)


@wp.func
def _deeper(best: wp.vec3, a: Outline, b: Outline, axis: wp.vec2) -> wp.vec3:
    """`best` is a way out for a, and its length in metres. This tries `axis` for a shorter one."""
    along = wp.dot(a.centre - b.centre, axis)
    depth = extent(a, axis) + extent(b, axis) - wp.abs(along)
    return wp.where(depth < best[2], wp.vec3(wp.sign(along) * axis[0], wp.sign(along) * axis[1], depth), best)


@wp.func
def _crossed(a: Outline, b: Outline, stiffness: float, margin: float) -> tuple[wp.vec3, wp.vec3]:
    """Outlines that cross are pushed apart the shortest way."""
    of_a = _deeper(_deeper(wp.vec3(1.0e18), a, b, a.axis), a, b, wp.vec2(-a.axis[1], a.axis[0]))
    way = _deeper(_deeper(of_a, a, b, b.axis), a, b, wp.vec2(-b.axis[1], b.axis[0]))
    force = spring(wp.max(way[2], 0.0) + SKIN, stiffness, margin) * wp.vec2(way[0], way[1])
    point = 0.5 * (project(a, b.centre) + project(b, a.centre))
    load_a = wp.vec3(force[0], force[1], cross(point - a.centre, force))
    return load_a, -wp.vec3(force[0], force[1], cross(point - b.centre, force))


@wp.func
def contact(a: Outline, b: Outline, stiffness: float, margin: float, driven: bool) -> tuple[wp.vec3, wp.vec3]:
    """The loads that a contact puts on a and on b. Needs a.kind >= b.kind.

    A solid box pushes from a point deep inside it, so that it also expels what is past its outline. Outlines
    that cross exert no force, as in VMAS, unless one is `driven`: a motor would go straight through.
    """
    on_a, on_b = nearest_points(a, b)
    gap = wp.length(on_a - on_b)
    if gap == 0.0:
        if driven and b.kind != DISC and a.kind != HOLLOW_BOX:
            return _crossed(a, b, stiffness, margin)
        return wp.vec3(), wp.vec3()
    towards_a = (on_a - on_b) / gap
    depth_a = _depth(a, on_a, towards_a)
    depth_b = _depth(b, on_b, -towards_a)
    apart = gap + depth_a + depth_b  # between the two inner points, along towards_a
    overlap = thickness(a, b) + wp.abs(depth_a) + wp.abs(depth_b) - wp.abs(apart)
    if overlap < 0.0 or wp.abs(apart) < MIN_DISTANCE:
        return wp.vec3(), wp.vec3()
    force = wp.sign(apart) * spring(overlap, stiffness, margin) * towards_a
    load_a = wp.vec3(force[0], force[1], cross(on_a - a.centre, force))
    return load_a, -wp.vec3(force[0], force[1], cross(on_b - b.centre, force))


@wp.func
def share_a_pin(model: Model, a: int, b: int) -> bool:
    if model.needs != EVERYTHING or model.pinned.shape[0] == 0:
        return False
    key = (wp.int64(a) << wp.int64(32)) | wp.int64(b)
    return model.pinned[wp.lower_bound(model.pinned, key)] == key


@wp.func
def _arm(bodies: Bodies, i: int, kind: int, anchor: wp.vec2) -> wp.vec2:
    """m: from a body's centre to an anchor on it."""
    size = bodies.size[i]
    reach = wp.where(kind == DISC, wp.vec2(size[0], size[0]), 0.5 * size)
    return rotate(wp.cw_mul(anchor, reach), heading(bodies.angle[i]))


@wp.func
def joint(model: Model, bodies: Bodies, pin: Pin, lock_angle: float) -> tuple[wp.vec3, wp.vec3]:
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
