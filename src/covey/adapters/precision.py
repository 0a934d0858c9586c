"""Noticing observations that are too far from zero for float32, such as map coordinates and timestamps."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces as gym

from covey.core import spaces
from covey.core.nested import Path
from covey.core.raw import RawForm
from covey.core.spaces import Space
from covey.core.step import Group

_FAR = 2**10  # From here on, float32 is coarser than 1e-4.
_FAR_WHOLE = 2**23  # From twice this on, it skips whole numbers.


class Widening(NamedTuple):
    """A float64 part stays float64 if its first value, or else its range, is far from zero."""

    saved: Mapping[str, Group]
    """Those of a saved run, whose dtypes stand."""
    has_float64: bool

    def apply(self, name: str, given: Any, space: Space, raw: RawForm, example: Any) -> tuple[Space, RawForm]:
        """`space` and `raw` are what became of the env's `given` space. `example` is a first observation, or None."""
        leaves, declared = list(spaces.leaves(space)), _declared(given, raw)
        values: list[Any] = [None] * len(leaves)
        with contextlib.suppress(ValueError, TypeError):  # The fault is named when the observation is read.
            values = values if example is None else spaces.split(space, raw.strip(example), "obs")
        before = dict(spaces.leaves(self.saved[name].observation_space)) if name in self.saved else {}
        parts, origins = list[Space](), list[Any]()
        for (path, leaf), value in zip(leaves, values, strict=True):
            box = _at(declared, path) if isinstance(leaf, gym.Box) and len(leaf.shape) < 3 else None
            origins.append(None if box is None else _origin(box, value))
            was = before.get(path)
            is_wide = origins[-1] is not None if was is None else was.dtype == np.float64
            if is_wide and self.has_float64 and box is not None and box.dtype == np.float64:
                parts.append(gym.Box(box.low, box.high, box.shape, np.float64))
            else:
                parts.append(leaf)
        return spaces.rebuild(space, parts), replace(raw, origins=tuple(origins) if any(origins) else ())


def _declared(space: Any, raw: RawForm) -> Any:
    """The env's own space of the observation proper, as plain dicts and tuples."""

    def plain(space: Any) -> Any:
        if (parts := getattr(space, "spaces", None)) is None:
            return space
        return {key: plain(part) for key, part in parts.items()} if isinstance(parts, Mapping) else [*map(plain, parts)]

    return replace(raw, paddings=()).strip(plain(space))


def _at(declared: Any, path: Path) -> Any:
    """None within a set, whose items are float32."""
    for key in path:
        declared = None if declared is None or hasattr(declared, "shape") else declared[key]
    return declared


def _origin(box: Any, value: Any) -> list[float] | None:
    """Flat, with 0 for the entries that are near zero; None if all are."""
    if (dtype := np.dtype(box.dtype)) != np.float64 and dtype.kind not in "iu":
        return None
    near = np.clip(np.zeros(box.shape, dtype), box.low, box.high)
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        near = near if value is None else np.asarray(value, dtype).reshape(box.shape)
    size, width = np.abs(near.astype(float)), box.high / 2 - box.low / 2
    far = size >= _FAR_WHOLE if dtype.kind != "f" else (size >= _FAR) | ((width > 0) & (size / _FAR / 2 > width))
    far &= np.isfinite(size)
    return np.where(far, near, 0).ravel().tolist() if far.any() else None
