import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.scenarios.parts import steer
from covey.sim import Blueprint, Disc, Scenario, World, option

AGENT_RADIUS = 0.05  # m
GOAL_RADIUS = 0.03  # m
SPAWN_CLEARANCE = 0.01  # m


@dataclass(kw_only=True)
class Dropout(Scenario):
    """One robot must reach a goal. All pay for everyone's effort, so the others should stay put.

    Observation: position, velocity, the offset to the goal, and whether it has been reached, which ends the episode
    as a success. All start within +/- 1 m.
    """

    n_agents: int = option(4, "how many robots", least=1)
    energy_coeff: float = option(0.02, "reward lost per step for one robot's greatest force")
    start_same_point: bool = option(False, "all start at the origin")

    def build(self, world: Blueprint) -> None:
        world.add_agents("agents", self.n_agents, Disc(AGENT_RADIUS), collide=False)
        world.add_bodies("goal", 1, Disc(GOAL_RADIUS), collide=False)

    def reset(self, world: World) -> None:
        if self.start_same_point:
            world.scatter("goal", within=(-1, 1), gap=GOAL_RADIUS + SPAWN_CLEARANCE, avoid="agents")
        else:
            world.scatter("agents", "goal", within=(-1, 1), gap=AGENT_RADIUS + GOAL_RADIUS + SPAWN_CLEARANCE)

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        return world.join(me.pos, me.vel, world.offset("agents", "goal"), self.terminated(world)[:, None].float())

    def reward(self, world: World) -> dict[str, Any]:
        effort = world["agents"].force.norm(dim=-1).sum(-1)
        return {"arrival": self.terminated(world), "energy": (-self.energy_coeff / math.sqrt(2), effort)}

    def terminated(self, world: World) -> Tensor:
        return world.touching("goal", "agents")[:, 0] > 0

    success = terminated

    def heuristic(self, world: World) -> Tensor:
        """The nearest robot goes. No robot can see which that is."""
        offset = world.offset("agents", "goal")
        goes = offset.norm(dim=-1).argmin(-1, keepdim=True) == torch.arange(self.n_agents, device=world.device)
        return steer(world["agents"], offset).where(goes[..., None], 0.0)
