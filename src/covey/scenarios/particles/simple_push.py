from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.particles.parts import add_goals, offsets, scatter_and_choose_goals, shade
from covey.sim import Blueprint, Disc, Scenario, World


@dataclass(kw_only=True)
class SimplePush(Scenario):
    """A robot wants to reach the goal among two landmarks, and an adversary wants to push it away.

    Observation: for the robot, its velocity, the offset to the goal and its colour, the offsets to the landmarks and
    their colours, and the offset to the adversary. For the adversary, its velocity and the offsets to the landmarks
    and the robot. All start within +/- 1 m. Only the time limit ends an episode.
    """

    def build(self, world: Blueprint) -> None:
        world.add_agents("adversaries", 1, Disc(0.05), color="red")
        world.add_agents("agents", 1, Disc(0.05), color="blue")
        world.set_sides(["adversaries"], ["agents"])
        world.add_bodies("landmarks", 2, Disc(0.05), collide=False, color="black")
        add_goals(world, 1, 0.05, "green")

    def reset(self, world: World) -> None:
        scatter_and_choose_goals(world, "adversaries", "agents")

    def observe(self, world: World) -> dict[str, Tensor]:
        to_goal, to_landmarks, to_adversary = offsets(world, "agents", "goals", "landmarks", "adversaries")
        wanted = shade(world.memory["goal"] + 1, 0.25, 0.75)
        colors = shade(torch.arange(1, 3, device=world.device), 0.1, 0.9).expand(world.num_envs, 1, 2, 3)
        return {
            "adversaries": world.join(world["adversaries"].vel, *offsets(world, "adversaries", "landmarks", "agents")),
            "agents": world.join(world["agents"].vel, to_goal, wanted, to_landmarks, colors, to_adversary),
        }

    def reward(self, world: World) -> dict[str, Tensor]:
        ours = world.distance("agents", "goals")
        return {"adversaries": ours - world.distance("adversaries", "goals"), "agents": -ours}
