"""Gymnasium spaces as JSON, for a run's configuration."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from covey.core.spaces import Space, parts_of
from covey.util import options
from covey.util.resources import require_memory

_BYTES_PER_ENTRY = 64  # in two bounds and their flags, and the copies that are made on the way


def to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "parts": [[key, to_json(part)] for key, part in parts_of(space)]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "parts": [to_json(part) for part in space.spaces]}
    if isinstance(space, Box):
        low, high = _bound_to_json(space.low), _bound_to_json(space.high)
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), "low": low, "high": high}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **_dtype(space)}
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), **_dtype(space)}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    raise ValueError(f"a {type(space).__name__} space cannot be saved")


def from_json(data: Mapping[str, Any]) -> Space:
    """A space that could not fit in memory is refused before any of it is made."""
    require_memory(min(_size(data), 2**100), "a saved space")
    try:
        return _made(data)
    except OverflowError as error:
        raise ValueError(f"a saved space has a number that its dtype cannot hold: {error}") from None


def _size(data: Mapping[str, Any]) -> int:
    """In bytes. Choices take none until a network is made for them, which checks for itself."""
    match data["type"]:
        case "Dict":
            return sum(_size(part) for _, part in data["parts"])
        case "Tuple":
            return sum(map(_size, data["parts"]))
        case "Box":
            return _BYTES_PER_ENTRY * math.prod(_counts(data["shape"]))
        case "MultiBinary":
            return _BYTES_PER_ENTRY * math.prod(_counts(data["n"]))
    return 0


def _counts(data: Any) -> list[int]:
    if isinstance(data, list | tuple):
        return [count for part in data for count in _counts(part)]
    return [options.read("a size in a saved space", data, int, least=0)]


def _made(data: Mapping[str, Any]) -> Space:
    dtype = np.dtype(data["dtype"] if data["type"] == "Box" else data.get("dtype", "int64"))
    if dtype.kind not in "biuf":
        raise ValueError(f"a saved space must hold numbers, got {dtype}")
    match data["type"]:
        case "Dict":
            return Dict([(key, _made(part)) for key, part in data["parts"]])
        case "Tuple":
            return Tuple([_made(part) for part in data["parts"]])
        case "Box":
            shape = tuple(data["shape"])
            low, high = (np.resize(_bound(data[end], dtype), shape) for end in ("low", "high"))
            return Box(low, high, shape, dtype.type)
        case "Discrete":
            return Discrete(data["n"], start=data["start"], dtype=dtype.type)
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], dtype.type, start=data["start"])
        case "MultiBinary":
            return MultiBinary(data["n"])
    raise ValueError(f"unknown space type {data['type']!r}")


def _bound(entries: list[Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    bound = np.array(entries, dtype)
    if dtype.kind in "iu" and bound.tolist() != entries:  # NumPy 1 wraps them round.
        raise OverflowError(f"it is out of bounds for {dtype}")
    return bound


def _dtype(space: Space) -> dict[str, str]:
    return {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}


def _bound_to_json(bound: np.ndarray[Any, Any]) -> list[float | str]:
    """Flat, and one entry if all are equal. JSON has no infinity, so that becomes text."""
    entries = bound.flat[:1] if np.unique(bound).size == 1 else bound.ravel()
    entries = entries.astype(np.float64) if entries.dtype.kind == "f" else entries
    return [str(entry) if math.isinf(entry) else entry for entry in entries.tolist()]
