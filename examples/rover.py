"""A differential-drive robot that drives to a goal. `rover_loop.py` runs the policy that it learns."""

import math
from dataclasses import dataclass

import torch

import covey


@dataclass
class Rover(covey.Scenario):
    """Observation: the goal, in metres ahead and to the left. Action: speed (m/s) and turn rate (rad/s)."""

    def build(self, world):
        wheels, limits = covey.dynamics.DiffDrive(), covey.Controls(range=(0.5, 2.0))
        world.add_agents("agents", 1, covey.Disc(0.1), dynamics=wheels, controls=limits)
        world.add_bodies("goal", 1, covey.Disc(0.05), collide=False)

    def reset(self, world):
        world.scatter("agents", "goal", within=(-1, 1), gap=0.3)
        world["agents"].angle = world.uniform(1, low=-math.pi, high=math.pi)

    def observe(self, world):
        offset, heading = world["goal"].pos - world["agents"].pos, world["agents"].angle
        x, y, cos, sin = *offset.unbind(-1), heading.cos(), heading.sin()
        return torch.stack([cos * x + sin * y, cos * y - sin * x], -1)

    def reward(self, world):
        return -world.distance("agents", "goal")

    def success(self, world):
        return world.all_within("agents", "goal", 0.1)
