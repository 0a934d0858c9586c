"""Training on one NVIDIA GPU, in at most 8 minutes: python benchmarks/gpu.py

`start` times the first step of `navigation` with an empty kernel cache, beside commit 99dd35f's. `sizes`, `smax` and
`families` give env-steps a second as `covey bench --train` does, so without tracing and capturing. So does `seeds`,
for runs as one batch, with the share of that time in which the device waits for the host. `learning` times whole calls.
`vmas`, which runs only if it is named, compares the public step with VMAS's, waiting after each step.

With `--small`, all but `vmas` run at tiny sizes on the CPU, and have no targets. That keeps this script working.
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
from common import JAXMARL, Table, describe_machine, finish, speed_up, timed_training
from release import elsewhere

import covey
from covey.api import profiling, timing
from covey.api.env_resolution import resolve_env
from covey.api.together import train_together
from covey.api.train_options import TrainOptions
from covey.compiler.replaying import LaunchList
from covey.training.trainer import Trainer

SMALL = "--small" in sys.argv
DEVICE, SECONDS = ("cpu", 0.01) if SMALL else ("cuda", 1.5)
BEFORE = "99dd35f"
# Envs, steps in a rollout, and the target in env-steps a second on an H100. The first two are what a minimal PPO with a
# fused perceptron made in a graph, and the last is twice JaxMARL's.
SIZES = [(4, 8, 0)] if SMALL else [(16, 128, 0.21e6), (4096, 32, 13.4e6), (16384, 32, 36.6e6)]
# Seeds, the target, and what JaxMARL makes, in env-steps a second on an H100.
BATCHES = [(3, 0, 5.5e6)] if SMALL else [(32, 3.3e6, 5.5e6), (256, 17.4e6, 15.6e6)]
SETTLING = 22  # rounds. By then one with a row of metrics, and one without, have each been captured.
FAMILIES = ["mappo"] if SMALL else ["mappo", "happo", "qmix", "masac", "matd3", "dreamer"]


def first_step(device):
    began = time.perf_counter()
    env = covey.make("navigation", 250, device=device)
    env.reset()
    env.step(env.sample_actions()).done.cpu()
    return time.perf_counter() - began


def start():
    """Both compile side by side, which takes a core each."""

    def cold(side):
        with tempfile.TemporaryDirectory() as cache:
            return elsewhere(first_step, DEVICE, side=side, WARP_CACHE_PATH=cache)

    with ThreadPoolExecutor() as pool:
        now, before = [first_step(DEVICE)] * 2 if SMALL else pool.map(cold, ("today", BEFORE))
    table = Table("seconds to the first step", f"at {BEFORE}", "share")
    table.row(f"{now:.1f}", f"{before:.1f}", f"{now / before:.2f}", ok=SMALL or now <= 0.4 * before)


def rate(env, algo, device, **keywords):
    found = profiling.profile_training(env, algo, SECONDS, device=device, **keywords)
    for line in found.fallbacks:
        print(f"{env}, {algo}, {device}: {line}")
    return found.steps / sum(found.seconds.values()), found.counts


def sizes():
    table = Table("envs x steps", "env-steps/s", "target", "reads", "launches")
    for envs, steps, target in SIZES:
        settings = JAXMARL | {"rollout_steps": steps, "minibatch_size": envs * steps // 4}
        task = {"num_envs": envs, "env_args": {"max_steps": 25}, "connectors": []}
        found, counts = rate("simple_spread", "ppo", DEVICE, algo_args=settings, **task)
        cells = f"{found / 1e6:.3f}M", f"{target / 1e6:.2f}M", counts.reads, f"{counts.launches:,}"
        table.row(f"{envs:,} x {steps}", *cells, ok=found >= target)


def seconds_of_rounds(count, envs, steps, rounds):
    """Of a batch of that many seeds: the mean seconds of a round, and those of its replays, measured in later rounds.

    A round includes all that the host does until the next one, such as each member's row of metrics.
    """
    settings = JAXMARL | {"rollout_steps": steps, "minibatch_size": envs * steps // 4}
    task = {"num_envs": envs, "connectors": [], "device": DEVICE, "compile": True, "verbose": False}
    starts, replays, advance, run = [], [], Trainer.advance, LaunchList.run

    def timed_round(trainer, intervals):
        starts.append(time.perf_counter())
        advance(trainer, intervals)
        if len(starts) > SETTLING + 2 * rounds:
            trainer.steps = trainer.config.steps
            for label, why in trainer.compilation.uncaptured.reasons.items():
                print(f"Not captured: {label}, because {why}")

    def timed_replay(launches):
        if not SETTLING + rounds < len(starts) <= SETTLING + 2 * rounds:
            return run(launches)
        start = time.perf_counter()
        run(launches)
        SMALL or torch.cuda.synchronize()
        return replays.append(time.perf_counter() - start)

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(Trainer, "advance", timed_round),
        mock.patch.object(LaunchList, "run", timed_replay),
    ):
        task |= {"algo": "ppo", "algo_args": settings, "steps": 500 * envs * steps if SMALL else 10_000_000}
        runs = [TrainOptions(seed=seed, out=f"{out}/{seed}", **task) for seed in range(count)]
        for ending in train_together(resolve_env("mpe/simple_spread"), runs, count):
            if ending.together != count:
                raise RuntimeError(f"the runs did not stay one batch: {ending.reason or ending.outcome}")
    return (starts[SETTLING + rounds] - starts[SETTLING]) / rounds, sum(replays) / rounds


def seeds():
    """IPPO with JaxMARL's settings. Its figures leave out logging, and these do not."""
    envs, steps, rounds = (4, 8, 5) if SMALL else (16, 128, 50)
    table = Table(f"seeds of {envs} x {steps}", "env-steps/s", "target", "ratio to JaxMARL", "on the host")
    for count, target, theirs in BATCHES:
        whole, replaying = seconds_of_rounds(count, envs, steps, rounds)
        found, host = count * envs * steps / whole, max(1 - replaying / whole, 0)
        cells = f"{found / 1e6:.3f}M", f"{target / 1e6:.1f}M", speed_up(found / theirs), f"{host:.0%}"
        table.row(count, *cells, ok=found >= target)


def smax():
    """Recurrent IPPO with JaxMARL's settings, at which JaxMARL makes 93,000 env-steps a second on an H100.

    Its actor and critic share a layer and the GRU, and have one more layer each. Here each has all three of its own.
    """
    envs, steps, units, target = (4, 8, 16, 0) if SMALL else (128, 128, 128, 2 * 93_000)
    settings = JAXMARL | {"hidden": (units, units), "activation": "relu", "memory": "gru", "memory_units": units}
    settings |= {"rollout_steps": steps, "sequence_length": steps, "minibatch_size": envs * steps // 4}
    settings |= {"lr": 4e-3, "clip": 0.05}
    found, counts = rate("smax/2s3z", "ppo", DEVICE, algo_args=settings, num_envs=envs, connectors=[])
    table = Table("recurrent IPPO", "env-steps/s", "target", "reads", "launches")
    table.row("smax/2s3z", f"{found:,.0f}", f"{target:,}", counts.reads, f"{counts.launches:,}", ok=found >= target)


def families():
    table = Table("navigation's preset", "env-steps/s", "on one core", "ratio")
    torch.set_num_threads(1)
    for algo in FAMILIES:
        (ours, _), (theirs, _) = (rate("navigation", algo, device) for device in (DEVICE, "cpu"))
        table.row(algo, f"{ours:,.0f}", f"{theirs:,.0f}", speed_up(ours / theirs), ok=SMALL or ours > theirs)


def learning():
    table = Table("envs", "steps", "seconds", "success")
    runs = [(250, 300_000, {}), (8000, 8_000_000, {"minibatch_size": 16_000})]
    for envs, steps, settings in [(4, 100, {})] if SMALL else runs:
        policy, seconds = timed_training("navigation", steps=steps, num_envs=envs, algo_args=settings, device=DEVICE)
        success = covey.evaluate(policy, deterministic=True, episodes=4 if SMALL else 1000, seed=1000).success_rate
        table.row(f"{envs:,}", f"{steps:,}", seconds, f"{success:.1%}", ok=SMALL or success >= 0.9)


def vmas():
    from peers import vmas_seconds_per_step
    from vmas import make_env

    table = Table("scenario", "envs", "covey", "VMAS", "ratio")
    for name in ("navigation", "balance", "simple_spread"):
        for size in (1024, 16384, 262144):
            ours, theirs = covey.make(name, size, device=DEVICE), make_env(name, size, device=DEVICE, seed=0)
            timing.stagger(ours)
            turns = [(timing.seconds_per_step(ours, 0.3), vmas_seconds_per_step(theirs, 0.3)) for _ in range(3)]
            fast, slow = (size / statistics.median(times) for times in zip(*turns, strict=True))
            table.row(name, f"{size:,}", f"{fast / 1e6:,.1f}M", f"{slow / 1e6:,.2f}M", speed_up(fast / slow))


if __name__ == "__main__":
    describe_machine()
    print("On the CPU, to try the script" if SMALL else torch.cuda.get_device_name())
    parts = {part.__name__: part for part in (start, sizes, seeds, smax, families, learning, vmas)}
    for part in [word for word in sys.argv[1:] if word != "--small"] or list(parts)[:-1]:
        parts[part]()
    finish()
