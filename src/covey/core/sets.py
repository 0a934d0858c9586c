"""Sets within an observation: ``{"items": [count, feature], "present": [count]}``, in any order and of any count."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary, Tuple

from covey.core import spaces
from covey.core.spaces import Space
from covey.util.nested import Nested, Path


def paths(space: Space, path: Path = ()) -> Iterator[Path]:
    """Where the sets lie."""
    if _is_set(space):
        yield path
    elif isinstance(space, Dict | Tuple):
        for key, part in spaces.parts_of(space):
            yield from paths(part, (*path, key))


def leaf_pairs(space: Space) -> dict[int, int]:
    """For each set, the index among the space's leaves of its `items`, and of its `present`."""
    order = [path for path, _ in spaces.leaves(space)]
    return {order.index((*path, "items")): order.index((*path, "present")) for path in paths(space)}


def resized(space: Space, count: Callable[[int], int]) -> Space:
    """`space`, in which each set holds ``count(index of its items among the leaves)`` items."""
    leaves: list[Any] = [leaf for _, leaf in spaces.leaves(space)]
    for items, present in leaf_pairs(space).items():
        n = count(items)
        leaves[items], leaves[present] = Box(-np.inf, np.inf, (n, leaves[items].shape[1])), MultiBinary(n)
    return spaces.rebuild(space, leaves)


def fitted(space: Space, value: Nested, name: str) -> Space:
    """`space`, with sets as large as those in `value`."""
    shapes = [tuple(getattr(part, "shape", None) or np.shape(part)) for part in spaces.split(space, value, name)]
    return resized(space, lambda i: max(1, shapes[i][-2]) if len(shapes[i]) > 1 else 1)


def _is_set(space: Space) -> bool:
    if not isinstance(space, Dict) or set(space.spaces) != {"items", "present"}:
        return False
    items, present = space["items"], space["present"]
    flags = isinstance(present, MultiBinary) or (isinstance(present, Box) and present.dtype == np.bool_)
    return flags and isinstance(items, Box) and len(items.shape) == 2 and present.shape == items.shape[:1]
