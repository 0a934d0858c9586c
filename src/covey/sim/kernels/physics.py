"""One step of physics, in place: for each substep, contacts and joints, then motion, and then impacts.

Two teams that are well apart are not tested again until the bodies have moved far enough to close that gap.
"""

import warp as wp

from covey.sim.kernels import contacts, events, forces, motion, solids
from covey.sim.kernels.forms import PUSHED_DISCS, SIMPLE_SHAPES, form, is_layout
from covey.sim.kernels.grid import is_crowd, no_grid
from covey.sim.kernels.types import (
    DISC,
    FORWARD_ONLY,
    HOLLOW_BOX,
    LINE,
    EnvBodies,
    Model,
    State,
    Team,
    Work,
    bodies_of,
    row,
)

wp.set_module_options(FORWARD_ONLY)


@wp.func(inline=True)
def _integrate(model: Model, bodies: EnvBodies, work: Work, team: Team, first_substep: bool, loaded: bool) -> None:
    i = team.first
    while i < team.last:
        contact = wp.vec3()
        if loaded:
            contact = work.load[i]
            work.load[i] = wp.vec3()
        work.start[i] = motion.pose_of(bodies, i)
        if bodies.active[i]:
            turns = wp.abs(bodies.spin[i]) + wp.abs(bodies.torque[i]) + wp.abs(contact[2]) != 0.0
            motion.store(bodies, i, motion.move(model, team, bodies, i, contact, first_substep, turns))
        i += 1


@wp.func(inline=True)
def _collide(model: Model, bodies: EnvBodies, work: Work, one: Team, other: Team) -> wp.vec2:
    """Returns their slacks; see `contacts`. Kinds that the compiler can tell apart give each case a loop of its own."""
    few = no_grid(bodies, other)
    if form() >= SIMPLE_SHAPES and is_crowd(one, other):
        return wp.min(contacts.add_in_crowds(model, bodies, work, one, other), wp.vec2(1.0e-9))
    if form() == PUSHED_DISCS or one.kind == DISC:
        return contacts.add(model, bodies, work, one, other, few, wp.vec2i(DISC, DISC))
    if other.kind == DISC and not is_layout(one.kind):
        return contacts.add_with_discs(model, bodies, work, one, wp.clamp(one.kind, LINE, HOLLOW_BOX), other)
    return contacts.add(model, bodies, work, one, other, few, wp.vec2i(one.kind, other.kind))


@wp.kernel
def simulate(
    first: int,
    state: State,
    model: Model,
    load: wp.array2d[wp.vec3],  # These are each env's `Work`.
    start: wp.array2d[wp.vec3],
    extremes: wp.array2d[wp.vec3],
    due: wp.array2d[wp.vec2],
    lead: wp.array2d[float],
    support: wp.array2d[float],
    latest: wp.array2d[float],
    log: wp.array2d[int],
) -> None:
    env = first + wp.tid()
    work = Work(
        row(load, env),
        row(start, env),
        row(extremes, env),
        row(due, env),
        row(lead, env),
        row(support, env),
        row(latest, env),
        row(log, env),
        log.shape[1],
    )
    bodies = bodies_of(state, env)
    closed = float(0.0)  # m: no two bodies have come nearer by more than this, since the step began
    pins = wp.where(form() >= SIMPLE_SHAPES, model.pins.shape[0], 0)
    substep = int(0)
    while substep < model.substeps:
        events.begin(work, substep)
        near = bool(pins > 0)
        k = int(0)
        while k < pins:
            pin = model.pins[k]
            on_a, on_b = forces.joint(model, bodies, pin, row(state.lock_angle, env)[k])
            work.load[pin.bodies[0]] = work.load[pin.bodies[0]] + on_a
            work.load[pin.bodies[1]] = work.load[pin.bodies[1]] + on_b
            k += 1
        k = int(0)
        while k < model.contacts.shape[0]:
            if substep == 0 or closed >= work.due[k][0] - 1.0e-6:
                slacks = _collide(model, bodies, work, model.contacts[k, 0], model.contacts[k, 1])
                work.due[k] = wp.vec2(closed) + slacks
                near = near or slacks[0] <= 0.0
            k += 1
        farthest = float(0.0)
        k = int(0)
        while k < model.dynamic.shape[0]:
            _integrate(model, bodies, work, model.dynamic[k], substep == 0, near)
            moved = solids.measure(model.dynamic[k], bodies, work)
            farthest = wp.where(moved > farthest, moved, farthest)
            k += 1
        struck = bool(False)
        k = int(0)
        while k < model.contacts.shape[0]:
            if solids.may_strike(model, bodies, work, k, closed, farthest):
                struck = True
            k += 1
        if struck:
            farthest = solids.resolve(model, bodies_of(state, env), work, closed, farthest)
        closed += 2.0 * farthest
        substep += 1
    state.steps[env] = state.steps[env] + 1


def work_shapes(bodies: int, pairs: int) -> list[tuple[int, ...]]:
    """Those of the kernel's arrays of floats, after ``[env]``, for that many pairs of teams. They start as zeros."""
    return [(bodies, 3), (bodies, 3), (bodies, 3), (max(pairs, 1), 2), (bodies,), (bodies,), (bodies,)]
