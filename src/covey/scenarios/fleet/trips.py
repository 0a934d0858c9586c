"""Where the robots of each episode start, and where they are to go: drawn at random, or read from a file."""

import functools
import math
from pathlib import Path

import numpy as np

from covey.sim.shapes import FloorPlan, Map
from covey.util import options

Region = tuple[tuple[float, float], tuple[float, float]]
"""m: ``((x_low, x_high), (y_low, y_high))``"""

EPISODES = 4096
"""How many are drawn. Episode i is on floor plan i modulo their number."""
_REDRAWS = 300
_LARGEST_SCEN = 10_000_000  # bytes


@functools.lru_cache(maxsize=4)
def drawn(
    floors: Map, robots: int, passage: float, clearance: float, spacing: float, regions: tuple[Region | None, ...]
) -> np.ndarray:
    """``[episode, robot, 4]`` m: x and y of the start, and of the goal. They lie within the two `regions`.

    All are `clearance` from the walls, in the largest area that ways of the half-width `passage` join. The starts of an
    episode are `spacing` apart, and so are its goals.
    """
    count, random = len(floors.plans), np.random.default_rng(0)
    each = math.ceil(EPISODES / count)
    trips = np.empty((each, count, robots, 2, 2), np.float32)
    for k, plan in enumerate(floors.plans):
        spots = _spots(plan, passage, clearance)
        for end, (name, region) in enumerate(zip(("starts", "goals"), regions, strict=True)):
            low, high = np.array(region or [(-math.inf, math.inf)] * 2).T
            inside = spots[((spots >= low) & (spots <= high)).all(1)]
            if not len(inside) or (found := _spread(inside, each, robots, spacing, random)) is None:
                where = f"within {region}" if region else "on this map"
                raise ValueError(
                    f"there is no room {where} for {robots} {name} that are {spacing:g} m apart and {clearance:g} m "
                    "from the walls, in its largest connected area. Use fewer robots, or a smaller spacing or clearance"
                )
            trips[:, k, :, end] = found
    return trips.reshape(-1, robots, 4)


def _spots(plan: FloorPlan, passage: float, clearance: float) -> np.ndarray:
    """``[spot, 2]`` m: centres of cells."""
    from scipy import ndimage

    room = plan.cell * (ndimage.distance_transform_edt(~plan.blocked) - 0.5)  # m. It is too high near a corner.
    areas = ndimage.label(room >= min(passage + 0.3 * plan.cell, max(passage, plan.cell / 2)))[0]
    is_spot = (areas > 0) & (room >= clearance)
    is_spot &= areas == np.bincount(areas[is_spot], minlength=1).argmax()
    return plan.in_metres(np.argwhere(is_spot)[:, ::-1] - 0.5)


def _spread(
    spots: np.ndarray, episodes: int, robots: int, spacing: float, random: np.random.Generator
) -> np.ndarray | None:
    """``[episode, robot, 2]``; or None, if they do not fit."""
    chosen, is_whole = np.empty((episodes, robots, 2)), np.ones(episodes, bool)
    for robot in range(robots):
        open_ = np.flatnonzero(is_whole)
        for _ in range(_REDRAWS):
            chosen[open_, robot] = spots[random.integers(len(spots), size=len(open_))]
            gaps = np.linalg.norm(chosen[open_, :robot] - chosen[open_, robot, None], axis=-1)
            if not len(open_ := open_[(gaps < spacing).any(1)]):
                break
        is_whole[open_] = False
    return np.resize(chosen[is_whole], chosen.shape) if is_whole.any() else None


def from_scen(path: str, plan: FloorPlan, robots: int) -> np.ndarray:
    """Like `drawn`, from a MovingAI scenario file. Each episode takes the next `robots` of its lines."""
    try:
        if (file := Path(path).expanduser()).stat().st_size > _LARGEST_SCEN:
            raise ValueError(f"it has more than {_LARGEST_SCEN:,} bytes")
        lines = [
            (k, line.split()) for k, line in enumerate(file.read_text("utf-8-sig").splitlines(), 1) if line.strip()
        ]
        if not lines or lines[0][1][0].lower() != "version":
            raise ValueError("it must start with a line such as 'version 1'")
        if len(lines) <= robots:
            raise ValueError(f"it has {len(lines) - 1} trips, but there are {robots} robots")
        cells = np.array([_cells(number, words, plan) for number, words in lines[1:]])
        episodes = cells[: len(cells) // robots * robots].reshape(-1, robots, 2, 2)
        for k, episode in enumerate(episodes):
            if any(len(np.unique(episode[:, end], axis=0)) < robots for end in (0, 1)):
                raise ValueError(
                    f"two of the {robots} trips from line {lines[1 + k * robots][0]} share a start or a goal"
                )
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the trips in {path!r}: {options.printable(str(error))}") from None
    return plan.in_metres(episodes + 0.5).reshape(-1, robots, 4).astype(np.float32)


def _cells(number: int, words: list[str], plan: FloorPlan) -> list[tuple[int, int]]:
    """The column, and the row from the bottom, of a line's start and goal. The map's name may have spaces."""
    if len(words) < 9:
        raise ValueError(f"line {number} must have a bucket, a map, its width and height, a start, a goal and a length")
    width, height, *ends = (options.read(f"each size and cell of line {number}", x, int, least=0) for x in words[-7:-1])
    if (rows := len(plan.blocked) - 2, columns := plan.blocked.shape[1] - 2) != (height, width):
        raise ValueError(f"line {number} is for a map of {width} x {height} cells, but this one has {columns} x {rows}")
    for x, y in (pairs := [ends[:2], ends[2:]]):
        if x >= width or y >= height or plan.blocked[height - y, x + 1]:
            raise ValueError(f"line {number} has the cell ({x}, {y}), which is not free")
    return [(x, height - 1 - y) for x, y in pairs]
