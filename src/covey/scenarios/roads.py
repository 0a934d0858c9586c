"""The map of `road_traffic`: a ring road round a crossroads, with one lane each way and traffic on the right.

Each rectangle of streets gives two closed routes, one in each direction. They cross and merge at the five junctions.
"""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import direction
from covey.sim import Canvas

LANE = 0.2  # m wide
STREETS_X, STREETS_Y = (-2.05, 0.0, 2.05), (-1.8, 0.0, 1.8)  # m: the middles of the streets
BEND = 0.4  # m: the radius of a turn, along the middle of the street
SAMPLES = 1024  # of each route, evenly spaced
STAGGER = 0.35  # m: each lane of a block has a spot this far before its middle, so all spots are over 0.7 m apart

_ASPHALT, _KERB, _GRASS = (0.8, 0.8, 0.82), (0.42, 0.42, 0.46), (0.88, 0.94, 0.85)


@dataclass(frozen=True)
class Roads:
    """Tables of the routes. A place on the map is a `route`, and how many metres `along` it, of any number of laps."""

    lengths: Tensor
    """``[route]`` m"""
    lines: Tensor
    """``[route, sample, 4]``: x and y of the lane's centre line (m), and its unit tangent. The last is the first."""
    junctions: Tensor
    """``[junction, 2]`` m: where streets meet, with the ring's corners."""
    spots: Tensor
    """``[spot, 2]`` m: where cars may start."""
    spot_routes: Tensor
    """``[spot, choice]``: the routes through each."""
    spot_along: Tensor
    """``[spot, choice]`` m"""

    def at(self, route: Tensor, along: Tensor) -> tuple[Tensor, Tensor]:
        """The point of the centre line (m) and its tangent, each ``[..., 2]``."""
        table = self.lines.to(along.device).flatten(0, 1)
        place = along * (SAMPLES / self.lengths.to(along.device))[route]
        row, share = route * (SAMPLES + 1) + (place.floor() % SAMPLES).long(), place - place.floor()
        found = torch.embedding(table, row).lerp(torch.embedding(table, row + 1), share[..., None])
        return found[..., :2], found[..., 2:]

    def offset(self, route: Tensor, along: Tensor, points: Tensor) -> Tensor:
        """``[..., 2]`` m: how far `points` are ahead of a place on the centre line, and to its left."""
        centre, tangent = self.at(route, along)
        return in_frame(points - centre, tangent)

    def draw(self, canvas: Canvas) -> None:
        centre, tangent = self.lines[:, ::4].split(2, -1)
        canvas.polygon(centre[self.lengths.argmax()], _GRASS)
        for half_width, color in ((LANE / 2 + 0.02, _KERB), (LANE / 2 + 0.003, _ASPHALT)):
            side = half_width * to_left(tangent)
            canvas.polygon(torch.cat([centre + side, (centre - side).flip(1)], 1), color)
        for start, end in _blocks():
            length = (end - start).norm()
            dashes = start + torch.linspace(BEND, length - BEND, 14)[:, None] * (end - start) / length
            canvas.line(dashes[::2], dashes[1::2], "white", width=2)


def to_left(vectors: Tensor) -> Tensor:
    """``[..., 2]``, turned by a right angle."""
    return torch.stack([-vectors[..., 1], vectors[..., 0]], -1)


def in_frame(vectors: Tensor, heading: Tensor) -> Tensor:
    """``[..., 2]``: the parts of `vectors` along the unit vector `heading`, and to its left."""
    (x, y), (cos, sin) = vectors.unbind(-1), heading.unbind(-1)
    return torch.stack([x * cos + y * sin, y * cos - x * sin], -1)


def generate() -> Roads:
    rectangles = itertools.product(itertools.combinations(STREETS_X, 2), itertools.combinations(STREETS_Y, 2))
    loops = [torch.tensor([(w, s), (e, s), (e, n), (w, n)], dtype=torch.float64) for (w, e), (s, n) in rectangles]
    routes = [_route(corners) for loop in loops for corners in (loop, loop.flip(0))]
    lengths, lines = (torch.stack(each).float() for each in zip(*routes, strict=True))

    start, end = torch.cat([_blocks(), _blocks().flip(1)]).unbind(1)  # [lane, 2]
    heading = (end - start) / (end - start).norm(dim=-1, keepdim=True)
    spots = (start + end) / 2 - LANE / 2 * to_left(heading) - STAGGER * heading
    gaps, samples = (lines[..., :2] - spots[:, None, None]).norm(dim=-1).min(-1)  # [spot, route]
    spot_routes = torch.stack([(gap < LANE / 4).nonzero()[:, 0] for gap in gaps])  # As many pass each.
    spot_along = (samples * lengths / SAMPLES).gather(1, spot_routes)
    return Roads(lengths, lines, start.unique(dim=0), spots, spot_routes, spot_along)


def _blocks() -> Tensor:
    """``[block, end, 2]`` m: the stretches of street from one junction or corner to the next."""
    across = [[(x, y) for x in ends] for y in STREETS_Y for ends in itertools.pairwise(STREETS_X)]
    upward = [[(x, y) for y in ends] for x in STREETS_X for ends in itertools.pairwise(STREETS_Y)]
    return torch.tensor(across + upward)


def _route(corners: Tensor) -> tuple[Tensor, Tensor]:
    """The length and the samples of the right-hand lane round right-angled `corners` ``[corner, 2]``.

    Each leg is a straight, and then a quarter of a circle.
    """
    sides = corners.roll(-1, 0) - corners  # [leg, 2]
    heading = sides / sides.norm(dim=-1, keepdim=True)
    turn = in_frame(heading.roll(-1, 0), heading)[:, 1]  # 1 to the left, and -1 to the right
    straight, radius = sides.norm(dim=-1) - 2 * BEND, BEND + turn * LANE / 2
    legs = straight + radius * math.pi / 2
    starts = legs.cumsum(0) - legs

    along = torch.arange(SAMPLES + 1) % SAMPLES * legs.sum() / SAMPLES
    leg = torch.bucketize(along, starts, right=True) - 1
    along, straight, radius, turn, heading = along - starts[leg], straight[leg], radius[leg], turn[leg], heading[leg]
    cos, sin = direction((along - straight).clamp_min(0) / radius).unbind(-1)
    ahead, left = BEND + along.minimum(straight) + radius * sin, turn * radius * (1 - cos) - LANE / 2
    centre = corners[leg] + ahead[:, None] * heading + left[:, None] * to_left(heading)
    return legs.sum(), torch.cat([centre, cos[:, None] * heading + (turn * sin)[:, None] * to_left(heading)], -1)
