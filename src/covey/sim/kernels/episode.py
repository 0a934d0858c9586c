"""The bookkeeping at either end of a step.

`flags` are ints that any env may set to 1, so that Python learns of an event without a reduction.
"""

import warp as wp

from covey.sim.kernels.types import FORCE, FORWARD_ONLY, State, Team, bodies_of, row

wp.set_module_options(FORWARD_ONLY)

# The indices of the flags.
FAULT = 0  # An error is due.
SOME_DONE = 1  # An episode has ended.
SOME_ABSENT = 2  # An agent took no part in the step.
UNSOUND = 3  # A hook has left a state that the next step must refuse.
FLAGS = 4


@wp.kernel
def inspect(first: int, state: State, flags: wp.array[int], flag: int) -> None:
    """Flags a state that physics cannot use."""
    bodies = bodies_of(state, first + wp.tid())
    sound = bool(True)
    total = wp.vec2(0.0, 0.0)
    i = int(0)
    while i < state.bodies:
        size = bodies.size[i]
        sound = sound and bodies.mass[i] > 0.0 and size[0] > 0.0 and size[1] > 0.0
        total += bodies.pos[i] + bodies.vel[i] + bodies.gravity[i] + wp.vec2(bodies.angle[i], bodies.spin[i])
        if state.layout.shape[1] > 0:
            sound = sound and bodies.layout[i] >= 0 and bodies.layout[i] < bodies.layouts.of_body[i][1]
        i += 1
    if not sound or not wp.isfinite(total):
        flags[flag] = 1


@wp.kernel
def begin(
    first: int,
    state: State,
    noted: int,  # how many bodies' positions to note: all, or none
    team: Team,
    scripted: wp.bool,
    width: int,  # 2 or 3
    commands: wp.array2d[float],  # [env, agent * width]
) -> None:
    """Note where the bodies are, and give a team its commands. An agent that was not asked to act gets zeros."""
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    i = int(0)
    while i < noted:
        bodies.prev_pos[i] = bodies.pos[i]
        i += 1
    given = row(commands, env)
    k = int(0)
    i = team.first
    while i < team.last:
        acts = scripted or bodies.alive[i]
        planar = wp.where(acts, wp.vec2(given[k], given[k + 1]), wp.vec2())
        turning = float(0.0)
        if acts and width == 3:
            turning = given[k + 2]
        if team.drive == FORCE:
            bodies.force[i] = planar
            if width == 3:
                bodies.torque[i] = turning
        else:
            bodies.command[i] = wp.vec3(planar[0], planar[1], turning)
        k += width
        i += 1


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
    joined: wp.array2d[wp.bool],  # [env, agent]: it took part in this step, or an earlier one
) -> None:
    """Decide whose life and which episodes end."""
    env = first + wp.tid()
    bodies = bodies_of(state, env)
    ended = over[env]
    timeout = state.steps[env] >= max_steps
    k = int(0)
    were = int(0)
    are = int(0)
    t = int(0)
    while t < agents.shape[0]:
        team = agents[t]
        i = team.first
        while i < team.last:
            was = bodies.alive[i]
            now = bodies.active[i]
            bodies.alive[i] = now
            row(alive, env)[k] = now
            row(terminated, env)[k] = was and (ended or not now)
            row(truncated, env)[k] = was and timeout and now and not ended
            has_joined = was or row(state.joined, env)[i]
            row(state.joined, env)[i] = has_joined
            row(joined, env)[k] = has_joined
            were += int(was)
            are += int(now)
            k += 1
            i += 1
        t += 1
    ended = ended or timeout or (were > 0 and are == 0)
    done[env] = ended
    if ended:
        flags[SOME_DONE] = 1
    if were < k:
        flags[SOME_ABSENT] = 1
