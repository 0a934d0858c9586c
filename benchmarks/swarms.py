"""Large teams, walls and the shield: python benchmarks/swarms.py [scaling] [walls] [shield]

Swarms are `navigation` at its default density of one robot per square metre, in 16 envs, with random actions. Each
size is built in a process of its own, after the imports and a tiny env, which loads the kernels. Memory is how much
that process grows over building and 50 steps; it keeps what it frees.
Times are medians over turns that the rivals take alternately.
"""

import multiprocessing
import statistics
import sys
import time

import psutil
from common import SEEDS, Table, describe_machine, finish, timed_training

import covey
from covey.api import timing

SENSORS = {"lidar": {}, "neighbours": {"neighbors": 6}}
DISCRETE = {"continuous_actions": False}


def swarm(n_agents, num_envs=16, **options):
    half = n_agents**0.5 / 2
    return covey.make(
        "navigation", num_envs, n_agents=n_agents, world_spawning_x=half, world_spawning_y=half, **options
    )


def play(env, steps):
    env.reset()
    return [env.step(env.sample_actions()).done for _ in range(steps)]


def cost_of(n_agents, options):
    """Seconds to build and reset, and bytes."""
    play(swarm(40, 1, **options), 3)
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    (env := swarm(n_agents, **options)).reset()
    seconds = time.perf_counter() - start
    play(env, 50)
    return seconds, psutil.Process().memory_info().rss - before


def step_times(*envs):
    for env in envs:
        timing.stagger(env)
    turns = [[timing.seconds_per_step(env, 0.2) for env in envs] for _ in range(15)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def scaling():
    table = Table("sensor", "ms a step, 100 and 1,000 robots", "ratio", "MB", "ratio", "seconds to build 1,000")
    for name, options in SENSORS.items():
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            (_, few), (seconds, many) = (pool.apply(cost_of, (n, options)) for n in (100, 1000))
        fast, slow = step_times(swarm(100, **options), swarm(1000, **options))
        times, sizes = f"{1e3 * fast:.2f}, {1e3 * slow:.2f}", f"{few / 1e6:.1f}, {many / 1e6:.1f}"
        ok = slow <= 15 * fast and many <= min(12 * few, 1e9) and seconds < 10
        table.row(name, times, f"{slow / fast:.1f}x", sizes, f"{many / few:.1f}x", f"{seconds:.2f}", ok=ok)


def walls():
    table = Table("envs", "cost of four walls")
    for size in (64, 1024, 16384):
        bare, walled = step_times(covey.make("navigation", size), covey.make("navigation", size, walls=True))
        table.row(f"{size:,}", f"{walled / bare - 1:.0%}", ok=walled <= 1.25 * bare)


def random_play(**options):
    """Contacts per robot in 100 steps, and the share of moves that were legal."""
    env, contacts, legal = covey.make("navigation", 2000, **DISCRETE, **options), 0.0, 0.0
    env.reset()
    for _ in range(100):
        mask = env.step(env.sample_actions())["agents"].mask
        contacts += sum(env.world.touching("agents", team).mean().item() for team in set(env.world.teams) - {"goals"})
        legal += 0.01 if mask is None else mask.float().mean().item() / 100
    return contacts, legal


def shield():
    table = Table("walls", "contacts without", "with the shield", "moves legal", "trained success on each seed")
    for walled in (False, True):
        (bare, _), (shielded, legal) = random_play(walls=walled), random_play(walls=walled, shield=True)
        options = DISCRETE | {"walls": walled, "shield": True}
        policies = [timed_training("navigation", seed=seed, env_args=options)[0] for seed in SEEDS]
        rates = [covey.evaluate(policy, deterministic=True, episodes=1000).success_rate for policy in policies]
        cells = (f"{bare:.3f}", f"{shielded:.4f}", f"{legal:.1%}", ", ".join(f"{rate:.1%}" for rate in rates))
        table.row("yes" if walled else "no", *cells, ok=shielded <= bare / 10 and legal >= 0.7 and min(rates) >= 0.9)


if __name__ == "__main__":
    describe_machine()
    parts = {part.__name__: part for part in (scaling, walls, shield)}
    for part in sys.argv[1:] or parts:
        parts[part]()
    finish()
