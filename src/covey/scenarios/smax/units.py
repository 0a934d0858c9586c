"""The units of a battle, and how they move, shoot and push one another. Distances are in map units."""

from typing import NamedTuple

import torch
from torch import Tensor

MARINE, MARAUDER, STALKER, ZEALOT, ZERGLING, HYDRALISK = range(6)
LETTERS = "mMsZzh"
"""One for each type of unit."""
MOVES = ((0.0, 1.0), (1.0, 0.0), (0.0, -1.0), (-1.0, 0.0), (0.0, 0.0))  # north, east, south, west, stop
STOP, FIRST_ATTACK = 4, 5


class UnitTraits(NamedTuple):
    """What each unit's type gives it, ``[env, unit]``."""

    speed: Tensor  # per second
    damage: Tensor  # health per shot
    reach: Tensor
    sight: Tensor
    radius: Tensor
    full_health: Tensor
    reload: Tensor  # s


def length(vectors: Tensor) -> Tensor:
    """Over a last axis of 2."""
    x, y = vectors.unbind(-1)
    return (x * x + y * y).sqrt()


def heading(actions: Tensor) -> Tensor:
    """``[env, unit, 2]``: the direction in which each action moves its unit. An attacker stands still."""
    return torch.tensor(MOVES, device=actions.device)[actions.clamp_max(STOP)]


def pushed_apart(pos: Tensor, radius: Tensor, alive: Tensor) -> Tensor:
    """``[env, unit, 2]``: every living unit gives way by half of its overlap with each other one."""
    radius = radius.where(alive, -1e6)  # The dead then overlap nothing.
    away = pos[:, :, None] - pos[:, None]  # [env, unit, other, 2]
    overlap = ((radius[:, :, None] + radius[:, None]) / (length(away) + 1e-6) - 1).relu()  # a share of the distance
    return pos + (away * overlap[..., None]).sum(2) / 2
