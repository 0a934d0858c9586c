"""Learned communication: python benchmarks/communication.py [secret] [crowd] [cost]

secret: one robot sees an answer, which another, 1 m away, must give. The best score is 1, and chance scores 0.
crowd: MAPPO's preset trains 8 robots in `navigation`, with `egocentric=True`. The policy then drives 256 in 4 envs, in
    an arena 5.7 times as wide, for 5.7 times as many steps. A robot has arrived if it covers its goal at the end.
cost: one call of that policy on 1 env, at that density.
"""

import statistics
import sys
import time
from pathlib import Path

from common import SEEDS, Table, describe_machine, finish, timed_training

import covey

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.games import Secret

KINDS = ("attention", "gnn")


def secret():
    table = Table("communication", "link_range", "score on each seed")
    for kind, reach in [(kind, reach) for reach in (1.5, 0.9) for kind in KINDS] + [(None, None)]:
        settings = {"communication": kind, "link_range": reach}
        policies = [timed_training(Secret, steps=30_000, seed=seed, algo_args=settings)[0] for seed in SEEDS]
        scores = [
            covey.evaluate(p, Secret, deterministic=True, episodes=4000, seed=9 + i).return_mean
            for i, p in enumerate(policies)
        ]
        ok = min(scores) > 0.95 if reach == 1.5 else max(map(abs, scores)) < 0.1
        table.row(kind or "none", reach or "", ", ".join(f"{score:z.2f}" for score in scores), ok=ok)


def trained(kind, seed, **keywords):
    settings, options = {"communication": kind, "link_range": 0.5}, {"n_agents": 8, "egocentric": True}
    return timed_training("navigation", "mappo", seed=seed, algo_args=settings, env_args=options, **keywords)[0]


def arena(robots, envs):
    scale = (robots / 8) ** 0.5
    options = {"world_spawning_x": scale, "world_spawning_y": scale, "max_steps": round(100 * scale)}
    return covey.make("navigation", envs, seed=1000, n_agents=robots, egocentric=True, auto_reset=False, **options)


def drive(policy):
    """The share of robots that arrive, and the steps that each spends touching another."""
    env, touches = arena(256, 4), 0.0
    step = env.reset()
    while not step.done.all():
        step = env.step(policy(step))
        touches -= step["agents"].reward_terms["collision"].mean().item()
    return (env.world.distance("agents", "goals") < 0.1).float().mean().item(), touches


def crowd():
    table = Table("communication", "of 256 robots, arrived", "collisions per robot")
    for kind in KINDS:
        arrived, touches = zip(*(drive(trained(kind, seed)) for seed in SEEDS), strict=True)
        cells = ", ".join(f"{each:.1%}" for each in arrived), ", ".join(f"{each:.2f}" for each in touches)
        table.row(kind, *cells, ok=min(arrived) >= 0.9)


def cost():
    table = Table("communication", "ms with 1,000 and 10,000 robots", "ratio")
    for kind in KINDS:
        policy, medians = trained(kind, 0, steps=250), []
        for env in (arena(1000, 1), arena(10_000, 1)):
            step, seconds = env.reset(), []
            for _ in range(21):
                start = time.perf_counter()
                policy(step)
                seconds.append(time.perf_counter() - start)
            medians.append(1000 * statistics.median(seconds))
        ratio = medians[1] / medians[0]
        table.row(kind, ", ".join(f"{each:.1f}" for each in medians), f"{ratio:.1f}x", ok=ratio < 15)


if __name__ == "__main__":
    describe_machine()
    parts = {"secret": secret, "crowd": crowd, "cost": cost}
    for part in sys.argv[1:] or parts:
        parts[part]()
    finish()
