"""A scenario's handles on the state: teams of bodies, and remembered tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.sim.engine import Engine
from covey.sim.kernels.types import CONSTANTS
from covey.sim.plan import TeamPlan
from covey.sim.shapes import Shape
from covey.util.options import unknown

_OF_DRIVEN_BODIES = ("max_speed", "max_axis_speed", "noise", "delay")


class _LiveField:
    """An attribute that reads as a live view of the state. Assigning to it copies, with broadcasting."""

    def __init__(self, doc: str, *, positive: bool = False) -> None:
        self.__doc__ = doc
        self._positive = positive

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bodies: "Bodies", owner: type | None = None) -> Tensor:
        if bodies is None:
            return self
        if not bodies._plan.has_body and self._name != "active":
            bodies._engine.plan.bodies_of(bodies.name)
        try:
            return bodies._views[self._name]
        except KeyError:  # Each team has every field but `layout`.
            raise ValueError(f"team {bodies.name!r} is not a map, so it has no {self._name}") from None

    def __set__(self, bodies: "Bodies", value: Any) -> None:
        if value is (view := self.__get__(bodies)):  # `bodies.pos += x` has already done its work.
            return
        new = _fitted(value, view, label := f"world[{bodies.name!r}].{self._name}")
        if self._positive and bodies._engine.finds(~(new > 0)):
            raise ValueError(f"{label} must be positive, got {new.min().item()}")
        bodies._engine.write(bodies._views, self._name, new)


class _Constant(_LiveField):
    """Likewise, for one of the constants that `build` gave to the whole team."""

    def __init__(self, doc: str) -> None:
        super().__init__(f"``[env, body]`` {doc}. A reset keeps it.")

    def __get__(self, bodies: "Bodies", owner: type | None = None) -> Tensor:
        if bodies is None:
            return self
        agent, name = bodies._engine.plan.bodies_of(bodies.name).agent, self._name
        if name in ("noise", "delay") and not (agent and agent.dynamics.ranges):
            raise ValueError(f"team {bodies.name!r} has no inputs, so it has no use for {name}")
        if name not in _OF_DRIVEN_BODIES and agent and agent.dynamics.drive != "force":
            raise ValueError(f"{type(agent.dynamics).__name__} sets the velocity, so it has no use for {name}")
        bodies._engine.vary(bodies.name, name)
        return bodies._views["constants"][..., CONSTANTS.index(name)]

    def __set__(self, bodies: "Bodies", value: Any) -> None:
        engine, label = bodies._engine, f"world[{bodies.name!r}].{self._name}"
        new, longest = _fitted(value, self.__get__(bodies), label), engine.plan.constants(bodies._plan)["delay"]
        if self._name == "delay":
            fits, expected = (new <= longest) & (new == new.floor()), f"whole, from 0 to the Controls(delay={longest})"
        else:
            fits, expected = (new <= 1, "from 0 to 1") if self._name == "drag" else (new >= 0, "at least 0")
        if engine.finds(~(fits & (new >= 0))):
            raise ValueError(f"{label} must be {expected}, got {new[~(fits & (new >= 0))][0].item()}")
        constants = bodies._views["constants"].clone()
        constants[..., CONSTANTS.index(self._name)] = new
        engine.write(bodies._views, "constants", constants)


class Identity(NamedTuple):
    """Which bodies a sensor found: ``[env, body, ray or neighbour]`` each, and -1 where it found none."""

    team: Tensor
    """An index into `World.teams`."""
    body: Tensor
    """An index within that team."""


class Bodies:
    """One team in every env: ``world[name]``. Its tensors are live views, so clone one to keep its value."""

    __slots__ = ("_engine", "_memory", "_plan", "_views")

    pos = _LiveField("``[env, body, 2]`` m")
    vel = _LiveField("``[env, body, 2]`` m/s")
    angle = _LiveField("``[env, body]`` rad, anticlockwise and never wrapped")
    spin = _LiveField("``[env, body]`` rad/s")
    force = _LiveField("``[env, body, 2]`` N, applied until it is changed. An agent's action sets it each step.")
    torque = _LiveField("``[env, body]`` N m, applied until it is changed")
    active = _LiveField("``[env, body]``: an inactive body does not move, collide, sense, or get sensed")
    prev_pos = _LiveField("``[env, body, 2]`` m, as the latest step began")
    mass = _LiveField("``[env, body]`` kg. A reset keeps it.", positive=True)
    size = _LiveField(
        "``[env, body, n]`` m: length and width, length, or (bounding) radius. A reset keeps it.", positive=True
    )
    gravity = _LiveField("``[env, body, 2]`` m/s^2: the world's and the team's together. A reset keeps it.")
    layout = _LiveField("``[env, 1]``: which of its floor plans a map has in this episode")
    drag = _Constant("share of velocity and spin that is lost per step")
    linear_friction = _Constant("m/s^2")
    angular_friction = _Constant("rad/s^2")
    max_speed = _Constant("m/s; for this and the other limits, infinity means none")
    max_axis_speed = _Constant("m/s")
    max_force = _Constant("N")
    max_axis_force = _Constant("N")
    max_torque = _Constant("N m")
    noise = _Constant("deviation of the noise on its inputs; if `Controls` gave one for each, the largest of them")
    delay = _Constant("steps before an input takes effect, up to the `delay` of its `Controls`")

    def __init__(self, engine: Engine, plan: TeamPlan) -> None:
        self._engine = engine
        self._plan = plan
        self._views = engine.views[plan.name]
        self._memory = Memory(engine, plan.name)

    @property
    def name(self) -> str:
        return self._plan.name

    @property
    def shape(self) -> Shape:
        """The shape as declared. `size` has its current dimensions."""
        return self._engine.plan.bodies_of(self.name).shape

    @property
    def memory(self) -> "Memory":
        """``[env, body, ...]``: what its `Dynamics` remembers, and the `message` of a team with a `Radio`."""
        return self._memory

    def __len__(self) -> int:
        return self._plan.count

    def sense(self, sensor: str) -> Any:
        """What each body's sensor of that name reads now, ``[env, body, ...]``."""
        return self._engine.prepared(prepare_sensor, self._plan.name, sensor, False)()

    def identify(self, sensor: str) -> Identity:
        """What each ray of a `Lidar` hits now, or who each of the `Neighbors` is."""
        found = self._engine.prepared(prepare_sensor, self._plan.name, sensor, True)()
        return Identity(*self._engine.prepared(_directory)[:, found.long()])


ASSIGNABLE = tuple(name for name, member in vars(Bodies).items() if isinstance(member, _LiveField))


class Memory(Mapping[str, Tensor]):
    """Tensors that last for an episode, by name. Assigning to one copies into it."""

    def __init__(self, engine: Engine, team: str = "") -> None:
        self._engine = engine
        self._views = engine.views[f"{team}."]
        self._label = f"world[{team!r}].memory" if team else "world.memory"
        self._kind = f"memory of team {team!r}:" if team else "memory (declare it in build, with world.remember)"

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._views:
            raise unknown(self._kind, name, self._views)
        return self._views[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if value is not (view := self[name]):
            self._engine.write(self._views, name, _fitted(value, view, f"{self._label}[{name!r}]"))

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)


def _fitted(value: Any, view: Tensor, label: str) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=view.dtype, device=view.device).expand_as(view)
    except (TypeError, ValueError, RuntimeError):
        found = list(value.shape) if hasattr(value, "shape") else repr(value)
        raise ValueError(f"{label} must broadcast to shape {list(view.shape)}, got {found}") from None


def describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return f"the keys {list(value)}" if isinstance(value, Mapping) else type(value).__name__


def prepare_sensor(engine: Engine, team: str, name: str, identify: bool) -> Callable[[], Any]:
    sensors = engine.plan.teams[team].sensors
    if name not in sensors:
        raise unknown(f"sensor of team {team!r}:", name, sensors)
    return sensors[name]._prepare(engine, team, name, identify)


def _directory(engine: Engine) -> Tensor:
    """``[2, body + 1]``: each body's team and index within it, and then -1 for no body."""
    entries = [(t, i) for t, team in enumerate(engine.plan.teams.values()) for i in range(team.count)]
    return torch.tensor([*entries, (-1, -1)], device=engine.device).T
