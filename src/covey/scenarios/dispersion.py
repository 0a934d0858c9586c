from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.scenarios.parts import steer
from covey.sim import Blueprint, Disc, Scenario, World, option

AGENT_RADIUS = 0.035  # m
IDLE_REWARD = -0.01


@dataclass(kw_only=True)
class Dispersion(Scenario):
    """Robots start on one spot, and must split up to eat all the food.

    Observation: position and velocity; then for each piece of food, the offset to it and whether it is eaten.
    A piece is worth 1, split between those who reach it together. The episode ends, as a success, when none is left.
    """

    n_agents: int = option(4, "how many robots", least=1)
    n_food: int | None = option(None, "how many pieces; by default one for each robot", least=1)
    food_radius: float = option(0.05, "m", above=0)
    pos_range: float = option(1.0, "m: the world reaches +/- this", above=0)
    share_reward: bool = option(False, "every robot gets 1 for each piece")
    penalise_by_time: bool = option(False, "a step with no reward costs 0.01")

    def build(self, world: Blueprint) -> None:
        area = -self.pos_range, self.pos_range
        world.configure(x_bounds=area, y_bounds=area)
        world.add_agents("agents", self.n_agents, Disc(AGENT_RADIUS), collide=False)
        world.add_bodies("food", self.n_food or self.n_agents, Disc(self.food_radius), collide=False)
        world.remember("eaten", self.n_agents)  # in the latest step

    def reset(self, world: World) -> None:
        world.scatter("food", within=(-self.pos_range, self.pos_range))

    def after_step(self, world: World) -> None:
        food = world["food"]
        eating = (world.clearance("agents", "food", all_pairs=True) < 0) & food.active[:, None]  # [env, agent, food]
        shares = eating / eating.sum(1, keepdim=True).clamp_min(1)
        world.memory["eaten"] = eating.any(1, keepdim=True).sum(-1) if self.share_reward else shares.sum(-1)
        food.active = food.active & ~eating.any(1)

    def observe(self, world: World) -> Tensor:
        me, offsets = world["agents"], world.offset("agents", "food", all_pairs=True)
        gone = ~world["food"].active[:, None, :, None].expand(-1, self.n_agents, -1, -1)
        return world.join(me.pos, me.vel, torch.cat([offsets, gone], -1))

    def reward(self, world: World) -> dict[str, Any]:
        eaten = world.memory["eaten"]
        return {"food": eaten} | ({"time": (IDLE_REWARD, eaten == 0)} if self.penalise_by_time else {})

    def terminated(self, world: World) -> Tensor:
        return ~world["food"].active.any(-1)

    success = terminated

    def heuristic(self, world: World) -> Tensor:
        """The pieces are dealt out to the robots in order. Each goes to the nearest of its own that is left."""
        offsets, food = world.offset("agents", "food", all_pairs=True), world["food"]
        robots, pieces = (torch.arange(count, device=world.device) for count in offsets.shape[1:3])
        own = (pieces % self.n_agents == robots[:, None]) & food.active[:, None]  # [env, agent, food]
        nearest = offsets.norm(dim=-1).where(own, torch.inf).argmin(-1)
        offset = offsets.take_along_dim(nearest[..., None, None], 2)[:, :, 0]
        return steer(world["agents"], offset * own.any(-1, keepdim=True))
