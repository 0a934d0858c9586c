"""The dynamic window approach (Fox, Burgard and Thrun 1997), as the classical baseline."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.core.safety import sector_minima

_SECTORS = 60
_SPEEDS, _TURNS = 3, 9
_MOMENTS, _HALFWAY = (0.06, 0.14, 0.25, 0.5, 0.75, 1.0), 3  # shares of the horizon; and up to which an arc must be free


@dataclass(frozen=True)
class DynamicWindow:
    """`benchmarks/fleet.py tune` chose the weights, which are in metres of progress."""

    horizon: float = 4.4  # s
    lead: float = 1.4  # s of acceleration that the window spans
    margin: float = 0.045  # m
    heading_weight: float = 0.08  # per rad
    clearance_weight: float = 0.24  # per metre
    comfort: float = 0.18  # m of clearance, beyond which more earns nothing
    speed_weight: float = 1.28  # per m/s

    def __call__(
        self, obs: dict[str, Tensor], radius: float, top: tuple[float, float], gain: tuple[float, float]
    ) -> Tensor:
        """Of the arcs that the robot can reach and stop on, the best. It goes by what a policy observes.

        `top` is the highest speed and turn rate, and `gain` their accelerations.
        """
        velocity, ranges = obs["velocity"], sector_minima(obs["scan"], _SECTORS)
        high, change = velocity.new_tensor(top), self.lead * velocity.new_tensor(gain)
        least, most = (
            (velocity - change).maximum(high * velocity.new_tensor([0, -1])),
            (velocity + change).minimum(high),
        )
        shares = torch.cartesian_prod(torch.linspace(0, 1, _SPEEDS), torch.linspace(0, 1, _TURNS)).to(velocity.device)
        arcs = torch.lerp(least[..., None, :], most[..., None, :], shares)  # [env, agent, arc, 2]

        times = self.horizon * velocity.new_tensor(_MOMENTS)
        lengths, turns = (each[..., None] * times for each in arcs.unbind(-1))  # [env, agent, arc, moment]
        chords = lengths * (turns / (2 * torch.pi)).sinc()
        points = torch.stack([chords * (turns / 2).cos(), chords * (turns / 2).sin()], -1)
        angles = (torch.arange(_SECTORS, device=velocity.device) + 0.5) * 2 * torch.pi / _SECTORS
        hits = ranges[..., None] * torch.stack([angles.cos(), angles.sin()], -1)
        clearances = torch.cdist(points.flatten(2, 3), hits).amin(-1).view_as(lengths) - radius
        now = ranges.amin(-1)[..., None, None] - radius
        is_blocked = (clearances < now.clamp_max(self.margin) - 1e-4)[..., : _HALFWAY + 1].any(-1)

        way = obs["waypoint"][..., None, :] - points[..., _HALFWAY, :]
        askew = torch.atan2(way[..., 1], way[..., 0]) - turns[..., _HALFWAY]
        score = self.speed_weight * arcs[..., 0] - way.norm(dim=-1) - self.heading_weight * askew.cos().acos()
        score = score + self.clearance_weight * clearances.amin(-1).clamp(0, self.comfort) - 100 * is_blocked
        return arcs.gather(2, score.argmax(-1)[..., None, None].expand(-1, -1, 1, 2))[:, :, 0]
