"""Kernels that Warp can differentiate: the same maths as the fast ones, as stages that write fresh arrays.

Warp's gradients of a kernel that updates arrays in place, or loops a varying number of times, are silently wrong.
So here a thread handles one pair, pin, body or ray of one env. They run only in a backward pass.
"""

import warp as wp

from covey.sim.kernels import forces, geometry, motion, rays, walls
from covey.sim.kernels.contacts import is_driven
from covey.sim.kernels.geometry import farther_than, heading, ordered, outline_of, point_outline, seen_from
from covey.sim.kernels.types import Model, State, Team, bodies_of, team_of

# Level 2 is Warp's default for the CPU. Its default for CUDA, 3, takes about three times as long to compile.
wp.set_module_options({"fuse_fp": False, "optimization_level": 2})


@wp.kernel
def contacts(
    state: State, model: Model, teams: wp.array[Team], pairs: wp.array[wp.vec2i], loads: wp.array2d[wp.vec3]
) -> None:
    env, k = wp.tid()
    bodies = bodies_of(state, env)
    i = pairs[k][0]
    j = pairs[k][1]
    a = outline_of(bodies, i, teams[i].kind)
    b = outline_of(bodies, j, teams[j].kind)
    if not farther_than(a, b, 0.0) and bodies.active[i] and bodies.active[j] and not forces.share_a_pin(model, i, j):
        on_a, on_b = forces.contact(a, b, model.stiffness, model.margin, is_driven(model, teams[i], teams[j]))
        wp.atomic_add(loads, env, i, on_a)
        wp.atomic_add(loads, env, j, on_b)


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
    """`teams` has each body's team."""
    env, i = wp.tid()
    bodies = bodies_of(state, env)
    team = teams[i]
    new = motion.motion_of(bodies, i)
    if bodies.active[i] and (team.movable or team.rotatable):
        new = motion.move(model, team_of(team, bodies, i), bodies, i, loads[env, i], first_substep, True)
        if team.walled:
            new = walls.held(model, team, bodies, i, new)
    motion.store(bodies_of(out, env), i, new)


@wp.kernel
def clearance(state: State, kinds: wp.array[int], pairs: wp.array[wp.vec2i], out: wp.array2d[float]) -> None:
    env, k = wp.tid()
    bodies = bodies_of(state, env)
    i = pairs[k][0]
    j = pairs[k][1]
    a, b = ordered(outline_of(bodies, i, kinds[i]), outline_of(bodies, j, kinds[j]))
    out[env, k] = geometry.clearance(a, b)


@wp.kernel
def clearance_at(state: State, team: Team, points: wp.array2d[wp.vec2], out: wp.array2d[float]) -> None:
    """`out` is ``[env, point * body]``."""
    env, k = wp.tid()
    count = team.last - team.first
    body = outline_of(bodies_of(state, env), team.first + k % count, team.kind)
    out[env, k] = geometry.clearance(body, point_outline(points[env, k // count]))


@wp.kernel
def lidar(
    state: State,
    kinds: wp.array[int],
    team: Team,
    directions: wp.array2d[float],  # [2, ray]
    hits: wp.array2d[int],  # [env, body * ray]: what the fast kernel found
    out: wp.array2d[float],  # [env, body * ray] m, where something is hit
) -> None:
    env, k = wp.tid()
    bodies = bodies_of(state, env)
    i = team.first + k // directions.shape[1]
    j = hits[env, k]
    ray = k % directions.shape[1]
    if j >= 0:
        target = seen_from(outline_of(bodies, j, kinds[j]), bodies.pos[i], heading(bodies.angle[i]))
        out[env, k] = rays.hit(target, wp.vec2(directions[0, ray], directions[1, ray]))
