"""Gymnasium spaces as JSON, for a run's configuration."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from covey.core.spaces import Space, parts_of


def to_json(space: Space) -> dict[str, Any]:
    kind = type(space).__name__
    if isinstance(space, Dict):
        return {"type": "Dict", "parts": [[key, to_json(part)] for key, part in parts_of(space)]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "parts": [to_json(part) for part in space.spaces]}
    if isinstance(space, Box):
        low, high = _bound_to_json(space.low), _bound_to_json(space.high)
        return {"type": "Box", "shape": list(space.shape), "dtype": str(space.dtype), "low": low, "high": high}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    raise ValueError(f"a {kind} space cannot be saved")


def from_json(data: Mapping[str, Any]) -> Space:
    match data["type"]:
        case "Dict":
            return Dict([(key, from_json(part)) for key, part in data["parts"]])
        case "Tuple":
            return Tuple([from_json(part) for part in data["parts"]])
        case "Box":
            shape, dtype = tuple(data["shape"]), np.dtype(data["dtype"])
            low, high = (np.resize(np.array(data[end], dtype), shape) for end in ("low", "high"))
            return Box(low, high, shape, dtype.type)
        case "Discrete":
            return Discrete(data["n"], start=data["start"])
        case "MultiDiscrete":
            return MultiDiscrete(data["nvec"], start=data["start"])
        case "MultiBinary":
            return MultiBinary(data["n"])
    raise ValueError(f"unknown space type {data['type']!r}")


def _bound_to_json(bound: np.ndarray[Any, Any]) -> list[float | str]:
    """Flat, and one entry if all are equal. JSON has no infinity, so that becomes text."""
    entries = bound.flat[:1] if np.unique(bound).size == 1 else bound.ravel()
    return [str(entry) if np.isinf(entry) else entry for entry in entries.tolist()]
