"""One step of physics, in place: for each substep, own loads, then contacts, then motion."""

import warp as wp

from covey.sim.kernels import forces
from covey.sim.kernels.geometry import farther_than, outline_of
from covey.sim.kernels.types import DISC, FORWARD_ONLY, Bodies, Model, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)


@wp.func
def _start_loads(model: Model, bodies: Bodies, team: Team, load: wp.array[wp.vec3]) -> None:
    i = team.first
    while i < team.last:
        force = forces.own_force(team, bodies.force[i], bodies.vel[i], bodies.mass[i], model.h)
        moment = forces.inertia(team.kind, bodies.mass[i], bodies.size[i])
        torque = forces.own_torque(team, bodies.torque[i], bodies.spin[i], moment, model.h)
        load[i] = wp.vec3(force[0], force[1], torque)
        i += 1


@wp.func(inline=True)
def _add_contacts(
    model: Model, bodies: Bodies, one: Team, other: Team, kinds: wp.vec2i, load: wp.array[wp.vec3]
) -> None:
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
            j += 1
        i += 1


@wp.func
def _integrate(model: Model, bodies: Bodies, team: Team, kept: float, load: wp.array[wp.vec3]) -> None:
    i = team.first
    while i < team.last:
        total = load[i]
        mass = bodies.mass[i]
        if team.movable and bodies.active[i]:
            force = wp.vec2(total[0], total[1])
            pos, vel = forces.move(model, team, bodies.pos[i], bodies.vel[i], force, mass, kept)
            bodies.pos[i] = pos
            bodies.vel[i] = vel
        if (total[2] != 0.0 or bodies.spin[i] != 0.0) and team.rotatable and bodies.active[i]:
            moment = forces.inertia(team.kind, mass, bodies.size[i])
            angle, spin = forces.turn(model.h, bodies.angle[i], bodies.spin[i], total[2], moment, kept)
            bodies.angle[i] = angle
            bodies.spin[i] = spin
        i += 1


@wp.kernel
def simulate(first: int, state: State, model: Model, loads: wp.array2d[wp.vec3]) -> None:
    """`loads` is ``[env, body]`` scratch space."""
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    load = row(loads, env)
    for substep in range(model.substeps):
        for t in range(model.dynamic.shape[0]):
            _start_loads(model, bodies, model.dynamic[t], load)
        for pair in range(model.contacts.shape[0]):
            one = model.contacts[pair, 0]
            other = model.contacts[pair, 1]
            # Constant kinds give the commonest pairs loops of their own.
            if one.kind == DISC:
                _add_contacts(model, bodies, one, other, wp.vec2i(DISC, DISC), load)
            elif other.kind == DISC:
                _add_contacts(model, bodies, one, other, wp.vec2i(one.kind, DISC), load)
            else:
                _add_contacts(model, bodies, one, other, wp.vec2i(one.kind, other.kind), load)
        for t in range(model.dynamic.shape[0]):
            team = model.dynamic[t]
            kept = wp.where(substep == 0, 1.0 - team.drag, 1.0)  # Drag acts once per step.
            _integrate(model, bodies, team, kept, load)
    state.steps[env] = state.steps[env] + 1
