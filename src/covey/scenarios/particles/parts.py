"""What the multi-particle tasks share."""

from typing import Any

import torch
from torch import Tensor

from covey.sim import Blueprint, Controls, Disc, World

HUNTER: dict[str, Any] = {"controls": Controls(scale=3), "max_speed": 1.0}
PREY: dict[str, Any] = {"controls": Controls(scale=4), "max_speed": 1.3}


def offsets(world: World, me: str, *teams: str) -> list[Tensor]:
    """``[env, agent, other, 2]`` m for each team: from each agent of `me` to its other bodies."""
    return [world.offset(me, team, all_pairs=True) for team in teams]


def of_others(world: World, me: str, team: str, values: Tensor) -> Tensor:
    """`values` ``[env, body, n]`` of a team, laid out as by `offsets`: ``[env, agent, other, n]``."""
    agents, others = (torch.arange(n, device=world.device) for n in (len(world[me]), len(world[team]) - (me == team)))
    return values[:, others + ((others >= agents[:, None]) & (me == team))]


def add_goals(world: Blueprint, count: int, radius: float, color: str = "each") -> None:
    """Markers that ring the landmarks that matter. Only those who are told can know which they are."""
    world.add_bodies("goals", count, Disc(1.6 * radius), collide=False, color=color)
    world.remember("goal", count, dtype=torch.long)


def scatter_and_choose_goals(world: World, *teams: str) -> None:
    """Start an episode: those teams and the landmarks lie anywhere, and each goal is one of the landmarks."""
    world.scatter(*teams, "landmarks", within=(-1, 1))
    world.memory["goal"] = world.integers(len(world["goals"]), below=len(world["landmarks"]))
    world["goals"].pos = world["landmarks"].pos.take_along_dim(world.memory["goal"][..., None], 1)


def shade(channel: Tensor, dim: float, bright: float) -> Tensor:
    """``[..., 3]``: a colour that is `bright` in that `channel` of red, green and blue, and `dim` in the others."""
    return dim + (bright - dim) * torch.nn.functional.one_hot(channel, 3)
