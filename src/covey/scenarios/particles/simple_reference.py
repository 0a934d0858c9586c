from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.particles.parts import add_goals, offsets, scatter_and_choose_goals, shade
from covey.scenarios.parts import steer
from covey.sim import Blueprint, Disc, Radio, Scenario, World, option


@dataclass(kw_only=True)
class SimpleReference(Scenario):
    """Each of two robots knows only the other's goal, and must tell it.

    An action is a force and a message of 10 channels. Observation: velocity, the offsets to three landmarks, the
    colour of the other's goal, and the other's message. All start within +/- 1 m. Only the time limit ends an episode.
    """

    mute: bool = option(False, "no message arrives: a control, to show what talking is worth")

    def build(self, world: Blueprint) -> None:
        world.add_agents("agents", 2, Disc(0.05), collide=False, radio=Radio(10, loss=float(self.mute)))
        world.add_bodies("landmarks", 3, Disc(0.05), collide=False, color="black")
        add_goals(world, 2, 0.05)

    def reset(self, world: World) -> None:
        scatter_and_choose_goals(world, "agents")

    def observe(self, world: World) -> Tensor:
        theirs = shade(world.memory["goal"].flip(1), 0.25, 0.75)
        return world.join(world["agents"].vel, *offsets(world, "agents", "landmarks"), theirs, world.hear("agents"))

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        return {"distance": (-1, world.distance("agents", "goals").sum(-1))}

    def heuristic(self, world: World) -> Tensor:
        """Say the landmark's number, and go where told."""
        told = world.hear("agents")[:, :, 0, :3, None] * world.offset("agents", "landmarks", all_pairs=True)
        word = torch.nn.functional.one_hot(world.memory["goal"].flip(1), 10)
        return torch.cat([steer(world["agents"], told.sum(2)), word], -1)
