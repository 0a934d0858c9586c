"""The info of one env of another library: its numbers, and a copy of it that is safe to keep."""

import copy
import numbers
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from covey.core.infos import entries

_COMMON = "__common__"  # RLlib's key for what belongs to no one agent
_UNCHANGING = frozenset({bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64})


def numbers_in(info: Any, agents: Collection[Hashable]) -> dict[str, float]:
    """Each number by its name. Where `info` is keyed by `agents`, the mean over those that give it."""
    if not isinstance(info, Mapping):
        return {}
    found: dict[str, list[float]] = {}
    for key, part in info.items():
        is_own = bool(agents) and (key in agents or key == _COMMON) and isinstance(part, Mapping)
        for name, value in entries(part if is_own else {key: part}):
            if (number := _as_number(value)) is not None:
                found.setdefault(name, []).append(number)
    return {name: sum(values) / len(values) for name, values in found.items()}


def preserved(value: Any) -> Any:
    """`value`, with containers and arrays of its own: an env may go on changing those that it has handed over."""
    if (kind := type(value)) in _UNCHANGING:
        return value
    if kind is dict:
        return {key: preserved(part) for key, part in value.items()} if value else {}
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        (copied := copy.copy(value)).update(preserved(dict(value.items())))
        return copied
    if kind is list or kind is tuple:
        return kind(map(preserved, value))
    return value.clone() if isinstance(value, Tensor) else copy.copy(value) if isinstance(value, set | deque) else value


def _as_number(value: Any) -> float | None:
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 and value.dtype.kind in "biufO" else None
    elif isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else None
    try:
        return float(value) if isinstance(value, numbers.Real) else None
    except OverflowError:  # A whole number of hundreds of digits, such as a board's hash, measures nothing.
        return None
