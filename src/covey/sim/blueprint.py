"""What `Scenario.build` receives: a world to be declared, before any env exists."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import gymnasium
import torch
from torch import Tensor

from covey.core import options, spaces
from covey.core.resources import require_memory
from covey.sim import joints
from covey.sim.controls import Controls, Radio, per_input
from covey.sim.dynamics import Dynamics, Holonomic
from covey.sim.joints import Members
from covey.sim.model import DRIVES
from covey.sim.plan import AgentPlan, MemoryPlan, Plan, TeamPlan, as_names
from covey.sim.sensors import BirdsEye, Lidar, Neighbors
from covey.sim.settings import TeamSettings, WorldSettings
from covey.sim.shapes import Box, Line, Shape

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
        dynamics: Dynamics | None = None,
        controls: Controls | None = None,
        action_space: spaces.Space | None = None,
        radio: Radio | None = None,
        script: Callable[[Any], Tensor] | None = None,
        sensors: Mapping[str, Lidar | Neighbors | BirdsEye] | None = None,
        **settings: Any,
    ) -> None:
        """Add a group of `count` agents. See also `add_bodies`.

        Args:
            dynamics: How its inputs move it; by default they are a force.
            controls: How actions become inputs.
            action_space: One agent's own, in place of the inputs. `Scenario.control` or `advance` reads it.
            radio: Lets it speak.
            script: Takes the world, and gives the inputs ``[env, agent, input]``. The team is then no group.
            sensors: By name, for `Bodies.sense`.
        """
        kinds = {"dynamics": Dynamics, "controls": Controls, "action_space": gymnasium.Space, "radio": Radio}
        for (key, kind), value in zip(kinds.items(), (dynamics, controls, action_space, radio), strict=True):
            if not isinstance(value, kind | None):
                raise ValueError(f"team {name!r}: {key} must be a {kind.__name__} object, got {value!r}")
        if not isinstance(sensors, Mapping | None) or not all(
            isinstance(sensor, Lidar | Neighbors | BirdsEye) for sensor in (sensors or {}).values()
        ):
            raise ValueError(f"team {name!r}: sensors must be like {{'lidar': covey.Lidar()}}, got {sensors!r}")
        agent = AgentPlan(dynamics or Holonomic(), controls or Controls(), action_space, radio, script)
        settings = {"movable": True, "rotatable": True} | settings
        self._add(name, count, shape, pos, angle, settings, agent, dict(sensors or {}))

    def add_pins(
        self,
        a: Members,
        b: Members,
        *,
        at_a: Any = (0, 0),
        at_b: Any = (0, 0),
        locked: bool = False,
        angle: float | None = None,
    ) -> None:
        """Pin each body of `a` to its partner in `b`. Two bodies that share a pin do not collide.

        Args:
            a: A team, or some of its bodies: ``("agents", 0)``, ``("links", slice(1, None))``.
            b: As many bodies, or one.
            at_a: The anchor in the body's own frame, from (-1, -1) to (1, 1) at its edges; or one for each pin.
            at_b: Likewise.
            locked: The bodies cannot turn about the pin.
            angle: rad: a's angle less b's, that the lock holds. By default, what it is as each episode starts.
        """
        ends = joints.paired(joints.members(self._plan, a), joints.members(self._plan, b))
        joints.add_pins(self._plan, *ends, at_a, at_b, locked, angle)

    def add_rods(
        self,
        name: str,
        a: Members,
        b: Members,
        length: float,
        *,
        width: float | None = None,
        at_a: Any = (0, 0),
        at_b: Any = (0, 0),
        locked: bool | tuple[bool, bool] = False,
        **settings: Any,
    ) -> None:
        """Add a team of rods, `length` metres long, each pinned between a body of `a` and its partner in `b`.

        A rod is a line, or a box if it has a `width`, and does not collide unless told to. It is put in place
        after each `reset`. `locked` may differ between its ends. See also `add_pins` and `add_bodies`.
        """
        ends = joints.paired(joints.members(self._plan, a), joints.members(self._plan, b))
        locks = options.read("locked", locked, bool | tuple[bool, bool])
        shape = Line(length) if width is None else Box(length, width)
        self.add_bodies(name, len(ends[0]), shape, **{"movable": True, "rotatable": True, "collide": False} | settings)
        rods, first = joints.members(self._plan, name), len(self._plan.pins)
        for k, at in enumerate((at_a, at_b)):
            lock = locks if isinstance(locks, bool) else locks[k]
            joints.add_pins(self._plan, rods, ends[k], (2 * k - 1, 0), at, lock, None)
        self._plan.rods[name] = slice(first, len(self._plan.pins))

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
            self._plan.memory |= _agent_memory(self._plan.teams[name])
        except ValueError as error:
            raise ValueError(f"team {name!r}: {error}") from None


def draw_up(build: Callable[[Blueprint], None]) -> Plan:
    """Run a scenario's `build`, and check what it declared as a whole."""
    blueprint = Blueprint()
    build(blueprint)
    plan = blueprint._plan
    if not plan.groups:
        raise ValueError("the scenario has no agents: its build method must call world.add_agents(...)")
    if plan.pins and plan.settings.substeps < 2:
        raise ValueError("joints are too stiff for one substep: call world.configure(substeps=...) with 2 or more")
    for team in plan.teams.values():
        for names in (team.settings.collide, *(sensor.sees for sensor in team.sensors.values())):
            for name in as_names(names) if isinstance(names, str | tuple) else ():
                plan.team(name)
    return plan


def _agent_memory(team: TeamPlan) -> dict[str, MemoryPlan]:
    """Check that an agent's parts fit together, and find what they remember."""
    if (agent := team.agent) is None:
        return {}
    dynamics, model = agent.dynamics, type(agent.dynamics).__name__
    ranges = options.read(f"{model}.ranges", dynamics.ranges, tuple[float, ...], above=0)
    if dynamics.drive not in DRIVES:
        raise options.unknown(f"{model}.drive", dynamics.drive, DRIVES)
    if dynamics.drive != "force" and not (team.settings.movable and team.settings.rotatable):
        raise ValueError(f"{model} sets the velocity and spin, so the team must be movable and rotatable")
    if agent.script is not None and (not callable(agent.script) or agent.action_space is not None):
        raise ValueError("script must be a function of the world, and goes with no action_space")
    if not (ranges or agent.radio or agent.action_space is not None):
        raise ValueError(f"{model} has no inputs, so the team needs a radio or an action_space; or use add_bodies")
    for option in ("range", "scale", "levels", "noise"):
        per_input(agent.controls, option, ranges)
    shapes = options.read(f"{model}.memory", dict(dynamics.memory), dict[str, tuple[int, ...]])
    for name in shapes:
        _check_name("memory", name, {"message": None, "delayed": None})
    if agent.radio:
        shapes["message"] = (agent.radio.channels,)
    if agent.controls.delay:
        shapes["delayed"] = (agent.controls.delay, len(ranges))
    full = {f"{team.name}.{name}": (team.count, *shape) for name, shape in shapes.items()}
    return {key: MemoryPlan(shape, torch.float32, torch.zeros(())) for key, shape in full.items()}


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
