"""Masked PPO with a CNN of our own, on the mining task of the real microRTS.

The task is from Huang and Ontañón, "A Closer Look at Invalid Action Masking in Policy Gradient Algorithms"
(arXiv 2006.14171). A return of 40 means that every resource was harvested and brought home. It needs Java, and:

    pip install --no-deps gym-microrts==0.1.3 gym==0.17.3 jpype1 dacite
    python examples/microrts.py --size 10x10 [--no-mask]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import nn

import covey


def make_env(size="4x4"):
    np.int = int  # gym-microrts was written for an older numpy.
    import gym
    import gym_microrts

    name = f"MicrortsMining{size}F9-v0"
    gym.spec(name)._kwargs["config"].microrts_path = str(Path(gym_microrts.__file__).parents[1] / "microrts")
    env = gym.make(name)  # An old gym env, with its mask in an attribute: covey takes it as it is.
    env.close = lambda: None  # Its own would stop Java for every env, and Java cannot start twice.
    return env


class BoardEncoder(nn.Module):
    """From a board of 27 planes, ``[batch, height, width, 27]``, to ``[batch, feature]``."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(27, 16, 2), nn.ReLU(), nn.Conv2d(16, 8, 1), nn.ReLU(), nn.Flatten())

    def forward(self, board):
        return self.layers(board.float().permute(0, 3, 1, 2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", choices=["4x4", "10x10"], default="4x4")
    parser.add_argument("--no-mask", action="store_true")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # Java needs a core too.

    policy = covey.train(
        make_env,
        covey.PPO(
            lr=2e-3, gamma=0.99, rollout_steps=128, epochs=4, entropy_coef=0.01, hidden=(128,), normalize_obs=False
        ),
        steps=500_000,
        num_envs=8,
        seed=arguments.seed,
        env_args={"size": arguments.size},
        encoder=BoardEncoder,
        use_masks=not arguments.no_mask,
        eval_every=10_000,
        eval_episodes=1,  # The game is deterministic, and so is the policy when it is evaluated.
        target_return=40,
        out=arguments.out,
    )
    for use_masks in (True, False):
        result = covey.evaluate(
            policy, make_env, deterministic=True, episodes=1, env_args={"size": arguments.size}, use_masks=use_masks
        )
        print(f"Return {'with' if use_masks else 'without'} masks: {result.return_mean:g}")
