"""The stochastic policy network: encoder, optional memory, and the masked distribution."""

from collections.abc import Sequence

import torch
from torch import Tensor

from covey.algos.base import Actor, Task
from covey.core.nested import Nested
from covey.nn.action_layers import ActionLayer, Unpacker
from covey.nn.distribution import ActionDistribution
from covey.nn.encoders import Encoder
from covey.nn.layers import Activation, Team
from covey.nn.memory import Cell, MemoryKind


class StochasticActor(Actor):
    def __init__(
        self,
        task: Task,
        *,
        hidden: Sequence[int],
        activation: Activation,
        share_weights: bool,
        memory: MemoryKind | None,
        memory_units: int,
        initial_std: float,
    ) -> None:
        super().__init__()
        self.copies = 1 if share_weights else task.agents
        self.encoder = Team(lambda: Encoder(task.observation_space, hidden, activation, task.encoder), self.copies)
        features = self.encoder.first.features
        self.cell = Team(lambda: Cell(memory, features, memory_units), self.copies) if memory else None
        self.memory_size = self.cell.first.size if self.cell else 0
        self._units = memory_units if memory else 0
        self.action = Team(lambda: ActionLayer(task.heads, features + self._units, initial_std), self.copies)
        self._unpack = Unpacker(task.heads, task.device)

    def forward(self, obs: Nested, mask: Nested, memory: Tensor | None) -> tuple[ActionDistribution, Tensor | None]:
        """One step: the distribution, and the memory of an agent that goes on to act."""
        features = self.encoder(obs)
        if self.cell is not None:
            memory = self.cell((features, memory))
        return self._distribution(features, memory, mask), memory

    def unroll(self, obs: Nested, mask: Nested, memory: Tensor, acting: Tensor, ended: Tensor) -> ActionDistribution:
        """Steps in a row, from `memory` ``[sequence, agent, size]``. The rest is ``[time * sequence, ...]``."""
        assert self.cell is not None
        features, states = self.encoder(obs), []
        for seen, acts, ends in zip(*(x.split(len(memory)) for x in (features, acting, ended)), strict=True):
            states.append(self.cell((seen, memory)))
            memory = states[-1].where(acts[..., None], memory).masked_fill(ends[..., None], 0.0)
        return self._distribution(features, torch.cat(states), mask)

    def act(
        self, obs: Nested, mask: Nested, memory: Tensor | None, generator: torch.Generator | None
    ) -> tuple[list[Tensor], Tensor | None]:
        distribution, memory = self.forward(obs, mask, memory)
        return distribution.mode() if generator is None else distribution.sample(generator), memory

    def log_prob(self, obs: Nested, mask: Nested, memory: Tensor | None, values: Sequence[Tensor]) -> Tensor:
        return self.forward(obs, mask, memory)[0].log_prob(values)

    def _distribution(self, features: Tensor, memory: Tensor | None, mask: Nested) -> ActionDistribution:
        if memory is not None:  # The features pass beside the cell too, so reacting needs no remembering.
            features = torch.cat([features, memory[..., : self._units]], -1)
        outputs, log_std = self.action(features)
        return self._unpack(outputs, log_std, mask)
