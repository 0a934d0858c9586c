"""From envs to an image: choosing the view, remembering trails, and laying out a grid."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from covey.core.env import Env
from covey.core.picture import Figure, Mark, Picture, View, marks_of
from covey.render.painting import corners_of, paint
from covey.render.surface import Surface
from covey.util import options
from covey.util.resources import require_memory
from covey.util.torch_mode import standard_mode

_MARGIN = 0.05  # of the view's longer side
_OUTSKIRTS = 0.25  # of a bounded world's longer side: a body further out than this is parked
_GUTTER = 2  # pixels on each side of a tile
_MOST_TILES = 400


@dataclass(frozen=True, kw_only=True)
class Shot(options.Checked):
    """The keywords of `Env.render`."""

    size: int = options.option(512, "pixels along the longer side of each env's picture", least=32, most=4096)
    view: tuple[float, float] | View | None = options.option(None, "m: (low, high), or that for x and for y")
    follow: str | None = options.option(None, "the name of a body to keep in the middle")
    trail: int = options.option(0, "how many of the latest pictures leave a trail", least=0, most=10_000)

    @property
    def corners(self) -> np.ndarray | None:
        if self.view is None:
            return None
        corners = np.broadcast_to(self.view, (2, 2)).T
        if np.abs(corners).max() > 1e9:
            raise ValueError(f"view must lie within a million kilometres of the origin, got {self.view}")
        if not (corners[0] < corners[1]).all():
            raise ValueError(f"view must give the low end of each axis first, got {self.view}")
        return corners


class Camera:
    """An env's `render`. It remembers no more of each env than its trail and its view."""

    def __init__(self) -> None:
        self._tracks: dict[int, _EpisodeTrack] = {}

    def __call__(self, env: Env, which: Any, **keywords: Any) -> np.ndarray:
        shot = options.build(Shot, keywords)
        pictures = self.watch(env, which, shot)
        require_memory(12 * len(pictures) * shot.size**2, f"{len(pictures)} pictures of size {shot.size}")
        tiles = [self._tracks[i].paint(p, shot) if isinstance(p, Picture) else _fit(p, shot) for i, p in pictures]
        return tiles[0] if len(tiles) == 1 else _grid(tiles)

    @standard_mode()
    def watch(self, env: Env, which: Any, shot: Shot) -> list[tuple[int, Picture | np.ndarray]]:
        """Take in the present moment, without painting it."""
        chosen = options.read("the env to draw", which, int | tuple[int, ...], least=0, most=env.num_envs - 1)
        indices = chosen if isinstance(chosen, tuple) else (chosen,)
        if not 1 <= len(indices) <= _MOST_TILES:
            raise ValueError(f"a picture can show from 1 to {_MOST_TILES} envs, got {len(indices)}")
        pictures = [(i, env.picture(i)) for i in indices]
        for i, picture in pictures:
            if isinstance(picture, Picture):
                track = self._tracks.get(i)
                if track is None or track.episode != picture.episode or track.step > picture.step:
                    track = self._tracks[i] = _EpisodeTrack(picture)
                track.add(picture, shot.trail)
        return pictures


class _EpisodeTrack:
    """One episode of one env, so far."""

    def __init__(self, first: Picture) -> None:
        self.episode, self.step = first.episode, first.step
        self._history: collections.deque[dict[str, np.ndarray]] = collections.deque()
        self._seen = np.array([bounds or (-1.0, 1.0) for bounds in first.bounds]).T  # [low and high, axis] m
        if maps := [_mapped_area(figure) for figure in first.figures if figure.cells is not None]:
            self._seen = np.concatenate(maps)
        self._followed: np.ndarray | None = None

    def add(self, picture: Picture, trail: int) -> None:
        if self._history and picture.step == self.step:
            self._history.pop()
        self._history.append({figure.name: figure.pos for figure in picture.figures if figure.moves})
        while len(self._history) > trail + 1:
            self._history.popleft()
        self.step = picture.step
        drawn = _in_play(picture) if picture.names else [*map(_extent, marks_of(picture.canvas))]
        points = np.concatenate([self._seen, *drawn])
        points = points[np.isfinite(points).all(1)]
        self._seen = np.stack([points.min(0), points.max(0)])  # It only grows, so a video does not pump.

    def paint(self, picture: Picture, shot: Shot) -> np.ndarray:
        chosen = shot.corners if shot.view else picture.view and np.array(picture.view).T
        corners = self._seen if chosen is None else chosen
        span = np.ptp(corners, axis=0)
        if chosen is None:  # The image's shape must not change from one picture to the next.
            span = np.full(2, (2.0 if shot.follow else span.max()) * (1 + 2 * _MARGIN))
        width, height = (max(2, 2 * round(shot.size * side / span.max() / 2)) for side in span)
        fields = [mark for mark in marks_of(picture.canvas) if mark.kind == "field"]
        surface = Surface(width, height, self._centre(picture, shot.follow, corners), shot.size / span.max(), fields)
        paint(surface, picture, {name: self._trail(name) for name in self._history[-1]})
        return surface.finish()

    def _centre(self, picture: Picture, follow: str | None, corners: np.ndarray) -> np.ndarray:
        if follow is not None and follow not in picture.names:
            raise options.unknown("body to follow:", follow, picture.names)
        self._followed = next((figure.pos for figure in picture.figures if figure.name == follow), self._followed)
        return np.asarray(corners.mean(0)) if follow is None or self._followed is None else self._followed

    def _trail(self, name: str) -> np.ndarray:
        """Back to when the body last appeared, or jumped."""
        points = [self._history[-1][name]]
        longest = np.ptp(self._seen, axis=0).max() / 8
        for positions in list(self._history)[-2::-1]:
            if name not in positions or math.dist(positions[name], points[-1]) > longest:
                break
            points.append(positions[name])
        return np.array(points[::-1])


def _mapped_area(figure: Figure) -> np.ndarray:
    """``[corner, 2]`` m. A ROS map has a wide border of unknown cells, which is left out."""
    assert figure.cells is not None
    (first, across, _, up), inner = corners_of(figure), figure.cells[1:-1, 1:-1]
    shown = ~inner if figure.cells[0, 0] else np.ones_like(inner)
    x, y = ((np.flatnonzero(shown.any(axis))[[0, -1]] + (0, 1)) / inner.shape[1 - axis] for axis in (0, 1))
    return np.array([first + i * (across - first) + j * (up - first) for i in x for j in y])


def _in_play(picture: Picture) -> list[np.ndarray]:
    """The corners of each body, but for those that are parked far outside the bounds."""
    low, high = np.array([bounds or (-math.inf, math.inf) for bounds in picture.bounds]).T  # [axis] m
    sides = high - low
    slack = _OUTSKIRTS * np.where(np.isfinite(sides), sides, 2.0).max()
    outlines = (corners_of(each) if each.cells is None else _mapped_area(each) for each in picture.figures)
    return [each for each in outlines if (each.max(0) >= low - slack).all() and (each.min(0) <= high + slack).all()]


def _extent(mark: Mark) -> np.ndarray:
    """m, ``[point, 2]``"""
    radius = mark.detail if mark.kind in ("disc", "ring") else 0.0
    return np.concatenate([mark.points - radius, mark.points + radius])


def _fit(image: np.ndarray, shot: Shot) -> np.ndarray:
    """Another library's own image."""
    if shot.view or shot.follow or shot.trail:
        raise ValueError("view, follow and trail are for scenarios: another library's env draws itself")
    height, width = (max(2, 2 * round(shot.size * side / max(image.shape[:2]) / 2)) for side in image.shape[:2])
    return np.array(Image.fromarray(image).convert("RGB").resize((width, height), Image.Resampling.LANCZOS))


def _grid(tiles: Sequence[np.ndarray]) -> np.ndarray:
    height, width, _ = tiles[0].shape
    columns = min(len(tiles), math.ceil(math.sqrt(len(tiles) * height / width)))
    rows = math.ceil(len(tiles) / columns)
    padded = [*tiles, *[np.full_like(tiles[0], 255)] * (rows * columns - len(tiles))]
    framed = np.pad(padded, [(0, 0), (_GUTTER,) * 2, (_GUTTER,) * 2, (0, 0)], constant_values=215)
    return np.concatenate([np.concatenate(row, 1) for row in np.split(framed, rows)])
