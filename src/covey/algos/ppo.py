"""Proximal policy optimisation (Schulman et al. 2017), and its central-critic form MAPPO (Yu et al. 2022)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from covey.algos import losses, returns
from covey.algos.base import Actor, Algorithm, Inputs, Learner, Outcome, Task
from covey.algos.optimizer import Optimizer
from covey.core import nested, spaces
from covey.core.moments import Moments
from covey.core.nested import Nested
from covey.core.options import option
from covey.core.resources import require_memory
from covey.nn.critics import CentralCritic, LocalCritic
from covey.nn.distribution import ActionDistribution, ActionLayer, Unpacker
from covey.nn.layers import Activation, Encoder, Team


@dataclass(frozen=True, kw_only=True)
class PPO(Algorithm):
    """Proximal policy optimisation. Each agent's critic sees only what that agent sees."""

    name: ClassVar[str] = "ppo"

    lr: float = option(3e-3, "Adam's learning rate", above=0)
    lr_decay: bool = option(True, "lower the rate linearly to 0 over the run")
    gamma: float = option(0.99, "discount per turn", least=0, most=1)
    gae_lambda: float = option(0.9, "how far advantages look ahead", least=0, most=1)
    rollout_steps: int | None = option(None, "steps per env between updates; by default 16 or more", least=1)
    epochs: int = option(4, "passes over each rollout", least=1)
    minibatch_size: int = option(512, "env steps per gradient step, each with all of its agents", least=1)
    clip: float = option(0.2, "how far an action's probability ratio may profitably move from 1", above=0)
    value_clip: float | None = option(None, "the same for values, in the critic's units", above=0)
    entropy_coef: float = option(0.0, "weight of the entropy bonus", least=0)
    value_coef: float = option(1.0, "weight of the value loss", least=0)
    max_grad_norm: float | None = option(1.0, "longer gradients are scaled down to this", above=0)
    normalize_values: bool = option(True, "the critic predicts returns scaled by their running moments")
    hidden: tuple[int, ...] = option((64, 64), "the widths of the actor's and the critic's layers", least=1)
    activation: Activation = option("relu", "relu, tanh, elu or silu")
    initial_std: float = option(0.6, "of continuous actions, as a share of half their range", above=0)
    share_weights: bool = option(True, "a group's agents use one network, rather than one each")
    central_critic: bool = option(False, "the critic also sees the other agents, and the env's state")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise ValueError("hidden must have at least one layer, got ()")

    @property
    def centralized(self) -> bool:
        return self.central_critic

    def actor(self, task: Task) -> "StochasticActor":
        return StochasticActor(self, task)

    def learner(self, task: Task, actor: Actor, example: Inputs, generator: torch.Generator) -> Learner:
        assert isinstance(actor, StochasticActor)
        return PPOLearner(self, task, actor, example, generator)


@dataclass(frozen=True, kw_only=True)
class MAPPO(PPO):
    """PPO with a central critic, which sees the whole team while training."""

    name: ClassVar[str] = "mappo"

    central_critic: bool = option(True, "the critic also sees the other agents, and the env's state")


class StochasticActor(Actor):
    def __init__(self, config: PPO, task: Task) -> None:
        super().__init__()
        self.copies = 1 if config.share_weights else task.agents
        widths = [spaces.feature_count(task.observation_space), *config.hidden]
        weights = self.copies * sum(a * b for a, b in itertools.pairwise(widths))
        require_memory(40 * weights, f"networks with hidden={config.hidden}", task.device)

        def make() -> nn.Module:
            encoder = Encoder(task.observation_space, config.hidden, config.activation)
            return nn.Sequential(encoder, ActionLayer(task.heads, encoder.features, config.initial_std))

        self.team = Team(make, self.copies)
        self._unpack = Unpacker(task.heads, task.device)

    def forward(self, obs: Nested, mask: Nested) -> ActionDistribution:
        outputs, log_std = self.team(obs)
        return self._unpack(outputs, log_std, mask)

    def act(self, obs: Nested, mask: Nested, generator: torch.Generator | None) -> list[Tensor]:
        distribution = self.forward(obs, mask)
        return distribution.mode() if generator is None else distribution.sample(generator)

    def log_prob(self, obs: Nested, mask: Nested, values: Sequence[Tensor]) -> Tensor:
        return self.forward(obs, mask).log_prob(values)


class Turn(NamedTuple):
    inputs: Inputs
    action: list[Tensor]
    log_prob: Tensor


class Batch(NamedTuple):
    """Env steps to learn from, ``[sample, agent, ...]``."""

    turn: Turn
    value: Tensor  # in the critic's units, as is the target
    target: Tensor
    advantage: Tensor
    weight: Tensor  # 1 where the agent took a turn whose outcome is known, else 0


class PPOLearner(Learner):
    def __init__(
        self, config: PPO, task: Task, actor: StochasticActor, example: Inputs, generator: torch.Generator
    ) -> None:
        super().__init__()
        self._config = config
        self._generator = generator
        self._distribution = actor.forward  # Not the module: the policy, not the learner, saves its weights.
        num_envs = len(example.alive)
        self.horizon = config.rollout_steps or max(16, math.ceil(2048 / num_envs))
        per_step = 4 * nested.size_in_bytes(example) + 12 * example.alive.numel() * max(config.hidden)
        require_memory(self.horizon * per_step, f"{self.horizon} steps of {num_envs:,} envs", task.device)

        shape = (task.observation_space, config.hidden, config.activation, actor.copies)
        state_features = 0 if example.state is None else example.state.shape[-1]
        self.critic = CentralCritic(*shape, state_features) if config.central_critic else LocalCritic(*shape)
        self.return_moments = Moments()
        self.to(task.device)
        self.optimizer = Optimizer([*actor.parameters(), *self.critic.parameters()], config.max_grad_norm)
        self._turns: list[Turn] = []
        self._outcomes: list[Outcome] = []

    @torch.no_grad()
    def act(self, inputs: Inputs) -> list[Tensor]:
        distribution = self._distribution(inputs.obs, inputs.mask)
        action = distribution.sample(self._generator)
        self._turns.append(Turn(inputs, action, distribution.log_prob(action)))
        return action

    def record(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)

    def update(self, following: Inputs, progress: float) -> dict[str, float]:
        config = self._config
        batch = self._batch(following)
        self._turns, self._outcomes = [], []
        if not batch.weight.any():
            return {}
        lr = config.lr * (1 - progress) if config.lr_decay else config.lr
        samples = len(batch.weight)
        count = max(1, round(samples / config.minibatch_size))
        for _ in range(config.epochs):
            order = torch.randperm(samples, generator=self._generator, device=batch.weight.device)
            for rows in order.tensor_split(count):
                loss, terms = self._loss(nested.apply(lambda x, rows=rows: x.index_select(0, rows), batch))
                grad_norm = self.optimizer.step(loss, lr)
        return {"lr": lr, "grad_norm": grad_norm} | {name: term.item() for name, term in terms.items()}

    def _loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        config, (inputs, action, old_log_prob) = self._config, batch.turn
        weight = (batch.weight / batch.weight.sum().clamp_min(1.0)).flatten()

        def mean(samples: Tensor) -> Tensor:
            return samples.flatten() @ weight

        distribution = self._distribution(inputs.obs, inputs.mask)
        log_ratio = distribution.log_prob(action) - old_log_prob
        policy_loss = mean(losses.clipped_policy_loss(log_ratio, batch.advantage, config.clip))
        value_loss = mean(losses.value_loss(self._value(inputs), batch.value, batch.target, config.value_clip))
        loss = policy_loss + config.value_coef * value_loss
        with torch.set_grad_enabled(config.entropy_coef > 0):
            entropy = mean(distribution.entropy(action))
        if config.entropy_coef > 0:
            loss = loss - config.entropy_coef * entropy
        with torch.no_grad():
            kl = mean(log_ratio.expm1() - log_ratio)
        return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "kl": kl}

    def _value(self, inputs: Inputs) -> Tensor:
        value: Tensor = self.critic(inputs.obs, inputs.alive, inputs.state)
        return value

    @torch.no_grad()
    def _batch(self, following: Inputs) -> Batch:
        """The rollout with its advantages and value targets, time and env flattened into one axis."""
        config, moments = self._config, self.return_moments
        turns: Turn = nested.apply(lambda *steps: torch.cat(steps), *self._turns)
        reward, terminated, truncated = map(torch.stack, list(zip(*self._outcomes, strict=True))[:3])
        value = moments.denormalize(self._value(turns.inputs)).view_as(reward)  # [time, env, agent]

        # A life cut short goes on in principle: it is worth the value of its real last observation.
        end_value = torch.zeros_like(value)
        cut = [(t, o.final, o.truncated.any(-1)) for t, o in enumerate(self._outcomes) if o.final is not None]
        if cut:
            finals = [nested.apply(lambda x, envs=envs: x[envs], final) for _, final, envs in cut]
            worth = self._value(nested.apply(lambda *rows: torch.cat(rows), *finals))
            end_value[truncated.any(-1)] = moments.denormalize(worth)

        advantage, valid = returns.advantages(
            value=value,
            reward=reward,
            acting=turns.inputs.acting.view_as(reward),
            ended=terminated | truncated,
            end_value=end_value.masked_fill(terminated, 0.0),
            last_value=moments.denormalize(self._value(following)),
            last_acting=following.acting,
            gamma=config.gamma,
            gae_lambda=config.gae_lambda,
        )
        target = value + advantage
        if config.normalize_values:
            moments.update(target[valid])
        if len(known := advantage[valid]) > 1:
            advantage = (advantage - known.mean()) / (known.std() + 1e-8)
        columns = (moments.normalize(value), moments.normalize(target), advantage, valid.float())
        return Batch(turns, *(column.flatten(0, 1) for column in columns))
