"""A round of training on one core, beside commit 99dd35f, whose round ran in Python.

    python benchmarks/round.py [speed] [others] [scores] [demo]

Each figure times a whole `covey.train` call, tracing and recording included. It is the second in a process of its own,
and the better of two such processes, which take turns with the other side's.
"""

import gc
import sys
import tempfile
import time
from pathlib import Path

from common import JAXMARL, SEEDS, Table, describe_machine, finish, speed_up
from release import elsewhere
from stepping import demo_seconds

import covey
import covey.api.choices

SIDES = ("today", "99dd35f")
TURNS = 2
SPREAD = {"num_envs": 16, "connectors": [], "env_args": {"continuous_actions": False, "max_steps": 25}}
# The env, the algorithm, the steps, further keywords, and the least ratio.
TARGETS = {
    "PPO at JaxMARL's settings": ("simple_spread", "ppo", 1_024_000, SPREAD | {"algo_args": JAXMARL}, 2.5),
    "navigation, QMIX": ("navigation", "qmix", 300_000, {}, 2),
    "navigation, MASAC": ("navigation", "masac", 300_000, {}, 1.5),
    "navigation's preset": ("navigation", None, 300_000, {}, 1.3),
}
OTHERS = {
    "navigation, not compiled": ("navigation", None, 100_000, {"compile": False}, 0.9),
    "warehouse": ("warehouse", None, 300_000, {}, 0.9),
    "navigation, HAPPO": ("navigation", "happo", 100_000, {}, 0.9),
    "navigation, with a GRU": ("navigation", "mappo", 100_000, {"algo_args": {"memory": "gru"}}, 0.9),
    "sampling": ("sampling", None, 200_000, {}, 0.9),
    "Taxi, PPO": ("gym:Taxi-v4", "ppo", 60_000, {}, 0.9),
    "Pendulum, SAC": ("gym:Pendulum-v1", "sac", 20_000, {}, 0.9),
    "CartPole, PPO, not compiled": ("gym:CartPole-v1", "ppo", 30_000, {"compile": False}, 0.9),
    "CartPole, DQN, not compiled": ("gym:CartPole-v1", "dqn", 12_000, {"compile": False}, 0.9),
    "CartPole, Dreamer": ("gym:CartPole-v1", "dreamer", 2500, {"compile": False}, 0.9),
}
TASKS = TARGETS | OTHERS


def train(name, seed, share=1):
    env, algo, steps, keywords, _ = TASKS[name]
    return covey.train(env, algo, steps=round(share * steps), seed=seed, verbose=False, **keywords)


def second_call(name):
    covey.api.choices._STEPS_WORTH_COMPILING = 0  # So that the short first call compiles what the second needs.
    train(name, seed=1, share=0.1)
    gc.collect()  # The imports leave a full collection due, which would fall into this call or not by chance.
    start = time.perf_counter()
    train(name, seed=0)
    return time.perf_counter() - start


def compare(tasks):
    table = Table("run", "env-steps/s", f"at {SIDES[1]}", "ratio", "target")
    for name, (_, _, steps, _, least) in tasks.items():
        turns = [[elsewhere(second_call, name, side=side, threads=1) for side in SIDES] for _ in range(TURNS)]
        now, before = (steps / min(seconds) for seconds in zip(*turns, strict=True))
        table.row(name, f"{now:,.0f}", f"{before:,.0f}", speed_up(now / before), least, ok=now >= least * before)


def speed():
    compare(TARGETS)


def others():
    compare(OTHERS)


def returns(name):
    return [
        covey.evaluate(train(name, seed), deterministic=True, episodes=1000, seed=1000).return_mean for seed in SEEDS
    ]


def scores():
    table = Table("run", *(f"return on each seed, {side}" for side in SIDES))
    for name in TARGETS:
        found = (elsewhere(returns, name, side=side, threads=1) for side in SIDES)
        table.row(name, *(", ".join(f"{each:.4g}" for each in side) for side in found))


def demo():
    def cold(side):
        with tempfile.TemporaryDirectory() as folder:
            return elsewhere(demo_seconds, folder, side=side, WARP_CACHE_PATH=str(Path(folder, "cache")))

    now, before = map(cold, SIDES)
    table = Table("`make demo`'s command, with an empty cache", f"at {SIDES[1]}", "share")
    table.row(f"{now:.1f} s", f"{before:.1f} s", f"{now / before:.2f}", ok=now <= 0.75 * before)


if __name__ == "__main__":
    describe_machine("gymnasium")
    parts = {part.__name__: part for part in (speed, others, scores, demo)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    finish()
