"""Soft actor-critic, for any mix of Boxes and masked choices.

A Box is a squashed Gaussian, and goes into the critics. A choice comes out of them as a table, so its expectation is
exact (Christodoulou 2019). Each of the two kinds has its own temperature.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from covey.algos.action_critics import ActionCritics, acted
from covey.algos.base import Networks, Phase, Terms, layers_of
from covey.algos.settings import falling
from covey.data.batch import Batch
from covey.nn.actors import Actor, SquashedActor
from covey.nn.critics import TwinCritic
from covey.nn.distribution import ActionDistribution, uniform
from covey.nn.task import Task
from covey.util.options import Scheduled, inherit, option

# While all choices look alike, only a tiny temperature could meet a low target, and exploration would end there.
_FIRST_SHARE = 0.95


@dataclass(frozen=True, kw_only=True)
class SAC(ActionCritics):
    """Soft actor-critic (Haarnoja et al. 2018). Each agent's critics see only what that agent sees and does."""

    name: ClassVar[str] = "sac"

    temperature: float = option(0.1, "the first weight of entropy, in units of reward", above=0)
    learn_temperature: bool = option(True, "adjust the temperature so that the entropy meets its target")
    target_entropy: Scheduled = option(-1.0, "nats for each number of a Box, scaled to -1 to 1; or a schedule for it")
    target_entropy_share: float = option(
        0.2, "the target entropy of a discrete action, as a share of its maximum", least=0, most=1
    )
    target_entropy_decay_share: float = option(
        0.7, "the share of the run over which that target falls from 0.95", least=0, most=1
    )

    def actor(self, task: Task) -> Actor:
        return SquashedActor(task, **layers_of(self))

    def build(self, nets: Networks) -> None:
        super().build(nets)
        kinds = len({head.box is None for head in nets.task.heads})  # Boxes first, then choices.
        nets.log_temperatures = nn.Parameter(torch.full((kinds,), self.temperature).log(), self.learn_temperature)

    def phases(self, nets: Networks) -> dict[str, Phase]:
        # The temperatures' loss needs the actor's entropy, so they share a phase and one pass through the actor.
        return {
            "critic": Phase(self.critic_loss, [nets.critic]),
            "actor": Phase(self.loss, [nets.actor, nets.log_temperatures]),
        }

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        """Adds the critics' `target`, the `noise` for the actor's draws, and the `target_entropy` of each kind."""
        after, policy = batch.next, nets.actor(batch.next)
        if self.central_critic:  # Each teammate is taken to go on as its policy would.
            after = acted(nets, after, policy, nets.generator)
        critic = nets.target_critic.network
        next_value, _ = _soft_value(nets, critic, critic.context(after), policy, _noise(nets, batch))
        target = batch.reward + batch.discount * next_value.where(after.alive, 0.0)

        heads, entropies = nets.task.heads, []
        if numbers := sum(math.prod(head.shape) for head in heads if head.box is not None):
            entropies.append(torch.zeros_like(target) + self.target_entropy * numbers)
        if any(head.n for head in heads):  # What can be asked depends on how many choices are legal in each state.
            share = falling(_FIRST_SHARE, self.target_entropy_share, self.target_entropy_decay_share, nets.progress)
            entropies.append(share * uniform(heads, batch.mask, batch.valid).expect()[1])
        return batch.replace(target=target, noise=_noise(nets, batch), target_entropy=entropies)

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        """The actor's, and that of the temperatures (eq. 18). The other agents are taken to act as they did."""
        value, entropies = _soft_value(nets, nets.critic, batch.context, nets.actor(batch), batch.noise)
        if not self.learn_temperature:
            return {"policy_loss": -value}
        kinds = zip(nets.log_temperatures, entropies, batch.target_entropy, strict=True)
        first, *rest = (log_temperature * (entropy.detach() - goal) for log_temperature, entropy, goal in kinds)
        return {"policy_loss": -value, "temperature_loss": sum(rest, first)}

    def diagnostics(self, nets: Networks, batch: Batch) -> Terms:
        _, entropies = _soft_value(nets, nets.critic, batch.context, nets.actor(batch), batch.noise)
        return {"entropy": torch.stack(entropies).sum(0), "temperature": nets.log_temperatures[0].exp()}


@dataclass(frozen=True, kw_only=True)
class MASAC(SAC):
    """SAC with central critics, which see all the agents, and the actions of their own side, while training."""

    name: ClassVar[str] = "masac"

    central_critic: bool = inherit(SAC, "central_critic", True)


def _soft_value(
    nets: Networks, critic: TwinCritic, context: Tensor, policy: ActionDistribution, noise: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor]]:
    """The lesser critic's value of `policy`, plus each kind's entropy times its temperature; and those entropies."""
    boxes, log_density = policy.draw_boxes(noise)
    q, choice_entropy = critic.values(context, boxes).expected(policy)
    entropies = [each for each in (None if log_density is None else -log_density, choice_entropy) if each is not None]
    value = q.amin(0)
    for temperature, entropy in zip(nets.log_temperatures.detach().exp(), entropies, strict=True):
        value = torch.addcmul(value, temperature, entropy)
    return value, entropies


def _noise(nets: Networks, batch: Batch) -> list[Tensor]:
    shapes = [(*batch.valid.shape, *head.shape) for head in nets.task.heads if head.box is not None]
    return [torch.randn(shape, generator=nets.generator, device=batch.valid.device) for shape in shapes]
