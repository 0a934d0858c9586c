"""What compiled training gains.

    python benchmarks/compiling.py [eager] [release] [scores] [peak] [start] [sac] [dqn] [learning]

Each figure comes from a process of its own, and times a whole call of `covey.train` that is not the first there. The
first call, which imports, traces, and compiles or loads kernels, is shown beside it.

`release`, `scores`, `start` and `learning` compare with the release that did not compile, which they unpack from git.
`dqn` needs Stable-Baselines3. `sac` needs g++ and ``pip install sbx-rl "rltools[mkl]"``, here or for the Python that
PEERS_PYTHON names.
"""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import arithmetic
import sac_peers
from common import NAVIGATION, SEEDS, Table, describe_machine, finish, median_race, speed_up, thread_counts, train_until
from release import SIDES, elsewhere, last_line

import covey

SAC_STEPS, DQN_STEPS = 10_000, 20_000
WITHOUT_AVX512 = {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}

# The release's presets and defaults, so that both sides do the same work however today's are tuned.
SHARED = {"hidden": (64, 64), "activation": "relu", "share_weights": True, "initial_std": 0.6, "lr_decay": True}
SHARED |= {"epochs": 2, "rollout_steps": 16, "clip": 0.2, "entropy_coef": 0, "max_grad_norm": 1.0}
SHARED |= {"value_coef": 1.0, "value_clip": None, "normalize_values": True}
TASKS = {
    "navigation": (
        "mappo",
        300_000,
        {"lr": 6e-3, "gamma": 0.94, "gae_lambda": 0.7, "minibatch_size": 512, "normalize_obs": False},
    ),
    "warehouse": (
        "ppo",
        1_000_000,
        {"lr": 3e-3, "gamma": 0.95, "gae_lambda": 0.9, "minibatch_size": 1024, "normalize_obs": True},
    ),
}
FIRST_ROW = """
import time, covey
covey.train("navigation", verbose=False, callbacks=[lambda row, policy: print(time.time()) or True])
"""


def train(name, side, seed, share=1):
    algo, steps, settings = TASKS[name]
    keywords = {"num_envs": 250, "algo_args": SHARED | settings, "connectors": [], "verbose": False}
    keywords |= {} if side == "release" else {"compile": side == "today"}
    return covey.train(name, algo, steps=round(share * steps), seed=seed, **keywords)


def second_call(name, side):
    train(name, side, seed=1, share=0.05)
    start = time.perf_counter()
    train(name, side, seed=0)
    return time.perf_counter() - start


def release():
    table = Table("scenario", "threads", "AVX-512", "env-steps/s today", "in the release", "ratio")
    for name, (_, steps, _) in TASKS.items():
        for threads, variables in ((1, {}), (2, {}), (1, WITHOUT_AVX512)):
            rates = [steps / elsewhere(second_call, name, s, side=s, threads=threads, **variables) for s in SIDES]
            cells = name, threads, "off" if variables else "if present", *(f"{rate:,.0f}" for rate in rates)
            table.row(*cells, speed_up(rates[0] / rates[1]), ok=bool(variables) or rates[0] >= 4 * rates[1])


def eager():
    table = Table("scenario", "threads", "env-steps/s compiled", "eager", "ratio")
    for name, (_, steps, _) in TASKS.items():
        for threads in thread_counts():
            rates = [steps / elsewhere(second_call, name, side, threads=threads) for side in ("today", "eager")]
            table.row(name, threads, *(f"{rate:,.0f}" for rate in rates), speed_up(rates[0] / rates[1]))


def returns(name, side):
    return [
        covey.evaluate(train(name, side, seed), name, deterministic=True, episodes=1000, seed=1000).return_mean
        for seed in SEEDS
    ]


def scores():
    table = Table("scenario", *(f"return on each seed, {side}" for side in SIDES))
    for name in TASKS:
        found = (elsewhere(returns, name, side, side=side, threads=1) for side in SIDES)
        table.row(name, *(", ".join(f"{each:.3g}" for each in side) for side in found))


def flops(name):
    return arithmetic.peak(), arithmetic.update_rate(lambda: train(name, "today", seed=0, share=0.2))


def peak():
    arithmetic.print_shares(flops, TASKS)


def start():
    def seconds(side, *, cold=False):
        for folder in list(Path(cache).rglob("covey")) if cold else ():
            shutil.rmtree(folder)
        began = time.time()
        return last_line(FIRST_ROW, side=side, WARP_CACHE_PATH=cache) - began

    with tempfile.TemporaryDirectory() as cache:
        for side in SIDES:  # These fill the cache.
            seconds(side)
        compiled = any(Path(cache).rglob("covey"))
        turns = [(seconds("release"), seconds("today"), seconds("today", cold=True)) for _ in range(3)]
    old, warm, cold = map(statistics.median, zip(*turns, strict=True))
    table = Table("to the first row of metrics on `navigation`", "seconds, median of 3", "more than the row above")
    table.row("the release", f"{old:.1f}", "")
    table.row("today", f"{warm:.1f}", f"{warm - old:.1f}", ok=warm - old <= 2)
    extra = f"{cold - warm:.1f}" if compiled else "nothing was compiled"
    table.row("today, compiling the learner and the step", f"{cold:.1f}", extra, ok=compiled and cold - warm <= 10)


def two_calls(library, settings, steps):
    from off_policy import trainers

    run, seconds = trainers(*settings)[library], []
    for _ in range(2):
        start = time.perf_counter()
        run(steps)
        seconds.append(time.perf_counter() - start)
    return seconds


def sac():
    """One thread, one env and one update per step, after 100 steps with none."""
    settings = "sac", "Pendulum-v1", (sac_peers.HIDDEN,) * 2, sac_peers.MINIBATCH, 1, 1
    table = Table("SAC on Pendulum-v1", "first call, s", "ms per env step", "ratio")
    first, ours = elsewhere(two_calls, "covey", settings, SAC_STEPS, threads=1)
    table.row("covey", f"{first:.1f}", f"{1e3 * ours / SAC_STEPS:.3f}", "")
    for name, function, most in (("RLtools", sac_peers.with_rltools, 1.5), ("SBX", sac_peers.with_sbx, 1)):
        first, theirs = elsewhere(function, SAC_STEPS, threads=1, python=os.environ.get("PEERS_PYTHON", sys.executable))
        cells = f"{first:.1f}", f"{1e3 * theirs / SAC_STEPS:.3f}", speed_up(theirs / ours)
        table.row(name, *cells, ok=ours < most * theirs)


def dqn():
    """Each side at the thread count that suits it best."""
    from off_policy import ONE_CARTPOLE

    def best(library):
        runs = [elsewhere(two_calls, library, ONE_CARTPOLE, DQN_STEPS, threads=count) for count in thread_counts()]
        return min(runs, key=lambda seconds: seconds[1])

    table = Table("DQN on one CartPole-v1", "first call, s", "env-steps/s", "covey's, as a multiple")
    (our_first, ours), (their_first, theirs) = best("covey"), best("sb3")
    table.row("covey", f"{our_first:.1f}", f"{DQN_STEPS / ours:,.0f}", "")
    table.row("SB3", f"{their_first:.1f}", f"{DQN_STEPS / theirs:,.0f}", speed_up(theirs / ours), ok=theirs >= 3 * ours)


def navigation_races():
    first = train_until(*NAVIGATION, seed=len(SEEDS))
    median = median_race(*NAVIGATION)
    return str(first), str(median), median.won, median.spent


def learning():
    """Each side has its own preset."""
    table = Table("to 90% success and a return of 0.95", "first call", "median of 3 seeds", "share of the release's")
    (*ours, won, spent), (*theirs, _, before) = (elsewhere(navigation_races, side=side) for side in SIDES)
    table.row("the release", *theirs, "")
    table.row("today", *ours, f"{spent / before:.2f}", ok=won and spent <= before / 4)


if __name__ == "__main__":
    describe_machine("gymnasium")
    parts = {part.__name__: part for part in (eager, release, scores, peak, start, sac, dqn, learning)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    finish()
