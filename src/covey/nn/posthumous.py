"""The value of an agent that has died, for which an algorithm's own critic has no observation."""

import torch
from torch import Tensor, nn

from covey.nn.layers import linear
from covey.util.moments import Moments

_UNITS = 64
_CLIP = 10.0  # deviations


class PosthumousCritic(nn.Module):
    """It scales its inputs and its values by running moments, so it suits any env's units."""

    def __init__(self, features: int, agents: int) -> None:
        super().__init__()
        self.inputs, self.returns = Moments((features,)), Moments()
        self.first, self.identities = linear(features, _UNITS, 1.0), nn.Parameter(torch.zeros(agents, _UNITS))
        self.rest = nn.Sequential(nn.Tanh(), linear(_UNITS, _UNITS), nn.Tanh(), linear(_UNITS, 1, 0.01))

    def forward(self, inputs: Tensor, agent: Tensor) -> Tensor:
        """``[...]``, in scaled units, from ``[..., feature]`` and each `agent`'s one-hot ``[..., agent]``."""
        scaled = self.inputs.normalize(inputs).clamp(-_CLIP, _CLIP)
        value: Tensor = self.rest(self.first(scaled) + agent @ self.identities)
        return value[..., 0]
