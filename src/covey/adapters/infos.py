"""The info of one env of another library: its numbers, and a copy of it that is safe to keep."""

import copy
import math
import numbers
from collections import deque
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from covey.core.infos import entries

_COMMON = "__common__"  # RLlib's key for what belongs to no one agent
_LARGEST = float(np.finfo(np.float32).max)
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


def numbers_by_agent(infos: Sequence[Any], ids: Sequence[Hashable]) -> dict[str, np.ndarray]:
    """Each number in the `infos` of some envs, as float32 ``[env, agent]``. It is 0 wherever it is not given."""
    columns, found = {id_: column for column, id_ in enumerate(ids)}, dict[str, np.ndarray]()
    for env, info in enumerate(infos):
        for name, column, value in _owned(info, columns, "", slice(None)) if isinstance(info, Mapping) else ():
            if (number := _as_number(value)) is not None:
                if name not in found:
                    found[name] = np.zeros((len(infos), len(ids)), np.float32)
                found[name][env, column] = number if abs(number) <= _LARGEST else number * math.inf
    return found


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


def _owned(
    value: Any, columns: Mapping[Hashable, int], name: str, owner: int | slice
) -> Iterator[tuple[str, int | slice, Any]]:
    """Each value within, with its name and whose it is. An agent's id, as a key or an index, is no part of a name."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            if isinstance(owner, slice) and key in columns:
                yield from _owned(part, columns, name, columns[key])
            else:
                yield from _owned(part, columns, name if key == _COMMON else f"{name}/{key}", owner)
    elif isinstance(owner, slice) and _has_one_for_each(value, columns):
        yield from _owned(dict(enumerate(value)), columns, name, owner)
    elif name:
        yield name[1:], owner, value


def _has_one_for_each(value: Any, ids: Collection[Hashable]) -> bool:
    is_listed = isinstance(value, list | tuple) or (isinstance(value, np.ndarray | Tensor) and value.ndim > 0)
    return is_listed and len(value) == len(ids) and all(index in ids for index in range(len(ids)))


def _as_number(value: Any) -> float | None:
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 and value.dtype.kind in "biufO" else None
    elif isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else None
    try:
        return float(value) if isinstance(value, numbers.Real) else None
    except OverflowError:  # A whole number of hundreds of digits, such as a board's hash, measures nothing.
        return None
