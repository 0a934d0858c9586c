"""An anti-aliased surface with coordinates in metres."""

import functools
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from covey.core.picture import Mark

_OVERSAMPLING = 3
_USUAL_SIZE = 512  # pixels: line widths and text are given as for a picture this wide
_FAR = 20_000.0  # pixels off the image. Pillow takes time in proportion to a shape's size, seen or not.


class Surface:
    """Colours are red, green, blue and perhaps opacity, from 0 to 1."""

    def __init__(self, width: int, height: int, centre: np.ndarray, scale: float, fields: list[Mark]) -> None:
        """`scale` is pixels per metre."""
        self.size, self._centre, self._scale = np.array([width, height]), centre, scale
        self._zoom = max(width, height, 300) / _USUAL_SIZE
        self.dot = self._zoom / scale
        """m: a pixel of a picture of the usual size."""
        self.corners = centre + np.array([[-0.5], [0.5]]) * self.size / scale
        ground = Image.new("RGB", (width, height), "white")
        for field in fields:
            ground.paste(_bytes(field.color[:3]), mask=self._stretched(field))
        fine = _OVERSAMPLING * width, _OVERSAMPLING * height
        self._image = ground.resize(fine, Image.Resampling.NEAREST) if fields else Image.new("RGB", fine, "white")
        self._pen = ImageDraw.Draw(self._image, "RGBA")
        self._texts: list[tuple[Any, ...]] = []

    def disc(self, centre: Any, radius: float, color: Any, width: float | None = None) -> None:
        """With a `width`, only the rim."""
        (x, y), r = self._pixels(centre), min(abs(radius) * self._scale * _OVERSAMPLING, _FAR)
        if width is None:
            self._pen.ellipse((x - r, y - r, x + r, y + r), _bytes(color))
        else:
            self._pen.ellipse((x - r, y - r, x + r, y + r), outline=_bytes(color), width=self._width(width))

    def path(self, points: Any, color: Any, width: float, *, rounded: bool = False) -> None:
        self._pen.line(self._pixels(points), _bytes(color), self._width(width))
        for point in points if rounded else ():
            self.disc(point, 0.45 * width * self.dot, color)

    def polygon(self, points: Any, color: Any) -> None:
        self._pen.polygon(self._pixels(points), _bytes(color))

    def cells(self, filled: np.ndarray, corners: np.ndarray, color: Any) -> None:
        """Bool ``[row, column]``. All but its outermost cells lie within `corners`; those stand for what is beyond."""
        first, across, _, up = np.reshape(self._unclipped(corners), (4, 2))
        to_cells = np.linalg.inv(np.c_[(across - first) / (filled.shape[1] - 2), (up - first) / (len(filled) - 2)])
        transform = np.c_[to_cells, 1 - to_cells @ first].ravel().tolist()
        *rgb, opacity = _bytes((*color, 1.0)[:4])
        shades = Image.fromarray(filled * np.uint8(opacity))
        beyond = opacity * int(filled[0, 0]) // 4
        self._image.paste(
            tuple(rgb), mask=shades.transform(self._image.size, Image.Transform.AFFINE, transform, fillcolor=beyond)
        )

    def text(self, centre: Any, text: str, color: Any, size: float = 13, anchor: str = "mm") -> None:
        place = [value / _OVERSAMPLING for value in self._pixels(centre)]
        self._texts.append((place, text, _bytes(color[:3]), _font(round(size * self._zoom)), anchor))

    def finish(self) -> np.ndarray:
        image = self._image.reduce(_OVERSAMPLING)
        pen = ImageDraw.Draw(image)
        for text in self._texts:
            pen.text(*text)
        return np.array(image)

    def _unclipped(self, points: Any) -> Any:
        return _OVERSAMPLING * ((np.asarray(points) - self._centre) * (self._scale, -self._scale) + self.size / 2)

    def _pixels(self, points: Any) -> list[float]:
        return [max(min(_FAR, each), -_FAR) for each in self._unclipped(points).ravel().tolist()]  # NaN is far too.

    def _width(self, width: float) -> int:
        return max(1, round(width * self._zoom * _OVERSAMPLING))

    def _stretched(self, field: Mark) -> Image.Image:
        cells = Image.fromarray((200 * np.nan_to_num(field.detail.T[::-1]).clip(0, 1)).astype(np.uint8))
        (left, bottom), (right, top) = (self.corners - field.points[0]) / np.ptp(field.points, axis=0) * cells.size
        extent = left, cells.height - top, right, cells.height - bottom
        return cells.transform(tuple(self.size.tolist()), Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)


def _bytes(color: Any) -> tuple[int, ...]:
    return tuple([int(255 * part + 0.5) for part in color])


@functools.cache
def _font(size: int) -> Any:
    return ImageFont.load_default(max(size, 6))  # It is built into Pillow, so no font can be missing.
