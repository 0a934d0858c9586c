"""A finished description of a world: what `Blueprint` collects and the engine is built from."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeAlias

from gymnasium.spaces import Box
from torch import Tensor

from covey.core.spaces import Space, leaves
from covey.sim.controls import Controls, Radio
from covey.sim.kernels.types import CONSTANTS
from covey.sim.settings import TeamSettings, WorldSettings
from covey.sim.shapes import Map, Shape, half_width
from covey.util.options import read, unknown, values

Anchor: TypeAlias = tuple[float, float]
Drive: TypeAlias = Literal["force", "velocity", "wheels", "steering"]


class Actuation(Protocol):
    """A `Dynamics`, which is written against the bodies that a plan is yet to make."""

    drive: ClassVar[Drive]
    memory: ClassVar[Mapping[str, tuple[int, ...]]]

    @property
    def inputs(self) -> tuple[tuple[str, str], ...]: ...

    @property
    def ranges(self) -> tuple[float, ...]: ...

    def command(self, me: Any, inputs: Tensor, dt: float) -> Tensor: ...

    def _passes_inputs_on(self) -> bool: ...


class Sensing(Protocol):
    @property
    def sees(self) -> str | tuple[str, ...] | None: ...

    def _prepare(self, engine: Any, team: str, name: str, identify: bool) -> Callable[[], Any]:
        """A function that gives the reading; or to `identify`, what it found: indices on the body axis, or -1."""


@dataclass(frozen=True)
class AgentPlan:
    """What makes a team's bodies agents."""

    dynamics: Actuation
    controls: Controls
    action_space: Space | None = None
    radio: Radio | None = None
    script: Callable[[Any], Tensor] | None = None
    observation_space: Space | None = None
    safety: Any = None
    """A `SafetyFilter`."""


@dataclass(frozen=True)
class TeamPlan:
    name: str
    bodies: slice
    """Its indices on the body axis of the state."""
    shapes: tuple[Shape, ...]
    """One for all its bodies, or one for each."""
    settings: TeamSettings
    pos: Tensor
    """``[body, 2]`` m, as each episode starts."""
    angle: Tensor
    """``[body]`` rad, as each episode starts."""
    mass: Tensor
    """``[body]`` kg"""
    size: Tensor
    """``[body, 1 or 2]`` m"""
    agent: AgentPlan | None = None
    sensors: Mapping[str, Sensing] = field(default_factory=dict)
    has_body: bool = True
    """If not, it has a place on the body axis only to be active or not."""

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def count(self) -> int:
        return int(self.bodies.stop - self.bodies.start)

    @property
    def held_sensors(self) -> dict[str, Any]:
        """Those whose readings are kept in the team's memory. They have `_held_shape` and `_update`."""
        return {name: each for name, each in self.sensors.items() if getattr(each, "_held_shape", bool)()}

    @property
    def dynamic(self) -> bool:
        return self.settings.movable or self.settings.rotatable

    def accepts(self, other: "TeamPlan") -> bool:
        collide = self.settings.collide
        return collide if isinstance(collide, bool) else other.name in as_names(collide)


class PinPlan(NamedTuple):
    a: int
    """An index on the body axis."""
    b: int
    on_a: Anchor
    on_b: Anchor
    locked: bool
    angle: float | None
    """rad that the lock holds; None for what it is as each episode starts."""


@dataclass
class Plan:
    max_steps: int = 0
    continuous_actions: bool = True
    extensible: bool = False
    """Whether `build` may raise `max_steps`, since the user has not chosen it."""
    follows_build: bool = False
    """Whether it has asked to."""
    settings: WorldSettings = field(default_factory=WorldSettings)
    substeps_given: bool = False
    teams: dict[str, TeamPlan] = field(default_factory=dict)
    memory: dict[str, Tensor] = field(default_factory=dict)
    """What an env remembers as an episode starts: the scenario's by their names, and each team's as ``team.name``."""
    pins: list[PinPlan] = field(default_factory=list)
    rods: dict[str, slice] = field(default_factory=dict)
    """For each team of rods, its pins: those at the first ends, and then those at the second ends."""
    sides: tuple[Any, ...] | None = None
    """As `build` gave them. They can be read only once the groups are known."""
    varied: set[tuple[str, str]] = field(default_factory=set)
    """The teams' constants that have been asked for. Only then are they read from the state, which is slower."""

    def constants(self, team: TeamPlan) -> dict[str, float]:
        """As they were declared, in the order of `CONSTANTS`. A limit that is not set is infinite."""
        controls = team.agent.controls if team.agent else Controls()
        noise = max(controls.noise, default=0.0) if isinstance(controls.noise, tuple) else controls.noise
        known = values(self.settings) | {k: v for k, v in values(team.settings).items() if v is not None}
        return {name: (known | {"noise": noise, "delay": controls.delay}).get(name, math.inf) for name in CONSTANTS}

    @property
    def num_bodies(self) -> int:
        return sum(team.count for team in self.teams.values())

    @property
    def embodied(self) -> dict[str, TeamPlan]:
        """The teams that have bodies."""
        return {name: team for name, team in self.teams.items() if team.has_body}

    @property
    def is_discrete_game(self) -> bool:
        """Whether no agent has a body, and no action is a Box."""
        if self.embodied.keys() & self.groups.keys():
            return False
        spaces: list[Any] = [team.agent.action_space for team in self.groups.values() if team.agent]
        return not any(isinstance(leaf, Box) for space in spaces for _, leaf in leaves(space))

    @property
    def maps(self) -> dict[str, Map]:
        return {name: team.shape for name, team in self.teams.items() if isinstance(team.shape, Map)}

    @property
    def groups(self) -> dict[str, TeamPlan]:
        """The teams of agents that policies play."""
        return {name: team for name, team in self.teams.items() if team.agent and not team.agent.script}

    @property
    def owners(self) -> list[TeamPlan]:
        """Each body's team."""
        return [team for team in self.teams.values() for _ in range(team.count)]

    def map(self, name: str) -> Map:
        if not isinstance(shape := self.team(name).shape, Map):
            raise ValueError(f"team {name!r} is not a map: only world.add_map makes one")
        return shape

    def path_radius(self, team: str, margin: float) -> float:
        """m: how far from the walls a path for that team's bodies stays."""
        least: float = read("margin", margin, float, least=0)
        return least + min(map(half_width, self.bodies_of(team).shapes))

    def team(self, name: str) -> TeamPlan:
        if not isinstance(name, str) or name not in self.teams:
            raise unknown("team", name, self.teams)
        return self.teams[name]

    def bodies_of(self, name: str) -> TeamPlan:
        """That team, for something that needs it to have bodies."""
        if not (team := self.team(name)).has_body:
            raise ValueError(f"team {name!r} has no body: give add_agents a shape, or keep its state in world.memory")
        return team


def as_names(teams: str | Iterable[str]) -> tuple[str, ...]:
    return (teams,) if isinstance(teams, str) else tuple(teams)
