"""A scenario's handles on the state: teams of bodies, and remembered tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from covey.core.options import unknown
from covey.sim.engine import Engine
from covey.sim.plan import TeamPlan
from covey.sim.shapes import Shape, size_of


class _Field:
    """An attribute that reads as a live view of the state. Assigning to it copies, with broadcasting."""

    def __init__(self, doc: str, *, positive: bool = False) -> None:
        self.__doc__ = doc
        self._positive = positive

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, bodies: "Bodies", owner: type | None = None) -> Tensor:
        return self if bodies is None else bodies._views[self._name]

    def __set__(self, bodies: "Bodies", value: Any) -> None:
        _assign(bodies._views[self._name], value, f"world[{bodies.name!r}].{self._name}", self._positive)


class Bodies:
    """One team in every env: ``world[name]``. Its tensors are live views, so clone one to keep its value."""

    __slots__ = ("_engine", "_plan", "_views")

    pos = _Field("``[env, body, 2]`` m")
    vel = _Field("``[env, body, 2]`` m/s")
    angle = _Field("``[env, body]`` rad, anticlockwise and never wrapped")
    spin = _Field("``[env, body]`` rad/s")
    force = _Field("``[env, body, 2]`` N, applied until it is changed. An agent's action sets it each step.")
    torque = _Field("``[env, body]`` N m, applied until it is changed")
    active = _Field("``[env, body]``: an inactive body does not move, collide, sense, or get sensed")
    prev_pos = _Field("``[env, body, 2]`` m, as the latest step began")
    mass = _Field("``[env, body]`` kg. A reset keeps it.", positive=True)
    size = _Field("``[env, body, n]`` m: radius, length, or length and width. A reset keeps it.", positive=True)

    def __init__(self, engine: Engine, plan: TeamPlan) -> None:
        self._engine = engine
        self._plan = plan
        names = [name for name, attribute in vars(Bodies).items() if isinstance(attribute, _Field)]
        self._views = {name: engine.fields[name][:, plan.bodies] for name in names}
        self._views["size"] = self._views["size"][..., : len(size_of(plan.shape))]

    @property
    def name(self) -> str:
        return self._plan.name

    @property
    def shape(self) -> Shape:
        """The shape as declared. `size` has its current dimensions."""
        return self._plan.shape

    def __len__(self) -> int:
        return self._plan.count

    def sense(self, sensor: str) -> Tensor:
        """What each body's sensor of that name reads now, ``[env, body, ...]``."""
        reading: Tensor = self._engine.prepared(_prepare_sensor, self._plan.name, sensor)()
        return reading


class Memory(Mapping[str, Tensor]):
    """``world.memory``: the tensors declared by `Blueprint.remember`. Assigning to one copies into it."""

    def __init__(self, engine: Engine) -> None:
        self._views = {name: engine.fields[f"memory/{name}"] for name in engine.plan.memory}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._views:
            raise unknown("memory (declare it in build, with world.remember)", name, self._views)
        return self._views[name]

    def __setitem__(self, name: str, value: Any) -> None:
        _assign(self[name], value, f"world.memory[{name!r}]", positive=False)

    def __iter__(self) -> Iterator[str]:
        return iter(self._views)

    def __len__(self) -> int:
        return len(self._views)


def _prepare_sensor(engine: Engine, team: str, name: str) -> Callable[[], Tensor]:
    sensors = engine.plan.teams[team].sensors
    if name not in sensors:
        raise unknown(f"sensor of team {team!r}:", name, sensors)
    return sensors[name]._prepare(engine, team)


def _assign(view: Tensor, value: Any, name: str, positive: bool) -> None:
    if value is view:  # `bodies.pos += x` has already done its work.
        return
    try:
        new = torch.as_tensor(value, dtype=view.dtype, device=view.device).detach().expand_as(view)
    except (TypeError, ValueError, RuntimeError):
        found = list(value.shape) if hasattr(value, "shape") else repr(value)
        raise ValueError(f"{name} must broadcast to shape {list(view.shape)}, got {found}") from None
    if positive and not (new > 0).all():
        raise ValueError(f"{name} must be positive, got {new.min().item()}")
    view.copy_(new.clone() if new.untyped_storage().data_ptr() == view.untyped_storage().data_ptr() else new)
