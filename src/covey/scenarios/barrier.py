"""The wall with gaps that divides each of the passage tasks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.sim import Blueprint, Box, World

RADIUS = 0.03333  # m, of a robot
DEPTH = 0.2  # m, of the barrier


@dataclass(frozen=True)
class Barrier:
    """A row of slots along y = 0. Each holds one of the "blocks", or one of the "gaps", which only mark a place."""

    pitch: float
    """m: the width of a slot."""

    @property
    def slots(self) -> int:
        return int((2 + 2 * RADIUS) // self.pitch)

    def build(self, world: Blueprint, gaps: int) -> None:
        world.configure(x_bounds=(-1, 1), y_bounds=(-1, 1))
        world.add_bodies("blocks", self.slots - gaps, Box(self.pitch, DEPTH))
        world.add_bodies("gaps", gaps, Box(self.pitch, DEPTH), collide=False, color="hidden")

    def lay(self, world: World, open_slots: Tensor) -> None:
        """`open_slots` is ``[env or 1, gap]``."""
        is_open = (open_slots[..., None] == torch.arange(self.slots, device=world.device)).any(1)
        closed = is_open.byte().argsort(dim=-1, stable=True)[:, : len(world["blocks"])]
        for team, slots in (("gaps", open_slots), ("blocks", closed)):
            world[team].pos[..., 0] = self.pitch * (slots + 0.5) - 1 - RADIUS

    def lay_at_random(self, world: World) -> None:
        self.lay(world, world.permutation(self.slots)[:, : len(world["gaps"])])


def place(world: World, reach: Tensor, radius: float, *, beyond: bool) -> Tensor:
    """``[env, 1, 2]``: a random centre, before or beyond the barrier, for bodies of `radius` at +/- `reach` from it."""
    low = torch.tensor([radius - 1, 2 * radius + DEPTH / 2], device=world.device) + reach.abs()
    centre = world.uniform(1, 2, low=low, high=1 - radius - reach.abs())
    return centre if beyond else -centre
