"""Kernels that Warp can differentiate: the same maths as the fast ones, as stages that write fresh arrays.

Warp's gradients of a kernel that updates arrays in place, or loops a varying number of times, are silently wrong.
So here a thread handles one event, pin, body or ray of one env. They run only in a backward pass.
"""

import warp as wp

from covey.sim.kernels import events, forces, impulses, motion, paths, pieces, rays, sweeps
from covey.sim.kernels.contacts import touch_of
from covey.sim.kernels.geometry import UNBOUNDED, heading, ordered, outline_of, point_outline, seen_from
from covey.sim.kernels.lidar import origin_of
from covey.sim.kernels.types import Model, Roadmap, State, Team, bodies_of

# Level 2 is Warp's default for the CPU. Its default for CUDA, 3, takes about three times as long to compile.
wp.set_module_options({"fuse_fp": False, "optimization_level": 2})


@wp.kernel
def contacts(
    state: State, model: Model, teams: wp.array[Team], log: wp.array3d[int], loads: wp.array2d[wp.vec3]
) -> None:
    """`teams` has each body's team. `log` has the contacts of this substep, and then events of no kind."""
    env, k = wp.tid()
    bodies = bodies_of(state, env)
    event = events.read(log, env, k)
    if event.what != 0:
        one = teams[event.first]
        other = teams[event.second]
        a = outline_of(bodies, event.first, one.kind)
        touch = touch_of(model, bodies.layouts, one, other, a, outline_of(bodies, event.second, other.kind), event)
        if touch.overlap >= 0.0:
            on_a, on_b = forces.contact(model, bodies, one, other, event.first, event.second, touch)
            wp.atomic_add(loads, env, event.first, on_a)
            wp.atomic_add(loads, env, event.second, on_b)


@wp.kernel
def joints(state: State, model: Model, loads: wp.array2d[wp.vec3]) -> None:
    env, k = wp.tid()
    pin = model.pins[k]
    on_a, on_b = forces.joint(model, bodies_of(state, env), pin, state.lock_angle[env, k])
    wp.atomic_add(loads, env, pin.bodies[0], on_a)
    wp.atomic_add(loads, env, pin.bodies[1], on_b)


@wp.kernel
def integrate(
    state: State, model: Model, teams: wp.array[Team], first_substep: bool, loads: wp.array2d[wp.vec3], out: State
) -> None:
    env, i = wp.tid()
    bodies = bodies_of(state, env)
    team = teams[i]
    new = motion.motion_of(bodies, i)
    if bodies.active[i] and (team.movable or team.rotatable):
        new = motion.move(model, team, bodies, i, loads[env, i], first_substep, True)
    motion.store(bodies_of(out, env), i, new)


@wp.kernel
def impact(
    state: State, before: State, model: Model, teams: wp.array[Team], log: wp.array3d[int], k: int, out: State
) -> None:
    """Resolves the k-th impact of a substep, which began with the state `before`."""
    env, i = wp.tid()
    bodies = bodies_of(state, env)
    event = events.read(log, env, k)
    new = motion.motion_of(bodies, i)
    if event.what != 0 and (i == event.first or i == event.second):
        one = teams[event.first]
        other = teams[event.second]
        start_a = motion.pose_of(bodies_of(before, env), event.first)
        start_b = motion.pose_of(bodies_of(before, env), event.second)
        a = sweeps.move_of(bodies, one, event.first, start_a)
        b = sweeps.move_of(bodies, other, event.second, start_b)
        if event.choice.post < 0:
            found = sweeps.of_pieces(model, bodies, one, other, a, b, event.choice)
        else:
            found = sweeps.of_slit(bodies, a, b, event.choice, teams[event.choice.post].kind)
        first, second = impulses.after(model, bodies, one, other, event, start_a, start_b, found)
        if teams[i].movable or teams[i].rotatable:
            new = wp.where(i == event.first, first, second)
    motion.store(bodies_of(out, env), i, new)


@wp.kernel
def clearance(state: State, kinds: wp.array[int], pairs: wp.array[wp.vec2i], out: wp.array2d[float]) -> None:
    env, k = wp.tid()
    bodies = bodies_of(state, env)
    i = pairs[k][0]
    j = pairs[k][1]
    a, b = ordered(outline_of(bodies, i, kinds[i]), outline_of(bodies, j, kinds[j]))
    out[env, k] = pieces.clearance(bodies.layouts, a, b)


@wp.kernel
def clearance_at(state: State, team: Team, points: wp.array2d[wp.vec2], out: wp.array2d[float]) -> None:
    """`out` is ``[env, point * body]``."""
    env, k = wp.tid()
    count = team.last - team.first
    body = outline_of(bodies_of(state, env), team.first + k % count, team.kind)
    out[env, k] = pieces.clearance(state.layouts, body, point_outline(points[env, k // count]))


@wp.kernel
def path_distance(
    state: State, roads: Roadmap, body: int, goals: Team, each: int, points: wp.array2d[wp.vec2], out: wp.array2d[float]
) -> None:
    env, k = wp.tid()
    out[env, k] = paths.length_of(
        bodies_of(state, env), roads, body, points[env, k], state.pos[env, goals.first + k // each]
    )


@wp.kernel
def lidar(
    state: State,
    kinds: wp.array[int],
    team: Team,
    directions: wp.array2d[float],  # [2, ray]
    mounts: wp.array2d[wp.vec2],  # [env, body] m
    hits: wp.array2d[int],  # [env, body * ray]: what the fast kernel found
    out: wp.array2d[float],  # [env, body * ray] m, where something is hit
) -> None:
    env, k = wp.tid()
    bodies = bodies_of(state, env)
    i = team.first + k // directions.shape[1]
    j = hits[env, k]
    ray = k % directions.shape[1]
    if j >= 0:
        mount = mounts[env, i - team.first]
        target = seen_from(outline_of(bodies, j, kinds[j]), origin_of(bodies, i, mount), heading(bodies.angle[i]))
        out[env, k] = rays.hit(bodies.layouts, target, wp.vec2(directions[0, ray], directions[1, ray]), UNBOUNDED)
