"""Spaces of Gymnasium and of old `gym`, recognised by name, as the spaces that covey works with."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from covey.core.spaces import Space
from covey.util.nested import Path, label

_TEXT = {"Text", "MissionSpace"}


def kind_of(thing: Any) -> frozenset[str]:
    """The names of its class and of all that class's bases."""
    kind: type = type(thing)
    return _lineage(kind)


def parts_of(space: Any) -> dict[Any, Any]:
    """A Dict's by key, or a Tuple's by position. Any other space has none."""
    parts = getattr(space, "spaces", ())
    return dict(parts) if isinstance(parts, Mapping) else dict(enumerate(parts))


def convert(space: Any, name: str, dropped: list[Path] | None = None, path: Path = ()) -> Space:
    """`space` as Gymnasium's. Given `dropped`, it is an observation's: text is left out, and noted there."""
    kinds = kind_of(space)
    if kinds & {"Dict", "Tuple"}:
        kept: list[tuple[Any, Space]] = []
        for key, part in parts_of(space).items():
            if dropped is not None and _is_all_text(part):
                dropped.append((*path, key))
            else:
                kept.append((key, convert(part, name, dropped, (*path, key))))
        if not kept:
            raise ValueError(f"{label(name, path)} has no part that covey can use: {space}")
        return gym.Dict(kept) if "Dict" in kinds else gym.Tuple([part for _, part in kept])
    if "Box" in kinds:
        dtype = np.dtype(space.dtype) if dropped is None else _torch_friendly(np.dtype(space.dtype))
        with np.errstate(over="ignore"):
            return gym.Box(space.low.astype(dtype), space.high.astype(dtype), space.shape, dtype.type)
    if "Discrete" in kinds:
        whole = _choice_dtype(space, space.n) if dropped is None else np.int64
        return gym.Discrete(int(space.n), start=int(getattr(space, "start", 0)), dtype=whole)
    if "MultiDiscrete" in kinds:
        whole = _choice_dtype(space, space.nvec) if dropped is None else np.int64
        return gym.MultiDiscrete(np.asarray(space.nvec), whole, start=getattr(space, "start", None))
    if "MultiBinary" in kinds:
        return gym.MultiBinary(space.n)
    raise ValueError(
        f"{label(name, path)} is a {type(space).__name__}, which is not supported. "
        "Use Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple"
    )


@functools.lru_cache
def _lineage(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def _is_all_text(space: Any) -> bool:
    if kind_of(space) & {"Dict", "Tuple"}:
        return all(map(_is_all_text, parts_of(space).values()))
    return bool(kind_of(space) & _TEXT)


def _choice_dtype(space: Any, counts: Any) -> Any:
    """Its own, unless that is one of the odd ones that old `gym` allowed."""
    dtype: np.dtype[Any] = np.dtype(getattr(space, "dtype", None))
    return dtype.type if dtype.kind in "iu" and np.all(np.asarray(counts) <= np.iinfo(dtype).max) else np.int64


def _torch_friendly(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.kind == "f":
        return np.dtype(np.float32)
    return np.dtype(np.int64) if dtype.kind == "u" and dtype.itemsize > 1 else dtype
