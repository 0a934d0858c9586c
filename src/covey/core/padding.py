"""Parts of an observation that vary in length, as sets: Gymnasium's Sequence and Graph, and RLlib's Repeated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary
from gymnasium.vector.utils import batch_space, iterate

from covey.core import saved_spaces, spaces
from covey.core.spaces import Space
from covey.util import options
from covey.util.nested import Path, label

Kind = Literal["list", "stacked", "graph"]
_SET_KEYS = {"items", "present"}


@dataclass(frozen=True, kw_only=True)
class Padding:
    """How one such part becomes a set. Each item is flattened, its choices one-hot.

    A graph becomes a set of `nodes` and one of `edges`. An edge's item is both its nodes, then its own features.
    """

    path: Path
    kind: Kind
    """A ``"stacked"`` sequence has its items along a leading axis."""
    count: int
    """The most items; in a graph, the most nodes and the most edges."""
    item: Space
    """An item's or a node's, once its own parts are padded by `inner`."""
    inner: "tuple[Padding, ...]" = ()
    edge: Space | None = None

    def space(self) -> Space:
        width = spaces.feature_count(self.item)
        if self.kind != "graph":
            return self._set_space(width)
        edge_width = 0 if self.edge is None else spaces.feature_count(self.edge)
        return Dict([("nodes", self._set_space(width)), ("edges", self._set_space(2 * width + edge_width))])

    def pad(self, value: Any) -> Any:
        """One that is padded already passes unchanged."""
        if isinstance(value, Mapping) and set(value) == ({"nodes", "edges"} if self.kind == "graph" else _SET_KEYS):
            return value
        if self.kind != "graph":
            items = iterate(batch_space(self.item), value) if self.kind == "stacked" else value
            return self._set(self._features(self.item, [padded(each, self.inner) for each in items]))
        nodes, edges, links = value
        nodes, links = self._features(self.item, nodes), np.reshape(() if links is None else links, (-1, 2)).astype(int)
        if ((links < 0) | (links >= len(nodes))).any():
            raise ValueError(f"{label('obs', self.path)} has an edge to a node that is not among its {len(nodes)}")
        own = [] if self.edge is None else [self._features(self.edge, () if edges is None else edges)]
        return {"nodes": self._set(nodes), "edges": self._set(np.hstack([*nodes[links.T], *own]))}

    def to_json(self) -> dict[str, Any]:
        item, edge = (None if each is None else saved_spaces.to_json(each) for each in (self.item, self.edge))
        return vars(self) | {"item": item, "edge": edge, "inner": [each.to_json() for each in self.inner]}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Padding":
        return cls(
            path=tuple(data["path"]),
            kind=options.read("kind", data["kind"], Kind),
            count=read_count(data["count"]),
            item=saved_spaces.from_json(data["item"]),
            inner=tuple(map(cls.from_json, data["inner"])),
            edge=data["edge"] and saved_spaces.from_json(data["edge"]),
        )

    def _set_space(self, width: int) -> Space:
        return Dict([("items", Box(-np.inf, np.inf, (self.count, width))), ("present", MultiBinary(self.count))])

    def _features(self, space: Space, items: Sequence[Any]) -> np.ndarray:
        """``[item, feature]``"""
        if len(items) > self.count:
            raise ValueError(
                f"{label('obs', self.path)} has {len(items)} items, but is padded to {self.count}: raise max_items"
            )
        if not isinstance(space, Box):
            items = [gymnasium.spaces.flatten(space, item) for item in items]
        elif len(items) and (shape := np.shape(items)[1:]) != space.shape:
            raise ValueError(f"the items of {label('obs', self.path)} must have shape {space.shape}, got {shape}")
        return np.asarray(items, np.float32).reshape(len(items), spaces.feature_count(space))

    def _set(self, features: np.ndarray) -> dict[str, np.ndarray]:
        items = np.zeros((self.count, features.shape[1]), np.float32)
        items[: len(features)] = features
        return {"items": items, "present": (np.arange(self.count) < len(features)).astype(np.float32)}


def read_count(count: Any) -> int:
    checked: int = options.read("max_items", count, int, least=1, most=100_000)
    return checked


def padded(value: Any, paddings: Sequence[Padding]) -> Any:
    """A new `value`, with a set in the place of each of those parts."""
    for padding in paddings:
        value = _replaced(value, padding.path, padding)
    return value


def _replaced(value: Any, path: Path, padding: Padding) -> Any:
    if not path:
        return padding.pad(value)
    if isinstance(value, Mapping) and path[0] in value:
        return {**value, path[0]: _replaced(value[path[0]], path[1:], padding)}
    if isinstance(value, tuple | list):
        return tuple(_replaced(part, path[1:], padding) if i == path[0] else part for i, part in enumerate(value))
    return value  # Its reader will say how it differs from the space.
