"""The tables behind `World.path_distance`, which let a step look a distance up, for any start and goal.

Paths join the centres of cells by the moves of a king or a knight. The distances between all pairs of cells would be
too many, so they are kept between waypoints: one for each part of each square block of cells. Blocks take nine colours
in a 3 x 3 pattern, and each cell knows its distance to the nearest waypoint of each colour. On a small map, every
cell is a waypoint.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch

from covey.sim.kernels import types
from covey.sim.kernels.launch import struct
from covey.sim.kernels.paths import NEARBY
from covey.sim.layouts import on_device, room_of, starts_of
from covey.sim.shapes import Map
from covey.util.resources import require_memory

_MOST_WAYPOINTS = 2048  # on one floor plan
_MOST_LENGTHS = 2**24  # on all of them together
_BYTES_PER_CELL = 500  # that a path may use, while the tables are being made
_MOVES = ((1, 0), (0, 1), (1, 1), (1, -1), (2, 1), (2, -1), (1, 2), (1, -2))


class _RoadmapTables(NamedTuple):
    room: np.ndarray
    nearest_free: np.ndarray
    waypoints: np.ndarray
    approaches: np.ndarray
    lengths: np.ndarray
    counts: np.ndarray


def roadmap_of(floors: Map, radius: float, device: torch.device) -> Any:
    """For bodies whose centres stay `radius` metres from the walls."""
    return struct(types.Roadmap, on_device(_tables(floors, radius), device))


@functools.lru_cache(maxsize=2)  # A run makes several worlds of one plan.
def _tables(floors: Map, radius: float) -> dict[str, np.ndarray]:
    most = min(_MOST_WAYPOINTS, math.isqrt(_MOST_LENGTHS // len(floors.plans)))
    parts = [_roads(plan.blocked, radius / plan.cell, most) for plan in floors.plans]
    cells = starts_of([part.room.size for part in parts])
    usable = starts_of([len(part.waypoints) for part in parts])
    lengths = starts_of([part.lengths.size for part in parts])
    grids = [(cell, *part.room.shape[::-1], first) for part, cell, first in zip(parts, cells, lengths, strict=True)]
    nearest_free = [
        part.nearest_free + np.array([0, 0, first], np.int32) for part, first in zip(parts, usable, strict=True)
    ]
    flat = {name: np.concatenate([getattr(p, name).ravel() for p in parts]) for name in _RoadmapTables._fields}
    counts = flat["counts"].reshape(-1, 2)
    return flat | {"grids": np.array(grids, np.int32), "counts": counts, "nearest_free": np.concatenate(nearest_free)}


def _roads(blocked: np.ndarray, radius: float, most: int) -> _RoadmapTables:
    """Lengths are in cells. The `radius` is kept from the centres of blocked cells, so no gap that fits is closed."""
    from scipy import ndimage
    from scipy.sparse import csgraph

    clear = ndimage.distance_transform_edt(~blocked) if blocked.any() else np.full(blocked.shape, np.inf)
    usable = ~blocked & (clear >= min(radius, clear.max()))
    require_memory(_BYTES_PER_CELL * (count := int(usable.sum())), "the path distances on this map")
    numbers = np.where(usable, usable.cumsum(dtype=np.int32).reshape(usable.shape) - 1, -1)
    rows, columns = ndimage.distance_transform_edt(~usable, return_distances=False, return_indices=True)
    starts, ends, steps = _moves(numbers)
    graph, (chosen, colours, side) = _graph(starts, ends, steps, count), _waypoints(numbers, most)
    waypoint_at = np.zeros(count, np.int16)
    waypoint_at[chosen] = np.arange(len(chosen))
    waypoints, approaches = np.zeros((count, NEARBY), np.int16), np.full((count, NEARBY), np.inf, np.float32)
    for colour in np.unique(colours):
        found = csgraph.dijkstra(graph, indices=chosen[colours == colour], min_only=True, return_predecessors=True)
        approaches[:, colour], waypoints[:, colour] = found[0], waypoint_at[found[2].clip(0)]
    # Waypoints are joined to those that their cells know, and wherever a move leads from one's region to another's.
    own, to_own = waypoints[np.arange(count), approaches.argmin(1)], approaches.min(1)
    known = np.arange(len(chosen)).repeat(NEARBY), waypoints[chosen].ravel(), approaches[chosen].ravel()
    bordering = own[starts], own[ends], to_own[starts] + steps + to_own[ends]
    direct = np.full((len(chosen),) * 2, np.inf)
    for a, b, length in (known, bordering):
        np.minimum.at(direct, (a[a != b], b[a != b]), length[a != b])
    lengths = csgraph.dijkstra(csgraph.csgraph_from_dense(direct, null_value=np.inf), directed=False)
    nearest_free = np.stack([columns, rows, numbers[rows, columns]], -1, dtype=np.int32).reshape(-1, 3)
    counts = np.array([len(chosen), side], np.int32)
    return _RoadmapTables(room_of(~usable), nearest_free, waypoints, approaches, lengths.astype(np.float32), counts)


def _moves(numbers: np.ndarray) -> tuple[np.ndarray, ...]:
    """The two cells and the length of each move whose rectangle is all usable. `numbers` is -1 for other cells."""
    padded, moves = np.pad(numbers, 2, constant_values=-1), []

    def beside(x: int, y: int) -> np.ndarray:
        return padded[2 + y :, 2 + x :][: len(numbers), : numbers.shape[1]]

    for x, y in _MOVES:
        covered = [beside(i, j) >= 0 for i in range(x + 1) for j in range(min(y, 0), max(y, 0) + 1)]
        free = np.logical_and.reduce(covered)
        moves.append((numbers[free], beside(x, y)[free], np.full(np.count_nonzero(free), math.hypot(x, y))))
    return tuple(map(np.concatenate, zip(*moves, strict=True)))


def _graph(starts: np.ndarray, ends: np.ndarray, steps: np.ndarray, count: int) -> Any:
    from scipy import sparse

    one_way = sparse.csr_array((steps, (starts, ends)), shape=(count, count))
    return one_way + one_way.T


def _waypoints(numbers: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Their cells' numbers, their colours, and the side of a block. Each is as near the middle of that as it can be."""
    from scipy import ndimage

    rows, columns = np.nonzero(numbers >= 0)
    side = 1 if len(rows) <= most else math.ceil(math.sqrt(1.5 * len(rows) / most))
    spaced = rows + rows // side, columns + columns // side  # With a gap between the blocks.
    apart = np.zeros([axis.max() + 1 for axis in spaced], bool)
    apart[spaced] = True
    parts = ndimage.label(apart)[0][spaced]
    order = np.lexsort((np.hypot(rows % side - (side - 1) / 2, columns % side - (side - 1) / 2), parts))
    _, firsts, sizes = np.unique(parts[order], return_index=True, return_counts=True)
    chosen = order[firsts[np.argsort(-sizes, kind="stable")[:most]]]
    return chosen, rows[chosen] // side % 3 * 3 + columns[chosen] // side % 3, side
