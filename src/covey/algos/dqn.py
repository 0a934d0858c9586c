"""Q-learning: DQN for agents that learn apart, and VDN and QMIX for a team that learns one value together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn

from covey.algos import losses
from covey.algos.base import Actor, Inputs, Learner, Task
from covey.algos.off_policy import Lesson, OffPolicy, ReplayLearner, Target, Transitions, lesson_of, transitions
from covey.algos.optimizer import Optimizer
from covey.algos.replay import Seen
from covey.core import nested, spaces
from covey.core.nested import Nested
from covey.core.options import option
from covey.nn.action_layers import Tables
from covey.nn.distribution import uniform
from covey.nn.encoders import Encoder
from covey.nn.layers import Team, linear
from covey.nn.q_values import Monotonic, QValues, Sum


@dataclass(frozen=True, kw_only=True)
class DQN(OffPolicy):
    """Deep Q-learning (Mnih et al. 2015), for discrete actions. Each agent learns from its own rewards."""

    name: ClassVar[str] = "dqn"
    continuous: ClassVar[bool] = False

    double: bool = option(True, "the trained network picks the next action, and the target one values it")
    dueling: bool = option(True, "learn a state's value apart from each action's advantage")
    huber_delta: float | None = option(None, "errors beyond this count linearly, not squared", above=0)
    exploration: Literal["epsilon", "soft"] = option("epsilon", "epsilon-greedy, or soft-Q's Boltzmann distribution")
    final_epsilon: float = option(0.05, "the final chance of a random legal action", least=0, most=1)
    epsilon_decay_share: float = option(0.1, "the share of the run over which it falls from 1", least=0, most=1)
    temperature: float = option(1.0, "of soft-Q, in units of return", above=0)

    def actor(self, task: Task) -> Actor:
        for head in task.heads:
            if head.box is not None:
                raise ValueError(
                    f"{self.name} needs discrete actions, but {head.name} is {head.box}. Use sac, masac, ppo, mappo, "
                    "a2c, pg or dreamer; or for a scenario, continuous_actions=False"
                )
        return QActor(task, self)

    def learner(self, task: Task, actor: Actor, example: Inputs, generator: torch.Generator) -> Learner:
        assert isinstance(actor, QActor)
        return QLearner(self, task, actor, example, generator)

    def _idle(self) -> dict[str, str]:
        if self.exploration == "epsilon":
            return {"temperature": "exploration='soft'"}
        return dict.fromkeys(("final_epsilon", "epsilon_decay_share"), "exploration='epsilon'")

    def _mixer(self, agents: int, state_features: int) -> nn.Module | None:
        return None


@dataclass(frozen=True, kw_only=True)
class VDN(DQN):
    """Value decomposition (Sunehag et al. 2018): the agents' values add up to that of their mean reward."""

    name: ClassVar[str] = "vdn"

    def _mixer(self, agents: int, state_features: int) -> nn.Module:
        return Sum()


@dataclass(frozen=True, kw_only=True)
class QMIX(DQN):
    """QMIX (Rashid et al. 2018): like VDN, but a network that sees the whole team mixes the values."""

    name: ClassVar[str] = "qmix"

    mixer_units: int = option(16, "the width of that network", least=1, most=4096)

    @property
    def centralized(self) -> bool:
        return True

    def _mixer(self, agents: int, state_features: int) -> nn.Module:
        return Monotonic(agents, state_features, self.mixer_units)


class QActor(Actor):
    def __init__(self, task: Task, settings: DQN) -> None:
        super().__init__()
        self.copies, self.memory_size = 1 if settings.share_weights else task.agents, 0
        self._heads, self._settings, self._tables = task.heads, settings, Tables(task.heads)

        def network() -> nn.Module:
            encoder = Encoder(task.observation_space, settings.hidden, settings.activation, task.encoder)
            return nn.Sequential(encoder, linear(encoder.features, self._tables.size + settings.dueling, gain=0.1))

        self.network = Team(network, self.copies)

    def forward(self, obs: Nested) -> QValues:
        outputs = self.network(obs)
        if not self._settings.dueling:
            return QValues(self._heads, self._tables(outputs))
        # The mean is over all choices, legal or not, so that a value does not depend on the mask.
        advantages = [table - table.mean(-1, keepdim=True) for table in self._tables(outputs[..., 1:])]
        return QValues(self._heads, advantages, outputs[..., 0])

    def act(
        self, obs: Nested, mask: Nested, memory: Tensor | None, generator: torch.Generator | None
    ) -> tuple[list[Tensor], None]:
        if generator is None:
            return self.forward(obs).policy(mask).mode(), None
        return self.explore(obs, mask, generator, self._settings.final_epsilon), None

    def explore(self, obs: Nested, mask: Nested, generator: torch.Generator, epsilon: float) -> list[Tensor]:
        if self._settings.exploration == "soft":
            return self.forward(obs).policy(mask, self._settings.temperature).sample(generator)
        greedy = self.forward(obs).policy(mask).mode()
        astray = torch.rand(greedy[0].shape[:2], generator=generator, device=greedy[0].device) < epsilon
        if not astray.any():
            return greedy
        random = uniform(self._heads, mask, astray).sample(generator)
        return [nested.select(astray, a, b) for a, b in zip(random, greedy, strict=True)]

    def log_prob(self, obs: Nested, mask: Nested, memory: Tensor | None, values: Sequence[Tensor]) -> Tensor:
        if self._settings.exploration == "soft":
            return self.forward(obs).policy(mask, self._settings.temperature).log_prob(values)
        pairs = zip(values, self.forward(obs).policy(mask).mode(), strict=True)
        greedy = torch.cat([(a == b).reshape(*a.shape[:2], -1) for a, b in pairs], -1).all(-1)
        by_chance = uniform(self._heads, mask, greedy).log_prob(values).double().exp()
        return (self._settings.final_epsilon * by_chance + (1 - self._settings.final_epsilon) * greedy).log().float()


class QLearner(ReplayLearner):
    def __init__(self, settings: DQN, task: Task, actor: QActor, example: Inputs, generator: torch.Generator) -> None:
        rest = 0 if example.state is None else example.state.shape[-1]
        mixer = settings._mixer(task.agents, task.agents * spaces.feature_count(task.observation_space) + rest)
        super().__init__(settings, task, example, generator, joint=mixer is not None, span=settings.n_step)
        self._settings = settings
        self._values, self._choose = actor.forward, actor.explore  # Not the module: the policy saves its weights.
        self.mixer = mixer and mixer.to(task.device)
        trained = [actor] if self.mixer is None else [actor, self.mixer]
        self.optimizer = Optimizer(nn.ModuleList(trained).parameters(), settings.max_grad_norm)
        self.target = Target(trained)

    def _explore(self, inputs: Inputs, *, warm: bool) -> tuple[list[Tensor], None]:
        if not warm:
            return self._random(inputs), None
        return self._choose(inputs.obs, inputs.mask, self._generator, self._epsilon()), None

    def _epsilon(self) -> float:
        return self._falling(1, self._settings.final_epsilon, self._settings.epsilon_decay_share)

    def _learn(self, count: int) -> dict[str, float]:
        settings = self._settings
        lr = self._falling(settings.lr, 0, 1) if settings.lr_decay else settings.lr
        team = self.mixer is not None
        for batch in transitions(self._replay, self._task, settings, count, self._generator, team=team):
            for lesson in (lessons := nested.split(self.prepare(batch), settings.minibatch_size)):
                loss, value = self.loss(lesson)
                grad_norm = self.optimizer.step(loss, lr)
            self.target.follow(settings.target_rate, len(lessons))
        figures = {"lr": lr, "grad_norm": grad_norm, "q_loss": loss.item(), "q_mean": value.mean().item()}
        return figures | ({"epsilon": self._epsilon()} if settings.exploration == "epsilon" else {})

    @torch.no_grad()
    def prepare(self, batch: Transitions) -> Lesson:
        _, _, reward, discount, then, counted, alive = batch
        later = self.target.networks[0](then.obs)
        chooser = self._values(then.obs) if self._settings.double else later
        following = later.of(chooser.policy(then.mask).mode()).where(alive, 0.0)
        if self.mixer is not None:
            following = self.target.networks[1](following, self._state(then, alive))
            reward, discount, counted = reward.mean(1, True), discount.amax(1, True), counted.any(1, True)
        return lesson_of(batch, reward + discount * following, counted, self._settings.minibatch_size)

    def loss(self, lesson: Lesson) -> tuple[Tensor, Tensor]:
        """The loss, and the values of the actions taken."""
        value = self._values(lesson.now.obs).of(lesson.action)
        if self.mixer is not None:
            value = self.mixer(value * lesson.real, self._state(lesson.now, lesson.real))
        return (lesson.weight * losses.td_loss(value, lesson.target, self._settings.huber_delta)).sum(), value

    def _state(self, seen: Seen, alive: Tensor) -> Tensor | None:
        """``[batch, feature]``: every living agent's observation, and the rest of the env."""
        if not self._settings.centralized:
            return None
        team = (spaces.features(self._task.observation_space, seen.obs) * alive[..., None]).flatten(1)
        return team if seen.state is None else torch.cat([team, seen.state], -1)
