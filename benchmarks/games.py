"""The games beside their references, on one core: python benchmarks/games.py [TASK ...]

It needs JAX, as in the environment that `make test-jax` sets up. Each side steps with random actions that were drawn
beforehand, gives its observations, restarts its episodes, and has its best batch. Compiling is left out.
"""

import importlib
import os
import sys
import time

import torch
from common import Table, describe_machine, finish, speed_up

import covey

TARGETS = {"mpe/simple_spread": 200, "mpe/simple_tag": 200, "lbf/8x8-2p-2f-coop": 200, "lbf/15x15-4p-3f": 200}
TARGETS |= {"rware/tiny-2ag": 200, "rware/small-4ag": 200, "smax/2s3z": 10, "smax/smacv2_5_units": 10}
TARGETS |= {"overcooked/cramped_room": 2, "overcooked/asymm_advantages": 2, "connect_four": 2}
BATCHES, LEAST_STEPS, SECONDS = (64, 256, 1024, 4096), 50, 3.0


def steps_per_second(task, envs):
    env = covey.make(task, envs, compile=True)
    env.reset()
    start, actions = env.snapshot(), []
    for _ in range(max(LEAST_STEPS, env.max_steps)):  # Every env restarts.
        actions.append(env.sample_actions())
        env.step(actions[-1])
    steps, spent = 0, 0.0
    while spent < SECONDS / len(BATCHES):
        env.restore(start)  # so that the same actions are legal
        begun = time.process_time()
        for each in actions:
            env.step(each)
        steps, spent = steps + len(actions) * envs, spent + time.process_time() - begun
    return steps / spent


if __name__ == "__main__":
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # JAX has no other way to keep to one core.
    torch.set_num_threads(1)
    describe_machine("mpe2", "lbforaging", "rware", "jaxmarl", "pgx", "jax")
    table = Table("task", "covey", "reference", "ratio")
    for task in sys.argv[1:] or TARGETS:
        family, _, name = task.partition("/")
        ours = max(steps_per_second(task, envs) for envs in BATCHES)
        theirs = importlib.import_module(f"game_peers.{family}").steps_per_second(name or task, SECONDS)
        ratio = ours / theirs
        table.row(task, f"{ours:,.0f}", f"{theirs:,.0f}", speed_up(ratio), ok=ratio >= TARGETS.get(task, 0))
    finish()
