from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.barrier import DEPTH, RADIUS, Barrier
from covey.sim import Blueprint, Controls, Disc, Scenario, World, option

BARRIER = Barrier(0.103)
SPACING = 0.1  # m
CROSS = ((SPACING, 0), (0, SPACING), (-SPACING, 0), (0, -SPACING), (0, 0))
PROGRESS_REWARD = 100.0  # per metre
COLLISION_REWARD = -10.0


@dataclass(kw_only=True)
class Passage(Scenario):
    """Five robots in a cross must file through gaps in a wall, and form the cross again beyond it.

    Observation: position, velocity, and the offsets to its goal and to each gap.
    The episode ends, as a success, when all are on their goals.
    """

    n_passages: int = option(1, "how many gaps", least=1, most=BARRIER.slots - 1)
    shared_reward: bool = option(False, "each robot gets the sum of the team's rewards")

    def build(self, world: Blueprint) -> None:
        world.add_agents("agents", len(CROSS), Disc(RADIUS), controls=Controls(scale=0.7))
        world.add_bodies("goals", len(CROSS), Disc(RADIUS), collide=False, color="each")
        BARRIER.build(world, self.n_passages)

    def reset(self, world: World) -> None:
        formation = torch.tensor(CROSS, device=world.device)[world.permutation(len(CROSS))]
        edge = 3 * RADIUS + SPACING
        low = formation.new_tensor([edge - 1, edge + DEPTH / 2])
        world["agents"].pos = formation - world.uniform(1, 2, low=low, high=1 - edge)
        world["goals"].pos = formation + world.uniform(1, 2, low=low, high=1 - edge)
        BARRIER.lay_at_random(world)

    def observe(self, world: World) -> Tensor:
        me, to_gaps = world["agents"], world.offset("agents", "gaps", all_pairs=True)
        return world.join(me.pos, me.vel, world.offset("agents", "goals"), to_gaps)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        progress = world.progress("agents", "goals")
        touched = world.touching("agents") + world.touching("agents", "blocks")
        if self.shared_reward:
            progress, touched = progress.sum(-1), touched.sum(-1)
        return {"progress": (PROGRESS_REWARD, progress), "collision": (COLLISION_REWARD, touched)}

    def terminated(self, world: World) -> Tensor:
        return world.all_within("agents", "goals", RADIUS / 2)

    success = terminated
