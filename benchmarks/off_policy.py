"""DQN, QMIX and SAC, on 3 seeds: python benchmarks/off_policy.py [classic] [taxi] [teams] [speed]

Settings are the defaults or the preset's, but for those in each function. Scores are over fresh episodes, with
deterministic actions.

`speed` needs Stable-Baselines3. Both sides get the same layers, minibatch, number of envs and gradient steps per env
step, with plain one-step targets and no normalising. They take turns, and each figure is a median at the
better thread count.
"""

import statistics
import sys
import time
from pathlib import Path

import torch
from common import SEEDS, Table, describe_machine, finish, speed_up, thread_counts, timed_training

import covey

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.learners import TwoStep

HEADER = ("env", "algorithm", "steps", "seconds", "score on each seed")
ACROBOT = {"algo_args": {"n_step": 8, "gamma": 0.995, "lr": 4e-3}, "eval_every": 10_000, "eval_episodes": 50}
ONE_CARTPOLE = ("dqn", "CartPole-v1", (64, 64), 32, 1, 0.25)


def reach(table, label, env, algo, steps, good, measure="return_mean", **keywords):
    runs = [timed_training(env, algo, steps=steps, seed=seed, **keywords) for seed in SEEDS]
    results = [covey.evaluate(policy, env, deterministic=True, episodes=200, seed=1000) for policy, _ in runs]
    scores = [getattr(result, measure) for result in results]
    ok = all(map(good, scores)) and not any(result.illegal_actions for result in results)
    table.row(label, algo, f"{steps:,}", runs[-1][1], ", ".join(f"{score:.3g}" for score in scores), ok=ok)


def classic():
    table = Table(*HEADER)
    reach(table, "CartPole-v1", "gym:CartPole-v1", "dqn", 100_000, lambda score: score >= 475)
    reach(table, "Acrobot-v1", "gym:Acrobot-v1", "dqn", 100_000, lambda score: score >= -90, **ACROBOT)
    reach(table, "Pendulum-v1", "gym:Pendulum-v1", "sac", 20_000, lambda score: score >= -200)


def taxi():
    """The env raises on an illegal action, in training too."""
    table, fixed = Table(*HEADER), {"temperature": 1.0, "learn_temperature": False, "lr": 5e-3}
    reach(table, "Taxi-v4", "gym:Taxi-v4", "dqn", 100_000, lambda score: score >= 7)
    reach(table, "Taxi-v4", "gym:Taxi-v4", "sac", 160_000, lambda score: score >= 7, num_envs=64, algo_args=fixed)


def teams():
    table, exploring = Table(*HEADER), {"final_epsilon": 1, "n_step": 1}
    reach(table, "two-step game", TwoStep, "vdn", 6000, lambda score: score == 7, algo_args=exploring)
    reach(table, "two-step game", TwoStep, "qmix", 6000, lambda score: score == 8, algo_args=exploring)
    for algo in ("qmix", "masac"):
        reach(table, "navigation, success", "navigation", algo, 300_000, lambda score: score >= 0.8, "success_rate")


def trainers(algo, env, hidden, batch, num_envs, updates):
    """For each side, a function that trains for so many steps. `updates` is per step of all the envs."""

    def with_sb3(n):
        import stable_baselines3 as sb3
        from stable_baselines3.common.env_util import make_vec_env

        getattr(sb3, algo.upper())("MlpPolicy", make_vec_env(env, num_envs), **theirs).learn(n)

    ours = {
        "hidden": hidden,
        "minibatch_size": batch,
        "updates_per_step": updates,
        "rollout_steps": 4,
        "warmup_steps": 100,
    }
    ours |= {"n_step": 1, "normalize_obs": False} | ({"double": False, "dueling": False} if algo == "dqn" else {})
    theirs = {"batch_size": batch, "train_freq": 4, "gradient_steps": round(4 * updates), "learning_starts": 100}
    theirs |= {"policy_kwargs": {"net_arch": list(hidden)}, "buffer_size": 100_000}
    return {
        "covey": lambda n: covey.train(f"gym:{env}", algo, steps=n, num_envs=num_envs, algo_args=ours, verbose=False),
        "sb3": with_sb3,
    }


def race(*settings, steps):
    """Env steps per second of covey and of Stable-Baselines3."""
    sides, rates = trainers(*settings), {}
    for turn in range(4):  # The first pays for imports.
        for threads in thread_counts():
            torch.set_num_threads(threads)
            for side, run in sides.items():
                start = time.perf_counter()
                run(steps if turn else 200)
                rates.setdefault((side, threads), []).append(steps / (time.perf_counter() - start))
    return [max(statistics.median(r[1:]) for (s, _), r in rates.items() if s == side) for side in sides]


def speed():
    table = Table("algorithm", "layers", "minibatch", "envs", "updates per env step", "covey", "SB3", "ratio")
    for algo, env, hidden, batch, num_envs, updates, steps in (
        ("dqn", "CartPole-v1", (64, 64), 128, 16, 4, 3200),
        (*ONE_CARTPOLE, 1600),
        ("sac", "Pendulum-v1", (64, 64), 128, 16, 4, 1280),
        ("sac", "Pendulum-v1", (256, 256), 256, 1, 1, 240),
    ):
        ours, theirs = race(algo, env, hidden, batch, num_envs, updates, steps=steps)
        cells = hidden, batch, num_envs, f"{updates / num_envs:g}", f"{ours:,.0f}", f"{theirs:,.0f}"
        table.row(algo, *cells, speed_up(ours / theirs), ok=ours >= 1.5 * theirs)


if __name__ == "__main__":
    describe_machine("gymnasium")
    for part in sys.argv[1:] or ("classic", "taxi", "teams", "speed"):
        {"classic": classic, "taxi": taxi, "teams": teams, "speed": speed}[part]()
    finish()
