"""Networks of state values and of action values."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from covey.core import spaces
from covey.core.heads import Heads
from covey.data.batch import Batch
from covey.fused.launching import is_allowed
from covey.nn.action_layers import Tables
from covey.nn.distribution import range_of
from covey.nn.fusing import Linear, fused, through
from covey.nn.layers import ACTIVATIONS, Activation, PerAgent, linear
from covey.nn.q_values import QValues
from covey.nn.task import Task
from covey.nn.team_encoder import TeamEncoder


class Critic(nn.Module):
    """Each agent's value, ``[row, agent]``, from its observation and its actor's memory, if that has a `memory_size`.

    A `central` one also sees the policy's other agents, and `Batch.state`. Those agents are encoded one by one and
    averaged, so the cost is linear in their number, and what is learned about one holds for all.
    """

    def __init__(
        self,
        task: Task,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        share_weights: bool = True,
        central: bool = False,
        memory_size: int = 0,
    ) -> None:
        super().__init__()
        copies, self._remembers = 1 if share_weights else task.agents, memory_size > 0
        self.team_encoder = TeamEncoder(task, task.critic_encoder or task.team_encoder)
        self.encoder = self.team_encoder.per_agent(hidden[:-1], activation, copies)
        features, width = self.encoder.first.features + memory_size, hidden[-1]
        gain = 1.0 if central else 2**0.5
        self.own = PerAgent(lambda: linear(features, width, gain), copies)
        self.team = linear(features, width, gain) if central else None
        self.state = linear(task.state_features, width, gain) if central and task.state_features else None
        # Values start flat. Otherwise their noise would be all of the advantage until a sparse reward is found.
        self.value = PerAgent(lambda: nn.Sequential(ACTIVATIONS[activation](), linear(width, 1, gain=0.01)), copies)

    def forward(self, batch: Batch) -> Tensor:
        inputs, is_chain = self.team_encoder.forward(batch), self.team is None and not self._remembers
        if is_chain and is_allowed():
            values = fused([self.encoder.members, self.own.members, self.value.members], inputs)
            if values is not None:
                return values.squeeze(-1)
        features, context = self.encoder(inputs), None  # [row, agent, feature]
        if self._remembers:
            assert batch.memory is not None
            features = torch.cat([features, batch.memory], -1)
        if self.team is not None:
            context = self.team((features * (batch.alive / batch.alive.shape[1])[..., None]).sum(1))
            context = context if self.state is None else context + self.state(batch.state)
        if is_allowed() and (values := fused([self.own.members, self.value.members], features, context)) is not None:
            return values.squeeze(-1)
        mixed = self.own(features)
        outputs: Tensor = self.value(mixed if context is None else mixed + context[:, None])
        return outputs.squeeze(-1)


class JointCritic(nn.Module):
    """The values ``[row, agent]`` of several policies that learn together, each from a critic of its own.

    `make` is given each policy's place and task. The state of that task also holds what the other policies observe.
    """

    def __init__(self, tasks: Sequence[Task], make: Callable[[int, Task], nn.Module], *, central: bool) -> None:
        super().__init__()
        self._spaces = [task.observation_space for task in tasks] if central else []
        widths = [central * task.agents * spaces.feature_count(task.observation_space) for task in tasks]
        self.critics = nn.ModuleList(
            make(i, replace(task, state_features=task.state_features + sum(widths) - widths[i]))
            for i, task in enumerate(tasks)
        )

    def forward(self, batch: Batch) -> Tensor:
        parts = batch.parts
        if self._spaces:
            seen = [
                (spaces.features(space, part.obs) * part.alive[..., None]).flatten(1)
                for space, part in zip(self._spaces, parts, strict=True)
            ]
            rest = [] if batch.state is None else [batch.state]
            parts = [part.replace(state=torch.cat(rest + seen[:i] + seen[i + 1 :], -1)) for i, part in enumerate(parts)]
        return torch.cat([critic(part) for critic, part in zip(self.critics, parts, strict=True)], -1)


class TwinCritic(nn.Module):
    """Two independent estimates of an action's value, which share only their first encoder.

    A Box action goes into the networks, and a choice picks from their outputs. A `central` one also sees
    `Batch.state`, the mean of the encoded observations and actions of the policy's other agents, and the actions of
    its teammates in other policies. With another number of `estimates`, that is the length of its first axis.
    """

    def __init__(
        self,
        task: Task,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        share_weights: bool = True,
        central: bool = False,
        estimates: int = 2,
    ) -> None:
        super().__init__()
        copies, self._heads, self._tables = 1 if share_weights else task.agents, task.heads, Tables(task.heads)
        self._boxes = {i: range_of(head, task.device) for i, head in enumerate(task.heads) if head.box is not None}
        self._teammates = {name: each.heads for name, each in task.teammates.items() if central}
        self._sees_state = central and task.state_features > 0
        self.team_encoder = TeamEncoder(task, task.critic_encoder or task.team_encoder)
        # A Discrete observation is looked up, which is much quicker than multiplying its one-hot form.
        first = hidden[:1] if isinstance(self.team_encoder.space, Discrete) else ()
        self.front = self.team_encoder.per_agent(first, activation, copies)
        inputs, self.others = self.front.first.features, None
        if central and task.agents > 1:
            make, width, seen = ACTIVATIONS[activation], hidden[0] // 2, inputs + spaces.feature_count(task.heads.space)
            self.others = nn.Sequential(linear(seen, width), make(), linear(width, width), make())
            inputs += width
        if central:
            inputs += task.state_features
            inputs += sum(each.agents * spaces.feature_count(each.heads.space) for each in task.teammates.values())
        inputs += sum(centre.numel() for centre, _ in self._boxes.values())
        self.twins = PerAgent(lambda: _Twins([inputs, *hidden, self._tables.size + 1], activation, estimates), copies)

    def forward(self, batch: Batch, action: Sequence[Tensor]) -> Tensor:
        """``[2, row, agent]``: the value of each agent's `action`, if all the others act as in the batch."""
        return self.values(self.context(batch), self.scaled(action)).of(action)

    def context(self, batch: Batch) -> Tensor:
        """``[row, agent, feature]``: all that a value depends on, but for the agent's own action."""
        parts = [self.front(self.team_encoder.forward(batch))]
        agents = parts[0].shape[1]
        if self.others is not None:
            each = through(self.others, torch.cat([parts[0], _features(self._heads, batch)], -1))
            each = each * batch.alive[..., None]
            parts.append((each.sum(1, keepdim=True) - each) / max(1, agents - 1))
        shared = [batch.state] if self._sees_state else []
        for name, heads in self._teammates.items():
            teammates = batch.others[name]
            shared.append((_features(heads, teammates) * teammates.alive[..., None]).flatten(1))
        parts += [part[:, None].expand(-1, agents, -1) for part in shared if part is not None]
        return parts[0] if len(parts) == 1 else torch.cat(parts, -1)

    def scaled(self, action: Sequence[Tensor]) -> list[Tensor]:
        """The Boxes of `action`, between -1 and 1."""
        return [(action[i] - centre) / half for i, (centre, half) in self._boxes.items()]

    def values(self, context: Tensor, boxes: Sequence[Tensor]) -> QValues:
        """``[2, row, agent]`` for any choices, given the `scaled` Box actions."""
        inputs = torch.cat([context, *(box.reshape(*context.shape[:2], -1) for box in boxes)], -1)
        outputs = self.twins(inputs).movedim(-2, 0)
        return QValues(self._heads, self._tables(outputs[..., 1:]), outputs[..., 0])


def _features(heads: Heads, batch: Batch) -> Tensor:
    return spaces.features(heads.space, heads.join(batch.action))


class _Twins(nn.Module):
    """`count` networks as one, so that all cost a single call per layer. The output is ``[..., count, output]``."""

    def __init__(self, widths: Sequence[int], activation: Activation, count: int) -> None:
        super().__init__()
        self.activation, self._count = ACTIVATIONS[activation](), count
        self.weights, self.biases = nn.ParameterList(), nn.ParameterList()
        for inputs, outputs in itertools.pairwise(widths):
            layers = [nn.Linear(inputs, outputs) for _ in range(count)]
            self.weights.append(torch.stack([layer.weight.T for layer in layers]).detach())
            self.biases.append(torch.stack([layer.bias[None] for layer in layers]).detach())

    def forward(self, inputs: Tensor) -> Tensor:
        values: Tensor = inputs.flatten(0, -2).expand(self._count, -1, -1)
        layers = zip(self.weights._parameters.values(), self.biases._parameters.values(), strict=True)
        for k, (weight, bias) in enumerate(layers):
            values = torch.baddbmm(bias, self.activation(values) if k else values, weight)  # type: ignore[arg-type]
        return values.view(self._count, *inputs.shape[:-1], -1).movedim(0, -2)

    def steps(self) -> Sequence[object]:
        """For `fused`."""
        layers = zip(self.weights, self.biases, strict=True)
        return [step for weight, bias in layers for step in (self.activation, Linear(weight, bias))][1:]
