"""What several of the built-in scenarios share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.sim import Bodies, Canvas, Scenario, World, dynamics

NEAR_MISS = 0.005  # m: a gap this small counts as a collision
_AT_REST = 1e-3  # m/s


class Shaped(Scenario):
    """A scenario that rewards the fall in some costs over each step. `build` must remember "costs" in their shape."""

    def costs(self, world: World) -> Tensor:
        """``[env, cost]``"""
        raise NotImplementedError

    def before_step(self, world: World) -> None:
        world.memory["costs"] = self.costs(world)

    def gains(self, world: World) -> Tensor:
        return world.memory["costs"] - self.costs(world)


@dataclass(frozen=True, kw_only=True)
class Cruise(dynamics.VelocityController):
    """A velocity controller that limits what it is asked for, and forgets its past when told to stop."""

    top_speed: float = 1e6  # m/s
    deadband: float = 0.0  # m/s: less than this means stop

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        square = inputs.square() @ inputs.new_ones(2, 2)  # Of the speed, on both axes: broadcasting would be slower.
        wanted = inputs * (square / self.top_speed**2).clamp_min(1).rsqrt() * (square >= self.deadband**2)
        moving = (square >= max(self.deadband, _AT_REST) ** 2).float()
        for name in self.memory:
            me.memory[name] = me.memory[name] * moving
        return super().command(me, wanted, dt)


def direction(angle: Tensor) -> Tensor:
    """Unit vectors, ``[..., 2]``."""
    return torch.stack([angle.cos(), angle.sin()], -1)


def line_angle(a: Tensor, b: Tensor | float) -> Tensor:
    """rad, from 0 to pi / 2: between two lines whose ends are alike."""
    return ((a - b + math.pi / 2) % math.pi - math.pi / 2).abs()


def either_side(world: World, *, shuffle: bool) -> Tensor:
    """``[env, 2, 1]``: -1 and 1, in that order or in either."""
    first = 2.0 * world.integers(1, 1, below=2) - 1 if shuffle else -torch.ones(1, 1, 1, device=world.device)
    return torch.cat([first, -first], 1)


def jittered(world: World, obs: Tensor, noise: float) -> Tensor:
    """With uniform noise of +/- `noise` on each entry."""
    return obs + world.uniform(*obs.shape[1:], low=-noise, high=noise) if noise else obs


def steer(me: Bodies, offset: Tensor) -> Tensor:
    """For a heuristic: actions that move pushed robots by `offset` metres, and stop them there."""
    return (12 * offset - 1.5 * me.vel).clamp(-1, 1)


def draw_links(world: World, canvas: Canvas, reach: float) -> None:
    """A line between each two agents within `reach` metres."""
    me = world["agents"]
    near = (torch.cdist(me.pos[0], me.pos[0]) < reach) & me.active & me.active.T
    a, b = near.triu(1).nonzero().T
    canvas.line(me.pos[0, a], me.pos[0, b], "grey")


def total(values: Tensor) -> Tensor:
    """``values.sum(-1)``, for floats. Over a short axis, this is two or three times as fast."""
    return values @ values.new_ones(values.shape[-1])
