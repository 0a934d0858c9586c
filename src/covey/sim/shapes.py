"""The shapes a body can have. Length lies along the body's own x axis."""

from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from covey.core.options import Checked, option


@dataclass(frozen=True)
class Disc(Checked):
    radius: float = option(0.05, "m", above=0)


@dataclass(frozen=True)
class Line(Checked):
    length: float = option(0.5, "m", above=0)


@dataclass(frozen=True)
class Box(Checked):
    length: float = option(0.3, "m", above=0)
    width: float = option(0.1, "m", above=0)
    _: KW_ONLY
    hollow: bool = option(False, "four walls that push from both sides, with room inside")


Shape: TypeAlias = Disc | Line | Box


def size_of(shape: Shape) -> tuple[float, ...]:
    """m: (radius,), (length,) or (length, width)."""
    if isinstance(shape, Box):
        return shape.length, shape.width
    return (shape.radius if isinstance(shape, Disc) else shape.length,)
