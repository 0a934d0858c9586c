"""Maps, solid bodies and the three large scenarios: python benchmarks/worlds.py [maps] [vmas] [cost] [learning]

maps: ROS maps of 5 cm cells, read from disk. Loading is `add_map` and all that `make` derives from it, with the kernels
    already compiled. A step is that of 1,024 envs with 4 wheeled robots, each with a lidar of 16 rays and 2 m, anywhere
    on the map, with restarts. The office has rooms of 2.5 m. The clutter has 2% of its cells blocked at random.
vmas: as in peers.py, at 1,024 envs. VMAS's road_traffic takes many seconds a step, so both sides have 64 envs there.
cost: the eight scenarios of peers.py at 1,024 envs, beside the last commit that had no impacts, sight or varied
    constants. Each side is a process of its own with one thread. The loss is the median over 100 pairs of turns.
learning [SCENARIO]: the presets. Scores are over 1,000 fresh episodes, and for road_traffic, 200.
"""

import functools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import SEEDS, Table, describe_machine, finish, speed_up, timed_training
from PIL import Image
from release import environment

import covey
from covey.api import timing

BEFORE = "a16b2a6"
CELL = 0.05  # m


class Roaming(covey.Scenario):
    def __init__(self, path):
        self.path = path

    def build(self, world):
        sensors = {"lidar": covey.Lidar(16, 2.0)}
        world.add_agents("agents", 4, covey.Disc(0.08), dynamics=covey.dynamics.DiffDrive(), sensors=sensors)
        world.add_map("walls", self.path)

    def reset(self, world):
        world.scatter("agents", within="walls", gap=0.2)

    def observe(self, world):
        return world["agents"].sense("lidar")

    def reward(self, world):
        return -world.touching("agents", "walls")


def office(side):
    across = np.arange(side) % 50
    wall, door = across < 2, (across > 15) & (across < 35)
    return (wall[:, None] & ~door) | (wall & ~door[:, None])


def clutter(side):
    return np.random.default_rng(0).random((side, side)) < 0.02


def saved(blocked, folder):
    Image.fromarray(np.where(blocked, 0, 254).astype(np.uint8)).save(Path(folder, "map.pgm"))
    (path := Path(folder, "map.yaml")).write_text(f"image: map.pgm\nresolution: {CELL}\norigin: [0, 0, 0]\n")
    return str(path)


def maps():
    table = Table("map", "s to load 1,000 x 1,000", "us a step on 100 x 100", "on 1,000 x 1,000", "ratio")
    for floor in (office, clutter):
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            envs = [covey.make(Roaming(saved(floor(100), small)), 1024, compile=True)]
            path, start = saved(floor(1000), large), time.perf_counter()
            envs.append(covey.make(Roaming(path), 1024, compile=True))
            loading = time.perf_counter() - start
            for env in envs:
                timing.stagger(env)
        turns = [[timing.seconds_per_step(env, 0.2) for env in envs] for _ in range(7)]
        few, many = map(statistics.median, zip(*turns, strict=True))
        cells = f"{loading:.2f}", f"{1e6 * few:,.0f}", f"{1e6 * many:,.0f}", f"{many / few:.2f}"
        table.row(floor.__name__, *cells, ok=loading < 2 and many <= 2 * few)


def against_vmas():
    import peers
    import vmas

    table = Table("scenario", "envs", "covey", "VMAS", "ratio")
    for name, size in (("football", 1024), ("road_traffic", 64)):
        peer = functools.partial(peers.vmas_seconds_per_step, vmas.make_env(name, size, seed=0), peers.SECONDS)
        ours, theirs = peers.in_turns(peers.stepper(name, size), peer)
        rates = peers.rate(size / ours), f"{size / theirs:,.0f}"
        table.row(name, f"{size:,}", *rates, speed_up(theirs / ours), ok=theirs >= 50 * ours)


TIMER = """
import sys, covey
from covey.api import timing
envs = {}
for name in map(str.strip, sys.stdin):
    if name not in envs:
        envs[name] = covey.make(name, 1024, compile=True)
        timing.stagger(envs[name])
    print(timing.seconds_per_step(envs[name], 0.015), flush=True)
"""


def cost():
    import peers

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    sides = [
        subprocess.Popen([sys.executable, "-c", TIMER], env=environment(side, 1), **pipes) for side in (BEFORE, "today")
    ]

    def seconds(side, name):
        print(name, file=side.stdin)
        return float(side.stdout.readline())

    table = Table("scenario", "us a step before", "today", "speed lost")
    for name in peers.SCENARIOS:
        turns = [[seconds(side, name) for side in sides] for _ in range(100)]
        (before, today), kept = (
            map(statistics.median, zip(*turns, strict=True)),
            statistics.median(a / b for a, b in turns),
        )
        table.row(name, f"{1e6 * before:.0f}", f"{1e6 * today:.0f}", f"{1 - kept:.0%}", ok=kept >= 0.9)
    for side in sides:
        side.communicate()


def football(policy, seed):
    info = covey.evaluate(policy, "football", deterministic=True, episodes=1000, seed=1000).info
    return f"wins {info['scored']:.1%}, loses {info['conceded']:.1%}", info["scored"] > info["conceded"]


def road_traffic(policy, seed):
    untrained = covey.train("road_traffic", steps=1, num_envs=1, seed=seed, algo_args={"lr": 1e-12}, verbose=False)
    start, end = (
        covey.evaluate(each, "road_traffic", deterministic=True, episodes=200, seed=1000).info
        for each in (untrained, policy)
    )
    before, after = (info["crashes"] / info["distance"] for info in (start, end))
    text = f"{after:.4f} crashes a metre, from {before:.2f}, at {end['speed']:.2f} of 1 m/s"
    return text, after <= before / 10 and end["speed"] >= 0.5


def maze(policy, seed):
    arrived = covey.evaluate(
        policy, "maze", deterministic=True, episodes=1000, seed=1000, env_args={"floor_seed": 1}
    ).info["arrived"]
    return f"{arrived:.1%} arrive, on plans that it has not seen", arrived >= 0.8


def learning():
    table = Table("scenario", "seed", "seconds", "result")
    scores = {score.__name__: score for score in (football, road_traffic, maze)}
    for name in [name for name in scores if name in sys.argv] or scores:
        for seed in SEEDS:
            policy, seconds = timed_training(name, seed=seed)
            text, ok = scores[name](policy, seed)
            table.row(name, seed, seconds, text, ok=ok and float(seconds) <= 600)


if __name__ == "__main__":
    describe_machine()
    parts = {"maps": maps, "vmas": against_vmas, "cost": cost, "learning": learning}
    for part in [part for part in sys.argv[1:] if part in parts] or parts:
        parts[part]()
    finish()
