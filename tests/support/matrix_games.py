"""Games of one step, in which all agents see the same constant."""

import statistics

import torch
from gymnasium.spaces import Discrete

import covey

EXPLORING = {"final_epsilon": 1.0, "hidden": (16,), "normalize_obs": False, "lr": 0.01}
EXPLORING |= {"warmup_steps": 200, "minibatch_size": 32, "updates_per_step": 4}
"""For Q-learning. Every joint action stays as likely as any other, so only the mixer decides what is learned."""


class OneStep(covey.Scenario):
    agents = 2

    def build(self, world):
        world.add_agents("agents", self.agents, action_space=Discrete(3))
        world.remember("chosen", self.agents, dtype=torch.int64)

    def reset(self, world):
        pass

    def advance(self, world, actions):
        world.memory["chosen"] = actions

    def observe(self, world):
        return torch.ones(world.num_envs, self.agents, 1, device=world.device)

    def terminated(self, world):
        return world.steps >= 1


class Penalty(OneStep):
    """Of Son et al. (2019): 8 if both pick 0, -12 if only one does, and otherwise 0."""

    def reward(self, world):
        zeros = (world.memory["chosen"] == 0).sum(1)
        return 8.0 * (zeros == 2) - 12.0 * (zeros == 1)


LEAST_MONOTONIC_LOSS = 0.5 * 8 * 6**2 / 9
"""In `Penalty`, the best monotonic fit has the 8 right, and -6 for the eight others."""


def with_final_loss(algo, **keywords):
    """A policy for `Penalty`, and its mean loss over the last quarter of the run."""
    rows = []
    policy = covey.train(Penalty, algo, callbacks=[lambda row, _: rows.append(row)], **keywords)
    return policy, statistics.mean(row["agents/q_loss"] for row in rows[-len(rows) // 4 :])


class Distinct(OneStep):
    """1 if three agents all pick different numbers. With shared weights and choices apart, the best chance is 2 / 9."""

    agents = 3

    def reward(self, world):
        a, b, c = world.memory["chosen"].unbind(1)
        return ((a != b) & (b != c) & (a != c)).float()
