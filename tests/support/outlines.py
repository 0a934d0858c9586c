"""Bodies as Shapely has them."""

import numpy as np
import shapely
from shapely import affinity

import covey

SKIN = 1 / 150  # m
WEDGE = covey.Polygon([(0.15, 0), (-0.08, 0.1), (-0.08, -0.1)])
ELL = covey.Polygon([(-0.1, -0.1), (-0.1, 0.15), (-0.03, 0.15), (-0.03, -0.03), (0.15, -0.03), (0.15, -0.1)])


def at_the_origin(shape):
    """A disc is only its centre."""
    if isinstance(shape, covey.Polygon):
        return shapely.Polygon(shape.points)
    if isinstance(shape, covey.Box):
        box = shapely.box(-shape.length / 2, -shape.width / 2, shape.length / 2, shape.width / 2)
        return box.exterior if shape.hollow else box
    if isinstance(shape, covey.Line):
        return shapely.LineString([(-shape.length / 2, 0), (shape.length / 2, 0)])
    return shapely.Point(0, 0)


def posed(outline, pos, angle):
    return affinity.translate(affinity.rotate(outline, angle, (0, 0), use_radians=True), *pos)


def outlines_of(world, team):
    """``[env, body]``, for a team whose bodies all have its first shape."""
    bodies, outline = world[team], at_the_origin(world[team].shape)
    poses = zip(bodies.pos.flatten(0, 1).tolist(), bodies.angle.flatten().tolist(), strict=True)
    return np.array([posed(outline, *pose) for pose in poses]).reshape(bodies.angle.shape)


def blocked_area(cells, cell, origin=(0, 0, 0)):
    """`cells` has the top row first."""
    rows, columns = np.nonzero(np.asarray(cells)[::-1])
    squares = shapely.union_all(shapely.box(columns, rows, columns + 1, rows + 1))
    return posed(affinity.scale(squares, cell, cell, origin=(0, 0)), origin[:2], origin[2])


def ray_lengths(area, pos, angle, rays, reach):
    """``[ray]`` m, over a full turn."""
    turns = angle + np.arange(rays) * 2 * np.pi / rays
    ends = np.add(pos, reach * np.c_[np.cos(turns), np.sin(turns)])
    inside = shapely.intersection(shapely.linestrings(np.stack(np.broadcast_arrays(pos, ends), 1)), area)
    return np.nan_to_num(shapely.distance(shapely.Point(pos), inside), nan=reach)
