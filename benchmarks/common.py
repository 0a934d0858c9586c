"""What the benchmarks share."""

import os
import platform
import sys
import time
from importlib.metadata import version

import torch

import covey

SEEDS = (0, 1, 2)
NAVIGATION = "navigation", {"shared_rew": False}, lambda r: r.success_rate >= 0.9 and r.return_mean >= 0.95
"""A task for a `Race`."""
JAXMARL = {"hidden": (64, 64), "activation": "tanh", "rollout_steps": 128, "epochs": 4, "minibatch_size": 512}
JAXMARL |= {"gamma": 0.99, "gae_lambda": 0.95, "value_coef": 0.5, "entropy_coef": 0.01, "lr": 2.5e-4, "clip": 0.2}
JAXMARL |= {"max_grad_norm": 0.5, "normalize_obs": False}
"""The settings of JaxMARL's IPPO on MPE, which has 16 envs."""


def timed_training(*arguments, **keywords):
    start = time.perf_counter()
    policy = covey.train(*arguments, verbose=False, **keywords)
    return policy, f"{time.perf_counter() - start:.1f}"


def speed_up(ratio):
    """covey's speed over the other side's, to two significant digits."""
    rounded = float(f"{ratio:.2g}")
    return f"{rounded:,.0f}x" if rounded >= 10 else f"{rounded:#.2g}x"


class Race:
    """Times training until a policy is good enough, and leaves out the time of finding out whether it is."""

    def __init__(self, name, options, good):
        self.name, self.options, self.good = name, options, good
        self.spent, self.since, self.won, self.result = 0.0, time.perf_counter(), False, None

    def check(self, steps, act):
        self.spent += time.perf_counter() - self.since
        with torch.no_grad():
            self.result = covey.evaluate(act, self.name, episodes=500, seed=1000, env_args=self.options)
        self.steps, self.won, self.since = steps, self.good(self.result), time.perf_counter()
        return self.won

    def __str__(self):
        missed = f", at a return of {self.result.return_mean:.2f}"
        return f"{self.spent:.1f} s, {self.steps:,} steps" if self.won else f"not in {self.spent:.0f} s{missed}"


def train_until(name, options, good, seed):
    race = Race(name, options, good)
    watch = [lambda row, policy: race.check(row["steps"], policy)]
    covey.train(name, seed=seed, env_args=options, callbacks=watch, verbose=False)
    return race


def median_race(*task):
    return sorted((train_until(*task, seed) for seed in SEEDS), key=lambda race: (not race.won, race.spent))[1]


def describe_machine(*packages):
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "warp-lang", *packages))
    print(f"{os.cpu_count()} cores ({platform.machine()}), Python {platform.python_version()}, {versions}\n")


def thread_counts():
    return sorted({1, os.cpu_count() or 1, torch.get_num_threads()})


class Table:
    """Markdown, printed a row at a time. It remembers whether any row missed its target."""

    missed = False

    def __init__(self, *header):
        self._text = "| " + " | ".join(header) + " |\n|" + "---|" * len(header) + "\n"
        print("\n" + self._text, end="")

    def __str__(self):
        return self._text

    def row(self, *cells, ok=True):
        self._text += (line := "| " + " | ".join(map(str, cells)) + " |") + "\n"
        print(line + ("" if ok else " MISSED"), flush=True)
        Table.missed |= not ok


def finish():
    sys.exit(1 if Table.missed else 0)
