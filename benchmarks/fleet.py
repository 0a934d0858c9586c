"""`fleet`, on plans that it was not trained on: python benchmarks/fleet.py [plans] [irsim] [hostile] [tune] --maps ...

plans: the preset on each seed, and the heuristic, with 12 robots on each of the maps, over 32 episodes.
irsim: each seed's exported file drives 12 robots in each of 4 worlds of ir-sim (pip install ir-sim): see irsim_peer.py.
hostile: the share of robots that touch another, under the safety filter and the drivers of its tests.
tune: a random search for the heuristic's weights, on generated plans.

The runs go in FOLDER, and are not trained again. The policies take their greedy actions, as an exported file does.
"""

import argparse
import dataclasses
import random
import statistics
import sys
from pathlib import Path

from common import Table, describe_machine, finish

import covey
from covey.scenarios import Fleet
from covey.scenarios.fleet.window import DynamicWindow

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.hostile import drive, robots

SEEDS = (1, 2, 3)  # The preset was tuned on seed 0.
EPISODES = 32


def trained(seed):
    return covey.train("fleet", seed=seed, out=ARGUMENTS.out / f"seed={seed}", verbose=False)


def listed(shares):
    return ", ".join(f"{share:.1%}" for share in shares)


def plans():
    policies = [trained(seed) for seed in SEEDS]
    table = Table("plan", "arrived, by seed", "collided", "heuristic: arrived", "collided")
    for file in ARGUMENTS.maps:
        env = covey.make("fleet", EPISODES, map=file, n_agents=12)
        results = [covey.evaluate(each, env, episodes=EPISODES, seed=1000, deterministic=True) for each in policies]
        arrived, collided = ([each.info[key] for each in results] for key in ("arrived", "collided"))
        classic = covey.evaluate("heuristic", env, episodes=EPISODES, seed=1000).info
        ok = min(arrived) >= 0.95 and max(collided) <= 0.005 and statistics.fmean(arrived) > classic["arrived"]
        cells = listed(arrived), listed(collided), listed([classic["arrived"]]), listed([classic["collided"]])
        table.row(Path(file).parent.name, *cells, ok=ok)


def irsim():
    import irsim_peer

    table = Table("seed", "robots", "arrived", "collided")
    for seed in SEEDS:
        covey.export(trained(seed), file := ARGUMENTS.out / f"seed={seed}.onnx")
        ends = [end for world in range(4) for end in irsim_peer.play(str(file), world)]
        arrived, collided = map(statistics.fmean, zip(*ends, strict=True))
        table.row(seed, len(ends), listed([arrived]), listed([collided]), ok=arrived >= 0.9 and collided <= 0.02)


def hostile():
    burger = {"acceleration": 2.5, "turn_acceleration": 3.2, "min_range": 0.12, "count": 8, "envs": 64}
    cases = {"a Burger": {}, "with a delay of 2 steps": {"delay": 2}, "holonomic": {"wheeled": False}}
    table = Table("512 robots for 250 steps", "least clearance from a wall, mm", "touched another robot")
    for name, changes in (cases | {"with no filter": {"safe": False}}).items():
        least, touched, _ = drive(robots(**burger | changes), 250)
        table.row(name, f"{1000 * least:.0f}", listed([touched]), ok=least > 0 or "safe" in changes)


def tune():
    best, record, dice, env = DynamicWindow(), (0.0, 0.0), random.Random(0), covey.make("fleet", 16, floor_seed=1)
    for trial in range(16):
        changes = {key: round(x * 2 ** dice.uniform(-0.6, 0.6), 3) for key, x in dataclasses.asdict(best).items()}
        Fleet.planner = dataclasses.replace(best, **changes) if trial else best
        result = covey.evaluate("heuristic", env, episodes=16, seed=0)
        if (score := (result.info["arrived"] - result.info["collided"], -result.length_mean)) > record:
            best, record = Fleet.planner, score
            print(trial, best, result.info, result.length_mean, flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (plans, irsim, hostile, tune)}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["plans", "irsim", "hostile"])
    parser.add_argument("--maps", nargs="*", default=[], metavar="FILE")
    parser.add_argument("--out", type=Path, default=Path("runs/fleet"), metavar="FOLDER")
    ARGUMENTS = parser.parse_args()
    describe_machine()
    for part in ARGUMENTS.parts:
        parts[part]()
    finish()
