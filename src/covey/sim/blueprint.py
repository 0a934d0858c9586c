"""What `Scenario.build` receives: a world to be declared, before any env exists."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from covey.core import options
from covey.core.resources import require_memory
from covey.sim.controls import Controls
from covey.sim.plan import MemoryPlan, Plan, TeamPlan, as_names
from covey.sim.sensors import Lidar
from covey.sim.settings import TeamSettings, WorldSettings
from covey.sim.shapes import Shape

_BYTES_PER_BODY = 256  # A generous bound on the state of one body in one env.


class Blueprint:
    """Declares a world's constants, its teams of bodies, and what its episodes remember."""

    __slots__ = ("_plan",)

    def __init__(self) -> None:
        self._plan = Plan()

    def configure(self, **settings: Any) -> None:
        """Set the world's constants: `dt`, `substeps`, `gravity`, `x_bounds` and so on (docs/physics.md)."""
        self._plan.settings = options.build(WorldSettings, options.values(self._plan.settings) | settings)

    def add_bodies(
        self, name: str, count: int, shape: Shape, *, pos: Any = 0.0, angle: Any = 0.0, **settings: Any
    ) -> None:
        """Add a team of `count` bodies that take no actions. They are fixed unless `movable` or `rotatable`.

        `pos` (m, ``[body, 2]``) and `angle` (rad, ``[body]``) are where each episode starts, unless `reset`
        moves them. Other keywords are the team's constants: `mass`, `collide` and so on (docs/physics.md).
        """
        self._add(name, count, shape, pos, angle, settings)

    def add_agents(
        self,
        name: str,
        count: int,
        shape: Shape,
        *,
        pos: Any = 0.0,
        angle: Any = 0.0,
        controls: Controls | None = None,
        sensors: Mapping[str, Lidar] | None = None,
        **settings: Any,
    ) -> None:
        """Add a group of `count` agents, each pushed by the force it chooses. See also `add_bodies`."""
        if not isinstance(controls, Controls | None):
            raise ValueError(f"team {name!r}: controls must be a covey.Controls, got {controls!r}")
        if not isinstance(sensors, Mapping | None) or not all(
            isinstance(sensor, Lidar) for sensor in (sensors or {}).values()
        ):
            raise ValueError(f"team {name!r}: sensors must be like {{'lidar': covey.Lidar()}}, got {sensors!r}")
        settings = {"movable": True, "rotatable": True} | settings
        self._add(name, count, shape, pos, angle, settings, controls or Controls(), dict(sensors or {}))

    def remember(
        self, name: str, shape: int | tuple[int, ...] = (), *, dtype: torch.dtype = torch.float32, initial: Any = 0
    ) -> None:
        """Declare ``world.memory[name]``: an ``[env, *shape]`` tensor that starts each episode as `initial`."""
        _check_name("memory", name, self._plan.memory)
        axes = options.read(f"the shape of memory {name!r}", shape, int | tuple[int, ...], least=1)
        axes = axes if isinstance(axes, tuple) else (axes,)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"the dtype of memory {name!r} must be a torch.dtype, got {dtype!r}")
        start = _broadcast(f"the initial value of memory {name!r}", initial, axes, dtype)
        self._plan.memory[name] = MemoryPlan(axes, dtype, start)

    def __getitem__(self, name: str) -> NoReturn:
        raise ValueError(f"build cannot use world[{name!r}]: pass pos= and angle=, or place bodies in reset")

    def _add(
        self, name: str, count: int, shape: Shape, pos: Any, angle: Any, settings: dict[str, Any], *agent: Any
    ) -> None:
        _check_name("team", name, self._plan.teams)
        try:
            count = options.read("the number of bodies", count, int, least=1)
            require_memory(count * _BYTES_PER_BODY, f"{count:,} bodies")
            if not isinstance(shape, Shape):
                raise ValueError(f"shape must be a covey.Disc, Line or Box, got {shape!r}")
            first = self._plan.num_bodies
            self._plan.teams[name] = TeamPlan(
                name,
                slice(first, first + count),
                shape,
                options.build(TeamSettings, settings),
                _broadcast("pos", pos, (count, 2), torch.float32),
                _broadcast("angle", angle, (count,), torch.float32),
                *agent,
            )
        except ValueError as error:
            raise ValueError(f"team {name!r}: {error}") from None


def draw_up(build: Callable[[Blueprint], None]) -> Plan:
    """Run a scenario's `build`, and check what it declared as a whole."""
    blueprint = Blueprint()
    build(blueprint)
    plan = blueprint._plan
    if not plan.groups:
        raise ValueError("the scenario has no agents: its build method must call world.add_agents(...)")
    for team in plan.teams.values():
        for names in (team.settings.collide, *(sensor.sees for sensor in team.sensors.values())):
            for name in as_names(names) if isinstance(names, str | tuple) else ():
                plan.team(name)
    return plan


def _check_name(kind: str, name: str, taken: Mapping[str, object]) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"a {kind}'s name must be letters, digits and underscores, got {name!r}")
    if name in taken:
        raise ValueError(f"there is already a {kind} called {name!r}")


def _broadcast(name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=dtype).detach().cpu().clone().expand(shape)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be numbers that broadcast to {list(shape)}, got {value!r}") from None
