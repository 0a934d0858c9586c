"""What the presets learn on the games, here and in the references: python benchmarks/game_scores.py [TASK ...]

It needs JAX, as in the environment that `make test-jax` sets up. Each task's first policy is also scored in the
reference, and replayed beside it step by step.
"""

import importlib
import sys
from pathlib import Path

import torch
from common import Table, describe_machine, finish, timed_training
from self_play import win_or_block

import covey
from covey.api.presets import preset_for

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

TASKS = {  # the target, the seeds, and the reference
    "mpe/simple_spread": (-56, 3, "mpe2.simple_spread_v4:parallel_env"),
    "lbf/8x8-2p-2f-coop": (0.95, 3, "gym:lbforaging:Foraging-8x8-2p-2f-coop-v3"),
    "lbf/2s-8x8-2p-2f-coop": (0.95, 3, "gym:lbforaging:Foraging-2s-8x8-2p-2f-coop-v3"),
    "overcooked/cramped_room": (200, 3, None),
    "rware/tiny-2ag": (20, 1, "gym:rware:rware-tiny-2ag-v2"),
    "rware/tiny-4ag": (40, 1, "gym:rware:rware-tiny-4ag-v2"),
    "smax/2s3z": (0.95, 1, None),
    "connect_four": (0.6, 1, "pettingzoo:classic/connect_four-v3"),
}
SEEDS = (10, 11, 12)  # The presets were tuned on 0.


def score(policy, task, env, episodes, deterministic=None):
    """The mean, half of its 95% interval, and whether the actions were greedy."""
    if task == "connect_four":
        torch.manual_seed(0)
        result = covey.evaluate(policy, env, episodes=4 * episodes, opponent=win_or_block, deterministic=True)
        return result.return_mean, 1.96 * result.return_std / result.episodes**0.5, True
    result = covey.evaluate(policy, env, episodes=episodes, deterministic=deterministic)
    if task.startswith("smax/"):
        wins = result.success_rate
        return wins, 1.96 * (wins * (1 - wins) / episodes) ** 0.5, result.deterministic
    agents = 1 if task.startswith("overcooked/") else sum(group.size for group in covey.make(task).groups.values())
    mean = result.info.get("team_return", agents * result.return_mean)  # The references give only returns.
    return mean, 1.96 * agents * result.return_std / episodes**0.5, result.deterministic


def replayed(policy, task):
    compare = importlib.import_module(f"parity_{task.partition('/')[0]}").compare
    return compare(task, lambda step: policy(step, deterministic=False), 8, 500)


if __name__ == "__main__":
    describe_machine("mpe2", "lbforaging", "rware", "pettingzoo", "jaxmarl")
    table = Table("task", "algorithm", "steps", "seconds", "score", "first seed", "in the reference", "steps replayed")
    for task in sys.argv[1:] or TASKS:
        (target, seeds, reference), preset = TASKS[task], preset_for(task)
        contest = {"self_play": "pool"} if task == "connect_four" else {}
        policies, seconds = zip(*(timed_training(task, seed=seed, **contest) for seed in SEEDS[:seeds]), strict=True)
        scores = [score(policy, task, task, 1000) for policy in policies]
        (ours, margin, greedy), there, agrees = scores[0], "", True
        if reference is not None:
            theirs, wider, _ = score(policies[0], task, reference, 100 if task.startswith("rware/") else 500, greedy)
            there, agrees = f"{theirs:.3g} ± {wider:.2g}", abs(ours - theirs) <= (margin**2 + wider**2) ** 0.5
        means = [mean for mean, *_ in scores]
        cells = preset.algo, f"{preset.steps / 1e6:g}M", max(seconds, key=float), ", ".join(f"{x:.3g}" for x in means)
        cells += f"{ours:.3g} ± {margin:.2g}", there, f"{replayed(policies[0], task):,}"
        table.row(task, *cells, ok=agrees and sum(means) / seeds >= target)
    finish()
