"""The settings of the algorithms that learn from a replay buffer."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import torch

from covey.algos.base import Algorithm, Layered, Networks
from covey.data.batch import Batch, Selection
from covey.util.options import Scheduled, inherit, option


@dataclass(frozen=True, kw_only=True)
class Replaying(Algorithm):
    """Unless it is `OffPolicy`, its batches are sequences of `sequence_length` turns: ``[time, sequence, agent]``."""

    replays: ClassVar[bool] = True

    lr: Scheduled = inherit(Algorithm, "lr", 2e-3)
    rollout_steps: int = option(4, "turns per agent between rounds of learning", least=1)
    max_grad_norm: float | None = inherit(Algorithm, "max_grad_norm", 10.0)
    buffer_size: int = option(100_000, "env steps that the replay buffer holds", least=1)
    warmup_steps: int = option(1000, "env steps of uniformly random legal actions, before any learning", least=0)
    updates_per_step: float = option(4.0, "gradient steps for each step of the whole batch of envs", above=0)
    minibatch_size: int = option(128, "env steps per gradient step, each with all of its agents", least=1)


@dataclass(frozen=True, kw_only=True)
class OffPolicy(Replaying, Layered):
    """An `Algorithm` whose batches are transitions from a replay buffer, ``[row, agent]``.

    `prepare` gets up to 16 minibatches at once, since working out their targets together is quicker.
    """

    n_step: int = option(3, "the n of n-step returns", least=1, most=1000)
    target_rate: float = option(
        0.02, "Polyak averaging: the target network's rate for each gradient step", above=0, most=1
    )

    @property
    def replayed_turns(self) -> int:
        """With more than 1, the rows are sequences of that many turns, time first, and `n_step` is taken as 1."""
        return 1

    def minibatches(self, nets: Networks, batch: Batch) -> Iterable[Batch]:
        rows, size = len(batch.valid), self.minibatch_size
        if (turns := self.replayed_turns) > 1:
            indices = torch.arange(rows, device=batch.valid.device).view(turns, -1)
            return [Selection(batch, each.flatten(), rows) for each in indices.split(max(1, size // turns), 1)]
        return [Selection(batch, slice(start, min(start + size, rows)), rows) for start in range(0, rows, size)]
