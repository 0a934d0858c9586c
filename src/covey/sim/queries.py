"""The launches behind `World`'s queries. `Engine.prepared` makes each one once."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from covey.core.resources import require_memory
from covey.sim.engine import Engine, kind_of
from covey.sim.kernels import distances, draws, surfaces, tensors

Query: TypeAlias = Callable[..., Tensor]

_BYTES_PER_PAIR = 32  # while the list of pairs is being made


def offset(engine: Engine, a: str, b: str, all_pairs: bool) -> Query:
    pairs, shape = _pairs(engine, a, b, all_pairs)
    return engine.query(distances.offset, (*shape, 2), pairs)


def distance(engine: Engine, a: str, b: str, all_pairs: bool) -> Query:
    pairs, shape = _pairs(engine, a, b, all_pairs)
    return engine.query(distances.distance, shape, pairs)


def progress(engine: Engine, a: str, b: str, all_pairs: bool) -> Query:
    pairs, shape = _pairs(engine, a, b, all_pairs)
    return engine.query(distances.progress, shape, pairs)


def clearance(engine: Engine, a: str, b: str, all_pairs: bool) -> Query:
    pairs, shape = _pairs(engine, a, b, all_pairs)
    kinds = [kind_of(engine.plan.team(name).shape) for name in (a, b)]
    return engine.query(surfaces.clearance, shape, pairs, kinds)


def all_within(engine: Engine, a: str, b: str) -> Query:
    return engine.query(distances.all_within, (), _pairs(engine, a, b, False)[0], dtype=torch.bool)


def clearance_at(engine: Engine, team: str, points: int) -> Query:
    return engine.query(surfaces.clearance_at, (points, engine.count(team)), engine.team(team))


def nearest(engine: Engine, a: str, b: str) -> Query:
    return engine.query(distances.nearest, (engine.count(a),), engine.team(a), engine.team(b))


def touching(engine: Engine, a: str, b: str) -> Query:
    return engine.query(surfaces.touching, (engine.count(a),), engine.team(a), engine.team(b))


def draw(engine: Engine, shape: tuple[int, ...], gaussian: bool) -> Query:
    if not all(isinstance(n, int) and n >= 0 for n in shape):
        raise ValueError(f"a draw's shape must be whole numbers, got {shape}. Give its other arguments by name")
    return engine.query(draws.sample, shape, gaussian)


def join(engine: Engine, layout: tuple[tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device], ...]) -> Query:
    """For parts with these shapes, strides, dtypes and devices."""
    shapes = [shape for shape, *_ in layout]
    agents = max((shape[1] for shape in shapes if len(shape) > 1), default=0)
    if not shapes or any(shape[:2] not in ((engine.num_envs, 1), (engine.num_envs, agents)) for shape in shapes):
        raise ValueError(f"join needs tensors [env, agent, ...] or [env, 1, ...], got {[list(s) for s in shapes]}")
    widths = [math.prod(shape[2:]) for shape in shapes]

    def flat(part: Tensor, width: int) -> Tensor:
        return part.reshape(*part.shape[:2], width).expand(-1, agents, -1)

    def readable(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
        one_agent = torch.empty_strided(shape[2:], strides[2:], device="meta")
        return one_agent.is_contiguous() and (dtype, device) == (torch.float32, engine.device)

    if len(layout) > tensors.PARTS or not all(readable(*each) for each in layout):
        return lambda *parts: torch.cat([flat(p.float(), n) for p, n in zip(parts, widths, strict=True)], -1)

    launch, allocate = engine.bare_launch(tensors.join, sum(widths)), engine.allocator((agents, sum(widths)))
    unused = [torch.empty(1, 1, 0, device=engine.device)] * (tensors.PARTS - len(layout))

    def run(*parts: Tensor) -> Tensor:
        out = allocate()
        if not launch.recorded:  # Later calls pass only addresses, which these views share with the parts.
            parts = tuple(map(flat, parts, widths))
        launch(*parts, *unused, out)
        return out

    return run


def _pairs(engine: Engine, a: str, b: str, all_pairs: bool) -> tuple[Tensor, tuple[int, ...]]:
    """The pairs of bodies, ``[1, pair, 2]``, and the axes that they fill after ``[env]``."""
    ours, theirs = engine.indices(a), engine.indices(b)
    n, m = len(ours), len(theirs)
    if all_pairs:
        require_memory(_BYTES_PER_PAIR * n * m, f"all pairs of {n:,} {a!r} and {m:,} {b!r}", engine.device)
        pairs = torch.cartesian_prod(ours, theirs)
        return pairs[pairs[:, 0] != pairs[:, 1]][None], (n, m - (a == b))
    if m not in (1, n):
        raise ValueError(f"cannot pair {n} {a!r} with {m} {b!r} one to one: pass all_pairs=True")
    return torch.stack([ours, theirs.expand(n)], -1)[None], (n,)
