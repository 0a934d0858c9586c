"""Connectors that bear on actions."""

import math

import numpy as np
from gymnasium.spaces import Box, Dict, MultiBinary
from torch import Tensor

from covey.connectors.base import Connector, Flow, map_leaves
from covey.core import spaces
from covey.core.heads import require_binary
from covey.core.ranges import Bounds
from covey.core.spaces import Space
from covey.util import options
from covey.util.nested import Nested, label


class MaskFromObs(Connector):
    """Takes the action mask out of a Dict observation. With `invert`, that is true where an action is illegal."""

    def __init__(self, key: str = "action_mask", *, invert: bool = False) -> None:
        super().__init__()
        self._key = key
        self._invert: bool = options.read("invert", invert, bool)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        if not isinstance(space, Dict) or self._key not in space.spaces:
            raise options.unknown("key of the observation", self._key, getattr(space, "spaces", ()))
        self._bits = {leaf.shape for _, leaf in spaces.leaves(action_space) if isinstance(leaf, MultiBinary)}
        self._space = space[self._key]
        return Dict([(key, part) for key, part in space.items() if key != self._key])

    def to_policy(self, flow: Flow) -> None:
        flow.obs = dict(flow.obs)
        flow.mask = spaces.map_parts(self._space, flow.obs.pop(self._key), "obs", self._legal)

    def _legal(self, leaf: spaces.Leaf, mask: Tensor) -> Tensor:
        if isinstance(leaf, Box) and leaf.shape in self._bits and leaf.high.max() == 2 and not self._invert:
            return mask  # Gymnasium's form for a MultiBinary, which is read with the heads at hand.
        require_binary(mask, label("obs", (self._key,)))
        return mask.bool() != self._invert


class RescaleActions(Connector):
    """Lets the policy act between `low` and `high`, and maps that linearly onto each Box action's own range."""

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__()
        self._low: float = options.read("low", low, float)
        self._high: float = options.read("high", high, float, above=self._low)
        self._centre, self._half = (self._high + self._low) / 2, (self._high - self._low) / 2

    def action_space(self, space: Space) -> Space:
        self._space, outputs = space, []
        self._bounds: dict[int, Bounds] = {}
        for i, (path, leaf) in enumerate(spaces.leaves(space)):
            if isinstance(leaf, Box):
                if not leaf.is_bounded():
                    raise ValueError(f"RescaleActions needs {label('action', path)} to have a finite range, got {leaf}")
                self._bounds[i] = Bounds(leaf, literal=True)
                leaf = Box(self._low, self._high, leaf.shape)
            outputs.append(leaf)
        return spaces.rebuild(space, outputs)

    def to_env(self, flow: Flow) -> None:
        def stretch(i: int, part: Tensor) -> Tensor:
            return self._bounds[i].at((part - self._centre) / self._half) if i in self._bounds else part

        flow.action = map_leaves(self._space, flow.action, stretch)

    def undo_action(self, action: Nested) -> tuple[Nested, float]:
        def shrink(i: int, part: Tensor) -> Tensor:
            return self._centre + self._half * self._bounds[i].place_of(part) if i in self._bounds else part

        units = [bounds.range.unit[bounds.range.unit > 0] for bounds in self._bounds.values()]
        log_slope = math.fsum(np.log(unit).sum() - unit.size * math.log(self._half) for unit in units)
        return map_leaves(self._space, action, shrink), -log_slope
