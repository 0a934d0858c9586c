"""How fast pgx's connect four steps. It needs JAX; pin the process to one core."""

import time

import jax
import jax.numpy as jnp
import pgx
from pgx.experimental import auto_reset

BATCHES, STEPS = (64, 256, 1024, 4096), 100


def steps_per_second(task: str, seconds: float) -> float:
    """Env-steps, at the best batch, with restarts and observations, and with legal actions drawn beforehand."""
    return max(_rate(pgx.make(task), envs, seconds / len(BATCHES)) for envs in BATCHES)


def _rate(env, envs, seconds):
    step = jax.vmap(auto_reset(env.step, env.init))

    def draw(state, keys):
        actions = jax.random.categorical(keys[0], jnp.log(state.legal_action_mask))
        return step(state, actions, keys), actions

    def replay(state, given):
        state = jax.lax.optimization_barrier(step(state, *given))  # XLA may not leave out its observation.
        return state, state.rewards

    keys = jax.random.split(jax.random.PRNGKey(0), (STEPS, envs))
    first = jax.jit(jax.vmap(env.init))(keys[0])
    given = jax.lax.scan(draw, first, keys)[1], keys
    run = jax.jit(lambda state, given: jax.lax.scan(replay, state, given))
    jax.block_until_ready(run(first, given))
    count, start = 0, time.process_time()
    while (spent := time.process_time() - start) < seconds:
        jax.block_until_ready(run(first, given))
        count += STEPS * envs
    return count / spent
