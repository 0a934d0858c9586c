"""PQN and QMIX on level-based foraging: python benchmarks/pqn.py [full] [2s]

Each figure is the CPU time of training, on one thread, until greedy actions first reach a team return of 0.9 over 500
episodes. It leaves out those evaluations, and the first round, which compiles. PQN has its preset. QMIX has the best
of the settings that were tried for it. Both were tuned on seed 0, so these runs have other seeds.
"""

import math
import statistics
import sys
import time

import torch
from common import Table, describe_machine, finish, speed_up

import covey

SEEDS, GOOD, CHECK_SECONDS = (1, 2, 3), 0.9, 0.25
TASKS = {"full": "lbf/8x8-2p-2f-coop", "2s": "lbf/2s-8x8-2p-2f-coop"}
_TRACES = {"normalize_obs": False, "td_lambda": 0.5, "sequence_length": 8, "minibatch_size": 256, "final_epsilon": 0.1}
_RECURRENT = {"memory": "gru", "memory_units": 32, "hidden": (64,), "updates_per_step": 1, "epsilon_decay_share": 0.05}
_QUICK = {"updates_per_step": 2, "rollout_steps": 8, "lr": 3e-3, "epsilon_decay_share": 0.06}
QMIX = {
    "full": {"steps": 2_500_000, "num_envs": 500, "algo_args": _TRACES | _QUICK},
    "2s": {"steps": 3_000_000, "num_envs": 250, "algo_args": _TRACES | _RECURRENT},
}


def race(env, algo, seed, **keywords):
    """The CPU seconds, or infinity if the run ends first; and the steps."""
    spent, due, since, steps, won = 0.0, CHECK_SECONDS, None, 0, False

    def check(row, policy):
        nonlocal spent, due, since, steps, won
        spent, steps = spent + (0 if since is None else time.process_time() - since), row["steps"]
        if spent >= due or steps == keywords.get("steps"):
            result = covey.evaluate(policy, deterministic=True, episodes=500, seed=1000)
            due, won = spent + CHECK_SECONDS, result.info["team_return"] >= GOOD
        since = time.process_time()
        return won

    covey.train(env, algo, seed=seed, callbacks=[check], compile=True, verbose=False, **keywords)
    return spent if won else math.inf, steps


def described(runs):
    return ", ".join(f"{s:.1f} s ({n / 1e6:.1f}M)" if s < math.inf else f"not in {n / 1e6:.1f}M" for s, n in runs)


if __name__ == "__main__":
    describe_machine()
    torch.set_num_threads(1)
    table = Table("task", "PQN on each seed (steps)", "QMIX on each seed (steps)", "ratio of the medians")
    for task in sys.argv[1:] or TASKS:
        scaled = {"connectors": [covey.connectors.NormalizeRewards()]}
        pairs = [
            (race(TASKS[task], "pqn", seed), race(TASKS[task], "qmix", seed, **QMIX[task], **scaled)) for seed in SEEDS
        ]
        pqn, qmix = zip(*pairs, strict=True)
        ratio = statistics.median(s for s, _ in qmix) / statistics.median(s for s, _ in pqn)
        shown = speed_up(ratio) if 0 < ratio < math.inf else "none"
        table.row(TASKS[task], described(pqn), described(qmix), shown, ok=ratio >= 2 and max(pqn)[0] < math.inf)
    finish()
