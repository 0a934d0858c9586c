"""Networks of state values and of action values."""

import itertools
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


class TwinCritic(nn.Module):
    """Two independent estimates of action values, ``[2, batch, agent, output]``, which share only a `front`.

    Continuous actions go in. With `others`, it also reads the mean of its teammates' encoded views and actions.
    """

    def __init__(
        self,
        front: Callable[[], Encoder],
        hidden: Sequence[int],
        activation: Activation,
        *,
        copies: int,
        inputs: int,
        outputs: int,
        others: int | None,
    ) -> None:
        """`inputs` counts an agent's continuous actions and the env's state; `others`, a whole action's features."""
        super().__init__()
        self.front = Team(front, copies)
        features, width = self.front.first.features, hidden[0] // 2
        self.others = None
        if others is not None:
            make = ACTIVATIONS[activation]
            self.others = nn.Sequential(linear(features + others, width), make(), linear(width, width), make())
        widths = [features + inputs + (0 if others is None else width), *hidden, outputs]
        self.twins = Team(lambda: _Twins(widths, activation), copies)

    def see(self, obs: Nested, state: Tensor | None, alive: Tensor, actions: Tensor | None) -> Tensor:
        """``[batch, agent, feature]``: all that a value depends on, but for the agent's own action."""
        parts = [self.front(obs)]
        if self.others is not None and actions is not None:
            each = self.others(torch.cat([parts[0], actions], -1)) * alive[..., None]
            parts.append((each.sum(1, keepdim=True) - each) / max(1, alive.shape[1] - 1))
        if state is not None:
            parts.append(state[:, None].expand(-1, alive.shape[1], -1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def forward(self, seen: Tensor, numbers: Sequence[Tensor]) -> Tensor:
        """`numbers` are the agent's Box actions, between -1 and 1."""
        values: Tensor = self.twins(torch.cat([seen, *(x.reshape(*seen.shape[:2], -1) for x in numbers)], -1))
        return values.movedim(-2, 0)


class _Twins(nn.Module):
    """Two networks as one, so that both cost a single call per layer. The output is ``[..., 2, output]``."""

    def __init__(self, widths: Sequence[int], activation: Activation) -> None:
        super().__init__()
        self.activation = ACTIVATIONS[activation]()
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in itertools.pairwise(widths):
            layers = [nn.Linear(inputs, outputs) for _ in range(2)]
            self.weights.append(torch.stack([layer.weight.T for layer in layers]).detach())
            self.biases.append(torch.stack([layer.bias[None] for layer in layers]).detach())

    def forward(self, inputs: Tensor) -> Tensor:
        values: Tensor = inputs.flatten(0, -2).expand(2, -1, -1)
        for k, (weight, bias) in enumerate(
            zip(self.weights._parameters.values(), self.biases._parameters.values(), strict=True)
        ):
            values = torch.baddbmm(bias, self.activation(values) if k else values, weight)  # type: ignore[arg-type]
        return values.view(2, *inputs.shape[:-1], -1).movedim(0, -2)
