"""What compiling the step gains, beside covey's own release. peers.py has the comparison with VMAS.

    python benchmarks/stepping.py [plain] [lidar] [one] [compiling] [demo] [training]

plain: the tutorial's scenario with no query but its lidar, beside the same with queries and `join`.
lidar: a wholly compiled step with a lidar of 360 rays, beside the same with 48.
one: a step of a single env, with resets, beside the release's.
compiling: each built-in scenario from `make` to its second step, each in a new process, in which Warp's own kernels are
    cached. It is timed with and without the compiled step in the cache, and in the release.
demo: the command of `make demo`, with no cache at all and then with one.
training: presets with a compiled learner, with and without a compiled step.
"""

import itertools
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import Table, describe_machine, finish, speed_up
from release import SIDES, elsewhere

import covey
from covey.api import timing
from covey.scenarios import BUILT_IN

RADIUS, COIN, YARD, SKIN = 0.1, 0.05, 1.2, 1 / 150  # m


class WithQueries(covey.Scenario):
    def build(self, world):
        world.configure(substeps=2)
        world.add_agents("agents", 2, covey.Disc(RADIUS), sensors={"lidar": covey.Lidar(16, sees="coins")})
        world.add_bodies("coins", 5, covey.Disc(COIN), collide=False)
        world.add_bodies("yard", 1, covey.Box(2 * YARD, 2 * YARD, hollow=True))
        world.remember("collected")

    def reset(self, world):
        world.scatter("agents", "coins", within=(-1, 1), gap=0.25)

    def taken(self, world):
        return world.touching("coins", "agents") > 0

    def bumps(self, world):
        return world.touching("agents", "yard")

    def after_step(self, world):
        taken = self.taken(world)
        world["coins"].active &= ~taken
        world.memory["collected"] = taken.sum(-1)

    def observe(self, world):
        me = world["agents"]
        return world.join(me.pos, me.vel, me.sense("lidar"))

    def reward(self, world):
        return {"coins": world.memory["collected"], "bump": (-0.1, self.bumps(world))}

    def terminated(self, world):
        return ~world["coins"].active.any(-1)


class InPlainTorch(WithQueries):
    def taken(self, world):
        gaps = (world["coins"].pos[:, :, None] - world["agents"].pos[:, None]).norm(dim=-1)
        return (gaps <= RADIUS + COIN).any(-1) & world["coins"].active

    def bumps(self, world):
        return world["agents"].pos.abs().amax(-1) >= YARD - RADIUS - SKIN

    def observe(self, world):
        me = world["agents"]
        return torch.cat([me.pos, me.vel, me.sense("lidar")], -1)


def plain():
    table = Table("envs", "us a step with queries", "in plain torch", "ratio")
    for size in (64, 1024, 16384):
        envs = [covey.make(kind, size, compile=True) for kind in (WithQueries, InPlainTorch)]
        for env in envs:
            timing.stagger(env)
        turns = [[timing.seconds_per_step(env, 0.1) for env in envs] for _ in range(9)]
        quick, usual = map(statistics.median, zip(*turns, strict=True))
        table.row(
            f"{size:,}", f"{1e6 * quick:.0f}", f"{1e6 * usual:.0f}", f"{usual / quick:.2f}", ok=usual <= 1.5 * quick
        )


def lidar():
    table = Table("scenario", "envs", "us a step with 48 rays", "with 360", "times the cost", "at most")
    for name, size in itertools.product(("navigation", "maze"), (100, 2000)):
        envs = [covey.make(name, size, n_lidar_rays=rays, compile=True) for rays in (48, 360)]
        for env in envs:
            timing.stagger(env)
        turns = [[timing.seconds_per_step(env, 0.1) for env in envs] for _ in range(5)]
        few, many = map(statistics.median, zip(*turns, strict=True))
        cells = f"{1e6 * few:,.0f}", f"{1e6 * many:,.0f}", f"{many / few:.1f}"
        table.row(name, f"{size:,}", *cells, 8, ok=many <= 8 * few)


def single_step(name):
    timing.stagger(env := covey.make(name))
    return statistics.median(timing.seconds_per_step(env, 0.2) for _ in range(7))


def one():
    table = Table("scenario", "us a step today", "in the release", "share")
    for name in ("simple_spread", "navigation", "balance", "joint_passage"):
        ours, theirs = (elsewhere(single_step, name, side=side, threads=1) for side in SIDES)
        table.row(name, f"{1e6 * ours:.0f}", f"{1e6 * theirs:.0f}", f"{ours / theirs:.2f}", ok=ours <= theirs / 5)


def starting(name):
    start = time.perf_counter()
    (env := covey.make(name, 1024)).reset()
    for _ in range(2):
        env.step(env.sample_actions())
    return time.perf_counter() - start


def warm_up():
    return [starting(name) for name in BUILT_IN]


def compiling():
    colds, laters = {}, {}
    with tempfile.TemporaryDirectory() as cache:
        for side in SIDES:
            elsewhere(warm_up, side=side, WARP_CACHE_PATH=cache, COVEY_COMPILE="0")
        for name in BUILT_IN:
            for folder in list(Path(cache).rglob("covey")):
                shutil.rmtree(folder)
            cold, warm, old = (
                elsewhere(starting, name, side=side, WARP_CACHE_PATH=cache) for side in ("today", *SIDES)
            )
            colds[name], laters[name] = cold, warm - old
    table = Table("seconds", "median", "most")
    for label, found, most in (("compiling", colds, 15), ("from the cache, more than the release", laters, 2)):
        worst = max(found, key=found.get)
        cells = f"{statistics.median(found.values()):.1f}", f"{found[worst]:.1f}, for {worst}"
        table.row(label, *cells, ok=found[worst] <= most)


def demo_seconds(folder):
    start, words = time.perf_counter(), ("train", "navigation", "--video", "demo.mp4")
    subprocess.run([sys.executable, "-m", "covey", *words], check=True, stdout=subprocess.DEVNULL, cwd=folder)
    return time.perf_counter() - start


def demo():
    table = Table("cache", "seconds")
    with tempfile.TemporaryDirectory() as folder:
        for label in ("cold", "warm"):
            seconds = elsewhere(demo_seconds, folder, WARP_CACHE_PATH=str(Path(folder, "cache")))
            table.row(label, f"{seconds:.1f}", ok=seconds <= 35)


def second_training(name, compiled):
    for steps in (10_000, 500_000):
        start = time.perf_counter()
        covey.train(name, steps=steps, compile=True, env_args={"compile": compiled}, verbose=False)
    return time.perf_counter() - start


def training():
    table = Table("500,000 steps of", "seconds with an eager step", "with a compiled one", "gain")
    for name in ("navigation", "balance", "warehouse"):
        eager, compiled = (elsewhere(second_training, name, mode) for mode in (False, True))
        table.row(name, f"{eager:.1f}", f"{compiled:.1f}", speed_up(eager / compiled))


if __name__ == "__main__":
    describe_machine()
    parts = {part.__name__: part for part in (plain, lidar, one, compiling, demo, training)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    finish()
