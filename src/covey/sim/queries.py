"""The launches behind `World`'s queries. `Engine.prepared` makes each one once."""

import math
import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from covey.sim.autograd import carried
from covey.sim.controls import ActionDecoder
from covey.sim.differentiable import DifferentiableEngine
from covey.sim.dynamics import Holonomic
from covey.sim.engine import Engine
from covey.sim.kernels import distances, draws, paths, shield, sight, surfaces
from covey.sim.kernels.launch import struct
from covey.sim.model import kind_of
from covey.sim.roadmaps import roadmap_of

Query: TypeAlias = Callable[..., Tensor]


def offset(engine: Engine, a: str, b: str, all_pairs: bool) -> Query:
    pairs, shape = _pairs(engine, a, b, all_pairs)

    def slope(engine: DifferentiableEngine, value: Tensor) -> Tensor:
        return carried(value, _offsets(engine, "pos", pairs).view_as(value))

    return engine.query(distances.offset, (*shape, 2), pairs, slope=slope)


def distance(engine: Engine, a: str, b: str, all_pairs: bool) -> Query:
    pairs, shape = _pairs(engine, a, b, all_pairs)

    def slope(engine: DifferentiableEngine, value: Tensor) -> Tensor:
        return carried(value, _offsets(engine, "pos", pairs).norm(dim=-1).view_as(value))

    return engine.query(distances.distance, shape, pairs, slope=slope)


def progress(engine: Engine, a: str, b: str, all_pairs: bool) -> Query:
    pairs, shape = _pairs(engine, a, b, all_pairs)

    def slope(engine: DifferentiableEngine, value: Tensor) -> Tensor:
        before, after = (_offsets(engine, field, pairs).norm(dim=-1) for field in ("prev_pos", "pos"))
        return carried(value, (before - after).view_as(value))

    return engine.query(distances.progress, shape, pairs, slope=slope)


def clearance(engine: Engine, a: str, b: str, all_pairs: bool) -> Query:
    pairs, shape = _pairs(engine, a, b, all_pairs)
    kinds = [kind_of(engine.plan.team(name).shape) for name in (a, b)]
    _refuse_two_maps(engine, a, b)

    def slope(engine: DifferentiableEngine, value: Tensor) -> Tensor:
        return engine.replayed(value, "clearance", engine.model.kinds, pairs[0])

    return engine.query(surfaces.clearance, shape, pairs, kinds, slope=slope)


def all_within(engine: Engine, a: str, b: str) -> Query:
    return engine.query(distances.all_within, (), _pairs(engine, a, b, False)[0], dtype=torch.bool)


def clearance_at(engine: Engine, team: str, count: int) -> Query:
    def slope(engine: DifferentiableEngine, value: Tensor, points: Tensor) -> Tensor:
        return engine.replayed(value, "clearance_at", engine.model.team(team), points=points.clone())

    return engine.query(surfaces.clearance_at, (count, engine.count(team)), engine.model.team(team), slope=slope)


def nearest(engine: Engine, a: str, b: str) -> Query:
    def slope(engine: DifferentiableEngine, value: Tensor) -> Tensor:
        pairs, shape = engine.prepared(_pairs, a, b, True)
        lengths = _offsets(engine, "pos", pairs).norm(dim=-1).where(engine.whole("active")[:, pairs[0, :, 1]], math.inf)
        return carried(value, lengths.unflatten(1, shape).amin(-1).nan_to_num(posinf=0.0)) if shape[1] else value

    teams = engine.model.team(a), engine.model.team(b)
    return engine.query(distances.nearest, (engine.count(a),), *teams, slope=slope)


def path_distance(engine: Engine, a: str, b: str, around: str, margin: float, each: int) -> Query:
    """From `each` points for each body of `a`, ``[env, a * each, 2]``."""
    fixed = _paths(engine, a, b, around, margin, each)

    def slope(engine: DifferentiableEngine, value: Tensor, points: Tensor) -> Tensor:
        return engine.replayed(value, "path_distance", *fixed, points=points.clone())

    return engine.query(paths.distance, (engine.count(a) * each,), *fixed, slope=slope)


def waypoint(engine: Engine, a: str, b: str, around: str, margin: float, each: int) -> Query:
    """Likewise, after the metres ahead."""
    return engine.query(paths.waypoint, (engine.count(a) * each, 2), *_paths(engine, a, b, around, margin, each))


def _paths(engine: Engine, a: str, b: str, around: str, margin: float, each: int) -> tuple[Any, ...]:
    floors, count = engine.plan.map(around), engine.count(a)
    if engine.count(b) not in (1, count) or {a, b} & engine.plan.maps.keys():
        raise ValueError(f"a path needs one body of {b!r} for each of {a!r}, or one for all; and neither is a map")
    roads = roadmap_of(floors, engine.plan.path_radius(a, margin), engine.device)
    return roads, engine.plan.teams[around].bodies.start, engine.model.team(b), each * count // engine.count(b)


def touching(engine: Engine, a: str, b: str) -> Query:
    _refuse_two_maps(engine, a, b)
    return engine.query(surfaces.touching, (engine.count(a),), engine.model.team(a), engine.model.team(b))


def visible(engine: Engine, a: str, b: str, blockers: tuple[str, ...]) -> Query:
    pairs, shape = _pairs(engine, a, b, True)
    targets, look = pairs[..., 1].view(1, *shape), engine.prepared(sight_lines, a, shape[1], blockers)
    return lambda: look(targets.expand(engine.num_envs, -1, -1))


def sight_lines(engine: Engine, team: str, count: int, blockers: tuple[str, ...]) -> Query:
    """From indices on the body axis, ``[env, body, count]``, to whether each body of the `team` sees those."""
    fixed = engine.model.team(team), engine.model.teams(blockers)
    look = engine.query(sight.visible, (engine.count(team), count), *fixed, dtype=torch.bool)
    return lambda targets: look(targets.int().contiguous()) if count else targets.bool()


def room_to_stop(engine: Engine, team: str, obstacles: tuple[str, ...]) -> Query:
    agent, settings = engine.plan.team(team).agent, engine.plan.settings
    if not agent or agent.dynamics != Holonomic() or agent.radio or agent.action_space or agent.controls.delay:
        raise ValueError(f"the shield is for agents that push with no delay and do nothing else, unlike {team!r}")
    if engine.plan.continuous_actions or agent.controls.multidiscrete:
        raise ValueError("the shield needs one discrete choice of move: pass continuous_actions=False")
    me = engine.plan.teams[team]
    obstacles = obstacles or tuple(n for n, t in engine.plan.teams.items() if me.accepts(t) and t.accepts(me))
    moves = ActionDecoder(agent.controls, agent.dynamics.ranges, None, False, engine.device)._table
    assert moves is not None
    early = (settings.substeps + 1) / (2 * settings.substeps)
    robot = struct(shield.Robot, {"team": engine.model.team(team), "moves": moves, "dt": settings.dt, "early": early})
    shape = (engine.count(team), len(moves))
    return engine.query(shield.room, shape, engine.model.physics, robot, engine.model.teams(obstacles))


def draw(engine: Engine, shape: tuple[int, ...], gaussian: bool) -> Query:
    if not all(isinstance(n, int) and n >= 0 for n in shape):
        raise ValueError(f"a draw's shape must be whole numbers, got {shape}. Give its other arguments by name")
    return engine.query(draws.sample, shape, gaussian)


def noise(engine: Engine, like: Tensor, stream: str, *, gaussian: bool = True) -> Tensor:
    """Draws shaped `like` a tensor ``[env, ...]``, from a stream of the library's own."""
    draws: Tensor = engine.prepared(draw, tuple(like.shape[1:]), gaussian)(zlib.crc32(stream.encode()) | 1 << 62)
    return draws


def _pairs(engine: Engine, a: str, b: str, all_pairs: bool) -> tuple[Tensor, tuple[int, ...]]:
    """The pairs of bodies, ``[1, pair, 2]``, and the axes that they fill after ``[env]``."""
    ours, theirs = engine.model.indices(a), engine.model.indices(b)
    n, m = len(ours), len(theirs)
    if all_pairs:
        return engine.model.pairs(a, b)[None], (n, m - (a == b))
    if m not in (1, n):
        raise ValueError(f"cannot pair {n} {a!r} with {m} {b!r} one to one: pass all_pairs=True")
    return torch.stack([ours, theirs.expand(n)], -1)[None], (n,)


def _refuse_two_maps(engine: Engine, a: str, b: str) -> None:
    if {a, b} <= engine.plan.maps.keys():
        raise ValueError(f"there is no clearance between two maps, such as {a!r} and {b!r}")


def _offsets(engine: DifferentiableEngine, field: str, pairs: Tensor) -> Tensor:
    """``[env, pair, 2]``"""
    points = engine.whole(field)
    return points.index_select(1, pairs[0, :, 1]) - points.index_select(1, pairs[0, :, 0])
