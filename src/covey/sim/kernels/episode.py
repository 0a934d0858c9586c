"""The bookkeeping at either end of a step, and the change from one episode to the next.

`flags` are ints that any env may set to 1, so that Python learns of an event without a reduction.
"""

import warp as wp

from covey.sim.kernels.types import FORWARD_ONLY, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)


@wp.kernel
def begin(first: int, state: State, flags: wp.array[int]) -> None:
    """Note where each body is and whether it is active. Flags a state that physics cannot use."""
    bodies = bodies_of(state, first + wp.tid())
    sound = bool(True)
    total = wp.vec2(0.0, 0.0)
    i = int(0)
    while i < state.bodies:
        size = bodies.size[i]
        bodies.prev_pos[i] = bodies.pos[i]
        bodies.prev_active[i] = bodies.active[i]
        sound = sound and bodies.mass[i] > 0.0 and size[0] > 0.0 and size[1] > 0.0
        total += bodies.pos[i] + bodies.vel[i] + wp.vec2(bodies.angle[i], bodies.spin[i])
        i += 1
    if not sound or not wp.isfinite(total):
        flags[0] = 1


@wp.kernel
def finish(
    first: int,
    state: State,
    agents: wp.array[Team],
    max_steps: int,
    flags: wp.array[int],
    over: wp.array[wp.bool],  # [env]: the scenario ended the episode
    done: wp.array[wp.bool],  # [env]
    alive: wp.array2d[wp.bool],  # [env, agent], counting through all groups
    terminated: wp.array2d[wp.bool],  # [env, agent]
    truncated: wp.array2d[wp.bool],  # [env, agent]
) -> None:
    """Decide whose life and which episodes end. Flags (an episode that did, an agent that took no part)."""
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    ended = over[env]
    timeout = state.steps[env] >= max_steps
    k = int(0)
    were = int(0)
    are = int(0)
    for t in range(agents.shape[0]):
        team = agents[t]
        i = team.first
        while i < team.last:
            was = bodies.prev_active[i]
            now = bodies.active[i]
            row(alive, env)[k] = now
            row(terminated, env)[k] = was and (ended or not now)
            row(truncated, env)[k] = was and timeout and now and not ended
            were += int(was)
            are += int(now)
            k += 1
            i += 1
    ended = ended or timeout or (were > 0 and are == 0)
    done[env] = ended
    if ended:
        flags[0] = 1
    if were < k:
        flags[1] = 1


@wp.kernel
def compare_rows(
    first: int, a: wp.array2d[wp.int64], b: wp.array2d[wp.int64], flags: wp.array[int], where: wp.array[wp.bool]
) -> None:
    """Flags an env among `where` whose rows in `a` and `b` differ."""
    env = first + wp.tid()
    if where[env]:
        for k in range(a.shape[1]):
            if a[env, k] != b[env, k]:
                flags[0] = 1


@wp.func
def _copy(source: wp.array[wp.uint8], target: wp.array[wp.uint8], count: int) -> None:
    k = int(0)
    while k < count:
        target[k] = source[k]
        k += 1


@wp.kernel
def copy_rows(first: int, where: wp.array[wp.bool], source: wp.array2d[wp.uint8], target: wp.array2d[wp.uint8]) -> None:
    env = first + wp.tid()
    if where[env]:
        _copy(row(source, env), row(target, env), target.shape[1])
