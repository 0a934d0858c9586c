"""Figures of a robot that may be given as ``(low, high)``, to be drawn for each env, agent and episode."""

import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

from torch import Tensor

from covey.sim.engine import Engine
from covey.sim.kernels import draws
from covey.util import options

Varied: TypeAlias = float | tuple[float, float]


class WithRanges(options.Checked):
    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in options.values(self).items():
            if isinstance(value, tuple) and isinstance(value[0] if value else None, float) and value[0] > value[1]:
                raise ValueError(f"{name} must be a number, or a range with its low end first; got {value}")


def ends_of(value: Varied) -> tuple[float, float]:
    return value if isinstance(value, tuple) else (value, value)


def drawn(engine: Engine, team: str, name: str, value: Varied) -> Any:
    """``[env, agent]``, the same throughout an episode; or else the number that `value` is."""
    if not isinstance(value, tuple):
        return value
    shares = engine.prepared(_sampler, team)(-1 - zlib.crc32(f"{team} {name}".encode()))
    return value[0] + (value[1] - value[0]) * shares


def for_each_entry(value: Any) -> Any:
    """What is `drawn`, for a tensor with one more axis."""
    return value[..., None] if isinstance(value, Tensor) else value


def _sampler(engine: Engine, team: str) -> Callable[..., Tensor]:
    return engine.query(draws.sample, (engine.count(team),), False)
