"""Memories and CNNs on one core, beside commit 99dd35f, which ran their losses in eager torch.

    python benchmarks/networks.py [speed] [peak] [mingru] [scores]

Each figure times a whole `covey.train` call, tracing and recording included: the second in a process of its own.
"""

import functools
import gc
import sys
import time

import arithmetic
from common import SEEDS, Table, describe_machine, finish, speed_up
from kitchen import Kitchen
from release import elsewhere

import covey
import covey.api.choices

SIDES = ("today", "99dd35f")
DISCRETE = {"continuous_actions": False}
LONG = {"sequence_length": 128, "rollout_steps": 128, "minibatch_size": 2048}


def remembering(env, algo, steps, kind, units=64, options=DISCRETE, **settings):
    sizes = {} if algo == "qmix" else {"rollout_steps": 32}  # The default differs between the sides.
    settings = {"memory": kind, "memory_units": units} | sizes | settings
    return env, algo, steps, {"env_args": options, "algo_args": settings}


# The env, the algorithm, the steps and further keywords; and the least ratio.
TASKS = {
    "MAPPO, GRU of 64": (remembering("simple_spread", "mappo", 200_000, "gru"), 2.5),
    "MAPPO, GRU of 128": (remembering("simple_spread", "mappo", 120_000, "gru", 128), 2),
    "QMIX, GRU of 64": (remembering("navigation", "qmix", 60_000, "gru"), 3),
    "MAPPO, CNN on 5 x 9 x 26": ((Kitchen, "mappo", 100_000, {}), 2.5),
    "PPO, LSTM of 100, one agent": (remembering("simple", "ppo", 150_000, "lstm", 100), None),
    "MAPPO, GRU of 96, 5 agents, 16 sequences of 128 steps": (
        remembering("navigation", "mappo", 260_000, "gru", 96, {"n_agents": 5}, **LONG),
        None,
    ),
}
MINGRUS = {units: remembering("simple_spread", "mappo", 200_000, "mingru", units) for units in (64, 128)}


def train(env, algo, steps, keywords, seed=0, share=1):
    covey.api.choices._STEPS_WORTH_COMPILING = 0  # So that a short call compiles too.
    return covey.train(env, algo, steps=round(share * steps), seed=seed, verbose=False, **keywords)


def rate(name):
    """Env-steps a second."""
    task = MINGRUS.get(name) or TASKS[name][0]
    train(*task, seed=1, share=0.25)
    gc.collect()
    start = time.perf_counter()
    train(*task)
    return task[2] / (time.perf_counter() - start)


def speed():
    table = Table("run", "env-steps/s", f"at {SIDES[1]}", "ratio", "target")
    for name, (_, least) in TASKS.items():
        now, before = (elsewhere(rate, name, side=side, threads=1) for side in SIDES)
        ok = now >= (least or 0) * before
        table.row(name, f"{now:,.0f}", f"{before:,.0f}", speed_up(now / before), least or "", ok=ok)


def flops(name):
    return arithmetic.peak(), arithmetic.update_rate(functools.partial(train, *TASKS[name][0], share=0.25))


def peak():
    arithmetic.print_shares(flops, TASKS)


def mingru():
    table = Table("units", "mingru, env-steps/s", "GRU", "ratio", "target")
    for units in MINGRUS:
        ours, gru = (elsewhere(rate, name, threads=1) for name in (units, f"MAPPO, GRU of {units}"))
        table.row(units, f"{ours:,.0f}", f"{gru:,.0f}", speed_up(ours / gru), 2, ok=ours >= 2 * gru)


def returns(name):
    policies = (train(*MINGRUS.get(name) or TASKS[name][0], seed=seed) for seed in SEEDS)
    return [covey.evaluate(policy, deterministic=False, episodes=500, seed=1000).return_mean for policy in policies]


def scores():
    table = Table("run", *(f"return on each seed, {side}" for side in SIDES))
    for name in [name for name, (_, least) in TASKS.items() if least and "128" not in name]:
        found = (elsewhere(returns, name, side=side, threads=1) for side in SIDES)
        table.row(name, *(", ".join(f"{each:.3g}" for each in side) for side in found))
    table.row("MAPPO, mingru of 64", ", ".join(f"{each:.3g}" for each in elsewhere(returns, 64, threads=1)), "")


if __name__ == "__main__":
    describe_machine()
    parts = {part.__name__: part for part in (speed, peak, mingru, scores)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    finish()
