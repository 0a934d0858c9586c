"""One step of physics, in place: for each substep, contacts and then motion."""

import warp as wp

from covey.sim.kernels import forces
from covey.sim.kernels.geometry import farther_than, outline_of
from covey.sim.kernels.types import DISC, FORWARD_ONLY, Bodies, Model, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)


@wp.func(inline=True)
def _add_contacts(
    model: Model, bodies: Bodies, one: Team, other: Team, kinds: wp.vec2i, load: wp.array[wp.vec3]
) -> int:
    """Returns how many pairs passed the broad phase."""
    near = int(0)
    i = one.first
    while i < one.last:
        a = outline_of(bodies, i, kinds[0])
        j = wp.where(one.first == other.first, i + 1, other.first)
        while j < other.last:
            b = outline_of(bodies, j, kinds[1])
            if not farther_than(a, b, 0.0) and bodies.active[i] and bodies.active[j]:
                on_a, on_b = forces.contact(a, b, model.stiffness, model.margin)
                load[i] = load[i] + on_a
                load[j] = load[j] + on_b
                near += 1
            j += 1
        i += 1
    return near


@wp.func(inline=True)
def _integrate(model: Model, bodies: Bodies, team: Team, kept: float, loaded: bool, load: wp.array[wp.vec3]) -> None:
    i = team.first
    while i < team.last:
        contact = wp.vec3()
        if loaded:
            contact = load[i]
            load[i] = wp.vec3()
        mass = bodies.mass[i]
        if team.movable and bodies.active[i]:
            force = forces.own_force(team, bodies.force[i], bodies.vel[i], mass, model.h)
            force += wp.vec2(contact[0], contact[1])
            pos, vel = forces.move(model, team, bodies.pos[i], bodies.vel[i], force, mass, kept)
            bodies.pos[i] = pos
            bodies.vel[i] = vel
        stirred = wp.abs(bodies.spin[i]) + wp.abs(bodies.torque[i]) + wp.abs(contact[2]) != 0.0
        if stirred and team.rotatable and bodies.active[i]:
            moment = forces.inertia(team.kind, mass, bodies.size[i])
            torque = forces.own_torque(team, bodies.torque[i], bodies.spin[i], moment, model.h) + contact[2]
            angle, spin = forces.turn(model.h, bodies.angle[i], bodies.spin[i], torque, moment, kept)
            bodies.angle[i] = angle
            bodies.spin[i] = spin
        i += 1


@wp.kernel
def simulate(first: int, state: State, model: Model, loads: wp.array2d[wp.vec3]) -> None:
    """`loads` is ``[env, body]`` scratch space. For bodies that can move or turn, it starts and ends as zeros."""
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    load = row(loads, env)
    substep = int(0)
    while substep < model.substeps:
        near = int(0)
        k = int(0)
        while k < model.contacts.shape[0]:
            one = model.contacts[k, 0]
            other = model.contacts[k, 1]
            # Constant kinds give the commonest pairs loops of their own.
            if one.kind == DISC:
                near += _add_contacts(model, bodies, one, other, wp.vec2i(DISC, DISC), load)
            elif other.kind == DISC:
                near += _add_contacts(model, bodies, one, other, wp.vec2i(one.kind, DISC), load)
            else:
                near += _add_contacts(model, bodies, one, other, wp.vec2i(one.kind, other.kind), load)
            k += 1
        k = int(0)
        while k < model.dynamic.shape[0]:
            team = model.dynamic[k]
            kept = wp.where(substep == 0, 1.0 - team.drag, 1.0)  # Drag acts once per step.
            _integrate(model, bodies, team, kept, near > 0, load)
            k += 1
        substep += 1
    state.steps[env] = state.steps[env] + 1
