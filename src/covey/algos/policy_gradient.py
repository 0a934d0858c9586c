"""The policy-gradient family: plain policy gradient, A2C, PPO and MAPPO. Each adds to the one before."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from covey.algos.base import Algorithm, Layered, Networks, Terms, layers_of
from covey.algos.novelty import VisitCounts, novelty
from covey.data.batch import Batch, joined
from covey.fused.terms import with_kernel
from covey.nn.actors import Actor, StochasticActor
from covey.nn.critics import Critic, JointCritic
from covey.nn.distribution import ActionDistribution
from covey.nn.memory import MemoryKind
from covey.nn.task import Task
from covey.util.moments import Moments, moments_of
from covey.util.options import Scheduled, inherit, option


@dataclass(frozen=True, kw_only=True)
class PG(Layered):
    """Plain policy gradient (Williams 1992): discounted rewards to go, less their mean, and no critic."""

    name: ClassVar[str] = "pg"

    lr: Scheduled = inherit(Algorithm, "lr", 1e-2)
    rollout_steps: int | None = inherit(Algorithm, "rollout_steps", 128)
    entropy_coef: Scheduled | None = option(
        0.01, "weight of the entropy bonus, or a schedule for it; None for 0.1, or 0 for a Box", least=0
    )
    negative_advantages: float = option(
        1.0, "a factor on negative advantages: below 1, agents hope for the best from their teammates", least=0, most=1
    )
    novelty_coef: Scheduled | None = option(
        None, "reward for reaching an observation that is new, or a schedule for it; None for no bonus", least=0
    )
    initial_std: float = option(
        0.6, "the first standard deviation of a Box action, as a share of half its range", above=0
    )
    memory: MemoryKind | None = option(None, "gru, lstm or mingru, for a policy that remembers its episode")
    memory_units: int = option(64, "the width of the recurrent memory", least=1, most=8192)
    sequence_length: int = option(32, "how many steps back the memory's gradient reaches", least=1)

    def actor(self, task: Task) -> Actor:
        return StochasticActor(
            task, **layers_of(self), memory=self.memory, memory_units=self.memory_units, initial_std=self.initial_std
        )

    def build(self, nets: Networks) -> None:
        if self.novelty_coef is not None:
            nets.visits = torch.nn.ModuleList(map(VisitCounts, nets.tasks))

    def explore(self, nets: Networks, actor: Any, batch: Batch) -> dict[str, Any]:
        policy, memory = actor.step(batch)
        action = policy.sample(nets.generator)
        return {"action": action, "next_memory": memory, "log_prob": policy.log_prob(action)}

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        batch = self._with_novelty(nets, batch)
        batch = batch.with_advantages(lambda rows: torch.zeros_like(rows.alive, dtype=torch.float32), self.gamma, 1.0)
        # Rewards to go shrink towards a rollout's end, so each time has its own baseline.
        total, count = torch.stack([batch.advantage, batch.valid.float()]).flatten(2).sum(-1)[..., None, None]
        baseline = total / count.clamp_min(1) * (count > 1)
        return batch.replace(advantage=_standardized(self._shrunk(batch.advantage - baseline), batch.valid))

    def minibatches(self, nets: Networks, batch: Batch) -> Iterable[Batch]:
        return batch.minibatches(None, nets.generator, sequence_length=self.sequence_length)

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        played = _played(nets, batch)
        log_ratio = (joined([policy.log_prob(action) for policy, action in played]) - batch.log_prob) * batch.valid
        terms = {"policy_loss": self.policy_loss(log_ratio, self.advantage(nets, batch, log_ratio))}
        if (entropy_coef := self.entropy_coef) is None:  # A Gaussian's entropy has no ceiling, so a bonus inflates it.
            entropy_coef = 0.1 * all(head.box is None for task in nets.tasks for head in task.heads)
        if entropy_coef > 0:
            terms["entropy_loss"] = -entropy_coef * joined([policy.entropy(action) for policy, action in played])
        return terms

    def diagnostics(self, nets: Networks, batch: Batch) -> Terms:
        played = _played(nets, batch)
        log_ratio = joined([policy.log_prob(action) for policy, action in played]) - batch.log_prob
        entropy = joined([policy.entropy(action) for policy, action in played])
        return {"entropy": entropy, "kl": log_ratio.expm1() - log_ratio}

    def advantage(self, nets: Networks, batch: Batch, log_ratio: Tensor) -> Tensor:
        """``[row, agent]``: what `policy_loss` is given beside that `log_ratio`."""
        advantage: Tensor = batch.advantage
        return advantage

    def policy_loss(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """For each sample, given the log of the ratio of its action's probability now to that when it was taken."""
        # The old log-probability in the ratio is a constant, so this has the gradient of -log_prob * advantage.
        return -log_ratio * advantage

    def _with_novelty(self, nets: Networks, batch: Batch) -> Batch:
        if self.novelty_coef is None:
            return batch
        return batch.replace(reward=batch.reward + self.novelty_coef * novelty(nets.visits, batch))

    def _shrunk(self, advantage: Tensor) -> Tensor:
        """As in Zhao et al. (2024). It comes before standardising, which keeps the scale beside the entropy bonus."""
        if self.negative_advantages == 1:
            return advantage
        return torch.maximum(advantage, self.negative_advantages * advantage)


@dataclass(frozen=True, kw_only=True)
class A2C(PG):
    """Advantage actor-critic (Mnih et al. 2016): one gradient step on each short rollout."""

    name: ClassVar[str] = "a2c"
    centralized = property(lambda self: self.central_critic)

    lr: Scheduled = inherit(PG, "lr", 3e-3)
    rollout_steps: int | None = inherit(PG, "rollout_steps", 8)
    gae_lambda: float = option(0.9, "the lambda of generalised advantage estimation (GAE)", least=0, most=1)
    value_coef: float = option(1.0, "weight of the value loss", least=0)
    normalize_values: bool = option(True, "the critic predicts returns scaled by their running moments")
    central_critic: bool = option(False, "the critic also sees the other agents, and the env's state")

    def build(self, nets: Networks) -> None:
        def critic(policy: int, task: Task) -> Critic:
            memory_size = nets.actors[policy].memory_size
            return Critic(task, **layers_of(self), central=self.central_critic, memory_size=memory_size)

        alone = len(nets.tasks) == 1
        nets.critic = critic(0, nets.task) if alone else JointCritic(nets.tasks, critic, central=self.central_critic)
        nets.return_moments = Moments()
        super().build(nets)

    def prepare(self, nets: Networks, batch: Batch) -> Batch:
        """Adds `advantage`; and in the critic's units, the `value` so far and its `target`, the lambda return."""
        batch = self._with_novelty(nets, batch)
        batch = batch.with_advantages(functools.partial(_value, nets), self.gamma, self.gae_lambda)
        target, moments = batch.value + batch.advantage, nets.return_moments
        if self.normalize_values:
            moments.update(target, batch.valid)
        advantage = _standardized(self._shrunk(batch.advantage), batch.valid)
        return batch.replace(
            advantage=advantage, value=moments.normalize(batch.value), target=moments.normalize(target)
        )

    def loss(self, nets: Networks, batch: Batch) -> Terms:
        return super().loss(nets, batch) | self.critic_loss(nets, batch)

    def critic_loss(self, nets: Networks, batch: Batch) -> Terms:
        """The part of `loss` that trains the critic."""
        return {"value_loss": 0.5 * self.value_coef * self._squared_error(nets.critic(batch), batch)}

    def estimate(self, nets: Networks, batch: Batch) -> dict[str, Any]:
        return {"value": _value(nets, batch)}

    def _squared_error(self, value: Tensor, batch: Batch) -> Tensor:
        error: Tensor = value - batch.target
        return error.square()


@dataclass(frozen=True, kw_only=True)
class PPO(A2C):
    """Proximal policy optimisation (Schulman et al. 2017), or IPPO: each critic sees only what its agent sees."""

    name: ClassVar[str] = "ppo"

    gamma: float = inherit(PG, "gamma", 0.98)
    rollout_steps: int | None = inherit(PG, "rollout_steps", None)
    entropy_coef: Scheduled | None = inherit(PG, "entropy_coef", None)
    epochs: int = option(3, "passes over each rollout", least=1)
    minibatch_size: int = option(256, "env steps per gradient step, each with all of its agents", least=1)
    clip: float = option(0.2, "PPO's clipping range for the probability ratio", above=0)
    value_clip: float | None = option(None, "the clipping range for values, in the critic's units", above=0)

    def minibatches(self, nets: Networks, batch: Batch) -> Iterable[Batch]:
        for _ in range(self.epochs):
            yield from batch.minibatches(self.minibatch_size, nets.generator, sequence_length=self.sequence_length)

    def policy_loss(self, log_ratio: Tensor, advantage: Tensor) -> Tensor:
        """Minus the surrogate objective (eq. 7)."""
        return with_kernel("clipped_surrogate", _clipped_surrogate, log_ratio, advantage, setting=self.clip)

    def _squared_error(self, value: Tensor, batch: Batch) -> Tensor:
        """With `value_clip`, moving further than that from the old value earns nothing."""
        error = super()._squared_error(value, batch)
        if self.value_clip is None:
            return error
        clipped = batch.value + (value - batch.value).clamp(-self.value_clip, self.value_clip)
        return torch.maximum(error, super()._squared_error(clipped, batch))


@dataclass(frozen=True, kw_only=True)
class MAPPO(PPO):
    """PPO with a central critic (Yu et al. 2022), which sees all the agents while training."""

    name: ClassVar[str] = "mappo"

    central_critic: bool = inherit(A2C, "central_critic", True)


def _clipped_surrogate(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def _played(nets: Networks, batch: Batch) -> list[tuple[ActionDistribution, list[Tensor]]]:
    """For each policy: its distribution now, and the actions that it took."""
    return [(actor(part), part.action) for actor, part in zip(nets.actors, batch.parts, strict=True)]


def _value(nets: Networks, batch: Batch) -> Tensor:
    """In units of return."""
    value: Tensor = nets.return_moments.denormalize(nets.critic(batch))
    return value


def _standardized(advantage: Tensor, valid: Tensor) -> Tensor:
    count, mean, variance = (each.float().to(valid.device) for each in moments_of(advantage, valid))
    deviation = (variance * count / (count - 1).clamp_min(1)).sqrt() + 1e-8
    return ((advantage - mean) / deviation).where(count > 1, advantage)
