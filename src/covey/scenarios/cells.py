"""Drawing on a grid. A cell is (row, column) and 1 m wide, and row 0 is at the top."""

from typing import Any

import torch
from torch import Tensor

from covey.sim import Canvas

_CORNERS = torch.tensor([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


def view_of(rows: int, columns: int) -> tuple[tuple[float, float], tuple[float, float]]:
    """For `Blueprint.configure`."""
    return (-0.6, columns - 0.4), (0.4 - rows, 0.6)


def centres(cells: Any) -> Tensor:
    """m, ``[..., 2]``: x and y."""
    row, column = torch.as_tensor(cells).float().unbind(-1)
    return torch.stack([column, -row], -1)


def draw_cells(canvas: Canvas, cells: Any, color: Any, size: float = 1.0, opacity: Any = 1.0) -> None:
    """A square `size` m wide on each of the `cells`, ``[..., 2]``."""
    canvas.polygon(centres(cells)[..., None, :] + size * _CORNERS, color, opacity=opacity)
