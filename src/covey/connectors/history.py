"""Connectors that show an agent its own past turns."""

from typing import ClassVar

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, MultiBinary
from torch import Tensor

from covey.connectors.base import Connector, Flow, image_layout, initial_memory, map_leaves
from covey.core import spaces
from covey.core.spaces import Space
from covey.util import options
from covey.util.nested import label
from covey.util.resources import require_memory


class FrameStack(Connector):
    """Joins the last `frames` observations, oldest first, on each part's last axis or an image's channels.

    Those before the episode began are zeros.
    """

    def __init__(self, frames: int = 4) -> None:
        super().__init__()
        self._frames: int = options.read("frames", frames, int, least=1)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        self._space, self._axes = space, []
        stacked: list[Space] = []
        for i, (path, leaf) in enumerate(spaces.leaves(space)):
            if not isinstance(leaf, Box | MultiBinary) or not leaf.shape:
                raise ValueError(
                    f"FrameStack cannot stack {label('obs', path)}, a {leaf}: put OneHot or Flatten before it"
                )
            require_memory(32 * self._frames * spaces.feature_count(leaf), f"{self._frames:,} frames of {leaf.shape}")
            axis = layout.channel_axis if (layout := image_layout(self, leaf)) else -1
            self._axes.append(axis)
            past = np.concatenate([np.zeros(leaf.shape, leaf.dtype)] * self._frames, axis)
            self.remember(str(i), torch.from_numpy(past))
            if isinstance(leaf, MultiBinary):
                stacked.append(MultiBinary(list(past.shape) if past.ndim > 1 else len(past)))
            else:
                low, high = (np.concatenate([bound] * self._frames, axis) for bound in (leaf.low, leaf.high))
                stacked.append(Box(np.minimum(low, past), np.maximum(high, past), dtype=past.dtype.type))
        return spaces.rebuild(space, stacked)

    def to_policy(self, flow: Flow) -> None:
        def stack(i: int, part: Tensor) -> Tensor:
            past, axis = flow.memory[str(i)], self._axes[i]
            newer = past.narrow(axis, part.shape[axis], past.shape[axis] - part.shape[axis])
            stacked = torch.cat([newer.to(part.dtype), part], axis)
            flow.memory[str(i)] = stacked.to(past.dtype)
            return stacked

        flow.obs = map_leaves(self._space, flow.obs, stack)


class Previous(Connector):
    """Makes the observation ``{"obs": ..., "prev_action": ..., "prev_reward": ...}``.

    The action is one-hot where it is a choice. The reward is all that came since that action. At an agent's
    first turn, both are zeros.
    """

    uses_previous: ClassVar[bool] = True

    def __init__(self, *, action: bool = True, reward: bool = True) -> None:
        super().__init__()
        self._action: bool = options.read("action", action, bool)
        self._reward: bool = options.read("reward", reward, bool)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        parts = [("obs", space)]
        if self._action:
            parts.append(("prev_action", spaces.flat_space(action_space)))
        if self._reward:
            parts.append(("prev_reward", Box(-np.inf, np.inf, (1,))))
        return Dict(parts)

    def to_policy(self, flow: Flow) -> None:
        assert flow.prev_reward is not None
        flow.obs = {"obs": flow.obs}
        if self._action:
            flow.obs["prev_action"] = flow.prev_action
        if self._reward:
            flow.obs["prev_reward"] = flow.prev_reward[..., None]


def turns_remembered(connector: Connector) -> int | None:
    """How many earlier turns decide what its `to_policy` gives; None if there is no telling."""
    if isinstance(connector, FrameStack):
        return connector._frames - 1
    return None if initial_memory(connector) else 0
