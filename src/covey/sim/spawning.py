"""Random placement that either succeeds or is refused within seconds."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.core import options
from covey.sim.engine import Engine
from covey.sim.kernels import draws
from covey.sim.kernels.launch import struct
from covey.sim.shapes import Map, Polygon

_REHEARSAL_ROUNDS, _ROUNDS = 20, 1000

Interval = tuple[float, float]


def scatter(
    engine: Engine, teams: tuple[str, ...], within: Any, gap: float, avoid: tuple[str, ...], where: Any, stream: int
) -> None:
    """See `World.scatter`."""
    if isinstance(within, str) and within.isidentifier():
        within = engine.prepared(_extent, within)
    x, y = (_area if _is_constant(within) else _area.__wrapped__)(within)
    width, height = x[1] - x[0], y[1] - y[0]
    if width < 0 or height < 0:
        raise ValueError(f"within must give the low end of each axis first, got {within}")
    gap = options.read("gap", gap, float, least=0)
    launch, count, everyone, obstacles = engine.prepared(_prepare, teams, avoid, where is None)
    if where is not None and (getattr(where, "dtype", None) != torch.bool or where.shape != (engine.num_envs, count)):
        raise ValueError(f"where must be a bool tensor [env, body] = [{engine.num_envs}, {count}]")
    if count <= _most_points(width, height, gap):
        launch(x[0], y[0], width, height, gap, stream, everyone if where is None else where.contiguous())
        engine.placed(teams, where)
        if not engine.take_fault():
            return
    raise ValueError(
        f"cannot place {count} bodies ({', '.join(teams)}) {gap:g} m apart in an area of {width:g} x {height:g} m"
        f"{' clear of ' + ', '.join(obstacles) if obstacles else ''}. Use fewer or smaller bodies, or a larger area"
    )


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (int, float)


@functools.lru_cache(maxsize=64)
def _area(within: Any) -> tuple[Interval, Interval]:
    area = options.read("within", within, Interval | tuple[Interval, Interval])
    return area if isinstance(area[0], tuple) else (area, area)


def _extent(engine: Engine, team: str) -> tuple[Interval, ...]:
    """The rectangle around all the floor plans of a map."""
    corners = np.concatenate([plan.corners for plan in engine.plan.map(team).plans])
    return tuple(zip(corners.min(0).tolist(), corners.max(0).tolist(), strict=True))


def _prepare(
    engine: Engine, teams: tuple[str, ...], avoid: tuple[str, ...], _all: bool
) -> tuple[Callable[..., None], int, Tensor, list[str]]:
    if not teams or len({*teams, *avoid}) != len(teams) + len(avoid):
        raise ValueError(f"scatter needs at least one team, and each only once; got {teams}, avoid={avoid}")
    plan, model = engine.plan, engine.model
    order = torch.cat([model.indices(team) for team in teams])
    if plan.maps.keys() & teams:
        raise ValueError("a map cannot be scattered")
    # A polygon or map that would not collide with them, such as a zone, is an obstacle only if it is to be avoided.
    obstacles = [
        name
        for name, team in plan.teams.items()
        if isinstance(team.shape, Polygon | Map) and name not in teams
        if name in avoid or any(team.accepts(plan.teams[each]) for each in teams)
    ]
    placement = {
        "order": torch.stack([order, model.kinds[order]], -1),
        "avoid": model.teams(avoid),
        "obstacles": model.teams(obstacles),
        "polygons": any(isinstance(plan.teams[team].shape, Polygon) for team in teams),
    }
    # Starting again rescues an unlucky layout. A rehearsal gets few rounds, so that what passes it is all but
    # sure to succeed in the many rounds of every later episode.
    rounds = max(1, min(_REHEARSAL_ROUNDS, 2048 // len(order))) if engine.rehearsing else _ROUNDS
    launch = engine.launch(draws.scatter, struct(draws.Placement, placement), rounds, engine.flags)
    return launch, len(order), engine.allocator((0,), torch.bool)(), [*dict.fromkeys([*avoid, *obstacles])]


def _most_points(width: float, height: float, gap: float) -> float:
    """Oler's bound on how many points fit in a rectangle at least `gap` apart."""
    return 2 / math.sqrt(3) * width * height / gap**2 + (width + height) / gap + 1 if gap else math.inf
