"""Env-steps per second of VMAS's scenarios, bridged and in VMAS: python benchmarks/bridge.py [SCENARIO ...]

Both sides run the same hooks through their public `env.step`, with no resets. Both get fresh uniform actions, drawn
outside the timing. The two take turns, so that both meet the same drift in the machine's speed. Each figure is the
median over the turns, at whichever thread count suits that side best.
"""

import statistics
import sys

import torch
import vmas
from common import Table, describe_machine, finish, speed_up, thread_counts
from peers import vmas_seconds_per_step

import covey
from covey.api import timing

NUM_ENVS = 1024
SCENARIOS = ("joint_passage", "navigation", "balance", "football", "simple_spread")
TARGETS = {"joint_passage": 10, "navigation": 3}
TURNS, SECONDS = 7, 0.5


def compare(name):
    ours, theirs = (
        covey.make(f"vmas:{name}", NUM_ENVS, max_steps=10**9, auto_reset=False),
        vmas.make_env(name, NUM_ENVS, seed=0),
    )
    ours.reset()
    timing.seconds_per_step(ours, SECONDS)
    vmas_seconds_per_step(theirs, SECONDS)
    rates = {}
    for _ in range(TURNS):
        for threads in thread_counts():
            torch.set_num_threads(threads)
            rates.setdefault(("covey", threads), []).append(NUM_ENVS / timing.seconds_per_step(ours, SECONDS))
            rates.setdefault(("vmas", threads), []).append(NUM_ENVS / vmas_seconds_per_step(theirs, SECONDS))
    return [max(statistics.median(r) for (s, _), r in rates.items() if s == side) for side in ("covey", "vmas")]


if __name__ == "__main__":
    describe_machine("vmas")
    table = Table("scenario", "envs", "bridged", "VMAS", "ratio")
    for name in sys.argv[1:] or SCENARIOS:
        ours, theirs = compare(name)
        cells = (f"{NUM_ENVS:,}", f"{ours / 1e3:,.1f}k", f"{theirs / 1e3:,.1f}k", speed_up(ours / theirs))
        table.row(name, *cells, ok=ours / theirs >= TARGETS.get(name, 0))
    finish()
