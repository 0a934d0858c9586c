"""Sensors that a team of agents can carry. `lidar` and `odometry` have two more."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.sim import messages
from covey.sim.autograd import carried
from covey.sim.bodies import Bodies, describe
from covey.sim.differentiable import DifferentiableEngine
from covey.sim.engine import Engine
from covey.sim.kernels import birds_eye, neighbors
from covey.sim.plan import as_names
from covey.sim.world import World
from covey.util import nested
from covey.util.nested import Nested
from covey.util.options import Checked, option
from covey.util.tracing import is_tracing


class Sensor:
    """A sensor of your own: subclass it, write `read` in plain torch, and give it to `add_agents` like any other."""

    sees: str | tuple[str, ...] | None = None
    """The teams that it reads, if you want their names checked as the env is made. It limits nothing."""

    def read(self, world: World, me: Bodies) -> Nested:
        """``[env, agent, ...]``, for the team `me` that carries it: a tensor, or dicts and tuples of them.

        It must not change the world. Its random numbers are its own, and are the same for each reading in a step.
        """
        raise ValueError(f"{type(self).__name__} must define read(self, world, me)")

    def _prepare(self, engine: Engine, team: str, name: str, identify: bool) -> Callable[[], Any]:
        if identify:
            raise ValueError(f"only a Lidar or Neighbors can identify what it finds, and {name!r} is neither")
        world, batch = World(engine), (engine.num_envs, engine.count(team))

        def checked(part: Any) -> Tensor:
            if not isinstance(part, Tensor) or part.shape[:2] != batch:
                raise ValueError(
                    f"{type(self).__name__}.read must give tensors whose shapes start [env, agent] = {list(batch)}, "
                    f"got {describe(part)}"
                )
            return engine.unshared(part)

        def read() -> Any:
            world._hook, world._draws = f"{team} {name}", 0
            reading = self.read(world, world[team])
            return checked(reading) if reading is None else nested.apply(checked, reading)

        return read


@dataclass(frozen=True)
class Neighbors(Checked):
    """The nearest other bodies, nearest first, as a set: ``{"items": [env, body, count, 4], "present": bool}``.

    An item is a neighbour's position (m) and velocity (m/s), less the body's own. Where there are too few,
    `present` ``[env, body, count]`` is false and the item is zeros. covey's networks pool such a set.
    """

    count: int = option(4, "how many, at most", least=1, most=100_000)
    range: float | None = option(None, "m between centres; by default any", above=0)
    _: KW_ONLY
    sees: str | tuple[str, ...] | None = option(None, "the teams to look among; by default only its own team")
    frame: Literal["world", "body"] = option("world", "the axes: the world's, or x along the body's heading")
    messages: bool = option(False, "each item ends with what arrives of that neighbour's message")
    blocked_by: str | tuple[str, ...] = option((), "the teams whose bodies hide what is behind them")

    def _prepare(self, engine: Engine, team: str, name: str, identify: bool) -> Callable[[], Any]:
        sees, shape = as_names(self.sees or team), (engine.count(team), self.count)

        def slope(engine: DifferentiableEngine, value: Tensor, found: Tensor) -> Tensor:
            motion, mine = torch.cat([engine.whole("pos"), engine.whole("vel")], -1), engine.plan.teams[team].bodies
            items = (messages.picked(motion, found.clamp_min(0)) - motion[:, mine, None]) * (found >= 0)[..., None]
            if self.frame == "body":
                angle = engine.whole("angle")[:, mine, None, None]
                x, y, cos, sin = items[..., ::2], items[..., 1::2], angle.cos(), angle.sin()
                items = torch.stack([cos * x + sin * y, cos * y - sin * x], -1).flatten(-2)
            return carried(value, items)

        teams = engine.model.team(team), seen_teams(engine, sees), engine.model.teams(self.blocked_by)
        fixed = (*teams, self.range or math.inf, self.frame == "body")
        rank = engine.query(neighbors.rank, (*shape, 4), *fixed, slope=slope)
        allocate = engine.allocator(shape, torch.int32)

        def read() -> Any:
            items, present = rank(found := allocate()), found >= 0
            if self.messages:
                items = torch.cat([items, messages.deliver_among(engine, team, sees, found, name)], -1)
            return found if identify else {"items": items, "present": present}

        return read


@dataclass(frozen=True)
class BirdsEye(Checked):
    """A picture from above, centred on the body: uint8 ``[env, body, row, column, team]``.

    Each team that it `sees` has a channel, which is 255 where another body covers the pixel. x runs to the right
    and y upwards.
    """

    pixels: int = option(32, "along each side", least=5, most=1024)
    range: float = option(1.0, "m from the centre to each edge", above=0)
    _: KW_ONLY
    sees: str | tuple[str, ...] | None = option(None, "the teams to show, in order; by default all, as declared")
    frame: Literal["world", "body"] = option("body", "the axes: the world's, or x along the body's heading")

    def _prepare(self, engine: Engine, team: str, name: str, identify: bool) -> Callable[[], Any]:
        if identify:
            raise ValueError(f"sensor {name!r} is a picture, whose channels already tell the teams apart")
        if is_tracing():
            raise Untraceable("it reads a bird's-eye view")
        me, seen = engine.model.team(team), seen_teams(engine, self.sees)
        launch = engine.launch(birds_eye.paint, me, seen, self.range, self.pixels, self.frame == "body")
        allocate = engine.allocator((engine.count(team), self.pixels, self.pixels, len(seen)), torch.uint8)

        def read() -> Tensor:
            launch(image := allocate().zero_())
            return image

        return read


def seen_teams(engine: Engine, sees: str | tuple[str, ...] | None) -> Any:
    return engine.model.teams(engine.plan.embodied if sees is None else sees)
