"""JaxMARL's SMAX, against its scripted enemy."""

import time

import jax
import jax.numpy as jnp
from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

BATCHES = 64, 256, 1024
STEPS = 16  # in one scan


def _rate(env, envs: int, seconds: float) -> float:
    """As on covey's side, a step restarts finished envs, and gives observations, masks, the state and rewards."""

    def step(carried, given):
        keys, actions = given
        obs, state, rewards, dones, _ = jax.vmap(env.step)(
            keys, carried[0], dict(zip(env.agents, actions, strict=True))
        )
        # Without the barrier, XLA could leave out what only the last step returns.
        return jax.lax.optimization_barrier((state, obs, jax.vmap(env.get_avail_actions)(state))), (rewards, dones)

    keys = jax.random.split(jax.random.key(0), (STEPS, envs))
    actions = jax.random.randint(keys[0, 0], (STEPS, env.num_allies, envs), 0, env.num_ally_actions, jnp.int32)
    obs, state = jax.vmap(env.reset)(keys[0])
    scan = jax.jit(lambda start, keys, actions: jax.lax.scan(step, start, (keys, actions))[0])
    carried = state, obs, jax.vmap(env.get_avail_actions)(state)
    carried = jax.tree.map(lambda array: array.astype(array.dtype), carried)  # Weak types would compile it twice.
    carried = jax.block_until_ready(scan(carried, keys, actions))
    began, scans = time.process_time(), 0
    while not scans or time.process_time() - began < seconds:
        carried = jax.block_until_ready(scan(carried, keys, actions))
        scans += 1
    return scans * STEPS * envs / (time.process_time() - began)


def steps_per_second(task: str, seconds: float) -> float:
    """Env-steps for each second of processor time, at its best batch."""
    env = HeuristicEnemySMAX(scenario=map_name_to_scenario(task))
    return max(_rate(env, envs, seconds / len(BATCHES)) for envs in BATCHES)
