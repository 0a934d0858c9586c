"""Floor plans to train on, with what real ones have: rooms, doors, furniture, and walls at any angle."""

import functools
import math

import numpy as np

CELL = 0.1  # m
_DOORS = 0.6, 1.3  # m wide
_LEAST_ROOM = 1.0  # m across
_PIECES = 0.7  # of furniture, at most, on each square metre


@functools.lru_cache(maxsize=4)
def buildings(count: int, side: float, seed: int) -> tuple[np.ndarray, ...]:
    """Bool ``[row, column]``, true where blocked. Each is a square of `side` metres."""
    return tuple(_building(round(side / CELL), np.random.default_rng([seed, k])) for k in range(count))


def _building(cells: int, random: np.random.Generator) -> np.ndarray:
    x, y = (np.indices((cells, cells)) + 0.5) * CELL
    blocked, doorways = np.zeros((cells, cells), bool), np.zeros((cells, cells), bool)
    _divide(blocked, doorways, random, random.uniform(2.2, 6.0))
    for _ in range(random.integers(round(_PIECES * (cells * CELL) ** 2) + 1)):
        (left, bottom), angle = random.uniform(0, cells * CELL, 2), random.uniform(0, math.pi)
        along = (x - left) * math.cos(angle) + (y - bottom) * math.sin(angle)
        across = (y - bottom) * math.cos(angle) - (x - left) * math.sin(angle)
        length, width = np.exp(random.uniform(math.log(0.1), np.log([1.5, 0.6])))
        blocked |= (abs(along) < length / 2) & (abs(across) < width / 2) & ~doorways
    return blocked


def _divide(blocked: np.ndarray, doorways: np.ndarray, random: np.random.Generator, longest: float) -> None:
    """Put a wall with doors across the room, and so on, until no room is longer than `longest` metres."""
    if blocked.shape[0] < blocked.shape[1]:
        blocked, doorways = blocked.T, doorways.T
    rows, columns, least = *blocked.shape, round(_LEAST_ROOM / CELL)
    places = [row for row in range(least, rows - least) if not doorways[row].any()]
    if rows * CELL <= longest or not places:
        return
    row = random.choice(places)
    blocked[row] = True
    for _ in range(1 + (columns * CELL > 3)):
        width = min(round(random.uniform(*_DOORS) / CELL), columns)
        door = slice(start := random.integers(columns - width + 1), start + width)
        blocked[row, door], doorways[max(row - 5, 0) : row + 6, door] = False, True
    for part in (slice(row), slice(row + 1, None)):
        _divide(blocked[part], doorways[part], random, longest)
