"""How fast JaxMARL's Overcooked steps. It needs JAX; pin the process to one core."""

import time
import warnings

import jax
import jax.numpy as jnp
from jaxmarl.environments.overcooked import Overcooked, overcooked_layouts

BATCHES, STEPS = (64, 256, 1024, 4096), 20


def steps_per_second(task: str, seconds: float) -> float:
    """Env-steps, at the best batch, with restarts and observations, and with random actions drawn beforehand."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        env = Overcooked(overcooked_layouts[task.rpartition("/")[2]])
    return max(_rate(env, envs, seconds / len(BATCHES)) for envs in BATCHES)


def _rate(env, envs, seconds):
    def step(carry, given):
        keys, actions = given
        obs, state, reward, _, _ = jax.vmap(env.step)(keys, carry[1], dict(zip(env.agents, actions, strict=True)))
        return jax.lax.optimization_barrier((obs, state)), reward  # XLA may not leave out the observations.

    key = jax.random.key(0)
    given = jax.random.split(key, (STEPS, envs)), jax.random.randint(key, (STEPS, 2, envs), 0, 6, jnp.int32)
    run = jax.jit(lambda carry, given: jax.lax.scan(step, carry, given))
    carry, _ = jax.block_until_ready(run(jax.jit(jax.vmap(env.reset))(jax.random.split(key, envs)), given))
    count, start = 0, time.process_time()
    while (spent := time.process_time() - start) < seconds:
        (carry, _), count = jax.block_until_ready(run(carry, given)), count + STEPS * envs
    return count / spent
