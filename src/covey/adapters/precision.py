"""Noticing observations that are too far from zero for float32, such as map coordinates and timestamps."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces as gym

from covey.adapters.foreign_spaces import kind_of, parts_of
from covey.core import spaces
from covey.core.raw import TOO_FAR, RawForm
from covey.core.spaces import Space
from covey.core.step import Group
from covey.util.nested import Path, label

_FAR = 2**10  # From here on, float32 is coarser than 1e-4.
_FAR_UNDECLARED = 2**16  # For wider values than their float32 Box declares; from here on, it is coarser than 0.005.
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
            box, was, origin = _at(declared, path), before.get(path), None
            if isinstance(leaf, gym.Box) and "Box" in kind_of(box):
                origin = _origin(box, value)
                is_wide = origin is not None if was is None else was.dtype == np.float64
                if is_wide and self.has_float64 and leaf.dtype == np.float32:
                    leaf = gym.Box(box.low.astype(float), box.high.astype(float), box.shape, np.float64)
            elif was is None and value is not None and _has_float64(box) and np.any(np.abs(value) >= TOO_FAR):
                raise ValueError(
                    f"{label('obs', path)} is far from 0, and the items of a set lose their detail when they are "
                    "rounded to float32. Subtract an origin from them in the env; or if float32 is fine enough, "
                    "declare their Box with dtype=np.float32"
                )
            parts.append(leaf)
            origins.append(origin)
        return spaces.rebuild(space, parts), replace(raw, origins=tuple(origins) if any(origins) else ())


def _declared(space: Any, raw: RawForm) -> Any:
    """The env's own space of the observation proper, as plain dicts and tuples."""

    def plain(space: Any) -> Any:
        if (parts := getattr(space, "spaces", None)) is None:
            return space
        return {key: plain(part) for key, part in parts.items()} if isinstance(parts, Mapping) else [*map(plain, parts)]

    return replace(raw, paddings=()).strip(plain(space))


def _at(declared: Any, path: Path) -> Any:
    """Within a set, the space that it was made from."""
    for key in path:
        declared = declared[key] if type(declared) in (dict, list, tuple) else declared
    return declared


def _has_float64(space: Any) -> bool:
    inner = [getattr(space, name, None) for name in ("feature_space", "child_space", "node_space", "edge_space")]
    inner += parts_of(space).values()
    is_wide = "Box" in kind_of(space) and space.dtype == np.float64
    return is_wide or any(_has_float64(each) for each in inner if each is not None)


def _origin(box: Any, value: Any) -> list[float] | None:
    """Flat, with 0 for the entries that are near zero; None if all are."""
    near, is_whole = np.clip(np.zeros(box.shape, box.dtype), box.low, box.high), box.dtype.kind != "f"
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        if value is not None and (is_whole or box.dtype == np.float64 or np.asarray(value).itemsize == 8):
            near = np.asarray(value, box.dtype if is_whole else np.float64).reshape(box.shape)
    size = np.abs(near.astype(float))
    if is_whole:
        far = size >= _FAR_WHOLE
    elif box.dtype == np.float64:
        half_width = box.high / 2 - box.low / 2
        far = (size >= _FAR) | ((half_width > 0) & (size / _FAR / 2 > half_width))
    else:
        far = (size >= _FAR_UNDECLARED) & (near.dtype == np.float64)
    far &= np.isfinite(size)
    return np.where(far, near, 0).ravel().tolist() if far.any() else None
