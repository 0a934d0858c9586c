"""The state-value network."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from covey.core.nested import Nested
from covey.nn.encoders import Encoder
from covey.nn.layers import ACTIVATIONS, Activation, Team, linear


class Critic(nn.Module):
    """Each agent's value, ``[batch, agent]``, from its observation and its actor's memory, if any.

    A `central` one also sees the teammates, and the `state` ``[batch, feature]``. Teammates are encoded one by
    one and averaged, so the cost is linear in their number, and what is learned about one holds for all.
    """

    def __init__(
        self,
        encoder: Callable[[Sequence[int]], Encoder],
        hidden: Sequence[int],
        activation: Activation,
        *,
        copies: int,
        central: bool,
        state_features: int,
        memory_size: int,
    ) -> None:
        super().__init__()
        self.encoder = Team(lambda: encoder(hidden[:-1]), copies)
        features, width = self.encoder.first.features + memory_size, hidden[-1]
        gain = 1.0 if central else 2**0.5
        self.own = Team(lambda: linear(features, width, gain), copies)
        self.team = linear(features, width, gain) if central else None
        self.state = linear(state_features, width, gain) if state_features else None
        self.value = Team(lambda: nn.Sequential(ACTIVATIONS[activation](), linear(width, 1, gain=1.0)), copies)

    def forward(self, obs: Nested, alive: Tensor, state: Tensor | None, memory: Tensor | None) -> Tensor:
        features = self.encoder(obs)  # [batch, agent, feature]
        if memory is not None:
            features = torch.cat([features, memory], -1)
        mixed = self.own(features)
        if self.team is not None:
            context = self.team((features * (alive / alive.shape[1])[..., None]).sum(1))
            mixed = mixed + (context if self.state is None else context + self.state(state))[:, None]
        values: Tensor = self.value(mixed)
        return values.squeeze(-1)
