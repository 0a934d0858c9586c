"""Scaling observations by their running moments."""

import numpy as np
from gymnasium.spaces import Box
from torch import Tensor, nn

from covey.core import spaces
from covey.core.moments import Moments
from covey.core.nested import Nested

_CLIP = 10.0  # standard deviations


class NormalizeObs(nn.Module):
    """Gives each entry of each float Box zero mean and unit variance. Other leaves pass unchanged."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self._space = space
        self.moments = nn.ModuleDict(
            {
                str(i): Moments(leaf.shape)
                for i, (_, leaf) in enumerate(spaces.leaves(space))
                if isinstance(leaf, Box) and np.issubdtype(leaf.dtype, np.floating)
            }
        )

    def forward(self, obs: Nested, learn_from: Tensor | None = None) -> Nested:
        """Normalise `obs`, after taking in its rows `learn_from` (bool, over the batch axes), if given."""
        parts = spaces.split(self._space, obs, "obs")
        for key, moments in self.moments.items():
            assert isinstance(moments, Moments)
            part = parts[int(key)]
            if learn_from is not None:
                moments.update(part.flatten(0, learn_from.ndim - 1) if learn_from.all() else part[learn_from])
            parts[int(key)] = moments.normalize(part).clamp_(-_CLIP, _CLIP)
        return spaces.assemble(self._space, lambda *_: parts.pop(0))
