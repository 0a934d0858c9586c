"""Exact shortest paths, to set `world.path_distance` beside."""

import numpy as np
import shapely
from scipy.sparse import csgraph


def exact_lengths(walls, radius, starts, ends):
    """m, by the full visibility graph of the `walls`, a shapely area, once they are grown by the `radius`."""
    grown = walls.buffer(radius, quad_segs=4) if radius else walls
    inner, corners = grown.buffer(-1e-6), []
    shapely.prepare(inner)
    for ring in shapely.get_rings(shapely.get_parts(shapely.orient_polygons(grown))):
        points = shapely.get_coordinates(ring)[:-1] @ [1, 1j]
        corners.append(points[((np.roll(points, -1) - points) * (points - np.roll(points, 1)).conj()).imag > 1e-12])
    corners = np.concatenate(corners)
    corners = np.c_[corners.real, corners.imag]

    def straight(a, b):
        lines = shapely.linestrings(np.stack(np.broadcast_arrays(a, b), -2))
        return np.where(shapely.intersects(inner, lines), np.inf, shapely.length(lines))

    between = csgraph.dijkstra(csgraph.csgraph_from_dense(straight(corners[:, None], corners), null_value=np.inf))
    pairs = zip(straight(starts[:, None], corners), straight(ends[:, None], corners), strict=True)
    return np.minimum([(first[:, None] + between + last).min() for first, last in pairs], straight(starts, ends))


def descend(world, steps, stride=0.1, directions=12):
    """The path distance that is left, ``[env, agent]``, where no move of `stride` metres lowers it any more."""
    pos = world["agents"].pos.clone()
    turns = np.arange(directions) * 2 * np.pi / directions
    moves, left = (
        pos.new_tensor(stride * np.c_[np.cos(turns), np.sin(turns)]),
        world.path_distance("agents", "goals", around="walls"),
    )
    for _ in range(steps):
        least, which = world.path_distance("agents", "goals", around="walls", at=pos[:, :, None] + moves).min(-1)
        if not (least < left).any():
            break
        pos, left = pos + moves[which] * (least < left)[..., None], least.minimum(left)
    return left
