"""A finished description of a world: what `Blueprint` collects and the engine is built from."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from covey.core.options import unknown
from covey.sim.controls import Controls
from covey.sim.settings import TeamSettings, WorldSettings
from covey.sim.shapes import Shape


class Sensor(Protocol):
    @property
    def sees(self) -> str | tuple[str, ...] | None: ...

    def _prepare(self, engine: Any, team: str) -> Callable[[], Tensor]: ...


@dataclass(frozen=True)
class TeamPlan:
    name: str
    bodies: slice
    """Its place on the body axis of the state."""
    shape: Shape
    settings: TeamSettings
    pos: Tensor
    """``[body, 2]`` m, as each episode starts."""
    angle: Tensor
    """``[body]`` rad, as each episode starts."""
    controls: Controls | None = None
    """None unless the bodies are agents."""
    sensors: Mapping[str, Sensor] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return int(self.bodies.stop - self.bodies.start)

    @property
    def dynamic(self) -> bool:
        return self.settings.movable or self.settings.rotatable

    def accepts(self, other: "TeamPlan") -> bool:
        collide = self.settings.collide
        return collide if isinstance(collide, bool) else other.name in as_names(collide)


@dataclass(frozen=True)
class MemoryPlan:
    shape: tuple[int, ...]
    dtype: torch.dtype
    initial: Tensor


@dataclass
class Plan:
    max_steps: int = 0
    settings: WorldSettings = field(default_factory=WorldSettings)
    teams: dict[str, TeamPlan] = field(default_factory=dict)
    memory: dict[str, MemoryPlan] = field(default_factory=dict)

    @property
    def num_bodies(self) -> int:
        return sum(team.count for team in self.teams.values())

    @property
    def groups(self) -> dict[str, TeamPlan]:
        """The teams of agents."""
        return {name: team for name, team in self.teams.items() if team.controls is not None}

    def team(self, name: str) -> TeamPlan:
        if not isinstance(name, str) or name not in self.teams:
            raise unknown("team", name, self.teams)
        return self.teams[name]


def as_names(teams: str | Iterable[str]) -> tuple[str, ...]:
    return (teams,) if isinstance(teams, str) else tuple(teams)
