"""The part of Dreamer that acts: it follows the model's state, and chooses from that."""

import math
from collections.abc import Sequence

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn

from covey.algos.dreamer.maths import UNIFORM_MIX, symlog
from covey.algos.dreamer.rssm import RSSM, ModelState, Size, StateMLP, Tail
from covey.core import spaces
from covey.core.heads import Heads
from covey.core.images import layout_of
from covey.data.batch import Batch
from covey.nn.action_layers import Tables, TablesAndPairs
from covey.nn.actors import Actor
from covey.nn.distribution import ActionDistribution, Gaussian, mix_uniform
from covey.nn.encoders import Encoder
from covey.nn.layers import linear
from covey.nn.task import Task
from covey.util.nested import Nested

_LEAST_STD, _MOST_STD = 0.1, 1.0  # as shares of half a Box's range


class DreamerActor(Actor):
    """Its memory is the recurrent state. Outside training it takes the likeliest latents, so `log_prob` is exact."""

    def __init__(self, task: Task, size: Size) -> None:
        super().__init__(task, share_weights=True)
        self.memory_size = size.state
        self.senses, self.policy = ObsEncoder(task, size), ActorHead(task.heads, size, task.device)
        self.rssm = RSSM(size, spaces.feature_count(task.heads.space))

    def forward(self, batch: Batch) -> ActionDistribution:
        return self.policy.forward(self.state(batch, None), batch.mask)

    def act(self, batch: Batch, generator: torch.Generator | None) -> tuple[list[Tensor], Tensor]:
        state = self.state(batch, None)
        distribution = self.policy(state, batch.mask)
        action = distribution.mode() if generator is None else distribution.sample(generator)
        return action, self.advance(state, action)

    def act_at_random(self, batch: Batch, generator: torch.Generator) -> tuple[list[Tensor], Tensor]:
        action, _ = super().act_at_random(batch, generator)
        return action, self.advance(self.state(batch, generator), action)

    def state(self, batch: Batch, generator: torch.Generator | None) -> ModelState:
        assert batch.memory is not None
        posterior = self.rssm.posterior(batch.memory, self.senses(batch.obs, batch.mask))
        return ModelState(batch.memory, self.rssm.draw(posterior, generator))

    def advance(self, state: ModelState, action: Sequence[Tensor]) -> Tensor:
        return self.rssm.advance(state, self.policy.features(action))


class ObsEncoder(nn.Module):
    """From an observation and its mask to ``[..., units]``."""

    def __init__(self, task: Task, size: Size) -> None:
        super().__init__()
        self._space, self._heads, self._own = task.observation_space, task.heads, task.encoder is not None
        self._tables = Tables(task.heads)
        self.encoder = Encoder(self._space, (), "silu", task.encoder)
        self.obs, self.tail = linear(self.encoder.features, size.units, 3.0), Tail(size.units, size.layers, size.units)
        self.illegal = nn.Parameter(torch.randn(self._tables.size, size.units) / math.sqrt(self._tables.size + 1))

    def forward(self, obs: Nested, mask: Nested) -> Tensor:
        if not self._own:
            obs = spaces.map_parts(self._space, obs, "obs", squashed)
        mixed = self.obs(self.encoder(obs))
        if mask is not None:
            mixed = mixed + (~self._tables.pack(self._heads.masks(mask), mixed.shape[:-1])).float() @ self.illegal
        seen: Tensor = self.tail(mixed)
        return seen


def squashed(leaf: spaces.Leaf, part: Tensor) -> Tensor:
    """The symlog of numbers. Images and choices stay as they are."""
    return symlog(part.float()) if isinstance(leaf, Box) and layout_of(leaf) is None else part


class ActorHead(nn.Module):
    """The actor. A choice is mixed with a uniform legal one; a Box has a bounded mean and deviation."""

    def __init__(self, heads: Heads, size: Size, device: torch.device) -> None:
        super().__init__()
        self._heads, self._split = heads, TablesAndPairs(heads)
        self._ranges = [h.scale and [torch.tensor(part, device=device) for part in h.scale] for h in heads]
        self.head = StateMLP(size, self._split.size, gain=0.01)

    def forward(self, state: ModelState, mask: Nested) -> ActionDistribution:
        parts = self._split(self.head(state))
        for i, (scale, legal) in enumerate(zip(self._ranges, self._heads.masks(mask), strict=True)):
            if scale:
                (mean, width), (centre, half, bounded) = parts[i], scale
                std = _LEAST_STD + (_MOST_STD - _LEAST_STD) * (width + 2).sigmoid()
                parts[i] = Gaussian(centre + half * mean.tanh().where(bounded, mean), (half * std).log())
            else:
                parts[i] = mix_uniform(parts[i], legal, UNIFORM_MIX)
        return ActionDistribution(self._heads, parts, mask)

    def features(self, action: Sequence[Tensor]) -> Tensor:
        """``[..., feature]``: choices are one-hot, and numbers lie between -1 and 1 where they have a range."""
        values = []
        for scale, value in zip(self._ranges, action, strict=True):
            if scale:
                centre, half, bounded = scale
                value = (value - centre) / half
                value = value.clamp(-1, 1).where(bounded, symlog(value))
            values.append(value)
        return spaces.features(self._heads.space, self._heads.join(values))
