"""A world's polygons and maps as the tables of `kernels.types.Layouts`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from covey.sim.kernels import types
from covey.sim.kernels.launch import struct
from covey.sim.plan import Plan
from covey.sim.shapes import FloorPlan, Map, Polygon, bounding_radius, inertia_of
from covey.util.resources import require_memory

_BYTES_PER_EDGE = 400  # while the tables are being made


class _EdgeTables(NamedTuple):
    edges: np.ndarray
    runs: np.ndarray
    before: np.ndarray
    counts: np.ndarray
    """``[bin]``: how many edges."""
    room: np.ndarray = np.zeros((0, 0), np.int16)
    frame: Sequence[float] = (0, 0, 0, 0)
    interior: Sequence[float] = (0, 0, 0)


def layouts_of(plan: Plan, device: torch.device) -> Any:
    spans: dict[Polygon | Map, tuple[int, int]] = {}  # the first of its tables, and how many it has
    for team in plan.teams.values():
        for shape in team.shapes:
            if isinstance(shape, Polygon | Map) and shape not in spans:
                spans[shape] = sum(count for _, count in spans.values()), len(getattr(shape, "plans", [shape]))
    of_body = [
        spans.get(shape, (0, 1))  # type: ignore[arg-type]
        for team in plan.teams.values()
        for shape in team.shapes * (team.count // len(team.shapes))
    ]
    bin_cells = _bin_cells(plan)
    tables = _tables(tuple(spans), bin_cells) | {"of_body": np.array(of_body, np.int32)}
    return struct(types.Layouts, on_device(tables, device) | {"bin_cells": bin_cells})


def on_device(tables: dict[str, np.ndarray], device: torch.device) -> dict[str, Any]:
    return {name: torch.from_numpy(table).to(device) for name, table in tables.items()}


def room_of(blocked: np.ndarray) -> np.ndarray:
    """See `Layouts.room`."""
    from scipy import ndimage

    if not blocked.any():
        return np.full(blocked.shape, max(blocked.shape), np.int16)
    return np.asarray(ndimage.distance_transform_cdt(~blocked) - ndimage.distance_transform_cdt(blocked), np.int16)


def starts_of(sizes: Sequence[int]) -> np.ndarray:
    return np.cumsum([0, *sizes])[:-1]


def _bin_cells(plan: Plan) -> int:
    """A bin is twice as wide as the largest body that moves, so most searches look into few."""
    cells = [each.cell for team in plan.teams.values() if isinstance(team.shape, Map) for each in team.shape.plans]
    radii = [bounding_radius(shape) for team in plan.teams.values() if team.dynamic for shape in team.shapes]
    return min(max(math.ceil(4 * max(radii, default=0) / max(cells, default=math.inf)), 2), 32)


@functools.lru_cache(maxsize=2)  # A run makes several worlds of one plan.
def _tables(shapes: tuple[Polygon | Map, ...], bin_cells: int) -> dict[str, np.ndarray]:
    parts: list[_EdgeTables] = []
    for shape in shapes:
        parts += (
            [_of_floor(each, bin_cells) for each in shape.plans] if isinstance(shape, Map) else [_of_polygon(shape)]
        )
    cells, bins = starts_of([part.room.size for part in parts]), starts_of([len(part.counts) for part in parts])
    grids = [(cell, *part.room.shape[::-1], first) for part, cell, first in zip(parts, cells, bins, strict=True)]
    return {
        "frames": np.array([part.frame for part in parts], np.float32).reshape(-1, 4),
        "interiors": np.array([part.interior for part in parts], np.float32).reshape(-1, 3),
        "grids": np.array(grids, np.int32).reshape(-1, 4),
        "room": np.concatenate([np.zeros(0, np.int16), *(part.room.ravel() for part in parts)]),
        "starts": np.concatenate([[0], *(part.counts for part in parts)]).cumsum(dtype=np.int32),
        # One more, since a compiled step also reads in the lanes that have no edge to read.
        "edges": np.concatenate([*(part.edges for part in parts), np.zeros((1, 4))], dtype=np.float32),
        "runs": np.concatenate([*(part.runs for part in parts), np.zeros((1, 4))], dtype=np.float32),
        "before": np.concatenate([*(part.before for part in parts), np.zeros((1, 2))], dtype=np.float32),
    }


def _of_polygon(polygon: Polygon) -> _EdgeTables:
    import shapely

    outline = shapely.geometry.polygon.orient(shapely.Polygon(np.divide(polygon.points, bounding_radius(polygon))))
    ring = np.array(shapely.remove_repeated_points(outline.exterior).coords)  # anticlockwise, and closed
    directions = np.diff(ring, axis=0) / np.linalg.norm(np.diff(ring, axis=0), axis=1, keepdims=True)
    previous = np.roll(directions, 1, 0)
    convex = previous[:, :1] * directions[:, 1:] > previous[:, 1:] * directions[:, :1]
    inner = outline.centroid if outline.contains(outline.centroid) else outline.representative_point()
    interior = inner.x, inner.y, inertia_of(polygon) / bounding_radius(polygon) ** 2
    edges = np.c_[ring[:-1], ring[1:]]
    return _EdgeTables(edges, edges, np.where(convex, previous, directions), np.array([len(edges)]), interior=interior)


def _of_floor(plan: FloorPlan, bin_cells: int) -> _EdgeTables:
    """Sides of cells that lie in a row are joined into one edge, as far as the end of their bin."""
    blocked, (rows, columns) = plan.blocked, plan.blocked.shape
    require_memory(_BYTES_PER_EDGE * int(np.diff(blocked).sum()), "the edges of this map")
    found = [_edges(blocked, np.array(way), bin_cells) for way in ((1, 0), (0, 1), (-1, 0), (0, -1))]
    edges, runs, before, cells = map(np.concatenate, zip(*found, strict=True))
    across, up = math.ceil(columns / bin_cells), math.ceil(rows / bin_cells)
    bins = cells[:, 1] // bin_cells * across + cells[:, 0] // bin_cells
    order = bins.argsort(kind="stable")
    frame = (*plan.grid_corner, plan.origin[2], plan.cell)
    return _EdgeTables(
        edges[order], runs[order], before[order], np.bincount(bins, minlength=across * up), room_of(blocked), frame
    )


def _edges(blocked: np.ndarray, way: np.ndarray, bin_cells: int) -> tuple[np.ndarray, ...]:
    """Those that lead that `way`: each with its run, the direction before it, and its first cell's column and row."""
    right, padded = np.array([way[1], -way[0]]), np.pad(blocked, 1, mode="edge")
    # The cells that have a side along that way, in order along each row or column.
    exposed = blocked & ~padded[1 + right[1] :, 1 + right[0] :][: len(blocked), : blocked.shape[1]]
    cells = np.argwhere(exposed)[:, ::-1] if way[0] else np.argwhere(exposed.T)
    cells = cells[:: way.sum()]
    starts_run = (np.diff(cells, axis=0, prepend=cells[:1]) != way).any(1)
    starts_edge = starts_run | np.diff(cells // bin_cells, axis=0, prepend=cells[:1]).any(1)

    def joined(starts: np.ndarray) -> Any:
        return np.c_[cells[starts] + (1 + right - way) / 2, cells[np.roll(starts, -1)] + (1 + right + way) / 2]

    first = cells[starts_edge]
    (x, y), (across, up) = (first + 1 - way).T, right
    convex = ~(padded[y, x] | padded[y + up, x + across])
    runs = joined(starts_run)[starts_run.cumsum()[starts_edge] - 1]
    return joined(starts_edge), runs, np.where(convex[:, None], right, way), first
