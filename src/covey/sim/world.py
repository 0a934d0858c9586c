"""What a scenario's hooks receive: the bodies, queries about them, and random numbers."""

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.compiler.numbers import is_number
from covey.sim import joints, messages, queries, spawning
from covey.sim.bodies import Bodies, Memory, describe
from covey.sim.engine import Engine
from covey.sim.live_options import as_float
from covey.sim.plan import as_names
from covey.sim.shapes import Map
from covey.util import options


class World:
    """A batch of worlds. The library may hand a hook only some of the envs, so never store its size.

    Queries between teams `a` and `b` pair body i of `a` with body i of `b` (or with its only body), giving
    ``[env, a]``. With ``all_pairs=True`` they give ``[env, a, b]``; if `a` is `b`, each body skips itself,
    giving ``[env, a, a - 1]``. Every query returns a fresh tensor.
    """

    __slots__ = ("_bodies", "_draws", "_engine", "_hook", "_memory", "_prepared", "device", "num_envs")

    def __init__(self, engine: Engine) -> None:
        self.num_envs, self.device = engine.num_envs, engine.device
        self._engine = engine
        self._bodies = {name: Bodies(engine, team) for name, team in engine.plan.teams.items()}
        self._memory = Memory(engine)
        self._prepared: Callable[..., queries.Query] = engine.prepared
        self._hook = ""
        self._draws = 0  # made by the current hook

    def __getitem__(self, team: str) -> Bodies:
        if team not in self._bodies:
            raise options.unknown("team", team, self._bodies)
        return self._bodies[team]

    @property
    def teams(self) -> tuple[str, ...]:
        """Their names. ``world[name]`` gives a team's `Bodies`."""
        return self._engine.teams

    @property
    def memory(self) -> Memory:
        """The ``[env, ...]`` tensors that `Blueprint.remember` declared, by name. Assign to one to change it."""
        return self._memory

    @property
    def dt(self) -> float:
        """s: the length of a step."""
        return self._engine.plan.settings.dt

    @property
    def max_steps(self) -> int:
        """The time limit of an episode."""
        return self._engine.plan.max_steps

    @property
    def steps(self) -> Tensor:
        """``[env]``: the steps taken in this episode. It goes up as the physics runs."""
        return self._engine.steps

    def offset(self, a: str, b: str, *, all_pairs: bool = False) -> Tensor:
        """m: from the centre of `a` to the centre of `b`, with a last axis of 2."""
        return self._prepared(queries.offset, a, b, all_pairs)()

    def distance(self, a: str, b: str, *, all_pairs: bool = False) -> Tensor:
        """m, between centres."""
        return self._prepared(queries.distance, a, b, all_pairs)()

    def progress(self, a: str, b: str, *, all_pairs: bool = False) -> Tensor:
        """m: how much `distance` fell in the latest step."""
        return self._prepared(queries.progress, a, b, all_pairs)()

    def clearance(self, a: str, b: str, *, all_pairs: bool = False) -> Tensor:
        """m, between surfaces; negative when the bodies overlap."""
        return self._prepared(queries.clearance, a, b, all_pairs)()

    def clearance_at(self, points: Tensor, team: str) -> Tensor:
        """m, ``[env, point, body]``: from `points` ``[env, point, 2]`` to each surface; negative inside."""
        if not isinstance(points, Tensor) or points.ndim != 3 or points.shape[::2] != (self.num_envs, 2):
            found = list(points.shape) if isinstance(points, Tensor) else type(points).__name__
            raise ValueError(f"points must be a tensor of shape [{self.num_envs}, point, 2], got {found}")
        points = points.to(self.device, torch.float32).contiguous()
        return self._prepared(queries.clearance_at, team, points.shape[1])(points)

    def path_distance(self, a: str, b: str, *, around: str, at: Tensor | None = None, margin: float = 0.0) -> Tensor:
        """m, ``[env, a]``: like `distance`, but by the shortest way `around` a map; or infinite, if there is none.

        The way is wide enough for the bodies of `a`, with `margin` metres to spare on each side. To measure from other
        points than theirs, such as `prev_pos`, give those as `at`, ``[env, a, ..., 2]``. docs/maps.md has its accuracy.
        """
        shape, points = self._starts(a, at)
        return self._prepared(queries.path_distance, a, b, around, margin, math.prod(shape[2:-1]))(points).view(
            shape[:-1]
        )

    def waypoint(
        self, a: str, b: str, *, around: str, ahead: float = 0.5, at: Tensor | None = None, margin: float = 0.0
    ) -> Tensor:
        """m, ``[env, a, 2]``: the point `ahead` metres along the way that `path_distance` measures.

        It is the position of `b` if that is nearer, and the start itself if there is no way. It has no gradient.
        """
        shape, points = self._starts(a, at)
        metres = ahead if is_number(ahead) else options.read("ahead", ahead, float, least=0)
        return self._prepared(queries.waypoint, a, b, around, margin, math.prod(shape[2:-1]))(
            metres, points.detach()
        ).view(shape)

    def _starts(self, team: str, at: Tensor | None) -> tuple[torch.Size, Tensor]:
        """The shape of the points that paths start from, and those as ``[env, point, 2]``."""
        points, batch = self[team].pos if at is None else at, (self.num_envs, len(self[team]))
        if not isinstance(points, Tensor) or points.ndim < 3 or (*points.shape[:2], points.shape[-1]) != (*batch, 2):
            raise ValueError(f"at must be a tensor of shape [{batch[0]}, {batch[1]}, ..., 2], got {describe(points)}")
        return points.shape, points.to(self.device, torch.float32).flatten(1, -2).contiguous()

    def all_within(self, a: str, b: str, distance: float) -> Tensor:
        """Bool ``[env]``: every active body of `a` has its centre less than `distance` m from its partner's."""
        return self._prepared(queries.all_within, a, b)(as_float(distance))

    def nearest(self, a: str, b: str | None = None) -> Tensor:
        """m, ``[env, a]``: the `distance` to the nearest other active body of `b` (by default, of `a`).

        It is infinite if there is none.
        """
        return self._prepared(queries.nearest, a, b or a)()

    def touching(self, a: str, b: str | None = None, *, margin: float = 0.0) -> Tensor:
        """``[env, a]``, as floats: how many other bodies of `b` (by default, of `a`) each body touches.

        That means a `clearance` of `margin` metres or less, with both active, whether they collide or not.
        """
        return self._prepared(queries.touching, a, b or a)(as_float(margin))

    def visible(self, a: str, b: str, *, blocked_by: str | Sequence[str]) -> Tensor:
        """Bool ``[env, a, b]``, paired as by `all_pairs`: the line between their centres meets none of those teams.

        The two do not block their own view, and an inactive body neither sees, is seen, nor blocks.
        """
        return self._prepared(queries.visible, a, b, as_names(blocked_by))()

    def hear(self, listeners: str, speakers: str | None = None) -> Tensor:
        """``[env, listener, speaker, channel]``: what arrives of the latest messages, paired as by `all_pairs`.

        One that is out of range or blocked, is lost, or has an inactive body at either end reads as zeros.
        """
        return self._prepared(messages.hear, listeners, speakers or listeners)()

    def safe_moves(self, team: str, *, avoid: str | Sequence[str] = (), margin: float = 0.01) -> Tensor:
        """Bool ``[env, agent, move]``, for `Scenario.action_mask`: the discrete moves that leave room to stop.

        That is `margin` metres short of the teams in `avoid` (by default, all that it collides with), and
        within the bounds. Teammates are trusted to do the same. If no move is safe, the least bad one is allowed.
        """
        room = self._prepared(queries.room_to_stop, team, as_names(avoid))(as_float(margin))
        return room >= room.amax(-1, keepdim=True).clamp_max_(0.0)

    def settle_joints(self) -> None:
        """Lay each rod between its anchors, and let each lock that was given no angle hold the present one.

        This follows every `reset`. Call it yourself after moving joined bodies at another time.
        """
        if self._engine.plan.pins:
            self._engine.placements += 1
            self._engine.prepared(joints.settler)()

    def join(self, *parts: Tensor) -> Tensor:
        """``[env, agent, feature]``: like ``torch.cat(parts, -1)``, in float32.

        Each part is flattened after its second axis. One that is ``[env, 1, ...]`` is repeated for every agent.
        """
        agents = max((part.shape[1] for part in parts if part.ndim > 1), default=0)
        if not parts or any(part.shape[:2] not in ((self.num_envs, 1), (self.num_envs, agents)) for part in parts):
            shapes = [list(part.shape) for part in parts]
            raise ValueError(f"join needs tensors [env, agent, ...] or [env, 1, ...], got {shapes}")
        flat = (part if part.ndim == 3 else part.reshape(*part.shape[:2], part.shape[2:].numel()) for part in parts)
        return torch.cat([x if x.shape[1] == agents else x.expand(-1, agents, -1) for x in map(Tensor.float, flat)], -1)

    def uniform(self, *shape: int, low: Any = 0.0, high: Any = 1.0, stream: str | None = None) -> Tensor:
        """``[env, *shape]``: uniform between `low` and `high`.

        Draws follow from the seed, env, episode, step, hook, and their order within the hook. Give a draw
        that is made only sometimes its own `stream` name, which takes the place of hook and order.
        """
        draw = self._prepared(queries.draw, shape, False)(self._stream(stream))
        result: Tensor = low + (high - low) * draw
        return result

    def normal(self, *shape: int, mean: Any = 0.0, std: Any = 1.0, stream: str | None = None) -> Tensor:
        """``[env, *shape]``: Gaussian. See `uniform`."""
        result: Tensor = mean + std * self._prepared(queries.draw, shape, True)(self._stream(stream))
        return result

    def integers(self, *shape: int, below: int, stream: str | None = None) -> Tensor:
        """``[env, *shape]``: whole numbers from 0 up to but not including `below`. See `uniform`."""
        below = options.read("below", below, int, least=1, most=2**16)
        return self.uniform(*shape, high=below, stream=stream).long().clamp_max_(below - 1)

    def permutation(self, count: int, *, stream: str | None = None) -> Tensor:
        """``[env, count]``: the numbers from 0 to `count` - 1, shuffled. See `uniform`."""
        return self.uniform(count, stream=stream).argsort(dim=-1, stable=True)

    def scatter(
        self,
        *teams: str,
        within: Any,
        gap: float = 0.0,
        avoid: str | Sequence[str] = (),
        where: Tensor | None = None,
        stream: str | None = None,
    ) -> None:
        """Place the teams' bodies uniformly at random, in order, with centres at least `gap` metres apart.

        `within` is ``(low, high)`` for both axes, or ``((x_low, x_high), (y_low, y_high))``, in metres; or the name
        of a map. Centres also stay `gap` from the outlines of the teams in `avoid`, which do not move. No part of
        a body is put on a polygon or map that is in `avoid`, or whose `collide` accepts one of the teams.
        With `where` (bool ``[env, body]``), only those bodies move, and they stay `gap` from the other active ones.
        """
        self._engine.placements += 1
        spawning.scatter(self._engine, teams, within, gap, as_names(avoid), where, self._stream(stream))

    def _stream(self, name: str | None) -> int:
        if name is not None:
            return zlib.crc32(name.encode())
        self._draws += 1
        return self._draws << 32 | zlib.crc32(self._hook.encode())


def maps_in(world: World) -> dict[str, Map]:
    """By their teams."""
    return world._engine.plan.maps
