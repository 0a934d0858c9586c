"""What SAC and DDPG have in common."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from covey.algos.base import Networks, Terms, layers_of
from covey.algos.off_policy import OffPolicy
from covey.data.batch import Batch
from covey.nn.critics import TwinCritic
from covey.nn.distribution import ActionDistribution
from covey.nn.q_values import QValues
from covey.nn.target import Target
from covey.util.options import inherit, option


@dataclass(frozen=True, kw_only=True)
class ActionCritics(OffPolicy):
    """An actor that climbs the action values of `nets.critic`, which is a `TwinCritic`."""

    squashes: ClassVar[bool] = True
    centralized = property(lambda self: self.central_critic)
    _estimates = property(lambda self: 2)

    gamma: float = inherit(OffPolicy, "gamma", 0.98)
    central_critic: bool = option(False, "the critics also see the other agents, the teammates' actions and the state")

    def build(self, nets: Networks) -> None:
        nets.critic = TwinCritic(nets.task, **layers_of(self), central=self.central_critic, estimates=self._estimates)
        nets.target_critic = Target(nets.critic, self.target_rate)

    def critic_loss(self, nets: Networks, batch: Batch) -> tuple[Terms, dict[str, Any]]:
        """Half the squared error of each critic. The actor's phase uses the same `context`."""
        context = nets.critic.context(batch)
        q = nets.critic.values(context, nets.critic.scaled(batch.action)).of(batch.action)  # [critic, row, agent]
        return {"q_loss": 0.5 * (q - batch.target).square().sum(0)}, {"context": context}

    def estimate(self, nets: Networks, batch: Batch) -> dict[str, Any]:
        """By the lesser critic, with Box actions and the other agents' at their deterministic values."""
        policy = nets.actor(batch)
        context = nets.critic.context(acted(nets, batch, policy, None) if self.central_critic else batch)
        q: QValues = nets.critic.values(context, nets.critic.scaled(policy.mode()))
        tables = [None if table is None else table.amin(0) for table in q.by_head(batch.mask)]
        return {"value": self._value(q, policy).amin(0), "q": tables}

    def _value(self, q: QValues, policy: ActionDistribution) -> Tensor:
        return q.expected(policy)[0]


def acted(nets: Networks, batch: Batch, policy: ActionDistribution, generator: torch.Generator | None) -> Batch:
    """`batch`, with the actions of `policy` and of the teammates: drawn with `generator`, or else deterministic."""
    action = policy.mode() if generator is None else policy.sample(generator)
    teammates = {name: (actor, batch.others[name]) for name, actor in nets.teammates.items()}
    others = {name: seen.replace(action=actor.act(seen, generator)[0]) for name, (actor, seen) in teammates.items()}
    return batch.replace(action=action, others=others)
