"""The networks that act. An actor is all of an algorithm that is needed to play."""

import functools
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.data.batch import Batch
from covey.fused.launching import is_allowed
from covey.nn.action_layers import ActionLayer, Tables, TablesAndPairs, Unpacker
from covey.nn.distribution import ActionDistribution, Gaussian, range_of, uniform
from covey.nn.fusing import fused
from covey.nn.layers import Activation, PerAgent, linear
from covey.nn.memory import MemoryKind, make_cell, unroll
from covey.nn.q_values import QValues, ValueScale
from covey.nn.task import Task
from covey.nn.team_encoder import TeamEncoder
from covey.util import nested
from covey.util.nested import Nested

_LOG_STD = (-10.0, 2.0)


class Actor(nn.Module):
    """Unless it overrides the rest, `forward` gives the `ActionDistribution` of a batch ``[row, agent]``."""

    is_autoregressive = False
    """Whether an agent's choice depends on those of the others, so that none can act alone."""

    def __init__(self, task: Task, *, share_weights: bool) -> None:
        super().__init__()
        self.heads = task.heads
        self.copies = 1 if share_weights else task.agents
        self.memory_size = 0
        """Of each agent's memory, which starts an episode as zeros."""

    def parameters_of(self, agent: int) -> list[nn.Parameter]:
        """Those that this one of its agents acts with: its own, and any that it shares."""
        teams = (module.members for module in self.modules() if isinstance(module, PerAgent))
        others = (each for team in teams if len(team) > 1 for each in team if each is not team[agent])
        unused = {parameter for each in others for parameter in each.parameters()}
        return [parameter for parameter in self.parameters() if parameter not in unused]

    def act(self, batch: Batch, generator: torch.Generator | None) -> tuple[list[Tensor], Tensor | None]:
        """One legal value per action head, drawn with `generator` or else the best; and the next memory."""
        distribution = self.forward(batch)
        return distribution.mode() if generator is None else distribution.sample(generator), None

    def act_at_random(self, batch: Batch, generator: torch.Generator) -> tuple[list[Tensor], Tensor | None]:
        """Likewise, uniformly over the legal actions."""
        return uniform(self.heads, batch.mask, batch.alive).sample(generator), None

    def log_prob(self, batch: Batch, action: Sequence[Tensor]) -> Tensor:
        """``[row, agent]``: how likely `act` is to draw `action`."""
        log_prob: Tensor = self.forward(batch).log_prob(action)
        return log_prob

    def inspect(self, batch: Batch) -> dict[str, Any]:
        """Some of `probs`, `mean`, `std` and `q`, each as a list with a tensor or None for each head."""
        distribution = self.forward(batch)
        mean, std = distribution.mean_and_std()
        return {"probs": distribution.probs(), "mean": mean, "std": std}


class StochasticActor(Actor):
    """PPO's actor: a masked categorical for each discrete head, and for a Box a Gaussian with a learned deviation.

    Called with a batch, it gives the distribution, which has `log_prob(action)`, `entropy(action)`, `probs()`,
    `mode()` and `sample(generator)`.
    """

    def __init__(
        self,
        task: Task,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        share_weights: bool = True,
        memory: MemoryKind | None = None,
        memory_units: int = 64,
        initial_std: float = 0.6,
    ) -> None:
        super().__init__(task, share_weights=share_weights)
        self.team_encoder = TeamEncoder(task, task.team_encoder)
        self.encoder = self.team_encoder.per_agent(hidden, activation, self.copies)
        features = self.encoder.first.features
        self.cell = PerAgent(lambda: make_cell(memory, features, memory_units), self.copies) if memory else None
        self.memory_size = self.cell.first.size if self.cell else 0
        self._units = memory_units if memory else 0
        self.action = PerAgent(lambda: ActionLayer(task.heads, features + self._units, initial_std), self.copies)
        self._unpack = Unpacker(task.heads, task.device)

    def forward(self, batch: Batch) -> ActionDistribution:
        return self.step(batch)[0]

    def step(self, batch: Batch) -> tuple[ActionDistribution, Tensor | None]:
        """The distribution, and the memory of an agent that goes on to act."""
        inputs = self.team_encoder.forward(batch)
        if self.cell is None:
            return self._unpack(*self._outputs(inputs, self.encoder), batch.mask), None
        memory = unroll(self.cell, features := self.encoder(inputs), batch)
        # The features pass beside the cell too, so reacting needs no remembering.
        return self._unpack(*self._outputs(torch.cat([features, memory[..., : self._units]], -1)), batch.mask), memory

    def _outputs(self, inputs: Nested, encoder: PerAgent[Any] | None = None) -> tuple[Tensor, Tensor]:
        """Of the `ActionLayer`, after any `encoder`."""
        if is_allowed() and all(type(each) is ActionLayer for each in self.action.members):
            layers: list[Any] = list(self.action.members)
            stages: list[Any] = [*([encoder.members] if encoder else []), [each.linear for each in layers]]
            if (outputs := fused(stages, inputs)) is not None:
                return outputs, torch.stack([each.log_std for each in layers]) if layers[1:] else layers[0].log_std
        pair: tuple[Tensor, Tensor] = self.action(inputs if encoder is None else encoder(inputs))
        return pair

    def act(self, batch: Batch, generator: torch.Generator | None) -> tuple[list[Tensor], Tensor | None]:
        distribution, memory = self.step(batch)
        return distribution.mode() if generator is None else distribution.sample(generator), memory


class SquashedActor(Actor):
    """SAC's actor: like `StochasticActor`, but a Box is a tanh-squashed Gaussian with a state-dependent deviation."""

    def __init__(
        self,
        task: Task,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        share_weights: bool = True,
    ) -> None:
        super().__init__(task, share_weights=share_weights)
        self.team_encoder = TeamEncoder(task, task.team_encoder)
        self._split = TablesAndPairs(task.heads)
        self._ranges = [None if head.n else range_of(head, task.device) for head in task.heads]

        def last(features: int) -> nn.Module:  # Saved weights have that name.
            return nn.Sequential(OrderedDict(linear=linear(features, self._split.size, gain=0.01)))

        self.network = self.team_encoder.per_agent(hidden, activation, self.copies, last)

    def forward(self, batch: Batch) -> ActionDistribution:
        pairs = zip(self._split(self.network(self.team_encoder.forward(batch))), self._ranges, strict=True)
        parts = [Gaussian(part[0], part[1].clamp(*_LOG_STD), squash) if squash else part for part, squash in pairs]
        return ActionDistribution(self.heads, parts, batch.mask)


class DeterministicActor(Actor):
    """DDPG's actor: a Box is a tanh over its range, and explores with Gaussian `noise`, as a share of half that range.

    Called with a batch, it gives the distribution with which it explores. Choices are masked, and drawn by softmax.
    """

    def __init__(
        self,
        task: Task,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        share_weights: bool = True,
        noise: float = 0.1,
    ) -> None:
        super().__init__(task, share_weights=share_weights)
        self.team_encoder = TeamEncoder(task, task.team_encoder)
        self._unpack = unpack = Unpacker(task.heads, task.device)
        self._is_box = torch.tensor(unpack.is_box, device=task.device)
        self._log_std = torch.full((sum(unpack.is_box),), math.log(noise), device=task.device)
        last = functools.partial(linear, outputs=len(unpack.is_box), gain=0.01)
        self.network = self.team_encoder.per_agent(hidden, activation, self.copies, last)

    def forward(self, batch: Batch) -> ActionDistribution:
        return self.with_outputs(batch)[0]

    def with_outputs(self, batch: Batch) -> tuple[ActionDistribution, Tensor]:
        """The distribution, and what goes into its tanh and softmax, ``[row, agent, output]``."""
        outputs = self.network(self.team_encoder.forward(batch))
        return self._unpack(outputs.tanh().where(self._is_box, outputs), self._log_std, batch.mask), outputs


class QActor(Actor):
    """DQN's actor, for discrete actions. It explores epsilon-greedily, or with a `temperature`, by Boltzmann.

    Called with a batch, it gives the action values, which have `of(action)` and `best(mask)`.
    """

    def __init__(
        self,
        task: Task,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "relu",
        share_weights: bool = True,
        memory: MemoryKind | None = None,
        memory_units: int = 64,
        dueling: bool = True,
        epsilon: float = 0.05,
        temperature: float | None = None,
        layer_norm: bool = False,
        scaled: bool = False,
    ) -> None:
        super().__init__(task, share_weights=share_weights)
        self._dueling, self._epsilon, self._temperature = dueling, epsilon, temperature
        self._tables, self.scale = Tables(task.heads), ValueScale() if scaled else None
        self.team_encoder = TeamEncoder(task, task.team_encoder)
        last = functools.partial(linear, outputs=self._tables.size + dueling, gain=0.1)
        self.network = self.team_encoder.per_agent(
            hidden, activation, self.copies, None if memory else last, layer_norm=layer_norm
        )
        self.cell, self._units = None, memory_units
        if memory:
            features = self.network.first.features
            self.cell = PerAgent(lambda: make_cell(memory, features, memory_units), self.copies)
            self.values = PerAgent(lambda: last(features + memory_units), self.copies)
            self.memory_size = self.cell.first.size

    def forward(self, batch: Batch) -> QValues:
        return self.step(batch)[0]

    def step(self, batch: Batch) -> tuple[QValues, Tensor | None]:
        """The action values, and the memory of an agent that goes on to act."""
        outputs, memory = self.network(self.team_encoder.forward(batch)), None
        if self.cell is not None:
            memory = unroll(self.cell, outputs, batch)
            outputs = self.values(torch.cat([outputs, memory[..., : self._units]], -1))
        outputs = outputs if self.scale is None else outputs * self.scale().to(outputs.device)
        if not self._dueling:
            return QValues(self.heads, self._tables(outputs)), memory
        # The mean is over all choices, legal or not, so that a value does not depend on the mask.
        value, choices = outputs.split([1, self._tables.size], -1)
        advantages = [table - table.mean(-1, keepdim=True) for table in self._tables(choices)]
        return QValues(self.heads, advantages, value.squeeze(-1)), memory

    def act(
        self, batch: Batch, generator: torch.Generator | None, epsilon: float | None = None
    ) -> tuple[list[Tensor], Tensor | None]:
        q, memory = self.step(batch)
        return self.choose(q, batch, generator, epsilon), memory

    def choose(
        self, q: QValues, batch: Batch, generator: torch.Generator | None, epsilon: float | None = None
    ) -> list[Tensor]:
        """The action that `act` gives, from the batch's values `q`."""
        if generator is not None and self._temperature:
            return q.policy(batch.mask, self._temperature).sample(generator)
        greedy = q.best(batch.mask)
        if generator is None:
            return greedy
        draws = torch.rand(batch.alive.shape, generator=generator, device=batch.alive.device)
        astray = draws < (self._epsilon if epsilon is None else epsilon)
        random, _ = super().act_at_random(batch, generator)
        return [nested.select(astray, a, b) for a, b in zip(random, greedy, strict=True)]

    def act_at_random(self, batch: Batch, generator: torch.Generator) -> tuple[list[Tensor], Tensor | None]:
        return super().act_at_random(batch, generator)[0], None if self.cell is None else self.step(batch)[1]

    def log_prob(self, batch: Batch, action: Sequence[Tensor]) -> Tensor:
        if self._temperature:
            return self.forward(batch).policy(batch.mask, self._temperature).log_prob(action)
        pairs = zip(action, self.forward(batch).best(batch.mask), strict=True)
        greedy = torch.cat([(a == b).reshape(*a.shape[:2], -1) for a, b in pairs], -1).all(-1)
        by_chance = uniform(self.heads, batch.mask, greedy).log_prob(action).double().exp()
        return (self._epsilon * by_chance + (1 - self._epsilon) * greedy).log().float()

    def inspect(self, batch: Batch) -> dict[str, Any]:
        q = self.forward(batch)
        if self._temperature:
            return {"probs": q.policy(batch.mask, self._temperature).probs(), "q": q.by_head(batch.mask)}
        best, evens, probs = q.best(batch.mask), uniform(self.heads, batch.mask, batch.alive).probs(), []
        for head, choice, even in zip(self.heads, best, evens, strict=True):
            assert even is not None
            greedy = torch.arange(head.n, device=choice.device) == choice[..., None]
            if head.parent is not None:
                rows = torch.arange(even.shape[-2], device=choice.device) == best[head.parent][..., None]
                greedy = rows[..., None] & greedy[..., None, :]
            probs.append(self._epsilon * even + (1 - self._epsilon) * greedy)
        return {"probs": probs, "q": q.by_head(batch.mask)}
