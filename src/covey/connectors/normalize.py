"""Connectors that scale by running moments. The moments move only in training."""

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor, nn

from covey.connectors.base import Connector, Experience, Flow, image_layout, map_leaves, take_in
from covey.core import sets, spaces
from covey.core.spaces import Space
from covey.data.sequences import running_sums
from covey.util import options
from covey.util.moments import Moments


class NormalizeObs(Connector):
    """Gives each entry of each Box zero mean and unit variance, and clamps it to +/- `clip`.

    Choices, images of integers and stacks of those, and integers that are only 0 or 1 pass unchanged. The items of a
    set share their moments, which count only those that are present.
    """

    def __init__(self, *, clip: float = 10.0) -> None:
        super().__init__()
        self._clip: float = options.read("clip", clip, float, above=0)
        self.moments = nn.ModuleDict()

    def observation_space(self, space: Space, action_space: Space) -> Space:
        self._space, self._sets, outputs = space, sets.leaf_pairs(space), []
        for i, (_, leaf) in enumerate(spaces.leaves(space)):
            if isinstance(leaf, Box) and _needs_scaling(leaf, is_image=image_layout(self, leaf) is not None):
                self.moments[str(i)] = Moments(leaf.shape[1:] if i in self._sets else leaf.shape)
                leaf = Box(-self._clip, self._clip, leaf.shape)
            outputs.append(leaf)
        return spaces.rebuild(space, outputs)

    def to_policy(self, flow: Flow) -> None:
        def scale(i: int, part: Tensor) -> Tensor:
            if (key := str(i)) not in scaled:
                return part
            moments = scaled[key]
            assert isinstance(moments, Moments)
            if flow.training and i in self._sets:
                present = spaces.split(self._space, flow.obs, "obs")[self._sets[i]]
                take_in(flow, moments, part, (present != 0) & flow.acting[..., None])
            elif flow.training:
                take_in(flow, moments, part, flow.acting)
            return moments.normalize(part).clamp_(-self._clip, self._clip)

        scaled = self.moments
        flow.obs = map_leaves(self._space, flow.obs, scale)


class NormalizeRewards(Connector):
    """Divides the rewards that are learned from by the deviation of their discounted sum, and clamps them.

    The sum runs along each batch. Logged and evaluated returns stay as the env gives them.
    """

    def __init__(self, *, gamma: float = 0.99, clip: float = 10.0) -> None:
        super().__init__()
        self._gamma: float = options.read("gamma", gamma, float, least=0, most=1)
        self._clip: float = options.read("clip", clip, float, above=0)
        self.moments = Moments()

    def to_learner(self, batch: Experience) -> None:
        sums = running_sums(batch.reward[0], batch.reward[1:], self._gamma * ~batch.ended[:-1])
        self.moments.update(sums, batch.acting | batch.ended)
        batch.reward = (batch.reward / self.moments.std).clamp(-self._clip, self._clip)

    def undo_value(self, value: Tensor) -> Tensor:
        return value * self.moments.std


def _needs_scaling(box: Box, *, is_image: bool) -> bool:
    if np.issubdtype(box.dtype, np.floating):
        return True
    return not is_image and bool((box.high > 1).any() or (box.low < 0).any())
