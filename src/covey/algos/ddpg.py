"""Deterministic policy gradients: DDPG and TD3, and their central forms MADDPG and MATD3.

A Box goes into the critic. A choice comes out of it as a table, which a masked Gumbel-softmax draw weights.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from covey.algos.action_critics import ActionCritics
from covey.algos.base import Networks, Phase, Terms, layers_of
from covey.data.batch import Batch
from covey.nn.actors import Actor, DeterministicActor
from covey.nn.distribution import ActionDistribution, range_of
from covey.nn.q_values import QValues
from covey.nn.target import Target
from covey.nn.task import Task
from covey.util.options import inherit, option


@dataclass(frozen=True, kw_only=True)
class DDPG(ActionCritics):
    """Deep deterministic policy gradient (Lillicrap et al. 2016). A critic sees only what its agent sees and does."""

    name: ClassVar[str] = "ddpg"
    _estimates = property(lambda self: 1 + self.twin_critics)

    exploration_noise: float = option(0.2, "the deviation added to a Box, as a share of half its range", above=0)
    gumbel_temperature: float = option(1.0, "the temperature of the Gumbel-softmax, for discrete actions", above=0)
    output_penalty: float = option(
        1e-3, "weight of a penalty on the squared inputs of the actor's tanh and softmax", least=0
    )
    twin_critics: bool = option(False, "targets use the lesser of two critics")
    policy_delay: int = option(1, "the actor takes one step for this many of the critic's", least=1)
    target_noise: float = option(0.0, "the deviation added to a Box in a target, as a share of half its range", least=0)
    target_noise_clip: float = option(0.5, "the limit of target_noise", least=0)

    def actor(self, task: Task) -> Actor:
        return DeterministicActor(task, **layers_of(self), noise=self.exploration_noise)

    def build(self, nets: Networks) -> None:
        super().build(nets)
        actors = [nets.actor, *(nets.teammates.values() if self.central_critic else ())]
        nets.target_actors = nn.ModuleList(Target(actor, self.target_rate) for actor in actors)

    def phases(self, nets: Networks) -> dict[str, Phase]:
        return {
            "critic": Phase(self.critic_loss, [nets.critic]),
            "actor": Phase(self.loss, [nets.actor], period=self.policy_delay),
        }

    def explore(self, nets: Networks, actor: Any, batch: Batch) -> dict[str, Any]:
        """The critics learn from what the env is given, so a Box is clamped here."""
        return {"action": _within_range(nets.task, actor(batch).sample(nets.generator))}

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        """Adds the critics' `target`, in which the agent and its teammates go on as their target actors would."""
        after, (own, *rest) = batch.next, nets.target_actors
        action = self._smoothed(nets, nets.task, own(after))
        if self.central_critic:
            others = {}
            for (name, task), actor in zip(nets.task.teammates.items(), rest, strict=True):
                seen = after.others[name]
                others[name] = seen.replace(action=self._smoothed(nets, task, actor(seen)))
            after = after.replace(action=action, others=others)
        next_q = nets.target_critic(after, action).amin(0)
        return batch.replace(target=batch.reward + batch.discount * next_q.where(after.alive, 0.0))

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        """Minus the first critic's value of the actor's action. The other agents are taken to act as they did."""
        policy, outputs = nets.actor.with_outputs(batch)
        q = nets.critic.values(batch.context, nets.critic.scaled(policy.mode()))
        value, _ = q.expected(policy.gumbel_softmax(nets.generator, self.gumbel_temperature))
        return {"policy_loss": -value[0], "output_loss": self.output_penalty * outputs.square().mean(-1)}

    def _value(self, q: QValues, policy: ActionDistribution) -> Tensor:
        return q.of(policy.mode())

    def _smoothed(self, nets: Networks, task: Task, policy: ActionDistribution) -> list[Tensor]:
        """A target's action: each choice is drawn, and each Box has clipped noise (Fujimoto et al. 2018, eq. 14)."""
        action = policy.gumbel_softmax(nets.generator, 1.0).mode()
        for i, head in enumerate(task.heads):
            if head.box is not None and self.target_noise:
                noise = self.target_noise * torch.randn(action[i].shape, generator=nets.generator, device=task.device)
                noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
                action[i] = action[i] + range_of(head, task.device)[1] * noise
        return _within_range(task, action)


@dataclass(frozen=True, kw_only=True)
class MADDPG(DDPG):
    """DDPG with a central critic (Lowe et al. 2017), which sees all the agents, and the actions of its own side."""

    name: ClassVar[str] = "maddpg"

    central_critic: bool = inherit(DDPG, "central_critic", True)


@dataclass(frozen=True, kw_only=True)
class TD3(DDPG):
    """Twin delayed DDPG (Fujimoto et al. 2018): the lesser of two critics, smoothed targets, and a slower actor."""

    name: ClassVar[str] = "td3"

    twin_critics: bool = inherit(DDPG, "twin_critics", True)
    policy_delay: int = inherit(DDPG, "policy_delay", 2)
    target_noise: float = inherit(DDPG, "target_noise", 0.2)


@dataclass(frozen=True, kw_only=True)
class MATD3(TD3):
    """TD3 with central critics (Ackermann et al. 2019), like MADDPG's."""

    name: ClassVar[str] = "matd3"

    central_critic: bool = inherit(DDPG, "central_critic", True)


def _within_range(task: Task, action: list[Tensor]) -> list[Tensor]:
    for i, head in enumerate(task.heads):
        if head.box is not None:
            centre, half = range_of(head, task.device)
            action[i] = action[i].clamp(centre - half, centre + half)
    return action
