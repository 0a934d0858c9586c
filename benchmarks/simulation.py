"""Env-steps per second of covey and of VMAS, in one run: python benchmarks/simulation.py [SCENARIO ...]

covey's side is the public `env.step`: input checks, physics, observations, rewards and staggered auto-resets.
VMAS's side is its `env.step`, with no resets. Both get fresh uniform actions, drawn outside the timing.
The two take turns, so that both meet the same drift in the machine's speed. Each figure is the median over
the turns, at whichever thread count suits that side best.
"""

import statistics
import sys
import time

import torch
import vmas
from common import Table, describe_machine, finish, thread_counts

import covey
from covey.api import timing

SIZES = (64, 1024, 16384)
TARGETS = {"navigation": 25}
TURNS, SECONDS = 7, 0.5


def vmas_seconds_per_step(env, seconds):
    spent, steps = 0.0, 0
    while spent < seconds:
        actions = env.get_random_actions()
        start = time.perf_counter()
        env.step(actions)
        if actions[0].is_cuda:
            torch.cuda.synchronize()
        spent += time.perf_counter() - start
        steps += 1
    return spent / steps


def compare(name, num_envs):
    ours, theirs = covey.make(name, num_envs), vmas.make_env(name, num_envs, seed=0)
    timing.stagger(ours)
    vmas_seconds_per_step(theirs, SECONDS)
    rates = {}
    for _ in range(TURNS):
        for threads in thread_counts():
            torch.set_num_threads(threads)
            rates.setdefault(("covey", threads), []).append(num_envs / timing.seconds_per_step(ours, SECONDS))
            rates.setdefault(("vmas", threads), []).append(num_envs / vmas_seconds_per_step(theirs, SECONDS))
    return [max(statistics.median(r) for (s, _), r in rates.items() if s == side) for side in ("covey", "vmas")]


if __name__ == "__main__":
    describe_machine("vmas")
    table = Table("scenario", "envs", "covey", "VMAS", "ratio")
    for name in sys.argv[1:] or ("balance", "navigation", "simple_spread"):
        for size in SIZES:
            ours, theirs = compare(name, size)
            cells = (f"{size:,}", f"{ours / 1e3:,.0f}k", f"{theirs / 1e3:,.0f}k", f"{ours / theirs:.1f}x")
            table.row(name, *cells, ok=ours / theirs >= TARGETS.get(name, 0))
    finish()
