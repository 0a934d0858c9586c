"""Stable-Baselines3 on `navigation`: python examples/with_sb3.py [--shield]

Each robot of each env is one of its envs, so they share a policy. With --shield, moves that would collide are masked,
and sb3-contrib's MaskablePPO trains. The env raises on an illegal move.
"""

import sys

from sb3_contrib import MaskablePPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecMonitor

import covey


def main(shield=False, steps=200_000):
    options = {"continuous_actions": False, "shield": True} if shield else {}
    env = VecMonitor(covey.to_sb3("navigation", num_envs=64, shared_rew=False, **options))
    settings = {"n_steps": 16, "batch_size": 1024, "n_epochs": 3, "learning_rate": 3e-3, "gamma": 0.95}
    model = (MaskablePPO if shield else PPO)("MlpPolicy", env, seed=0, **settings)
    evaluate = evaluate_masked if shield else evaluate_policy
    before, _ = evaluate(model, env, env.num_envs)
    after, _ = evaluate(model.learn(steps), env, env.num_envs)
    return before, after


if __name__ == "__main__":
    print("Return per robot: {:.2f} before, {:.2f} after".format(*main("--shield" in sys.argv)))
