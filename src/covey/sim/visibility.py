"""A floor plan's visibility graph, for a body with a radius: the corners at which paths bend, and who sees them.

The walls are grown by the radius, and that outline is simplified by less than the slack that a line of sight has.
Lengths are in the spacings of a grid of clearances.
"""

import cmath
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from covey.sim.kernels import clearances
from covey.sim.kernels.forms import in_form
from covey.sim.kernels.launch import Launch, struct
from covey.sim.shapes import FloorPlan
from covey.util.resources import require_memory

_LEAST_RADIUS = 0.1  # cells
_SIMPLIFIED = 0.8 * (1 - clearances.TIGHTEST)  # of the radius
_FEWEST_BLOCKS, _MOST_BLOCKS = 32, 160  # along the longer side. More make a query quicker, and take more rays to fill.
_BLOCKS_AT_1000_CORNERS = 750  # It falls with the square of their number, to bound the time.
_MOST_ROUNDED = 3000  # points of the outlines. With more, it pays to have fewer corners, and paths a little longer.
_SHARPEST, _FARTHEST = 1.85, 1.6  # of a corner that stands for several: rad of turn, and radii from the wall
_SHUT = 0.55  # of the radius: no line of sight passes a point with less clearance
_SEALINGS = 3  # Closing one gap may make another.
_MOST_REFINED = 500_000  # cells
_LEAST_BLOCK = 1.5  # cells
_WEDGE_SLACK, _WIDEST_WEDGE = 0.1, 1.4  # rad to either side of its axis
_BYTES_PER_SAMPLE = 48  # while the clearances are being measured
_CORNERS_AT_ONCE = 2048


class VisibilityGraph:
    """It finds its `corners` at once, and the rest in `connect`."""

    def __init__(self, plan: FloorPlan, radius: float) -> None:
        """`radius` is in metres."""
        cells = max(0.999 * radius / plan.cell, _LEAST_RADIUS)  # So that a gap as wide as the body is open.
        # The middle of a gap of an odd number of cells needs a sample, or it seems a cell narrower.
        fineness = 2 if cells < 1.99 or plan.blocked.size <= _MOST_REFINED else 1
        border = 0 if plan.blocked[0, 0] else math.ceil(cells) + 1  # cells, for a way round the outside
        self.clearances = _clearances(np.pad(plan.blocked, border, mode="edge"), fineness, fineness * cells)
        """``[row, column]``"""
        rows, columns = self.clearances.shape
        self._radius = fineness * cells
        self.corners, arrivals, turns = _corners(self.clearances, self._radius)
        """``[corner, 2]``"""
        blocks = np.clip(
            _BLOCKS_AT_1000_CORNERS * (1000 / max(len(self.corners), 1)) ** 2, _FEWEST_BLOCKS, _MOST_BLOCKS
        )
        self._block = float(math.ceil(max(max(rows, columns) / blocks, fineness * _LEAST_BLOCK)))
        self.scales = fineness, fineness * border, self._radius, self._block
        """As in `Roadmap`. So are the next three."""
        axes, halves = arrivals - turns / 2, (turns / 2 + _WEDGE_SLACK).clip(max=_WIDEST_WEDGE)
        self.wedges = np.c_[np.cos(axes), np.sin(axes), np.sin(halves)].astype(np.float32)
        gaps = 2 * np.tan(halves) * math.hypot(rows, columns) / (clearances.RAY_SPACING * self._block)
        self.ray_starts = np.r_[0, 2 * (np.ceil(gaps) + 1)].cumsum().astype(np.int32)
        self.reaches = np.zeros(self.ray_starts[-1], np.int16)

    def connect(self, advance: Callable[[int], None]) -> tuple[Any, Any]:
        """Sparse: ``[block, corner]``, what is `Roadmap.nearby`; and ``[corner, corner]``, the lengths of the edges.

        `advance` is told of each lot of corners that is done.
        """
        from scipy import sparse

        (rows, columns), count = self.clearances.shape, len(self.corners)
        blocks = (across := int(columns / self._block) + 1) * (int(rows / self._block) + 1)
        if not count:
            return sparse.csr_array((blocks, 0)), sparse.csr_array((0, 0))
        fields = {key: torch.from_numpy(getattr(self, key)) for key in ("corners", "wedges", "ray_starts", "reaches")}
        fields["clearances"] = torch.from_numpy(self.clearances.ravel())
        sizes = {"grid": (0, columns, rows, 0), "radius": self._radius, "block": self._block}
        survey, marked = struct(clearances.Survey, fields | sizes), []
        for lot in np.split(np.arange(count, dtype=np.int32), range(_CORNERS_AT_ONCE, count, _CORNERS_AT_ONCE)):
            _launch(clearances.cast_rays, survey, lot, marks := np.zeros((len(lot), blocks), bool))
            marked.append(sparse.csr_array(marks))
            advance(len(lot))
        nearby = sparse.vstack(marked).T.tocsr()
        homes = (self.corners // self._block).astype(int) @ [1, across]
        a, b = (each.astype(np.int32) for each in nearby[homes].nonzero())
        a, b = a[a < b], b[a < b]
        _launch(clearances.join, survey, a, b, seen := np.zeros(len(a), bool))
        a, b = np.r_[a[seen], b[seen]], np.r_[b[seen], a[seen]]
        nearby = nearby + sparse.csr_array((np.ones(len(a), bool), (homes[a], b)), shape=nearby.shape)
        lengths = np.linalg.norm(self.corners[a] - self.corners[b], axis=1).clip(1e-3).astype(float)
        return nearby, sparse.csr_array((lengths, (a, b)), shape=(count, count))


def _clearances(blocked: np.ndarray, fineness: int, radius: float) -> np.ndarray:
    """At the corners of cells that are so many times finer. A wall's nearest point is such a corner, so it is exact."""
    from scipy import ndimage

    require_memory(_BYTES_PER_SAMPLE * fineness**2 * blocked.size, "the path distances on this map")
    fine = np.pad(blocked.repeat(fineness, 0).repeat(fineness, 1), 1, mode="edge")
    on_wall = fine[1:, 1:] | fine[1:, :-1] | fine[:-1, 1:] | fine[:-1, :-1]
    if not on_wall.any():
        return np.full(on_wall.shape, max(on_wall.shape), np.float32)
    for _ in range(_SEALINGS):
        clearance, nearest = ndimage.distance_transform_edt(~on_wall, return_indices=True)
        if not (necks := _necks(clearance, nearest, radius)).size:
            break
        on_wall[*necks] = True
    return np.asarray(clearance, np.float32)


def _necks(clearance: np.ndarray, nearest: np.ndarray, radius: float) -> np.ndarray:
    """``[2, neck]``: the middles of the gaps that are just too narrow. A line of sight would get through those.

    `nearest` is ``[2, row, column]``: the nearest point of a wall. In a gap, neighbours have it on opposite sides.
    """
    from scipy import ndimage

    inner = clearance[:-1, :-1]
    points = np.array(np.nonzero((inner > _SHUT * radius - 1) & (inner > 0) & (inner < radius + 1)))
    found = []
    for step in ([[1], [0]], [[0], [1]]):
        ours, theirs = nearest[:, *points], nearest[:, *(points + step)]
        middles, widths = (ours + theirs) / 2, np.hypot(*(ours - theirs))
        is_gap = (widths > 2 * _SHUT * radius) & (np.hypot(*(middles - points)) <= 1.2)
        middles, along = middles[:, is_gap], (ours - theirs)[::-1, is_gap] * [[0.25], [-0.25]] / widths[is_gap]
        probes = np.array([ndimage.map_coordinates(clearance, middles + k * along, order=1) for k in range(-2, 3)])
        least = probes.min(0)
        # Between the samples, a gap that only just fits seems narrower. So does any gap near a dead end.
        is_neck = (widths[is_gap] < 2 * radius + 0.3) | (least >= probes[1:-1].min(0) - 1e-3)
        found.append(middles[:, is_neck & (least > _SHUT * radius) & (least < radius)])
    return np.concatenate(found, 1).round().astype(int)


def _corners(clearance: np.ndarray, radius: float) -> tuple[np.ndarray, ...]:
    """The outline's convex ones, ``[corner, 2]``; and for each, the angle at which it arrives, and that of its turn."""
    import contourpy
    import shapely

    # Each outline is closed, and has the floor to its left.
    outlines = map(shapely.LineString, contourpy.contour_generator(z=clearance).lines(radius))
    lines = (shapely.simplify(each, _SIMPLIFIED * radius, preserve_topology=False) for each in outlines)
    rings, found = [[complex(*point) for point in line.coords[1:]] for line in lines], [np.zeros((0, 4))]
    is_large = sum(map(len, rings)) > _MOST_ROUNDED
    for points in rings:
        ring = np.array(_squared(points, clearance, radius) if is_large else points)
        arrivals = ring - np.roll(ring, 1)
        turns = np.angle(arrivals * np.roll(arrivals, -1).conj())
        found.append(np.c_[ring.real, ring.imag, np.angle(arrivals), turns][turns > 0])
    table = np.concatenate(found)
    return table[:, :2].astype(np.float32), table[:, 2], table[:, 3]


def _squared(ring: list[complex], clearance: np.ndarray, radius: float) -> list[complex]:
    """The corners of a rounded end become one, where its two sides would meet if there is room there."""
    k = 0
    while k < len(ring) > 4:
        before, a, b, after = (ring[(k + i) % len(ring)] for i in (-1, 0, 1, 2))
        first, second = cmath.phase((a - before) * (b - a).conjugate()), cmath.phase((b - a) * (after - b).conjugate())
        if min(first, second) > 0 and first + second < _SHARPEST:
            beyond = abs(b - a) * math.sin(second) / math.sin(first + second)
            meeting = a + cmath.rect(beyond, cmath.phase(a - before))
            if abs(b - a) < 2 * radius and 0.9 * radius <= _at(clearance, meeting) <= _FARTHEST * radius:
                ring[k] = meeting
                del ring[(k + 1) % len(ring)]
                continue
        k += 1
    return ring


def _at(clearance: np.ndarray, point: complex) -> float:
    from scipy import ndimage

    return float(ndimage.map_coordinates(clearance, [[point.imag], [point.real]], order=1)[0])


def _launch(kernel: Any, survey: Any, *arrays: np.ndarray) -> None:
    """For each row of the `arrays`."""
    if len(arrays[0]):
        Launch(in_form(kernel), len(arrays[0]), torch.device("cpu"), survey, *map(torch.from_numpy, arrays))()
