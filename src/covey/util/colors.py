"""Colours by name or number. The palette is Okabe and Ito's, which stays distinct under colour blindness."""

from typing import Any

import numpy as np

from covey.util.options import unknown

PALETTE = {
    "blue": (0, 114, 178),
    "orange": (230, 159, 0),
    "green": (0, 158, 115),
    "purple": (204, 121, 167),
    "sky": (86, 180, 233),
    "red": (213, 94, 0),
    "yellow": (240, 228, 66),
}
NAMED = PALETTE | {"black": (45, 45, 50), "grey": (140, 140, 148), "white": (255, 255, 255)}
_TABLE = np.array(list(PALETTE.values())) / 255


def rgb(color: Any) -> np.ndarray:
    """``[n, 3]`` from 0 to 1, for a name; whole numbers, which go round the palette; or floats ``[..., 3]``."""
    if isinstance(color, str):
        if color not in NAMED:
            raise unknown("color", color, NAMED)
        color = np.divide(NAMED[color], 255)
    values = as_numbers(color, "color", None)
    if values.dtype.kind in "iub":
        if isinstance(color, tuple | list) and len(color) == 3:
            raise ValueError(f"give red, green and blue as floats from 0.0 to 1.0, got {color}")
        values = _TABLE.take(values.ravel(), 0, mode="wrap")
    if values.shape[-1:] != (3,) or not ((values >= 0) & (values <= 1)).all():
        raise ValueError(f"a color is a name, a place in the palette, or 3 floats from 0 to 1; got {color!r}")
    return np.reshape(values, (-1, 3))


def as_numbers(value: Any, name: str, dtype: Any = float) -> np.ndarray:
    """A copy on the CPU, of a tensor or anything like it."""
    try:
        array = np.array(value.detach().cpu().numpy() if hasattr(value, "detach") else value, dtype)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "fiub":
        raise ValueError(f"{name} must be numbers, got {value!r}")
    return array
