"""The tables behind `World.path_distance` and `waypoint`, which let a step look a path up, for any start and goal.

A shortest path is straight but for bends at corners. So a query joins the corners that the start sees with those that
the goal sees, by a table of the distances between corners. Its result is the length of a real path, and following that
path lowers it: there is no local minimum.

On a plan with too many corners for that table, they form clusters. A path to a corner of another cluster then heads for
that cluster's hub, until it is within the cluster.
"""

import contextlib
import functools
import hashlib
import math
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import Progress

from covey.compiler import native
from covey.sim import visibility
from covey.sim.kernels import clearances, types
from covey.sim.kernels.launch import struct
from covey.sim.layouts import on_device, starts_of
from covey.sim.shapes import Map
from covey.util import files
from covey.util.resources import require_memory

MOST_CORNERS = 200_000
"""On all the floor plans of one `Map` together."""
_MOST_EXACT_WORK, _HUBS_WORK = (
    500_000_000,
    24_000_000,
)  # for one plan: its edges times the corners that are searched from
_SECTORS = 100
_SOURCES_AT_ONCE = 128
_WORTH_KEEPING = 1.0  # s of work
_WORTH_SHOWING = 200_000  # cells

Tables = dict[str, np.ndarray]


def roadmap_of(floors: Map, radius: float, device: torch.device) -> Any:
    """For bodies whose centres stay `radius` metres from the walls."""
    return struct(types.Roadmap, on_device(_tables(floors, radius), device))


def longest_path(floors: Map, radius: float) -> float:
    """m, roughly: the longest between two corners, or else the diagonal of the floor, if that is longer."""
    return float(_tables(floors, radius)["longest"].max())


@functools.lru_cache(maxsize=2)  # A run makes several worlds of one plan.
def _tables(floors: Map, radius: float) -> Tables:
    code = b"".join(Path(file).read_bytes() for file in (__file__, visibility.__file__, clearances.__file__))
    path = (
        native.cache_folder() / f"paths-{hashlib.sha256(code + repr((floors, radius)).encode()).hexdigest()[:32]}.npz"
    )
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
        return dict(np.load(file))
    start, tables = time.process_time(), _built(floors, radius)
    if time.process_time() - start > _WORTH_KEEPING:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as partial, partial.open("wb") as draft:
                np.savez(draft, **tables)  # type: ignore[arg-type]
        except OSError:  # They are only built again. Another process may also be writing the same.
            pass
    return tables


def _built(floors: Map, radius: float) -> Tables:
    console, cells = Console(stderr=True), sum(plan.blocked.size for plan in floors.plans)
    with Progress(console=console, transient=True, disable=cells < _WORTH_SHOWING or not console.is_terminal) as shown:
        task = shown.add_task("Finding the paths on the map", total=None)
        graphs = [visibility.VisibilityGraph(plan, radius) for plan in floors.plans]
        counts = np.array([len(graph.corners) for graph in graphs])
        if counts.sum() > MOST_CORNERS:
            raise ValueError(
                f"the walls of this map have {counts.sum():,} corners, and path distances allow {MOST_CORNERS:,}. "
                "Crop it, or remove its specks"
            )
        shown.update(task, total=2 * int(counts.sum()))
        parts = [_of_plan(graph, functools.partial(shown.advance, task)) for graph in graphs]
    for part, plan in zip(parts, floors.plans, strict=True):
        diagonal = math.hypot(*(np.ptp(np.flatnonzero((~plan.blocked).any(axis))) + 1 for axis in (0, 1)))
        part["longest"] = plan.cell * np.maximum(part["longest"] / part["scales"][0, 0], diagonal)
    return _joined(parts)


def _of_plan(graph: visibility.VisibilityGraph, advance: Callable[[float], None]) -> Tables:
    nearby, edges = graph.connect(advance)
    if (hubs := len(graph.corners)) * edges.nnz > _MOST_EXACT_WORK:
        edges = _thinned(edges, graph.corners)
        hubs = min(max(_HUBS_WORK // edges.nnz, math.isqrt(hubs)), hubs)
    return _lengths(edges, hubs, advance) | {
        "grids": np.array([(0, *graph.clearances.shape[::-1], 0)]),
        "scales": np.array([graph.scales], np.float32),
        "clearances": graph.clearances.ravel(),
        "corners": graph.corners,
        "wedges": graph.wedges,
        "ray_starts": np.diff(graph.ray_starts),
        "reaches": graph.reaches,
        "block_starts": np.diff(nearby.indptr),
        "nearby": nearby.indices,
        "edge_starts": np.diff(edges.indptr),
        "neighbors": edges.indices,
    }


def _thinned(edges: Any, corners: np.ndarray) -> Any:
    """Of a corner's edges in nearly one direction, as along a row of doors, only the shortest."""
    from scipy import sparse

    each = edges.tocoo()
    x, y = (corners[each.col] - corners[each.row]).T
    sectors = each.row.astype(int) * (_SECTORS + 1) + ((np.arctan2(y, x) / math.tau + 0.5) * _SECTORS).astype(int)
    np.minimum.at(shortest := np.full(len(corners) * (_SECTORS + 1), np.inf), sectors, each.data)
    kept = each.data == shortest[sectors]
    one_way = sparse.csr_array((each.data[kept], (each.row[kept], each.col[kept])), shape=edges.shape)
    return one_way.maximum(one_way.T)


def _lengths(edges: Any, wanted: int, advance: Callable[[float], None]) -> Tables:
    """A row for each of about so many hubs, and then one for each place within a cluster."""
    from scipy import sparse
    from scipy.sparse import csgraph

    if not (count := edges.shape[0]):
        return {"rows": np.zeros((0, 2), int), "to_hub": np.zeros(0), "lengths": np.zeros(0), "longest": np.zeros(1)}
    hubs = np.arange(wanted) * count // wanted  # Corners are in order along each outline, so these are spread out.
    parts = csgraph.connected_components(edges)[1]
    firsts = np.unique(parts, return_index=True)[1]
    hubs = np.union1d(hubs, firsts[~np.isin(parts[firsts], parts[hubs])])
    to_hub, _, sources = csgraph.dijkstra(edges, indices=hubs, min_only=True, return_predecessors=True)
    clusters = np.searchsorted(hubs, sources)
    order, places = clusters.argsort(kind="stable"), np.zeros(count, int)
    places[order] = np.arange(count) - np.searchsorted(clusters[order], clusters[order])
    require_memory(8 * count * (rows := len(hubs) + int(places.max()) + 1), "the path distances on this map")
    lengths = np.empty((rows, count), np.float32)
    for k in range(0, len(hubs), _SOURCES_AT_ONCE):
        lot = hubs[k : k + _SOURCES_AT_ONCE]
        lengths[k : k + len(lot)] = csgraph.dijkstra(edges, indices=lot)
        advance(len(lot) * count / len(hubs))
    each = edges.tocoo()
    inner = clusters[each.row] == clusters[each.col]
    within = sparse.csr_array((each.data[inner], (each.row[inner], each.col[inner])), shape=edges.shape)
    for place in range(places.max() + 1):  # One search serves a corner of every cluster.
        lengths[len(hubs) + place] = csgraph.dijkstra(within, indices=np.flatnonzero(places == place), min_only=True)
    return {
        "rows": count * np.c_[clusters, len(hubs) + places],
        "to_hub": to_hub,
        "lengths": lengths.ravel(),
        "longest": np.array([lengths.max(where=lengths < math.inf, initial=0)]),
    }


def _joined(parts: list[Tables]) -> Tables:
    """The plans' tables end to end. None is left empty, since a kernel reads both sides of a choice."""
    firsts = (
        starts_of([len(part[key]) for part in parts]) for key in ("clearances", "block_starts", "corners", "lengths")
    )
    for part, sample, block, corner, length in zip(parts, *firsts, strict=True):
        part["grids"] += (sample, 0, 0, block)
        part |= {key: part[key] + corner for key in ("nearby", "neighbors")} | {"rows": part["rows"] + length - corner}
    joined = {}
    for key, example in parts[0].items():
        kind, spare = (
            np.int16 if key == "reaches" else np.float32 if example.dtype.kind == "f" else np.int32,
            np.zeros((1, *example.shape[1:]), example.dtype),
        )
        tables = [part[key] for part in parts]
        is_counts = key.endswith("_starts")
        table = np.concatenate([spare] * is_counts + tables + [spare], dtype=kind)
        joined[key] = table.cumsum(dtype=np.int32) if is_counts else table
    return joined
