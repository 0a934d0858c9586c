"""What the presets learn, on 3 seeds: python benchmarks/learning.py [transfer] [demo] [presets]

transfer: policies trained in covey, scored inside real VMAS.
demo: `covey train navigation` as it stands, and trained ten times longer.
presets: every built-in scenario beside a random policy.

Seconds are those of `covey.train`, with the kernels already compiled. Scores are over 1,000 episodes with
deterministic actions. A return is per agent, up to the end of the episode or 100 steps.
"""

import sys

import torch
import vmas
from common import SEEDS, Table, describe_machine, finish, timed_training

import covey
from covey.api.presets import PRESETS

EPISODES = 1000


def score_in_vmas(policy, name, **options):
    env = vmas.make_env(name, EPISODES, seed=1000, **options)
    obs, running, returns = env.reset(), torch.ones(EPISODES, dtype=torch.bool), torch.zeros(EPISODES)
    for _ in range(100):
        obs, rewards, done, _ = env.step(list(policy.act(torch.stack(obs, 1)).unbind(1)))
        returns += torch.stack(rewards).mean(0) * running
        running &= ~done
    return 1 - running.float().mean().item(), returns.mean().item()


def transfer():
    table = Table("algorithm", "seed", "seconds", "success in VMAS", "return in VMAS")
    for algo in ("ppo", "mappo"):
        for seed in SEEDS:
            policy, seconds = timed_training(
                "navigation", algo, steps=300_000, seed=seed, env_args={"shared_rew": False}
            )
            success, score = score_in_vmas(policy, "navigation", shared_rew=False)
            table.row(algo, seed, seconds, f"{success:.1%}", f"{score:.3f}", ok=success >= 0.9 and score >= 0.95)


def demo():
    table = Table("steps", "seed", "seconds", "success", "collisions per robot")
    for steps in (PRESETS["navigation"].steps, 10 * PRESETS["navigation"].steps):
        for seed in SEEDS:
            policy, seconds = timed_training("navigation", steps=steps, seed=seed)
            result = covey.evaluate(policy, episodes=EPISODES, seed=1000)
            success, collisions = result.success_rate, -result.groups["agents"].reward_terms["collision"]
            table.row(
                f"{steps:,}",
                seed,
                seconds,
                f"{success:.1%}",
                f"{collisions:.3f}",
                ok=success >= 0.9 and collisions <= 0.1,
            )


def presets():
    table = Table("scenario", "actions", "algorithm", "steps", "seconds", "return on each seed", "random")
    for name, preset in PRESETS.items():
        for continuous in (True, False):
            options = {"continuous_actions": continuous}
            runs = [timed_training(name, seed=seed, env_args=options) for seed in SEEDS]
            *trained, chance = (
                covey.evaluate(policy, name, episodes=EPISODES, seed=1000, env_args=options).return_mean
                for policy in [*(policy for policy, _ in runs), "random"]
            )
            cells = (
                preset.algo,
                f"{preset.steps:,}",
                runs[-1][1],
                ", ".join(f"{r:.4g}" for r in trained),
                f"{chance:.4g}",
            )
            table.row(name, "continuous" if continuous else "discrete", *cells, ok=min(trained) > chance)


if __name__ == "__main__":
    describe_machine("vmas")
    covey.train("navigation", steps=1000, verbose=False)  # Pays for the imports and the compiling.
    for part in sys.argv[1:] or ("transfer", "demo", "presets"):
        {"transfer": transfer, "demo": demo, "presets": presets}[part]()
    finish()
