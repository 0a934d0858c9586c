"""mpe2's partial observability: an agent sees only what is near it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from covey.scenarios.mpe.task import MOST, MpeTask, length, offsets, positions
from covey.sim import World, option


class Slots(NamedTuple):
    """Which disc each agent has in each slot of its observation."""

    number: int
    order: Tensor | None = None
    """``[env, agent, slot]``: the discs, nearest first. None if each disc has its own slot."""
    seen: Tensor | None = None
    """Bool ``[env, agent, slot]``; None if all are."""

    def fill(self, values: Tensor) -> Tensor:
        """``[env, agent, slot, feature]``, from ``[env, agent or 1, disc, feature]``. An empty slot has zeros."""
        if self.order is not None:
            index = self.order[..., None].expand(-1, -1, -1, values.shape[-1])
            values = values.expand(-1, index.shape[1], -1, -1).gather(2, index)
        if self.seen is not None:
            values = torch.where(self.seen[..., None], values, 0.0)
        spare = self.number - values.shape[2]
        return functional.pad(values, (0, 0, 0, spare)) if spare else values


@dataclass(kw_only=True)
class MpeSightTask(MpeTask):
    """A task with options that limit what agents see."""

    num_agent_neighbors: int | None = option(None, "see only this many nearest agents", least=1, most=MOST)
    num_landmark_neighbors: int | None = option(None, "see only this many nearest landmarks", least=1, most=MOST)
    radius: float | None = option(None, "m: see only what is this near", above=0)
    knn_mode: Literal["compact", "masked"] = option(
        "compact", "list what is seen nearest first; or keep each disc's own slot, with zeros if it is not seen"
    )

    def sorts(self, limit: int | None) -> bool:
        """Whether slots are filled nearest first, where at most `limit` discs are seen."""
        return self.knn_mode == "compact" and (limit is not None or self.radius is not None)

    def slots(self, towards: Tensor, limit: int | None, visible: Tensor | None = None) -> Slots:
        """For discs at the offsets `towards` (m, ``[env, agent, disc, 2]``), of which only the `visible` count."""
        number = towards.shape[2]
        if number == 0 or (limit is None and self.radius is None):
            return Slots((limit or 0) if self.sorts(limit) else number, seen=visible if number else None)
        distance = length(towards) if visible is None else length(towards).where(visible, torch.inf)
        if self.radius is not None:
            distance = distance.where(distance <= self.radius, torch.inf)
        nearest, order = distance.sort(dim=-1, stable=True)
        if self.sorts(limit):
            return Slots(limit or number, order[..., :limit], nearest[..., :limit] < torch.inf)
        return Slots(number, seen=(order.argsort(dim=-1, stable=True) < (limit or number)) & (distance < torch.inf))

    def see_landmarks(self, world: World) -> tuple[Tensor, Slots]:
        """The offsets (m, ``[env, agent, slot, 2]``) of the landmarks that each agent sees, and their slots."""
        pos = positions(world, self.agents())
        towards = offsets(pos, positions(world, self.landmarks()) if self.landmarks() else pos[:, :0])
        slots = self.slots(towards, self.num_landmark_neighbors)
        return slots.fill(towards), slots

    def see_agents(self, world: World, visible: Tensor | None = None) -> tuple[Tensor, Slots]:
        """Likewise for the other agents. `visible` is bool ``[env, agent, other]``."""
        pos = positions(world, self.agents())
        towards = of_others(pos) - pos[:, :, None]
        slots = self.slots(towards, self.num_agent_neighbors, visible)
        return slots.fill(towards), slots


def of_others(values: Tensor) -> Tensor:
    """``[env, agent, other, ...]``, from ``[env, agent, ...]``: each agent skips itself."""
    agents = torch.arange(values.shape[1], device=values.device)
    return values[:, agents[:-1] + (agents[:-1] >= agents[:, None])]
