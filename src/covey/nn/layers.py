"""Building blocks: perceptrons over any observation, and weights that a team shares or keeps apart."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from covey.core import nested, spaces
from covey.core.nested import Nested

Activation: TypeAlias = Literal["relu", "tanh", "elu", "silu"]
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Encoder(nn.Module):
    """From an observation, nested like `space`, to ``[..., features]``."""

    def __init__(self, space: spaces.Space, hidden: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self._space = space
        widths = [spaces.feature_count(space), *hidden]
        self.features = widths[-1]
        self.layers = nn.Sequential()
        for inputs, outputs in itertools.pairwise(widths):
            self.layers.extend([linear(inputs, outputs), ACTIVATIONS[activation]()])

    def forward(self, obs: Nested) -> Tensor:
        features: Tensor = self.layers(spaces.features(self._space, obs))
        return features


class Team(nn.Module):
    """A network for a team: one that all share, or one for each agent. Inputs lead with ``[batch, agent]``.

    An output that has no batch axis, such as a parameter, gains only the agent axis, and only if not shared.
    """

    def __init__(self, make: Callable[[], nn.Module], copies: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(make() for _ in range(copies))

    def forward(self, inputs: Nested) -> Any:
        if len(self.members) == 1:
            return self.members[0](inputs)
        outputs = [member(nested.apply(lambda x, i=i: x[:, i], inputs)) for i, member in enumerate(self.members)]
        return nested.apply(lambda *each: torch.stack(each, min(each[0].ndim - 1, 1)), *outputs)
