"""State-value networks. Each gives ``[batch, agent]``."""

from collections.abc import Sequence

from torch import Tensor, nn

from covey.core import spaces
from covey.core.nested import Nested
from covey.nn.layers import ACTIVATIONS, Activation, Encoder, Team, linear


class LocalCritic(nn.Module):
    """Each agent's value from its own observation."""

    def __init__(self, space: spaces.Space, hidden: Sequence[int], activation: Activation, copies: int) -> None:
        super().__init__()

        def make() -> nn.Module:
            encoder = Encoder(space, hidden, activation)
            return nn.Sequential(encoder, linear(encoder.features, 1, gain=1.0))

        self.team = Team(make, copies)

    def forward(self, obs: Nested, alive: Tensor, state: Tensor | None) -> Tensor:
        values: Tensor = self.team(obs)
        return values.squeeze(-1)


class CentralCritic(nn.Module):
    """Each agent's value from its own observation, its teammates', and the `state` ``[batch, feature]``.

    Teammates are encoded one by one and averaged, so the cost is linear in their number, and what is learned
    about one holds for all.
    """

    def __init__(
        self, space: spaces.Space, hidden: Sequence[int], activation: Activation, copies: int, state_features: int
    ) -> None:
        super().__init__()
        first, width = hidden[:-1] or hidden, hidden[-1]
        self.encoder = Team(lambda: Encoder(space, first, activation), copies)
        self.own = linear(first[-1], width, gain=1.0)
        self.team = linear(first[-1], width, gain=1.0)
        self.state = linear(state_features, width, gain=1.0) if state_features else None
        self.value = Team(lambda: nn.Sequential(ACTIVATIONS[activation](), linear(width, 1, gain=1.0)), copies)

    def forward(self, obs: Nested, alive: Tensor, state: Tensor | None) -> Tensor:
        features = self.encoder(obs)  # [batch, agent, feature]
        weights = alive.float() / alive.shape[1]
        context = self.team((features * weights[..., None]).sum(1))
        if self.state is not None:
            context = context + self.state(state)
        values: Tensor = self.value(self.own(features) + context[:, None])
        return values.squeeze(-1)
