"""The warehouse's floor: where shelves may stand, and where they are delivered."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor


class Floor(NamedTuple):
    rows: int
    columns: int
    shelves: Tensor
    """``[row, column]``: the number, from 1, of the shelf that starts there; or 0 on a highway."""
    shelf_count: int
    goals: tuple[tuple[int, int], ...]
    """Each is ``(row, column)``."""


@functools.lru_cache(maxsize=64)
def standard_layout(shelf_rows: int, shelf_columns: int, column_height: int) -> str:
    """Blocks of shelves, two cells wide, between highways. The lowest middle block is left out, above the goals."""
    if shelf_columns % 2 == 0:
        raise ValueError(f"shelf_columns must be odd, got {shelf_columns}")
    side = ".xx" * (shelf_columns // 2)
    full, lowest, highway = ".xx" * shelf_columns + ".", f"{side}...{side}.", "." * (3 * shelf_columns + 1)
    lines = [highway, *[full] * column_height] * (shelf_rows - 1) + [highway, *[lowest] * column_height]
    return "\n".join([*lines, highway, "gg".center(len(highway), ".")])


@functools.lru_cache(maxsize=64)
def read_floor(layout: str) -> Floor:
    """From a line of text for each row: ``x`` is a shelf, ``.`` a highway and ``g`` a goal. Spaces are skipped."""
    if layout.endswith(".txt"):
        raise ValueError(f"layout is a floor's text, not a path: read {layout!r}, and give what it holds")
    text = layout.lstrip("\N{BYTE ORDER MARK}").lower()
    lines = ["".join(line.split()) for line in text.splitlines() if line.strip()]
    if len({len(line) for line in lines}) > 1:
        raise ValueError(f"the rows of layout must be equally long, got {[len(line) for line in lines]} cells")
    if strange := set("".join(lines)) - set("x.g"):
        raise ValueError(f"layout may hold only x (a shelf), . (a highway) and g (a goal), got {sorted(strange)}")
    goals = tuple((row, column) for row, line in enumerate(lines) for column, cell in enumerate(line) if cell == "g")
    if not goals:
        raise ValueError("layout needs a goal, which is written g")
    has_shelf = torch.tensor([[cell == "x" for cell in line] for line in lines])
    numbers = has_shelf.flatten().cumsum(0).view_as(has_shelf) * has_shelf
    return Floor(len(lines), len(lines[0]), numbers.int(), int(has_shelf.sum()), goals)
