"""Stand-ins for the Box actions that a network cannot give as they are."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

from covey.algos import Algorithm
from covey.core import spaces
from covey.core.ranges import Bounds, Range
from covey.util.nested import Nested, Path

_FEW_LEVELS, _FEW_ENTRIES = 32, 64  # With more, an algorithm that can give numbers learns faster by rounding them.
_MOST_LEVELS = 1024
_STRETCH = 3.0  # units, for each 1 of atanh
_EDGE = 1 - 2.0**-24  # the last float32 below 1


class _Levels:
    """A Box of a few whole numbers is a choice among them."""

    def __init__(self, box: Box, extent: Range) -> None:
        counts, start = (extent.high - extent.low + 1).reshape(box.shape), extent.low.reshape(box.shape)
        self.space = MultiDiscrete(counts, start=start) if box.shape else Discrete(int(counts), start=int(start))

    def to_env(self, choice: Tensor) -> Tensor:
        return choice

    def undo(self, value: Tensor) -> tuple[Tensor, Tensor | float]:
        return value, 0.0

    def moments(self, mean: Tensor | None, std: Tensor | None, like: Tensor) -> tuple[None, None]:
        return None, None


class _Fractions:
    """The network gives a place in the range, for each entry that has any width. With `fold`, places are finite."""

    def __init__(self, box: Box, device: torch.device, *, fold: bool) -> None:
        self._bounds = bounds = Bounds(box, device)
        extent, self._shape = bounds.range, box.shape
        free, folded = ~extent.fixed, ~extent.closed & fold
        low, high = (np.where(folded, np.tanh(end / _STRETCH), end)[free].astype(np.float32) for end in bounds.ends())
        shape = box.shape if free.all() else low.shape
        self.space = Box(low.reshape(shape), high.reshape(shape)) if free.any() else Discrete(1)
        self._free, self._folded = bounds.tensor(free, torch.bool), bounds.tensor(folded, torch.bool)
        self._folds, self._inner_shape = bool(folded.any()), shape
        self._kept = torch.tensor(np.flatnonzero(free), device=device)
        self._source = torch.tensor(np.maximum(free.cumsum() - 1, 0), device=device)
        self._log_unit = float(np.log(extent.unit[free]).sum())
        self._unit = bounds.tensor(
            extent.unit * free, torch.float64 if extent.dtype == torch.float64 else torch.float32
        )

    def to_env(self, inner: Tensor) -> Tensor:
        value = self._bounds.at(self._unfolded(self._spread(inner)))
        return self._bounds.clamp(value) if value.is_floating_point() else value

    def undo(self, value: Tensor) -> tuple[Tensor, Tensor | float]:
        value = value if value.is_floating_point() else value.long()
        place = self._bounds.place_of(value)
        stretched = place / _STRETCH
        log_slope = 2 * (math.log(2) - stretched - nn.functional.softplus(-2 * stretched)) - math.log(_STRETCH)
        possible = self._free | (value == self._bounds.at(torch.zeros_like(place)))
        terms = log_slope.where(self._folded, 0.0).where(possible, -math.inf)
        batch, place = value.shape[:2], stretched.tanh().where(self._folded, place)
        if isinstance(self.space, Discrete):
            inner = torch.zeros(batch, dtype=torch.long, device=value.device)
        else:
            inner = place.reshape(*batch, -1)[..., self._kept].reshape(*batch, *self._inner_shape)
        return inner, terms.reshape(*batch, -1).sum(-1) - self._log_unit

    def moments(self, mean: Tensor | None, std: Tensor | None, like: Tensor) -> tuple[Tensor, Tensor]:
        """A folded deviation is to first order."""
        mean, std = (self._spread(like if each is None else each) for each in (mean, std))
        slope = (_STRETCH / (1 - mean.clamp(-_EDGE, _EDGE).square())).where(self._folded, 1.0)
        return self._bounds.at(self._unfolded(mean)), std * slope * self._unit

    def _spread(self, inner: Tensor) -> Tensor:
        """``[env, agent, *shape]``, with 0 for the entries that have no width."""
        if self._inner_shape == self._shape:
            return inner
        flat = inner[..., None].float() if isinstance(self.space, Discrete) else inner
        return flat.index_select(-1, self._source).reshape(*flat.shape[:-1], *self._shape) * self._free

    def _unfolded(self, place: Tensor) -> Tensor:
        return (_STRETCH * place.clamp(-_EDGE, _EDGE).atanh()).where(self._folded, place) if self._folds else place


class ActionFit:
    """Between a policy's network, which acts in `space`, and its connectors. Tensors lead with ``[env, agent]``."""

    def __init__(self, outer: spaces.Space, algorithm: Algorithm, device: torch.device, *, literal: bool) -> None:
        self._outer, self._leaves = outer, dict(spaces.leaves(outer))
        found = {path: _stand_in(leaf, algorithm, device, literal) for path, leaf in self._leaves.items()}
        self._parts = {path: part for path, part in found.items() if part is not None}
        inner = [self._parts[path].space if path in self._parts else leaf for path, leaf in self._leaves.items()]
        self.space = spaces.rebuild(outer, inner) if self._parts else outer

    def to_env(self, action: Nested) -> Nested:
        if not self._parts:
            return action
        parts = [self._parts[path].to_env(part) if path in self._parts else part for path, part in self._split(action)]
        return spaces.nest(self._outer, parts)

    def undo_action(self, action: Nested) -> tuple[Nested, Tensor | float]:
        """As `Connector.undo_action`."""
        pairs = [self._parts[at].undo(part) if at in self._parts else (part, 0.0) for at, part in self._split(action)]
        return spaces.nest(self._outer, [part for part, _ in pairs]), sum((term for _, term in pairs), 0.0)

    def moments(self, path: Path, mean: Tensor | None, std: Tensor | None, like: Tensor) -> tuple[Any, Any]:
        """The mean and deviation of the part at `path`, from those of its stand-in. `like` is ``[env, agent]``."""
        return self._parts[path].moments(mean, std, like) if path in self._parts else (mean, std)

    def _split(self, action: Nested) -> list[tuple[Path, Any]]:
        return list(zip(self._leaves, spaces.split(self._outer, action, "action"), strict=True))


def _stand_in(
    leaf: spaces.Leaf, algorithm: Algorithm, device: torch.device, literal: bool
) -> _Levels | _Fractions | None:
    if not isinstance(leaf, Box) or not leaf.low.size:
        return None
    extent = Range(leaf, literal=literal)
    if extent.whole:
        levels = (extent.above - extent.below).max() + 1
        few = levels <= _FEW_LEVELS and leaf.low.size <= _FEW_ENTRIES
        if few or (levels <= _MOST_LEVELS and not algorithm.continuous):
            return _Levels(leaf, extent)
    elif (literal or extent.suits_float32) and not (algorithm.squashes and (extent.fixed | ~extent.closed).any()):
        return None
    return _Fractions(leaf, device, fold=algorithm.squashes) if algorithm.continuous or extent.fixed.all() else None
