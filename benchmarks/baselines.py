"""The multi-agent baselines: python benchmarks/baselines.py [pendulum] [navigation] [speaker] [foraging]

Each policy is scored on fresh episodes, with deterministic actions. What is not named is the default, or the preset.

foraging: a run stops once an evaluation of 200 episodes reaches a team return of 0.96, and is scored on 1,000 others.
"""

import statistics
import sys

from common import SEEDS, Table, describe_machine, finish, timed_training

import covey

FORAGING = {"memory": "gru", "td_lambda": 0.5, "sequence_length": 8, "hidden": (128,), "gamma": 0.95}
FORAGING |= {"minibatch_size": 512, "updates_per_step": 0.25, "rollout_steps": 16, "buffer_size": 250_000}


def results(env, algo, episodes=1000, **keywords):
    """On each seed; and the range of their seconds, as text."""
    runs = [timed_training(env, algo, seed=seed, **keywords) for seed in SEEDS]
    seconds = sorted(float(each) for _, each in runs)
    scored = [covey.evaluate(policy, deterministic=True, episodes=episodes, seed=1000) for policy, _ in runs]
    return scored, f"{seconds[0]:.0f} to {seconds[-1]:.0f}"


def pendulum():
    table = Table("algorithm", "seconds", "return on each seed")
    for algo in ("ddpg", "td3"):
        scored, seconds = results("gym:Pendulum-v1", algo, 100, steps=20_000)
        returns = [result.return_mean for result in scored]
        table.row(algo, seconds, ", ".join(f"{each:.0f}" for each in returns), ok=min(returns) >= -200)


def navigation():
    table = Table("algorithm", "seconds", "success on each seed")
    for algo in ("maddpg", "matd3", "happo"):
        scored, seconds = results("navigation", algo)
        rates = [result.success_rate for result in scored]
        table.row(algo, seconds, ", ".join(f"{each:.1%}" for each in rates), ok=min(rates) >= 0.9)


def speaker():
    table = Table("central", "return on each seed", "independent", "return on each seed")
    for pair in (("maddpg", "ddpg"), ("matd3", "td3"), ("happo", "ippo")):
        settings = {"gamma": 0.9} | ({"entropy_coef": 0, "minibatch_size": 1024, "epochs": 2} if "ippo" in pair else {})
        keywords = {"preset": "none", "algo_args": settings, "compile": True}
        scored = [results("simple_speaker_listener", algo, **keywords)[0] for algo in pair]
        returns = [[each.return_mean for each in own] for own in scored]
        central, independent = (", ".join(f"{each:.1f}" for each in own) for own in returns)
        table.row(pair[0], central, pair[1], independent, ok=statistics.mean(returns[0]) > statistics.mean(returns[1]))


def foraging():
    table = Table("task", "seed", "steps", "seconds", "team return")
    for task in ("Foraging-8x8-2p-2f-coop-v3", "Foraging-2s-8x8-2p-2f-coop-v3"):
        for seed in SEEDS:
            env, rows = f"gym:lbforaging:{task}", []
            policy, seconds = timed_training(
                env,
                "qmix",
                steps=2_000_000,
                seed=seed,
                algo_args=FORAGING,
                connectors=[covey.connectors.NormalizeRewards()],
                eval_every=100_000,
                eval_episodes=200,
                target_return=0.96 / 2,  # A return is per agent.
                callbacks=[lambda row, _, rows=rows: rows.append(row)],
            )
            team = 2 * covey.evaluate(policy, env, deterministic=True, episodes=1000, seed=1000).return_mean
            table.row(task, seed, f"{rows[-1]['steps']:,}", seconds, f"{team:.2f}", ok=team >= 0.9)


if __name__ == "__main__":
    describe_machine("gymnasium", "lbforaging")
    parts = {"pendulum": pendulum, "navigation": navigation, "speaker": speaker, "foraging": foraging}
    for part in sys.argv[1:] or parts:
        parts[part]()
    finish()
