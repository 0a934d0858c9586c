"""What averaging gradients costs, between two workers on this machine: python benchmarks/workers.py

Each time is the mean of many calls in a row, so it leaves out any waiting for the slower worker. The estimates are not
measurements. They suppose 10 Gbit/s, and a ring whose 2 (n - 1) rounds each cost the latency measured here.
"""

import time

import torch
from common import SEEDS, Table, describe_machine, finish, timed_training

import covey
from covey.parallel import launch

SIZES = (15_000, 250_000, 4_000_000)  # weights: about a preset's, two wide layers', and a small CNN's or Dreamer's
BYTES_PER_SECOND = 10e9 / 8


def seconds_to_average():
    with launch.joined(2, None, seconds_to_average) as (crew, _):
        times = []
        for size in (1, *SIZES):
            gradient, calls = torch.zeros(size), 2000 if size < 10**5 else 100
            crew.average(gradient)
            start = time.perf_counter()
            for _ in range(calls):
                crew.average(gradient)
            times.append((time.perf_counter() - start) / calls)
    return times


if __name__ == "__main__":
    describe_machine()
    latency, *measured = seconds_to_average()
    table = Table("weights", "ms, 2 workers", "estimate for 8", "estimate for 64")
    for size, seconds in zip(SIZES, measured, strict=True):
        estimates = [(n - 1) * latency + 2 * (n - 1) / n * 4 * size / BYTES_PER_SECOND for n in (8, 64)]
        table.row(f"{size:,}", *(f"{1e3 * each:.2f}" for each in (seconds, *estimates)))

    table = Table("workers", "seconds", "success on each seed")
    for workers in (1, 2):
        policies, seconds = zip(*(timed_training("navigation", seed=s, workers=workers) for s in SEEDS), strict=True)
        rates = [covey.evaluate(policy, deterministic=True, episodes=1000).success_rate for policy in policies]
        table.row(workers, seconds[-1], ", ".join(f"{rate:.1%}" for rate in rates), ok=min(rates) >= 0.9)
    finish()
