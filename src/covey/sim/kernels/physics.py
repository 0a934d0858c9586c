"""One step of physics, in place: for each substep, contacts and joints, and then motion.

Two teams that are well apart are not tested again until the bodies have moved far enough to close that gap.
"""

import functools

import warp as wp

from covey.sim.kernels import contacts, forces, motion, walls
from covey.sim.kernels.geometry import bounding_radius
from covey.sim.kernels.grid import is_crowd, no_grid
from covey.sim.kernels.types import (
    DISC,
    EVERYTHING,
    FORCE,
    FORWARD_ONLY,
    PUSHED_DISCS,
    Bodies,
    Model,
    State,
    Team,
    bodies_of,
    row,
    team_of,
)


@wp.func(inline=True)
def _may_reach_a_wall(team: Team, bodies: Bodies, i: int, new: motion.Motion, noted: float) -> bool:
    way = wp.abs(new.pos - bodies.pos[i])
    room = contacts.lookout_of(team)  # m
    if team.kind == DISC:
        room = wp.min(room + bodies.size[i][0], noted) - wp.where(team.drive == FORCE, 0.0, bodies.size[i][0])
    else:
        room = wp.min(room, noted) - wp.abs(new.angle - bodies.angle[i]) * bounding_radius(team.kind, bodies.size[i])
    return way[0] + way[1] + walls.STANDOFF >= room


@wp.func(inline=True)
def _integrate(
    model: Model,
    bodies: Bodies,
    team: Team,
    first_substep: bool,
    loaded: bool,
    load: wp.array[wp.vec3],
    room: wp.array[float],
) -> float:
    """Returns at least how many metres any point of any of the team's bodies has moved."""
    farthest = float(0.0)
    i = team.first
    while i < team.last:
        contact = wp.vec3()
        noted = float(wp.inf)
        if loaded:
            contact = load[i]
            noted = room[i]
            load[i] = wp.vec3()
            room[i] = wp.inf
        if bodies.active[i]:
            turns = wp.abs(bodies.spin[i]) + wp.abs(bodies.torque[i]) + wp.abs(contact[2]) != 0.0
            if model.needs == EVERYTHING:
                new = motion.move(model, team_of(team, bodies, i), bodies, i, contact, first_substep, turns)
            else:
                new = motion.move(model, team, bodies, i, contact, first_substep, turns)
            if model.needs != PUSHED_DISCS and team.walled and _may_reach_a_wall(team, bodies, i, new, noted):
                new = walls.held(model, team, bodies, i, new)
            way = wp.abs(new.pos - bodies.pos[i])
            moved = way[0] + way[1]
            if model.needs != PUSHED_DISCS and team.kind != DISC:
                moved += wp.abs(new.angle - bodies.angle[i]) * 0.5 * (bodies.size[i][0] + bodies.size[i][1])
            farthest = wp.where(moved > farthest, moved, farthest)
            motion.store(bodies, i, new)
        i += 1
    return farthest


@wp.func(inline=True)
def _collide(
    model: Model, bodies: Bodies, one: Team, other: Team, load: wp.array[wp.vec3], room: wp.array[float]
) -> float:
    """Returns their slack; see `contacts`. Constant kinds give the commonest pairs loops of their own."""
    few = no_grid(bodies, other)
    if model.needs == EVERYTHING and is_crowd(one, other):
        return wp.min(contacts.add_in_crowds(model, bodies, one, other, load, room), 1.0e-9)
    if model.needs == PUSHED_DISCS or one.kind == DISC:
        return contacts.add(model, bodies, one, few, wp.vec2i(DISC, DISC), 0.0, False, load, room)
    if other.kind == DISC:
        return contacts.add_with_discs(model, bodies, one, other, load, room)
    lookout = wp.max(contacts.lookout_of(one), contacts.lookout_of(other))
    driven = contacts.is_driven(model, one, other)
    return contacts.add(model, bodies, one, few, wp.vec2i(one.kind, other.kind), lookout, driven, load, room)


@wp.func(inline=True)
def _step(
    model: Model, state: State, env: int, load: wp.array[wp.vec3], room: wp.array[float], due: wp.array[float]
) -> None:
    bodies = bodies_of(state, env)
    closed = float(0.0)  # m: no two bodies have come nearer by more than this, since the step began
    pins = wp.where(model.needs == EVERYTHING, model.pins.shape[0], 0)
    substep = int(0)
    while substep < model.substeps:
        near = bool(pins > 0)
        k = int(0)
        while k < pins:
            pin = model.pins[k]
            on_a, on_b = forces.joint(model, bodies, pin, row(state.lock_angle, env)[k])
            load[pin.bodies[0]] = load[pin.bodies[0]] + on_a
            load[pin.bodies[1]] = load[pin.bodies[1]] + on_b
            k += 1
        k = int(0)
        while k < model.contacts.shape[0]:
            if substep == 0 or closed >= due[k] - 1.0e-6:
                slack = _collide(model, bodies, model.contacts[k, 0], model.contacts[k, 1], load, room)
                due[k] = closed + slack
                near = near or slack == 0.0
            k += 1
        farthest = float(0.0)
        k = int(0)
        while k < model.dynamic.shape[0]:
            moved = _integrate(model, bodies, model.dynamic[k], substep == 0, near, load, room)
            farthest = wp.where(moved > farthest, moved, farthest)
            k += 1
        closed += 2.0 * farthest
        substep += 1
    state.steps[env] = state.steps[env] + 1


@functools.cache
def kernel_for(needs: int) -> wp.Kernel:
    """The step, compiled with no more than it `needs`: on a CPU, code that never runs still slows the rest."""

    @wp.kernel(module="unique", module_options=FORWARD_ONLY)
    def simulate(
        first: int,
        state: State,
        model: Model,
        loads: wp.array2d[wp.vec3],  # [env, body] scratch. For bodies that can move or turn, it starts and ends as 0.
        rooms: wp.array2d[float],  # [env, body] scratch, m: see `contacts`. It starts and ends as infinity.
        dues: wp.array2d[float],  # [env, pair of teams] scratch, m: how far bodies may close in before its next test
    ) -> None:
        env = first + wp.tid()
        model.needs = needs  # a constant
        _step(model, state, env, row(loads, env), row(rooms, env), row(dues, env))

    return simulate
