"""What `Scenario.build` receives: a world to be declared, before any env exists."""

import cmath
import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import gymnasium
import torch
from torch import Tensor

from covey.core import spaces
from covey.sim import fitting, joints, maps, roadmaps
from covey.sim.controls import Controls, Radio
from covey.sim.dynamics import Dynamics, Holonomic, Static
from covey.sim.joints import Members
from covey.sim.lidar import Lidar
from covey.sim.model import kind_of
from covey.sim.odometry import Odometry
from covey.sim.plan import AgentPlan, Plan, TeamPlan
from covey.sim.safety import SafetyFilter
from covey.sim.sensors import BirdsEye, Neighbors, Sensor
from covey.sim.settings import TeamSettings, WorldSettings
from covey.sim.shapes import Box, Disc, Line, Map, Shape, size_of
from covey.util import options
from covey.util.resources import require_memory

_BYTES_PER_BODY = 256  # A generous bound on the state of one body in one env.
_FREE: dict[str, Any] = {"movable": True, "rotatable": True}
_ABSENT: dict[str, Any] = {"movable": False, "rotatable": False, "collide": False, "color": "hidden"}


class Blueprint:
    """Declares a world's constants, its teams of bodies, and what its episodes remember."""

    __slots__ = ("_plan",)

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    @property
    def continuous_actions(self) -> bool:
        """As given to `covey.make`: for a scenario that declares an `action_space` of its own."""
        return self._plan.continuous_actions

    def configure(self, **settings: Any) -> None:
        """Set the world's constants: `dt`, `substeps`, `gravity`, `x_bounds` and so on (docs/physics.md)."""
        self._plan.settings = options.build(WorldSettings, options.values(self._plan.settings) | settings)
        self._plan.substeps_given |= "substeps" in settings

    def add_bodies(
        self,
        name: str,
        count: int,
        shape: Shape | Sequence[Shape],
        *,
        pos: Any = 0.0,
        angle: Any = 0.0,
        **settings: Any,
    ) -> None:
        """Add a team of `count` bodies that take no actions. They are fixed unless `movable` or `rotatable`.

        `pos` (m, ``[body, 2]``) and `angle` (rad, ``[body]``) are where each episode starts, unless `reset`
        moves them. `shape` may be a list of one kind, with a size for each body. Other keywords are the team's
        constants: `mass`, `collide` and so on (docs/physics.md).
        """
        fitting.check_name("team", name, self._plan.teams)
        with _blaming(name):
            count = options.read("the number of bodies", count, int, least=1)
            require_memory(count * _BYTES_PER_BODY, f"{count:,} bodies")
            shapes, constants = _shapes(shape, count), options.build(TeamSettings, settings)
            if isinstance(shapes[0], Map) and (constants.movable or constants.rotatable):
                raise ValueError("a map is fixed. For an outline that moves, use a covey.Polygon")
            first = self._plan.num_bodies
            self._plan.teams[name] = TeamPlan(
                name,
                slice(first, first + count),
                tuple(shapes),
                constants,
                _broadcast("pos", pos, (count, 2), torch.float32),
                _broadcast("angle", angle, (count,), torch.float32),
                _broadcast("mass", constants.mass, (count,), torch.float32),
                torch.tensor([size_of(each) for each in shapes]).expand(count, -1),
            )

    def add_walls(self, name: str, *paths: Any, **settings: Any) -> None:
        """Add a team of lines that join the points of each path in turn. A path is ``[point, 2]``, in metres."""
        lines = []
        for path in paths:
            points = options.read(f"team {name!r}: a path", path, tuple[tuple[float, float], ...])
            lines += [(complex(*a), complex(*b)) for a, b in itertools.pairwise(points)]
        if not lines or any(a == b for a, b in lines):
            raise ValueError(f"team {name!r}: each path needs two or more points, none of them repeated at once")
        pos = [(0.5 * (a + b).real, 0.5 * (a + b).imag) for a, b in lines]
        angle = [cmath.phase(b - a) % math.pi for a, b in lines]
        self.add_bodies(name, len(lines), [Line(abs(b - a)) for a, b in lines], pos=pos, angle=angle, **settings)

    def add_map(
        self,
        name: str,
        source: Any,
        *,
        cell: float | None = None,
        origin: Sequence[float] | None = None,
        enclosed: bool | None = None,
        **settings: Any,
    ) -> None:
        """Add a team of one fixed body: the blocked cells of a floor plan (docs/maps.md).

        Args:
            source: The path of a ROS map's YAML, a MovingAI ``.map`` or an image; a Pillow image; or a bool array
                ``[row, column]``, top row first, that is true where blocked. With a list of those, envs have one each,
                in turn, unless `reset` sets the team's `layout`.
            cell: m along a cell. A ROS map has its own; an image needs it; otherwise it is 1.
            origin: The bottom left corner's x and y (m), and perhaps a turn about it (rad). 0, or a ROS map's own.
            enclosed: All that lies beyond it is blocked. By default that is so of ROS and MovingAI maps.
            settings: `collide` or `color`, as for `add_bodies`.
        """
        with _blaming(name):
            shape = maps.read(source, cell, origin, enclosed)
            options.build(TeamSettings, settings)  # Unlike other bodies, it takes no pos or angle.
        self.add_bodies(name, 1, shape, **settings)

    def add_agents(
        self,
        name: str,
        count: int,
        shape: Shape | Sequence[Shape] | None = None,
        *,
        pos: Any = 0.0,
        angle: Any = 0.0,
        dynamics: Dynamics | None = None,
        controls: Controls | None = None,
        action_space: spaces.Space | None = None,
        observation_space: spaces.Space | None = None,
        radio: Radio | None = None,
        script: Callable[[Any], Tensor] | None = None,
        sensors: Mapping[str, Lidar | Neighbors | BirdsEye | Odometry | Sensor] | None = None,
        safety: SafetyFilter | None = None,
        **settings: Any,
    ) -> None:
        """Add a group of `count` agents. See also `add_bodies`.

        Args:
            shape: Without one they have no body, as in a board game, and take only an `action_space`.
            dynamics: How its inputs move it; by default they are a force.
            controls: How actions become inputs.
            action_space: One agent's own, in place of the inputs. `Scenario.control` or `advance` reads it.
            observation_space: One agent's, with the bounds of what `Scenario.observe` gives. By default, the widest.
            radio: Lets it speak.
            script: Takes the world, and gives the inputs ``[env, agent, input]``. The team is then no group.
            sensors: By name, for `Bodies.sense`.
            safety: Keeps it from driving into what its lidar shows.
        """
        for key, kind, value in (
            ("dynamics", Dynamics, dynamics),
            ("controls", Controls, controls),
            ("action_space", gymnasium.Space, action_space),
            ("observation_space", gymnasium.Space, observation_space),
            ("radio", Radio, radio),
            ("safety", SafetyFilter, safety),
        ):
            if not isinstance(value, kind | None):
                raise ValueError(f"team {name!r}: {key} must be a {kind.__name__} object, got {value!r}")
        if not isinstance(sensors, Mapping | None) or not all(
            isinstance(sensor, Lidar | Neighbors | BirdsEye | Odometry | Sensor) for sensor in (sensors or {}).values()
        ):
            raise ValueError(f"team {name!r}: sensors must be like {{'lidar': covey.Lidar()}}, got {sensors!r}")
        if not (has_body := shape is not None):
            parts = {"dynamics": dynamics, "controls": controls, "radio": radio, "script": script, "sensors": sensors}
            _require_no_body(name, action_space, parts | settings | {"pos": _if_set(pos), "angle": _if_set(angle)})
            dynamics, settings = Static(), _ABSENT
        agent = AgentPlan(
            dynamics or Holonomic(), controls or Controls(), action_space, radio, script, observation_space, safety
        )
        self.add_bodies(name, count, Disc() if shape is None else shape, pos=pos, angle=angle, **_FREE | settings)
        team = replace(self._plan.teams[name], agent=agent, sensors=dict(sensors or {}), has_body=has_body)
        self._plan.teams[name] = team
        with _blaming(name):
            self._plan.memory |= fitting.agent_memory(team, agent)

    def longest_path(self, team: str, *, around: str, margin: float = 0.0) -> float:
        """m: about the longest that `World.path_distance` can be with these arguments, on any of the floor plans."""
        return roadmaps.longest_path(self._plan.map(around), self._plan.path_radius(team, margin))

    def allow_time(self, seconds: float) -> None:
        """Raise the time limit to that, unless the user has given `max_steps`. Set `dt` first."""
        steps = math.ceil(options.read("seconds", seconds, float, least=0) / self._plan.settings.dt)
        if self._plan.extensible:
            self._plan.max_steps, self._plan.follows_build = max(self._plan.max_steps, steps), True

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
        if settings.keys() & {"pos", "angle"}:
            raise ValueError(f"team {name!r}: a rod is laid between its anchors, so it takes no pos or angle")
        ends = joints.paired(joints.members(self._plan, a), joints.members(self._plan, b))
        locks = options.read("locked", locked, bool | tuple[bool, bool])
        shape = Line(length) if width is None else Box(length, width)
        self.add_bodies(name, len(ends[0]), shape, **_FREE | {"collide": False} | settings)
        rods, first = joints.members(self._plan, name), len(self._plan.pins)
        for k, at in enumerate((at_a, at_b)):
            lock = locks if isinstance(locks, bool) else locks[k]
            joints.add_pins(self._plan, rods, ends[k], (2 * k - 1, 0), at, lock, None)
        self._plan.rods[name] = slice(first, len(self._plan.pins))

    def set_sides(self, *sides: Sequence[str]) -> None:
        """Say who is together: ``world.set_sides(["speaker", "listener"], ["adversaries"])``.

        A side lists groups, or single agents such as ``"agents_1"``. A group that is left out is a side of its own.
        """
        self._plan.sides = sides

    def remember(
        self, name: str, shape: int | tuple[int, ...] = (), *, dtype: torch.dtype = torch.float32, initial: Any = 0
    ) -> None:
        """Declare ``world.memory[name]``: an ``[env, *shape]`` tensor that starts each episode as `initial`.

        `shape` is one env's, and no axis for agents is added: the default gives ``[env]``, ``n_agents`` gives
        ``[env, agent]``, and ``(n_agents, 2)`` gives ``[env, agent, 2]``.
        """
        fitting.check_name("memory", name, self._plan.memory)
        axes = options.read(f"the shape of memory {name!r}", shape, int | tuple[int, ...], least=1)
        axes = axes if isinstance(axes, tuple) else (axes,)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"the dtype of memory {name!r} must be a torch.dtype, got {dtype!r}")
        self._plan.memory[name] = _broadcast(f"the initial value of memory {name!r}", initial, axes, dtype)

    def __getitem__(self, name: str) -> NoReturn:
        raise ValueError(f"build cannot use world[{name!r}]: pass pos= and angle=, or place bodies in reset")


def draw_up(
    build: Callable[[Blueprint], None], max_steps: int, continuous_actions: bool, *, extensible: bool = False
) -> Plan:
    """Run a scenario's `build`, and check what it declared."""
    plan = Plan(max_steps, continuous_actions, extensible)
    build(Blueprint(plan))
    fitting.check(plan)
    for team in plan.teams.values():
        with _blaming(team.name):
            plan.memory |= fitting.safety_memory(plan, team)
    return plan


@contextlib.contextmanager
def _blaming(team: str) -> Iterator[None]:
    """A ValueError then names the team."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"team {team!r}: {error}") from None


def _require_no_body(team: str, action_space: spaces.Space | None, others: Mapping[str, Any]) -> None:
    """`others` are the rest of what `add_agents` was given."""
    if action_space is None:
        raise ValueError(f"team {team!r} needs a shape, such as covey.Disc(); or with no body, an action_space")
    if given := [key for key, value in others.items() if value is not None]:
        raise ValueError(f"team {team!r} has no shape, and so no body: give it one, or leave out {', '.join(given)}")


def _if_set(value: Any) -> Any:
    return None if type(value) is float and value == 0 else value


def _shapes(given: Any, count: int) -> Sequence[Shape]:
    shapes = given if isinstance(given, list | tuple) and len(given) == count else [given]
    if not all(isinstance(shape, Shape) for shape in shapes) or len(set(map(kind_of, shapes))) > 1:
        raise ValueError(
            f"shape must be a covey.Disc, Line, Box or Polygon, or a list of {count} of one kind; got {given!r}"
        )
    return shapes


def _broadcast(name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=dtype).detach().cpu().clone().expand(shape)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"{name} must be numbers that broadcast to {list(shape)}, got {value!r}") from None
