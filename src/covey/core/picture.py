"""What one env looks like, as plain data in metres. An env describes it, and `covey.render` paints it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from covey.util.colors import as_numbers, rgb

View: TypeAlias = tuple[tuple[float, float], tuple[float, float]]
"""m: ``((x_low, x_high), (y_low, y_high))``"""


class Mark(NamedTuple):
    kind: Literal["disc", "ring", "line", "polygon", "text", "field"]
    points: np.ndarray
    """``[point, 2]`` m"""
    color: np.ndarray
    """Red, green, blue and opacity."""
    detail: Any = None
    """A radius (m), a line's width, the text, or a field's values."""


class Canvas:
    """What `Scenario.draw` draws on, in metres. Marks lie under the solid bodies, and text lies over them.

    A position is anything ``[..., 2]``, so one call draws many marks; other arguments are one value, or one for
    each. A `color` is a name, whole numbers that pick from the palette, or red, green and blue from 0.0 to 1.0.
    """

    def __init__(self) -> None:
        self._marks: list[Mark] = []

    def disc(self, pos: Any, radius: Any, color: Any = "grey", *, opacity: Any = 1.0, fill: bool = True) -> None:
        """A disc of `radius` metres, or without `fill`, a ring."""
        self._add("disc" if fill else "ring", _points(pos)[:, None], color, opacity, as_numbers(radius, "radius"))

    def line(self, start: Any, end: Any, color: Any = "grey", *, opacity: Any = 1.0, width: float = 1.5) -> None:
        """`width` is in pixels of a picture 512 wide."""
        ends = np.stack(np.broadcast_arrays(as_numbers(start, "start"), as_numbers(end, "end")), -2)
        self._add("line", _points(ends).reshape(-1, 2, 2), color, opacity, as_numbers(width, "width"))

    def polygon(self, corners: Any, color: Any = "grey", *, opacity: Any = 1.0) -> None:
        """`corners` is ``[..., corner, 2]``."""
        corners = as_numbers(corners, "corners")
        if corners.ndim < 2 or corners.shape[-2] < 3:
            raise ValueError(f"corners must be [..., 3 or more, 2], got shape {list(corners.shape)}")
        self._add("polygon", _points(corners).reshape(-1, *corners.shape[-2:]), color, opacity, np.zeros(()))

    def text(self, pos: Any, text: Any, color: Any = "black") -> None:
        """A label at `pos`."""
        self._add("text", _points(pos)[:, None], color, 1.0, np.array(text, dtype=str))

    def field(self, values: Any, within: View, color: Any = "green") -> None:
        """A heat map under everything else: `values` ``[x, y]``, from 0 to 1, on cells that fill `within`."""
        values = as_numbers(values, "values")
        if values.ndim < 2 or values.size != np.prod(values.shape[-2:]):
            raise ValueError(f"a field's values must be [x, y] or [1, x, y], got shape {list(values.shape)}")
        corners = as_numbers(within, "within").reshape(2, 2).T
        self._marks.append(Mark("field", corners, np.r_[rgb(color)[0], 1], values.reshape(values.shape[-2:])))

    def _add(self, kind: Any, points: np.ndarray, color: Any, opacity: Any, detail: np.ndarray) -> None:
        parts = rgb(color), as_numbers(opacity, "opacity").reshape(-1, 1).clip(0, 1), detail.ravel()
        count = len(points) if len(points) != 1 else max(map(len, parts))
        if any(len(part) not in (1, count) for part in parts):
            raise ValueError(f"{count} marks need one color, opacity and size, or {count} of each")
        points, colors, opacities, details = (np.broadcast_to(x, (count, *x.shape[1:])) for x in (points, *parts))
        shown = opacities[:, 0] > 0
        marks = zip(points[shown], np.c_[colors, opacities][shown], details[shown], strict=True)
        self._marks += [Mark(kind, *mark) for mark in marks]


def marks_of(canvas: Canvas) -> list[Mark]:
    return canvas._marks


@dataclass(frozen=True, kw_only=True)
class Figure:
    """One body."""

    name: str
    shape: Literal["disc", "line", "box", "hollow", "polygon", "map"]
    pos: np.ndarray
    angle: float
    size: np.ndarray
    """m: radius, length, or length and width."""
    color: np.ndarray
    role: Literal["marker", "solid", "agent"]
    """A marker, such as a goal, is painted flat on the ground."""
    moves: bool = False
    outline: np.ndarray | None = None
    """``[corner, 2]`` m, in its own frame: of a polygon; or of a map, anticlockwise from its bottom left."""
    cells: np.ndarray | None = None
    """Bool ``[row, column]``: a map's blocked ones, bottom row first, within a ring that stands for what is beyond."""
    heading: bool = False
    """Whether it matters which way it faces."""
    message: np.ndarray | None = None
    """``[channel]``: what it last said."""
    rays: np.ndarray | None = None
    """``[ray, 3]``: the x and y at which each lidar ray ends, and 1 if it hit something there."""


@dataclass(frozen=True, kw_only=True)
class Picture:
    figures: list[Figure]
    """The active bodies."""
    names: tuple[str, ...]
    """Of all bodies, active or not."""
    episode: int
    step: int
    canvas: Canvas = dataclasses.field(default_factory=Canvas)
    view: View | None = None
    bounds: tuple[tuple[float, float] | None, tuple[float, float] | None] = (None, None)


def _points(value: Any) -> np.ndarray:
    points = as_numbers(value, "a position")
    if points.shape[-1:] != (2,):
        raise ValueError(f"a position must be [..., 2], got shape {list(points.shape)}")
    return points.reshape(-1, 2)
