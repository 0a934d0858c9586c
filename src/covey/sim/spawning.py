"""Random placement that either succeeds or is refused within seconds."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.compiler.numbers import is_number, of_numbers
from covey.sim.engine import Engine
from covey.sim.kernels import draws
from covey.sim.kernels.launch import struct
from covey.sim.shapes import Map, Polygon, bounding_radius
from covey.util import nested, options

_REHEARSAL_ROUNDS, _ROUNDS = 20, 1000
_MOST_TAKEN = 0.95  # of an area. The odds that all of `draws.TRIES` land there are below 1e-90.

Interval = tuple[float, float]


def scatter(
    engine: Engine, teams: tuple[str, ...], within: Any, gap: Any, avoid: tuple[str, ...], where: Any, stream: int
) -> None:
    """See `World.scatter`."""
    if isinstance(within, str) and within.isidentifier():
        within = engine.prepared(_extent, within)
    x, y = (_area if _is_constant(within) else _area.__wrapped__)(within)
    width, height = x[1] - x[0], y[1] - y[0]
    if width < 0 or height < 0:
        raise ValueError(f"within must give the low end of each axis first, got {within}")
    gap = _read_gap(gap)
    launch, count, everyone, obstacles = engine.prepared(_prepare, teams, avoid, where is None)
    if where is not None and (getattr(where, "dtype", None) != torch.bool or where.shape != (engine.num_envs, count)):
        raise ValueError(f"where must be a bool tensor [env, body] = [{engine.num_envs}, {count}]")
    if engine.surely_fits:
        engine.surely_fits = _is_roomy(engine, teams, obstacles, width * height, gap)
    if not _are_too_many(count, width, height, gap):
        # Starting again rescues an unlucky layout. A rehearsal gets few rounds, so that what passes it is all but
        # sure to succeed in the many rounds of every later episode.
        rounds = max(1, min(_REHEARSAL_ROUNDS, 2048 // count)) if engine.rehearsing else _ROUNDS
        launch(float(rounds), x[0], y[0], width, height, gap, stream, everyone if where is None else where.contiguous())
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
    numbers, structure = nested.leaves_and_structure(within)
    live = any(map(is_number, numbers))  # Then only its form can be checked.
    form = structure.unflatten([0.0 if is_number(each) else each for each in numbers]) if live else within
    checked = options.read("within", form, Interval | tuple[Interval, Interval])
    area = within if live else checked
    return area if isinstance(checked[0], tuple) else (area, area)


@of_numbers
def _read_gap(gap: Any) -> Any:
    return options.read("gap", gap, float, least=0)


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
    launch = engine.launch(draws.scatter, struct(draws.Placement, placement), engine.flags)
    return launch, len(order), engine.allocator((0,), torch.bool)(), [*dict.fromkeys([*avoid, *obstacles])]


def _are_too_many(count: int, width: float, height: float, gap: float) -> bool:
    """By Oler's bound on how many points fit in a rectangle at least `gap` apart."""
    return (count - 1) * gap * gap > 2 / math.sqrt(3) * width * height + (width + height) * gap


def _is_roomy(engine: Engine, teams: tuple[str, ...], obstacles: list[str], area: float, gap: float) -> bool:
    """Whether so much of the `area` is free for each body, wherever the others lie, that it is sure to find a place."""
    placed, others = ([engine.plan.teams[name] for name in names] for names in (teams, obstacles))
    if any(isinstance(team.shape, Polygon | Map) for team in placed + others):
        return False
    if others and engine.fields["size"]._version:  # They are no longer as declared.
        return False
    reaches = [gap + max(map(bounding_radius, team.shapes)) for team in others for _ in range(team.count)]
    reaches += [gap] * (sum(team.count for team in placed) - 1)
    return math.pi * sum(reach**2 for reach in reaches) <= _MOST_TAKEN * area
