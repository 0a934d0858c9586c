"""Tasks in which each agent takes one place of a formation, by the assignment of least total distance."""

import functools
import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from covey.scenarios.mpe.task import Discs, MpeTeamTask, length, offsets
from covey.sim import Canvas, World, option

ARRIVED = 0.05  # m from an agent to its place
FARTHEST = 2.0  # m: a greater distance costs no more
CIRCLE_RADIUS = 0.5  # m
LINE_LENGTH = 1.25  # m
TURNS = 72  # directions in which a line may point, from the one that was drawn


@dataclass(kw_only=True)
class MpePlacesTask(MpeTeamTask):
    """A subclass defines `places`."""

    N: int = option(4, "how many agents", least=1, most=12)
    terminate_on_success: bool = option(False, "end when each agent is within 0.05 m of its place")

    def places(self, world: World) -> Tensor:
        """m, ``[env, place, 2]``."""
        raise NotImplementedError

    def gaps(self, world: World) -> Tensor:
        """m, ``[env, agent]``: from each agent to its place."""
        return assigned_costs(length(offsets(world["agents"].pos, self.places(world))))

    def observe(self, world: World) -> dict[str, Tensor]:
        me = world["agents"]
        return self.by_group(world, me.vel, me.pos, offsets(me.pos, world["landmarks"].pos))

    def reward(self, world: World) -> Tensor:
        return -self.gaps(world).clamp_max(FARTHEST).mean(1, keepdim=True).expand(-1, self.N)

    def terminated(self, world: World) -> Tensor | None:
        return (self.gaps(world) < ARRIVED).all(1) if self.terminate_on_success else None

    def draw(self, world: World, canvas: Canvas) -> None:
        canvas.disc(self.places(world)[0], ARRIVED, "green", fill=False)


@dataclass(kw_only=True)
class MpeFormation(MpePlacesTask):
    """Agents space themselves evenly on a circle around a landmark.

    Observation: velocity, position, and the offset to the landmark. All lose the mean distance to their places.
    """

    def agents(self) -> dict[str, Discs]:
        return {"agents": Discs(self.N, color="blue", solid=True)}

    def landmarks(self) -> dict[str, Discs]:
        return {"landmarks": Discs(1, 0.03, start=0.5)}

    def places(self, world: World) -> Tensor:
        centre = world["landmarks"].pos
        x, y = (world["agents"].pos - centre).unbind(-1)
        bearings = torch.atan2(y, x)  # rad
        first = bearings.where(bearings >= 0, bearings + math.tau).amin(1, keepdim=True)
        return centre + CIRCLE_RADIUS * _directions(first, self.N)


@dataclass(kw_only=True)
class MpeLine(MpePlacesTask):
    """Agents space themselves evenly on the line between two landmarks.

    Observation: velocity, position, and the offsets to the landmarks. All lose the mean distance to their places.
    """

    def agents(self) -> dict[str, Discs]:
        return {"agents": Discs(self.N, 0.03, "blue", solid=True)}

    def landmarks(self) -> dict[str, Discs]:
        return {"landmarks": Discs(2, 0.02, start=0.25)}

    def reset(self, world: World) -> None:
        """The line turns anticlockwise from a random direction, until its far end is within the square."""
        super().reset(world)
        start = world["landmarks"].pos[:, :1]
        ends = start + LINE_LENGTH * _directions(world.uniform(1, high=math.tau), TURNS)
        turn = torch.arange(TURNS, device=world.device).where((ends.abs() < 1).all(-1), TURNS - 1).amin(1)
        world["landmarks"].pos = torch.cat([start, ends.take_along_dim(turn[:, None, None], 1)], 1)

    def places(self, world: World) -> Tensor:
        start, end = world["landmarks"].pos[:, :1], world["landmarks"].pos[:, 1:]
        return start + (end - start) * torch.linspace(0, 1, self.N, device=world.device)[:, None]


def assigned_costs(costs: Tensor) -> Tensor:
    """``[env, agent]``: each one's cost in the assignment with the least sum, for `costs` ``[env, agent, place]``.

    It finds the best way to put the first k agents in each set of k places, from the best ways for k - 1.
    """
    totals, chosen = costs[:, 0], costs[:, 0, :, None]  # [env, set] and [env, set, agent so far]
    for agent in range(1, costs.shape[1]):
        sets, rest = torch.tensor(_sets_of_places(costs.shape[1], agent + 1), device=costs.device)
        own = costs[:, agent][:, sets]  # [env, set, the place that this agent takes]
        totals, best = (totals[:, rest] + own).min(-1)
        before = rest.expand_as(own).gather(2, best[..., None])
        chosen = torch.cat([chosen.gather(1, before.expand(-1, -1, agent)), own.gather(2, best[..., None])], 2)
    return chosen[:, 0]


@functools.cache
def _sets_of_places(count: int, size: int) -> np.ndarray:
    """``[2, set, member]``: each member's place, and the number of the smaller set that is left without it."""
    smaller = {each: number for number, each in enumerate(itertools.combinations(range(count), size - 1))}
    sets = list(itertools.combinations(range(count), size))
    return np.array([sets, [[smaller[each[:i] + each[i + 1 :]] for i in range(size)] for each in sets]], np.int64)


def _directions(first: Tensor, count: int) -> Tensor:
    """``[env, count, 2]``: unit vectors, evenly spaced anticlockwise from the angle `first` (rad, ``[env, 1]``)."""
    angles = first + math.tau / count * torch.arange(count, device=first.device)
    return torch.stack([angles.cos(), angles.sin()], -1)
