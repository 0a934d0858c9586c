"""Behaviour cloning."""

from collections.abc import Iterable
from dataclasses import dataclass

from covey.algos.base import Algorithm, Networks, Terms
from covey.data.batch import Batch, joined
from covey.nn.q_values import QValues


@dataclass(frozen=True, kw_only=True)
class Cloning(Algorithm):
    """It fits another algorithm's actors to the actions in a rollout, which are an expert's.

    Only the mean of a Box is fitted. Its deviation would shrink to nothing, and leave later training no exploration.
    """

    lr_decay: bool = True
    epochs: int = 4
    minibatch_size: int = 256
    sequence_length: int = 32

    def minibatches(self, nets: Networks, batch: Batch) -> Iterable[Batch]:
        for _ in range(self.epochs):
            yield from batch.minibatches(self.minibatch_size, nets.generator, sequence_length=self.sequence_length)

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        misses = []
        for actor, part in zip(nets.actors, batch.parts, strict=True):
            policy = actor(part)
            misses.append((policy.policy(part.mask, 1.0) if isinstance(policy, QValues) else policy).miss(part.action))
        return {"cloning_loss": joined(misses)}
