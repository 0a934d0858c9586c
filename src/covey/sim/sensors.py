"""Sensors that a team of agents can carry."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from covey.core.options import Checked, option
from covey.sim.engine import Engine
from covey.sim.kernels import lidar
from covey.sim.kernels.launch import struct

_FULL_TURN_TOLERANCE = 1e-5  # rad


@dataclass(frozen=True)
class Lidar(Checked):
    """Rays from the body's centre, turning with it. Reads ``[env, body, ray]``: metres to the first hit.

    A ray that hits nothing reads `range`. Over a full turn the rays are evenly spaced from `start`; over
    any other arc, the first and last lie on its ends.
    """

    rays: int = option(8, "how many", least=1, most=100_000)
    range: float = option(1.0, "m", above=0)
    _: KW_ONLY
    start: float = option(0.0, "rad, anticlockwise from the body's heading")
    end: float | None = option(None, "rad; by default a full turn after start")
    sees: str | tuple[str, ...] | None = option(None, "the teams that stop a ray; by default, all")
    proximity: bool = option(False, "read range minus the distance, so that a miss is 0")

    def _directions(self, device: torch.device) -> Tensor:
        """``[2, ray]``: unit vectors in the body's frame."""
        arc = math.tau if self.end is None else self.end - self.start
        full_turn = abs(math.remainder(arc, math.tau)) < _FULL_TURN_TOLERANCE
        # float32, as in VMAS: a ray that grazes a disc magnifies the last bit of its angle.
        angles = torch.linspace(self.start, self.start + arc, self.rays + full_turn)[: self.rays]
        return torch.stack([angles.cos(), angles.sin()]).to(device)

    def _prepare(self, engine: Engine, team: str) -> Callable[[], Tensor]:
        seen = engine.team_array(engine.teams if self.sees is None else self.sees)
        beams = {"directions": self._directions(engine.device), "reach": self.range, "proximity": self.proximity}
        shape = (engine.count(team), self.rays)
        return engine.query(lidar.scan, shape, engine.team(team), seen, struct(lidar.Beams, beams))
