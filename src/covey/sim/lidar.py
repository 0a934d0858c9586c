"""The lidar, with the faults of a real one."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from covey.sim import queries
from covey.sim.bodies import Bodies
from covey.sim.differentiable import DifferentiableEngine
from covey.sim.engine import Engine
from covey.sim.kernels import lidar
from covey.sim.kernels.launch import struct
from covey.sim.sensors import seen_teams
from covey.sim.variation import Varied, WithRanges, drawn, ends_of, for_each_entry
from covey.util.options import option

_FULL_TURN_TOLERANCE = 1e-5  # rad
_ON_TIME = 1e-3  # of a scan's period


@dataclass(frozen=True)
class Lidar(WithRanges):
    """Rays from a point of the body, turning with it. Reads ``[env, body, ray]``: metres to the first hit.

    A ray that hits nothing reads `range`, and one whose distance is unknown reads 0. Over a full turn the rays are
    evenly spaced from `start`; over any other arc, the first and last lie on its ends. Unless `sees` is given, every
    other body stops a ray: teammates, and also goals and other bodies that do not collide.
    From `noise` on, an option may be ``(low, high)``, to draw it for each agent and episode.
    """

    rays: int = option(8, "how many", least=1, most=100_000)
    range: float = option(1.0, "m", above=0)
    _: KW_ONLY
    start: float = option(0.0, "rad, anticlockwise from the body's heading")
    end: float | None = option(None, "rad; by default a full turn after start")
    sees: str | tuple[str, ...] | None = option(None, "the teams that stop a ray; by default all")
    proximity: bool = option(False, "read range minus the distance, so that a miss is 0")
    noise: Varied = option(0.0, "m: the deviation of Gaussian noise on each hit", least=0)
    offset_x: Varied = option(0.0, "m ahead of the body's centre")
    offset_y: Varied = option(0.0, "m to the left of it")
    min_range: Varied = option(0.0, "m: a hit that is nearer is unknown", least=0)
    dropout: Varied = option(0.0, "the chance that a ray is unknown", least=0, most=1)
    rate: Varied | None = option(None, "scans per second, between which it reads the last one", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if ends_of(self.min_range)[1] >= self.range:
            raise ValueError(f"a lidar's min_range must be less than its range of {self.range} m, got {self.min_range}")

    @property
    def _arc(self) -> tuple[float, bool]:
        """rad; and whether that is a full turn."""
        arc = math.tau if self.end is None else self.end - self.start
        return arc, abs(math.remainder(arc, math.tau)) < _FULL_TURN_TOLERANCE

    def _directions(self, device: torch.device) -> Tensor:
        """``[2, ray]``: unit vectors in the body's frame."""
        arc, full_turn = self._arc
        # float32, as in VMAS: a ray that grazes a disc magnifies the last bit of its angle.
        angles = torch.linspace(self.start, self.start + arc, self.rays + full_turn)[: self.rays]
        return torch.stack([angles.cos(), angles.sin()]).to(device)

    def _described(self) -> dict[str, Any]:
        """With the names that a ROS LaserScan has."""
        arc, full_turn = self._arc
        angles = {
            "rays": self.rays,
            "angle_min": self.start,
            "angle_increment": arc / max(self.rays - 1 + full_turn, 1),
        }
        offset = [sum(ends_of(each)) / 2 for each in (self.offset_x, self.offset_y)]
        return angles | {"range_min": ends_of(self.min_range)[0], "range_max": self.range, "offset": offset}

    @property
    def _farthest_offset(self) -> float:
        """m"""
        return math.hypot(*(max(map(abs, ends_of(each))) for each in (self.offset_x, self.offset_y)))

    def _mounts(self, engine: Engine, team: str, name: str) -> Tensor | None:
        """m, ``[env, body, 2]``; or None, if it is at the centre."""
        if not self._farthest_offset:
            return None
        zeros = engine.allocator((engine.count(team),))().zero_()
        parts = (drawn(engine, team, f"{name} {key}", getattr(self, key)) for key in ("offset_x", "offset_y"))
        return torch.stack([zeros + part for part in parts], -1)

    def _held_shape(self) -> tuple[int, ...] | None:
        return None if self.rate is None else (self.rays,)

    def _update(self, me: Bodies, name: str) -> None:
        assert self.rate is not None
        engine = me._engine
        each_step = engine.plan.settings.dt * drawn(engine, me.name, f"{name} rate", self.rate)
        scans = engine.steps[:, None] * each_step + _ON_TIME
        is_due = (scans.floor() > (scans - each_step).floor())[..., None]
        me.memory[name] = engine.prepared(self._scanner, me.name, name, False)().where(is_due, me.memory[name])

    def _prepare(self, engine: Engine, team: str, name: str, identify: bool) -> Callable[[], Any]:
        if self.rate is None or identify:
            return self._scanner(engine, team, name, identify)
        return lambda: engine.views[f"{team}."][name].clone()

    def _scanner(self, engine: Engine, team: str, name: str, identify: bool) -> Callable[[], Tensor]:
        directions, shape = self._directions(engine.device), (engine.count(team), self.rays)
        beams = {"directions": directions, "reach": self.range, "offset": self._farthest_offset}
        carriers = engine.model.team(team)
        fixed = carriers, seen_teams(engine, self.sees), struct(lidar.Beams, beams | {"proximity": self.proximity})

        def slope(engine: DifferentiableEngine, value: Tensor, mounts: Tensor, hits: Tensor) -> Tensor:
            sign, tracked = -1.0 if self.proximity else 1.0, (engine.model.kinds, carriers, directions)
            return sign * engine.replayed(sign * value, "lidar", *tracked, mounts=mounts, hits=hits)

        scan = engine.query(lidar.scan, shape, *fixed, slope=None if identify else slope)
        centred, no_hits = engine.allocator((shape[0], 2))().zero_(), engine.allocator((0,), torch.int32)()
        allocate = engine.allocator(shape, torch.int32)

        def read() -> Tensor:
            hits = allocate().fill_(-1) if identify or engine.differentiable else no_hits  # A gradient needs them too.
            mounts = self._mounts(engine, team, name)
            readings = scan(centred if mounts is None else mounts, hits)
            return hits if identify else self._with_faults(engine, team, name, readings)

        return read

    def _with_faults(self, engine: Engine, team: str, name: str, readings: Tensor) -> Tensor:
        def figure(key: str) -> Any:
            return for_each_entry(drawn(engine, team, f"{name} {key}", getattr(self, key)))

        miss, unknown = (0.0, self.range) if self.proximity else (self.range, 0.0)
        if self.noise:
            noisy = readings + figure("noise") * queries.noise(engine, readings, f"{team} {name}")
            readings = noisy.clamp(0.0, self.range).where(readings != miss, readings)
        if self.min_range:
            readings = readings.where((readings - unknown).abs() >= figure("min_range"), unknown)
        if self.dropout:
            luck = queries.noise(engine, readings, f"{team} {name} drops", gaussian=False)
            readings = readings.where(luck >= figure("dropout"), unknown)
        return readings
