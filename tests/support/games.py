"""Games and team tasks whose right answers are known."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces as gym

import covey
from tests.support.envs import MultiAgentEnv


class Nim(MultiAgentEnv):
    """Two players take 1 to 3 stones in turn, from a pile of 7 or of one of the `piles`. Who takes the last one wins.

    Whoever leaves a multiple of 4 wins with the best play.
    """

    observation_space, action_space = gym.Discrete(12), gym.Discrete(3)
    possible_agents = ("player_0", "player_1")

    def __init__(self, piles=(7,)):
        self.piles, self.random = piles, np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.random = self.random if seed is None else np.random.default_rng(seed)
        self.stones, self.turn = int(self.random.choice(self.piles)), 0
        return self.show()

    def show(self):
        me = self.possible_agents[self.turn % 2]
        return {me: self.stones}, {me: {"action_mask": np.arange(3) < self.stones}}

    def step(self, actions):
        ((me, action),) = actions.items()
        assert action < self.stones, "illegal"
        self.stones, self.turn = self.stones - 1 - action, self.turn + 1
        if self.stones == 0:
            rewards = {agent: 1.0 if agent == me else -1.0 for agent in self.possible_agents}
            return {}, rewards, {"__all__": True}, {"__all__": False}, {}
        obs, infos = self.show()
        return obs, {}, {"__all__": False}, {"__all__": False}, infos


def perfect(frame):
    return (frame.obs % 4 - 1).clamp_min(0)


def takes_one(frame):
    return torch.zeros_like(frame.obs)


@dataclass(kw_only=True)
class Secret(covey.Scenario):
    """The first robot sees left or right, and the second, `apart` metres away, must push that way. Chance scores 0."""

    apart: float = 1.0
    max_steps = 2

    def build(self, world):
        world.add_agents("agents", 3, covey.Disc(), collide=False, movable=False, dynamics=covey.dynamics.Holonomic())
        world.remember("answer", (1,))

    def reset(self, world):
        world["agents"].pos = torch.tensor([[0.0, 0.0], [self.apart, 0.0], [self.apart, 0.1]])
        world.memory["answer"] = (world.uniform(1) < 0.5) * 2.0 - 1

    def observe(self, world):
        return (world.memory["answer"] * torch.tensor([1.0, 0.0, 0.0]))[..., None]

    def reward(self, world):
        return world["agents"].force[:, 1, 0].sign() * world.memory["answer"][:, 0] / 2


@dataclass(kw_only=True)
class Tug(covey.Scenario):
    """Two teams of two, for one step. The team that pushes harder to the right wins the difference."""

    max_steps = 1

    def build(self, world):
        for team in ("red", "blue"):
            world.add_agents(team, 2, covey.Disc(), collide=False)
        world.set_sides(["red"], ["blue"])

    def reset(self, world):
        world.scatter("red", "blue", within=(-1, 1))

    def observe(self, world):
        return {team: world[team].pos for team in ("red", "blue")}

    def reward(self, world):
        lead = (world["red"].force - world["blue"].force)[..., 0].mean(1)
        return {"red": lead, "blue": -lead}

    def heuristic(self, world):
        return {team: torch.full_like(world[team].pos, 0.5) for team in ("red", "blue")}
