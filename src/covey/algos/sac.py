"""Soft actor-critic, for any mix of Boxes and masked choices.

A Box is a squashed Gaussian, and goes into the critics. A choice comes out of them as a table, so its expectation is
exact (Christodoulou 2019). Each of the two kinds has its own temperature.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from covey.algos import losses
from covey.algos.base import Actor, Inputs, Learner, Task
from covey.algos.off_policy import Lesson, OffPolicy, ReplayLearner, Target, Transitions, lesson_of, transitions
from covey.algos.optimizer import Optimizer
from covey.algos.replay import Seen
from covey.core import nested, spaces
from covey.core.nested import Nested
from covey.core.options import inherit, option
from covey.nn.action_layers import SquashedLayer, Tables
from covey.nn.critics import TwinCritic
from covey.nn.distribution import ActionDistribution, range_of, uniform
from covey.nn.encoders import Encoder
from covey.nn.layers import Team
from covey.nn.q_values import QValues

# While all choices look alike, only a tiny temperature could meet a low target, and exploration would end there.
_FIRST_SHARE = 0.95


@dataclass(frozen=True, kw_only=True)
class SAC(OffPolicy):
    """Soft actor-critic (Haarnoja et al. 2018). Each agent's critics see only what that agent sees and does."""

    name: ClassVar[str] = "sac"

    gamma: float = inherit(OffPolicy, "gamma", 0.98)
    temperature: float = option(0.1, "the first weight of entropy, in units of reward", above=0)
    learn_temperature: bool = option(True, "adjust it so that the entropy meets its target")
    target_entropy: float = option(-1.0, "nats for each number of a Box, scaled to lie between -1 and 1")
    target_entropy_share: float = option(0.2, "for choices: this share of a uniform legal one's", least=0, most=1)
    target_entropy_decay_share: float = option(0.7, "of the run, in which that falls from 0.95", least=0, most=1)
    central_critic: bool = option(False, "the critics also see the teammates, their actions, and the env's state")

    @property
    def centralized(self) -> bool:
        return self.central_critic

    def actor(self, task: Task) -> Actor:
        for head in task.heads:
            if head.box is not None and not (head.box.is_bounded() and (head.box.low < head.box.high).all()):
                raise ValueError(
                    f"{self.name} needs a finite range, but {head.name} is {head.box}. "
                    "Use ppo, mappo, a2c, pg or dreamer"
                )
        return SquashedActor(task, self)

    def learner(self, task: Task, actor: Actor, example: Inputs, generator: torch.Generator) -> Learner:
        assert isinstance(actor, SquashedActor)
        return SoftLearner(self, task, actor, example, generator)


@dataclass(frozen=True, kw_only=True)
class MASAC(SAC):
    """SAC with central critics, which see the whole team and its actions while training."""

    name: ClassVar[str] = "masac"

    central_critic: bool = inherit(SAC, "central_critic", True)


class SquashedActor(Actor):
    def __init__(self, task: Task, settings: SAC) -> None:
        super().__init__()
        self.copies, self.memory_size = 1 if settings.share_weights else task.agents, 0

        def network() -> nn.Sequential:
            encoder = Encoder(task.observation_space, settings.hidden, settings.activation, task.encoder)
            return nn.Sequential(encoder, SquashedLayer(task.heads, encoder.features))

        self.network = Team(network, self.copies)
        layer = self.network.first[1]
        assert isinstance(layer, SquashedLayer)
        self._distribution = layer.distribution

    def forward(self, obs: Nested, mask: Nested) -> ActionDistribution:
        return self._distribution(self.network(obs), mask)

    def act(
        self, obs: Nested, mask: Nested, memory: Tensor | None, generator: torch.Generator | None
    ) -> tuple[list[Tensor], None]:
        distribution = self.forward(obs, mask)
        return distribution.mode() if generator is None else distribution.sample(generator), None

    def log_prob(self, obs: Nested, mask: Nested, memory: Tensor | None, values: Sequence[Tensor]) -> Tensor:
        return self.forward(obs, mask).log_prob(values)


class Soft(NamedTuple):
    """A policy's worth in some states, ``[batch, agent]``."""

    value: Tensor
    """The lesser critic's, plus the entropies times their temperatures."""
    entropies: list[Tensor]
    """Of its Boxes, if any, and then of its choices, if any."""


class SoftLearner(ReplayLearner):
    def __init__(
        self, settings: SAC, task: Task, actor: SquashedActor, example: Inputs, generator: torch.Generator
    ) -> None:
        super().__init__(settings, task, example, generator, joint=settings.central_critic, span=settings.n_step)
        self._settings, self._policy, self._tables = settings, actor.forward, Tables(task.heads)
        self._boxes = {i: range_of(head.box, task.device) for i, head in enumerate(task.heads) if head.box is not None}
        self._numbers = sum(centre.numel() for centre, _ in self._boxes.values())
        teamwork = settings.central_critic and task.agents > 1
        # A Discrete observation is looked up, which is much quicker than multiplying its one-hot form.
        first = settings.hidden[:1] if isinstance(task.observation_space, Discrete) else ()
        self.critic = TwinCritic(
            lambda: Encoder(task.observation_space, first, settings.activation, task.encoder),
            settings.hidden,
            settings.activation,
            copies=actor.copies,
            inputs=self._numbers + (0 if example.state is None else example.state.shape[-1]),
            outputs=self._tables.size + 1,
            others=spaces.feature_count(task.heads.space) if teamwork else None,
        )
        kinds = bool(self._boxes) + bool(self._tables.size)
        self.log_temperatures = nn.Parameter(
            torch.full((kinds,), settings.temperature).log(), settings.learn_temperature
        )
        self.to(task.device)
        self.optimizer = nn.ModuleList(
            Optimizer(trained, settings.max_grad_norm)
            for trained in (self.critic.parameters(), [*actor.parameters(), self.log_temperatures])
        )
        self.target = Target([self.critic])

    def _explore(self, inputs: Inputs, *, warm: bool) -> tuple[list[Tensor], None]:
        return self._policy(inputs.obs, inputs.mask).sample(self._generator) if warm else self._random(inputs), None

    def _learn(self, count: int) -> dict[str, float]:
        settings, (of_critic, of_actor) = self._settings, self.optimizer
        assert isinstance(of_critic, Optimizer)
        assert isinstance(of_actor, Optimizer)
        lr = self._falling(settings.lr, 0, 1) if settings.lr_decay else settings.lr
        for batch in transitions(self._replay, self._task, settings, count, self._generator):
            for lesson in (lessons := nested.split(self.prepare(batch), settings.minibatch_size)):
                seen = self._see(self.critic, lesson.now, lesson.real, lesson.action)
                grad_norm = of_critic.step(q_loss := self.critic_loss(lesson, seen), lr)
                policy_loss, soft = self.actor_loss(lesson, seen.detach())
                of_actor.step(policy_loss, lr)
            self.target.follow(settings.target_rate, len(lessons))
        figures = {"q_loss": q_loss, "policy_loss": policy_loss, "temperature": self.log_temperatures[0].exp()}
        figures["entropy"] = (lesson.weight * torch.stack(soft.entropies)).sum()
        return {"lr": lr, "grad_norm": grad_norm} | {name: value.item() for name, value in figures.items()}

    @torch.no_grad()
    def prepare(self, batch: Transitions) -> Lesson:
        target, policy = self.target.networks[0], self._policy(batch.then.obs, batch.then.mask)
        team = policy.sample(self._generator) if self.critic.others else ()
        following = self._soft(target, self._see(target, batch.then, batch.alive_then, team), policy).value
        following = following.where(batch.alive_then, 0.0)
        return lesson_of(batch, batch.reward + batch.discount * following, batch.real, self._settings.minibatch_size)

    def critic_loss(self, batch: Lesson, seen: Tensor) -> Tensor:
        outputs = self.critic(seen, [(batch.action[i] - centre) / half for i, (centre, half) in self._boxes.items()])
        values = QValues(self._task.heads, self._tables(outputs[..., 1:]), outputs[..., 0]).of(batch.action)
        return (batch.weight * losses.td_loss(values, batch.target, None)).sum()

    def actor_loss(self, batch: Lesson, seen: Tensor) -> tuple[Tensor, Soft]:
        """With that of the temperatures. Teammates are taken to act as they did."""
        soft, settings = self._soft(self.critic, seen, self._policy(batch.now.obs, batch.now.mask)), self._settings
        targets: list[Tensor | float] = [settings.target_entropy * self._numbers] if self._boxes else []
        if self._tables.size:  # What can be asked depends on how many choices are legal in each state.
            share = self._falling(_FIRST_SHARE, settings.target_entropy_share, settings.target_entropy_decay_share)
            targets.append(share * uniform(self._task.heads, batch.now.mask, batch.real).expect()[1])
        loss = -soft.value
        for each in (
            zip(self.log_temperatures, soft.entropies, targets, strict=True) if settings.learn_temperature else ()
        ):
            loss = loss + losses.temperature_loss(*each)
        return (batch.weight * loss).sum(), soft

    def _see(self, critic: Any, seen: Seen, alive: Tensor, team: Sequence[Tensor]) -> Tensor:
        actions = spaces.features(self._task.heads.space, self._task.heads.join(team)) if critic.others else None
        features: Tensor = critic.see(seen.obs, seen.state, alive, actions)
        return features

    def _soft(self, critic: nn.Module, seen: Tensor, policy: ActionDistribution) -> Soft:
        numbers, log_density = policy.draw_boxes(self._generator)
        outputs = critic(seen, numbers)
        values, entropies = outputs[..., 0], [-log_density] if isinstance(log_density, Tensor) else []
        if self._tables.size:
            mean, entropy = policy.expect(self._tables(outputs[..., 1:]))
            values, entropies = values + mean, [*entropies, entropy]
        value = values.amin(0)
        for temperature, entropy in zip(self.log_temperatures.detach().exp(), entropies, strict=True):
            value = torch.addcmul(value, temperature, entropy)
        return Soft(value, entropies)
