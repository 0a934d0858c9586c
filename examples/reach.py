"""A scenario of your own. Train it with: covey train examples/reach.py:Reach"""

from dataclasses import dataclass

import torch

import covey
from covey import Disc, Lidar


@dataclass
class Reach(covey.Scenario):
    """Each robot drives to its own goal."""

    n_agents: int = 4

    def build(self, world):
        world.add_agents("agents", self.n_agents, Disc(0.1), sensors={"lidar": Lidar(rays=12, range=0.35)})
        world.add_bodies("goals", self.n_agents, Disc(0.05), collide=False)

    def reset(self, world):
        world.scatter("agents", "goals", within=(-1, 1), gap=0.25)

    def observe(self, world):
        me = world["agents"]
        return torch.cat([me.pos, me.vel, me.pos - world["goals"].pos, me.sense("lidar")], -1)

    def reward(self, world):
        return {"distance": -world.distance("agents", "goals"), "bump": -world.touching("agents")}

    def success(self, world):
        return world.all_within("agents", "goals", 0.1)
