from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.barrier import DEPTH, RADIUS, Barrier
from covey.scenarios.parts import steer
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

    def heuristic(self, world: World) -> Tensor:
        """Each goes through the first gap to its goal. Until it is through, it keeps clear of those ahead of it."""
        me, mouth = world["agents"], DEPTH / 2 + 1.5 * RADIUS  # m from the barrier's middle
        across, y = world["gaps"].pos[:, :1, 0] - me.pos[..., 0], me.pos[..., 1]
        is_lined_up, is_through = (across.abs() < RADIUS / 2) | (y > RADIUS - mouth), y > mouth - RADIUS / 2
        to_gap = torch.stack([across, torch.where(is_lined_up, SPACING, -mouth - y)], -1)
        offset = world.offset("agents", "goals").where(is_through[..., None], to_gap)
        offset = offset * (SPACING / offset.norm(dim=-1, keepdim=True)).clamp_max(1)

        left = across.abs() + (mouth - y).clamp_min(0)  # m to the far end of the gap
        left = left.where(~is_through, 0.0)
        room = 1.35 * SPACING * (left[:, :, None] > left[:, None])  # m, [env, agent, other]
        room = room.where(~is_through[..., None], 0.95 * SPACING)
        to_others = me.pos[:, None] - me.pos[:, :, None]
        apart = to_others.norm(dim=-1).clamp_min(1e-6)
        away = (to_others * ((apart - room).clamp_max(0) / apart)[..., None]).sum(2)
        return steer(me, offset + 3 * away)
