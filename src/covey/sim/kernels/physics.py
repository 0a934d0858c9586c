"""One step of physics, in place: for each substep, contacts and joints, and then motion."""

import warp as wp

from covey.sim.kernels import forces, motion, walls
from covey.sim.kernels.geometry import SKIN, TIE, bounding_radius, farther_than, outline_of, separation
from covey.sim.kernels.grid import Grid, candidate, first_after, grid_of, is_crowd, largest, no_grid, search
from covey.sim.kernels.types import DISC, FORCE, FORWARD_ONLY, Bodies, Model, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)

LOOKOUT = 0.05  # m beyond touching, to which a grid looks for walls


@wp.func(inline=True)
def _add_contacts(
    model: Model,
    bodies: Bodies,
    one: Team,
    others: Grid,
    kinds: wp.vec2i,
    load: wp.array[wp.vec3],
    room: wp.array[float],
) -> int:
    """Returns how many pairs passed the broad phase."""
    near = int(0)
    same = one.first == others.first
    i = one.first
    while i < one.last:
        a = outline_of(bodies, i, kinds[0])
        count = search(others, a.centre)
        k = wp.where(same, first_after(others, i), 0)
        while k < count:
            j = candidate(others, k)
            b = outline_of(bodies, j, kinds[1])
            if kinds[0] == DISC:
                close = not farther_than(a, b, 0.0)
            else:
                apart = separation(a, b)
                close = apart <= b.radius + SKIN + TIE
                room[j] = wp.where(apart < room[j], apart, room[j])
                if kinds[1] != DISC:
                    room[i] = wp.min(apart, room[i])
            wanted = close and (j > i or not same) and bodies.active[i] and bodies.active[j]
            if wanted and not forces.share_a_pin(model, i, j):
                on_a, on_b = forces.contact(a, b, model.stiffness, model.margin)
                load[i] = load[i] + on_a
                load[j] = load[j] + on_b
                near += 1
            k += 1
        i += 1
    return near


@wp.func
def _add_crowd_contacts(
    model: Model, bodies: Bodies, one: Team, other: Team, load: wp.array[wp.vec3], room: wp.array[float]
) -> int:
    reach = largest(bodies, one) + largest(bodies, other) + TIE
    if one.kind == DISC:
        return _add_contacts(model, bodies, one, grid_of(bodies, other, reach), wp.vec2i(DISC, DISC), load, room)
    for i in range(one.first, one.last):
        room[i] = wp.min(room[i], LOOKOUT)
    for j in range(other.first, other.last):
        room[j] = wp.min(room[j], LOOKOUT + wp.where(other.kind == DISC, bodies.size[j][0], 0.0))
    grid = grid_of(bodies, other, reach + LOOKOUT)
    return _add_contacts(model, bodies, one, grid, wp.vec2i(one.kind, other.kind), load, room)


@wp.func(inline=True)
def _may_reach_a_wall(team: Team, bodies: Bodies, i: int, new: motion.Motion, room: float) -> bool:
    way = wp.abs(new.pos - bodies.pos[i])
    if team.kind == DISC:
        rim = wp.where(team.drive == FORCE, 0.0, bodies.size[i][0])
    else:
        rim = wp.abs(new.angle - bodies.angle[i]) * bounding_radius(team.kind, bodies.size[i])
    return way[0] + way[1] + rim + walls.STANDOFF >= room


@wp.func(inline=True)
def _integrate(
    model: Model,
    bodies: Bodies,
    team: Team,
    first_substep: bool,
    loaded: bool,
    load: wp.array[wp.vec3],
    room: wp.array[float],
) -> None:
    i = team.first
    while i < team.last:
        contact = wp.vec3()
        if loaded:
            contact = load[i]
            load[i] = wp.vec3()
        if bodies.active[i]:
            turns = wp.abs(bodies.spin[i]) + wp.abs(bodies.torque[i]) + wp.abs(contact[2]) != 0.0
            new = motion.move(model, team, bodies, i, contact, first_substep, turns)
            if team.walled:
                if _may_reach_a_wall(team, bodies, i, new, room[i]):
                    new = walls.held(model, team, bodies, i, new)
                room[i] = wp.inf
            motion.store(bodies, i, new)
        i += 1


@wp.kernel
def simulate(
    first: int,
    state: State,
    model: Model,
    loads: wp.array2d[wp.vec3],  # [env, body] scratch. For bodies that can move or turn, it starts and ends as zeros.
    rooms: wp.array2d[float],  # [env, body] scratch, m: the contacts note that no wall is nearer to the body's core
) -> None:
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    load = row(loads, env)
    room = row(rooms, env)
    substep = int(0)
    while substep < model.substeps:
        near = int(model.pins.shape[0])
        k = int(0)
        while k < model.pins.shape[0]:
            pin = model.pins[k]
            on_a, on_b = forces.joint(model, bodies, pin, row(state.lock_angle, env)[k])
            load[pin.bodies[0]] = load[pin.bodies[0]] + on_a
            load[pin.bodies[1]] = load[pin.bodies[1]] + on_b
            k += 1
        k = int(0)
        while k < model.contacts.shape[0]:
            one = model.contacts[k, 0]
            other = model.contacts[k, 1]
            few = no_grid(bodies, other)
            # Constant kinds give the commonest pairs loops of their own.
            if is_crowd(one, other):
                near += _add_crowd_contacts(model, bodies_of(state, env), one, other, load, room)
            elif one.kind == DISC:
                near += _add_contacts(model, bodies, one, few, wp.vec2i(DISC, DISC), load, room)
            elif other.kind == DISC:
                near += _add_contacts(model, bodies, one, few, wp.vec2i(one.kind, DISC), load, room)
            else:
                near += _add_contacts(model, bodies, one, few, wp.vec2i(one.kind, other.kind), load, room)
            k += 1
        k = int(0)
        while k < model.dynamic.shape[0]:
            _integrate(model, bodies, model.dynamic[k], substep == 0, near > 0, load, room)
            k += 1
        substep += 1
    state.steps[env] = state.steps[env] + 1
