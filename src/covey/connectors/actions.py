"""Connectors that bear on actions."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from torch import Tensor

from covey.connectors.base import Connector, Flow, map_leaves
from covey.core import nested, options, spaces
from covey.core.heads import require_binary
from covey.core.nested import Nested, label
from covey.core.spaces import Space


class MaskFromObs(Connector):
    """Takes the action mask out of a Dict observation. With `invert`, that is true where an action is illegal."""

    def __init__(self, key: str = "action_mask", *, invert: bool = False) -> None:
        super().__init__()
        self._key = key
        self._invert: bool = options.read("invert", invert, bool)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        if not isinstance(space, Dict) or self._key not in space.spaces:
            raise options.unknown("key of the observation", self._key, getattr(space, "spaces", ()))
        return Dict([(key, part) for key, part in space.items() if key != self._key])

    def to_policy(self, flow: Flow) -> None:
        flow.obs = dict(flow.obs)
        flow.mask = nested.apply(self._legal, flow.obs.pop(self._key))

    def _legal(self, mask: Tensor) -> Tensor:
        require_binary(mask, label("obs", (self._key,)))
        return mask.bool() != self._invert


class RescaleActions(Connector):
    """Lets the policy act between `low` and `high`, and maps that linearly onto each Box action's own range."""

    def __init__(self, low: float = -1.0, high: float = 1.0) -> None:
        super().__init__()
        self._low: float = options.read("low", low, float)
        self._high: float = options.read("high", high, float, above=self._low)

    def action_space(self, space: Space) -> Space:
        self._space, outputs = space, []
        self._maps: dict[int, tuple[Tensor, Tensor]] = {}  # the env's low end, and its units per one of ours
        for i, (path, leaf) in enumerate(spaces.leaves(space)):
            if isinstance(leaf, Box):
                if not leaf.is_bounded() or (leaf.low == leaf.high).any():
                    raise ValueError(f"RescaleActions needs {label('action', path)} to have a finite range, got {leaf}")
                slope = (leaf.high - leaf.low) / (self._high - self._low)
                self._maps[i] = (torch.tensor(leaf.low).float(), torch.tensor(np.asarray(slope)).float())
                leaf = Box(self._low, self._high, leaf.shape)
            outputs.append(leaf)
        return spaces.rebuild(space, outputs)

    def to_env(self, flow: Flow) -> None:
        def stretch(i: int, part: Tensor) -> Tensor:
            low, slope = (each.to(part.device) for each in self._maps[i])
            return low + slope * (part - self._low)

        flow.action = map_leaves(
            self._space, flow.action, lambda i, part: stretch(i, part) if i in self._maps else part
        )

    def undo_action(self, action: Nested) -> tuple[Nested, float]:
        def shrink(i: int, part: Tensor) -> Tensor:
            low, slope = (each.to(part.device) for each in self._maps[i])
            return self._low + (part - low) / slope

        undone = map_leaves(self._space, action, lambda i, part: shrink(i, part) if i in self._maps else part)
        return undone, -math.fsum(slope.log().sum().item() for _, slope in self._maps.values())
