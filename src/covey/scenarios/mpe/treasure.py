"""The treasure collection task of Iqbal and Sha (2019)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.mpe.sight import MpeSightTask, of_others
from covey.scenarios.mpe.task import (
    MOST,
    Discs,
    MpeTeamTask,
    distances,
    length,
    offsets,
    one_hot,
    positions,
    velocities,
)
from covey.sim import Blueprint, Canvas, World, option

NOTHING = -1  # what an empty collector holds
REACH = 0.95  # m: treasures appear within +/- this
EVENT = 5.0  # the reward for a treasure that is taken or delivered, and the cost of a collision
SHAPING = 0.1  # per m


@dataclass(kw_only=True)
class MpeTreasure(MpeSightTask, MpeTeamTask):
    """Collectors take treasures to the deposits of their colours, which move too.

    Observation: position, velocity, and what a collector holds; each other agent's offset, velocity, colour as a
    deposit and load; and each treasure's offset and colour. All gain 5 for each treasure that is taken or delivered.
    """

    num_collectors: int = option(6, "how many collectors", least=1, most=MOST)
    num_deposits: int = option(2, "how many deposits, and colours of treasure", least=1, most=6)
    num_treasures: int = option(6, "how many treasures", least=1, most=MOST)

    def agents(self) -> dict[str, Discs]:
        return {
            "collector": Discs(self.num_collectors, thrust=1.5, top_speed=1.0),
            "deposit": Discs(self.num_deposits, 0.075, "each", thrust=1.5, top_speed=1.0, mass=2.25),
        }

    def landmarks(self) -> dict[str, Discs]:
        return {"treasures": Discs(self.num_treasures, 0.025, "hidden", start=REACH)}

    def build(self, world: Blueprint) -> None:
        super().build(world)
        world.remember("color", self.num_treasures, dtype=torch.long)
        world.remember("taken", self.num_treasures, dtype=torch.bool)  # in the latest step
        world.remember("held", self.num_collectors, dtype=torch.long, initial=NOTHING)
        world.remember("events")

    def reset(self, world: World) -> None:
        super().reset(world)
        world.memory["color"] = world.integers(self.num_treasures, below=self.num_deposits)

    def new_treasures(self, world: World) -> tuple[Tensor, Tensor]:
        """The position (m, ``[env, treasure, 2]``) and colour that each would have if it came back now."""
        count = self.num_treasures
        return world.uniform(count, 2, low=-REACH, high=REACH), world.integers(count, below=self.num_deposits)

    def advance(self, world: World, actions: dict[str, Tensor]) -> None:
        super().advance(world, actions)
        memory, treasures = world.memory, world["treasures"]
        held, away, taken = memory["held"], memory["taken"], []
        within_reach = self.touching(world, "treasures", "collector") & ~away[..., None]
        for treasure in range(self.num_treasures):  # Each goes to the first empty collector that touches it.
            able = within_reach[:, treasure] & (held == NOTHING)
            held = torch.where(able & (able.cumsum(1) == 1), memory["color"][:, treasure, None], held)
            taken.append(able.any(1))
        pos, color = self.new_treasures(world)
        treasures.pos = torch.where(away[..., None], pos, treasures.pos)
        memory["color"] = torch.where(away, color, memory["color"])
        memory["taken"] = torch.stack(taken, 1)
        delivers = (self.touching(world, "collector", "deposit") & (one_hot(held, self.num_deposits) > 0)).any(2)
        memory["held"] = held.masked_fill(delivers, NOTHING)
        memory["events"] = memory["taken"].float().sum(1) + delivers.float().sum(1)

    def observe(self, world: World) -> dict[str, Tensor]:
        memory, colors, compact = world.memory, self.num_deposits, self.knn_mode == "compact"
        pos, vel = positions(world, self.agents()), velocities(world, self.agents())
        load = one_hot(memory["held"], colors)
        deposits = torch.eye(colors, 2 * colors, device=world.device).expand(world.num_envs, -1, -1)
        roles = torch.cat([torch.cat([torch.zeros_like(load), load], 2), deposits], 1)
        towards = of_others(pos) - pos[:, :, None]
        slots = self.slots(towards, self.num_agent_neighbors or (towards.shape[2] if compact else None))
        others = slots.fill(torch.cat([towards, of_others(vel), of_others(roles)], 3))
        towards, there = offsets(pos, world["treasures"].pos), ~memory["taken"][:, None]
        slots = self.slots(towards, self.num_landmark_neighbors or (towards.shape[2] if compact else None), there)
        shown = one_hot(memory["color"], colors)[:, None].expand(-1, pos.shape[1], -1, -1)
        own = self.by_group(world, pos, vel)
        seen = self.by_group(world, others, slots.fill(torch.cat([towards, shown], 3)))
        return {
            "collector": world.join(own["collector"], load, seen["collector"]),
            "deposit": world.join(own["deposit"], seen["deposit"]),
        }

    def reward(self, world: World) -> dict[str, Tensor]:
        memory = world.memory
        bound = one_hot(memory["held"], self.num_deposits) > 0  # [env, collector, deposit]
        to_deposit = distances(world, "collector", "deposit").where(bound, torch.inf)
        to_treasure = distances(world, "collector", "treasures").where(~memory["taken"][:, None], torch.inf).amin(2)
        to_treasure = to_treasure.where(~memory["taken"].all(1, keepdim=True), 0.0)
        to_middle = length(world["collector"].pos.mean(1, keepdim=True) - world["deposit"].pos)
        collisions = self.touching(world, "collector", "collector").float().sum(2) - 1
        shared = EVENT * memory["events"][:, None]
        return {
            "collector": shared - EVENT * collisions - SHAPING * to_deposit.amin(2).where(bound.any(2), to_treasure),
            "deposit": shared - SHAPING * to_deposit.amin(1).where(bound.any(1), to_middle),
        }

    def draw(self, world: World, canvas: Canvas) -> None:
        color, taken, held = (world.memory[name][0] for name in ("color", "taken", "held"))
        canvas.disc(world["treasures"].pos[0], 0.025, color, opacity=(~taken).float())
        canvas.disc(world["collector"].pos[0], 0.075, held.clamp_min(0), opacity=(held != NOTHING).float())
