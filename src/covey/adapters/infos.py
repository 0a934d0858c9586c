"""The numbers in the info of one env of another library."""

import numbers
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from covey.core.infos import entries

_COMMON = "__common__"  # RLlib's key for what belongs to no one agent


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


def preserved(info: Any) -> Any:
    """`info`, with dicts and one-element arrays of its own: an env may clear those that it gave as it resets."""
    if type(info) is dict:
        return {key: preserved(part) for key, part in info.items()}
    return info.copy() if isinstance(info, np.ndarray) and info.size == 1 else info


def _as_number(value: Any) -> float | None:
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 and value.dtype.kind in "biufO" else None
    elif isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else None
    try:
        return float(value) if isinstance(value, numbers.Real) else None
    except OverflowError:  # A whole number of hundreds of digits, such as a board's hash, measures nothing.
        return None
