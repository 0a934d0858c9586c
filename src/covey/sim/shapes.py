"""The shapes a body can have. Length lies along the body's own x axis."""

import hashlib
import math
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

import numpy as np

from covey.util.options import Checked, option


@dataclass(frozen=True)
class Disc(Checked):
    """A solid disc."""

    radius: float = option(0.05, "m", above=0)


@dataclass(frozen=True)
class Line(Checked):
    """A segment along the body's x axis, centred on its position."""

    length: float = option(0.5, "m", above=0)


@dataclass(frozen=True)
class Box(Checked):
    """A rectangle, with its length along the body's x axis."""

    length: float = option(0.3, "m", above=0)
    width: float = option(0.1, "m", above=0)
    _: KW_ONLY
    hollow: bool = option(False, "four walls that push from both sides, with room inside")


@dataclass(frozen=True)
class Polygon(Checked):
    """A solid outline, convex or not. `points` is ``[corner, 2]``: metres from the body's position, either way round.

    The body turns about its position, which counts as its centre of mass.
    """

    points: tuple[tuple[float, float], ...]

    def __post_init__(self) -> None:
        import shapely

        super().__post_init__()
        if len(set(self.points)) < 3:
            raise ValueError(f"a polygon needs three or more different points, got {self.points}")
        if not (outline := shapely.Polygon(self.points)).is_valid:
            raise ValueError(f"a polygon's outline must not meet itself: {shapely.is_valid_reason(outline)}")


@dataclass(frozen=True, eq=False)
class FloorPlan:
    blocked: np.ndarray
    """Bool ``[row, column]``, with the bottom row first. It has a ring of cells added, for all that lies beyond."""
    cell: float
    """m"""
    origin: tuple[float, ...]
    """x and y (m) of the bottom left corner within that ring, and the angle (rad) by which it is turned about that."""

    @property
    def grid_corner(self) -> np.ndarray:
        """m: the ring's bottom left corner."""
        return self.in_metres(np.array([-1, -1]))

    @property
    def corners(self) -> np.ndarray:
        """``[4, 2]`` m: those within the ring, anticlockwise from the origin."""
        return self.in_metres(np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * np.subtract(self.blocked.shape[::-1], 2))

    def in_metres(self, cells: np.ndarray) -> np.ndarray:
        """``[..., 2]``, from x and y in cells from the origin."""
        cos, sin = math.cos(self.origin[2]), math.sin(self.origin[2])
        return np.asarray(self.origin[:2] + self.cell * cells @ [[cos, sin], [-sin, cos]])


class Map:
    """The shape that `Blueprint.add_map` gives its team: floor plans, of which each env has one."""

    def __init__(self, plans: tuple[FloorPlan, ...]) -> None:
        self.plans, digest = plans, hashlib.sha256()
        for plan in plans:
            digest.update(repr((plan.blocked.shape, plan.cell, plan.origin)).encode() + plan.blocked.tobytes())
        self._digest = digest.hexdigest()

    def __repr__(self) -> str:
        return f"Map({len(self.plans)} floor plans, {self._digest[:16]})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Map) and other._digest == self._digest

    def __hash__(self) -> int:
        return hash(self._digest)


Shape: TypeAlias = Disc | Line | Box | Polygon | Map


def size_of(shape: Shape) -> tuple[float, ...]:
    """m: (length, width), (length,), or (radius,) of a disc or of the circle around a polygon. A map has none."""
    if isinstance(shape, Box):
        return shape.length, shape.width
    if isinstance(shape, Polygon):
        return (max(math.hypot(*point) for point in shape.points),)
    return () if isinstance(shape, Map) else (shape.radius if isinstance(shape, Disc) else shape.length,)


def bounding_radius(shape: Shape) -> float:
    """m. It is not for a map."""
    return math.hypot(*size_of(shape)) / (1 if isinstance(shape, Disc | Polygon) else 2)


def inertia_of(shape: Shape) -> float:
    """kg m^2 per kg, about the body's position."""
    if not isinstance(shape, Polygon):
        return math.hypot(*size_of(shape)) ** 2 / (2 if isinstance(shape, Disc) else 12)
    a, b = np.array(shape.points), np.roll(shape.points, -1, 0)
    areas = a[:, 0] * b[:, 1] - a[:, 1] * b[:, 0]
    return float(areas @ (a * a + a * b + b * b).sum(1) / (6 * areas.sum()))


def half_width(shape: Shape) -> float:
    """m: how near its centre can come to a wall. It is not for a map."""
    if isinstance(shape, Polygon):
        import shapely

        return float(shapely.Point(0, 0).distance(shapely.LinearRing(shape.points)))
    return 0.0 if isinstance(shape, Line) else min(size_of(shape)) / (1 if isinstance(shape, Disc) else 2)
