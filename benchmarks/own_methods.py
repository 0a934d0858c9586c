"""The methods in examples/, beside the built-in ones: python benchmarks/own_methods.py [qplex] [mat] [lagrangian]

Every run has compile=True. A time is the CPU's, as the median over the seeds.
qplex: the one-step game of Son et al. (2019), in which the best return is 8 and no monotonic mixer has a loss below 16;
    and foraging.
mat: a game that pays 1 if all of three agents that see the same pick different numbers; and `navigation`.
lagrangian: collisions in `navigation`, for each robot and 10,000 steps, over 4,000 episodes.
"""

import runpy
import statistics
import sys
import time
from pathlib import Path

from common import SEEDS, Table, describe_machine, finish

import covey

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.matrix_games import EXPLORING, Distinct, Penalty, with_final_loss


def example(file, name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / file))[name]


def trained(env, algo, **keywords):
    """A policy for each seed, and the time."""
    policies, seconds = [], []
    for seed in SEEDS:
        start = time.process_time()
        policies.append(covey.train(env, algo, seed=seed, compile=True, verbose=False, **keywords))
        seconds.append(time.process_time() - start)
    return policies, f"{statistics.median(seconds):.0f}"


def listed(numbers, digits=2):
    return ", ".join(f"{number:z.{digits}f}" for number in numbers)


def compare(own, other, tasks):
    table = Table("task", "method", "steps", "score", "on each seed", "CPU seconds")
    for env, score, least, keywords in tasks:
        for algo in (own, other):
            policies, seconds = trained(env, algo, **keywords)
            scores = [getattr(covey.evaluate(each, env, episodes=500, seed=1000), score) for each in policies]
            cells = getattr(env, "__name__", env), algo.__name__, f"{keywords['steps']:,}", score, listed(scores)
            table.row(*cells, seconds, ok=algo is other or min(scores) >= least)


def qplex():
    own, table = example("qplex.py", "QPLEX"), Table("method", "greedy return on each seed", "final loss on each seed")
    keywords = {"steps": 20_000, "num_envs": 10, "algo_args": EXPLORING, "compile": True, "verbose": False}
    for algo in (own, covey.QMIX):
        policies, losses = zip(*(with_final_loss(algo, seed=seed, **keywords) for seed in SEEDS), strict=True)
        returns = [covey.evaluate(each, Penalty, deterministic=True, episodes=4).return_mean for each in policies]
        table.row(algo.__name__, listed(returns, 0), listed(losses), ok=algo is not own or min(returns) == 8)
    foraging = "lbf/8x8-2p-2f-coop", "success_rate", 0.9, {"steps": 1_000_000}
    compare(own, covey.QMIX, [foraging])


def mat():
    game = Distinct, "return_mean", 0.99, {"steps": 30_000}
    compare(example("mat.py", "MAT"), covey.MAPPO, [game, ("navigation", "success_rate", 0.9, {"steps": 300_000})])


def lagrangian():
    own = example("lagrangian_mappo.py", "Lagrangian")
    table = Table("method", "budget", "collisions on each seed", "success rate", "CPU seconds")
    for algo in (own, covey.MAPPO):
        policies, seconds = trained("navigation", algo, steps=600_000)
        results = [covey.evaluate(each, episodes=4000, seed=1000) for each in policies]
        costs = [-1e4 * each.groups["agents"].reward_terms["collision"] / each.length_mean for each in results]
        budget, successes = 1e4 * own.budget, [each.success_rate for each in results]
        ok = max(costs) <= budget and min(successes) >= 0.9 if algo is own else min(costs) > budget
        table.row(algo.__name__, f"{budget:g}", listed(costs, 1), listed(successes), seconds, ok=ok)


if __name__ == "__main__":
    describe_machine()
    for name in sys.argv[1:] or ("qplex", "mat", "lagrangian"):
        {"qplex": qplex, "mat": mat, "lagrangian": lagrangian}[name]()
    finish()
