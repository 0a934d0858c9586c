"""JaxMARL's simple_spread, for `peers.py`, which runs this with the Python of JaxMARL's own virtual environment.

It takes the numbers of envs and of agents. For each line that it reads, it prints the seconds per step of one scan,
with auto-resets. The actions are drawn beforehand.
"""

import sys
import time

import jax
import jaxmarl

num_envs, agents = map(int, sys.argv[1:])
steps = 50 if agents < 10 else 10
env = jaxmarl.make("MPE_simple_spread_v3", num_agents=agents, num_landmarks=agents, action_type="Continuous")
keys = jax.random.split(jax.random.key(0), (steps, num_envs))
draws = jax.random.uniform(keys[0, 0], (agents, steps, num_envs, 5))
actions = dict(zip(env.agents, draws, strict=True))


def step(carried, given):
    obs, state, reward, *_ = jax.vmap(env.step)(given[0], carried[1], given[1])
    return (obs, state), reward


scan = jax.jit(lambda start, keys, actions: jax.lax.scan(step, start, (keys, actions)))
first = jax.vmap(env.reset)(keys[0])
jax.block_until_ready(scan(first, keys, actions))
for _ in sys.stdin:
    start = time.perf_counter()
    jax.block_until_ready(scan(first, keys, actions))
    print("seconds", (time.perf_counter() - start) / steps, flush=True)
