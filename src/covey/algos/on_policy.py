"""The learner of PPO, MAPPO, A2C and plain policy gradient: a rollout, its advantages, and passes over it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from covey.algos import losses, returns
from covey.algos.actor import StochasticActor
from covey.algos.base import Inputs, Learner, Outcome, Task
from covey.algos.optimizer import Optimizer
from covey.core import nested
from covey.core.experience import Experience
from covey.core.moments import Moments
from covey.core.resources import require_memory
from covey.nn.critics import Critic
from covey.nn.encoders import Encoder
from covey.nn.layers import Activation
from covey.parallel import process_group


@dataclass(frozen=True)
class Method:
    """An algorithm's settings. Those that it lacks take the values that switch them off."""

    policy_loss: Callable[[Tensor, Tensor], Tensor]
    """Of the log of the probability ratio, and the advantage."""
    lr: float
    lr_decay: bool
    gamma: float
    rollout_steps: int | None
    entropy_coef: float
    max_grad_norm: float | None
    hidden: tuple[int, ...]
    activation: Activation
    sequence_length: int
    gae_lambda: float = 1.0
    value_coef: float | None = None
    """None: there is no critic, and every value is 0."""
    value_clip: float | None = None
    normalize_values: bool = False
    central_critic: bool = False
    epochs: int = 1
    minibatch_size: float = math.inf


class Turn(NamedTuple):
    inputs: Inputs
    action: list[Tensor]
    log_prob: Tensor


class Batch(NamedTuple):
    """Env steps to learn from, ``[time * env, agent, ...]``."""

    turn: Turn
    ended: Tensor
    value: Tensor  # in the critic's units, as is the target
    target: Tensor
    advantage: Tensor
    weight: Tensor  # 1 where the agent took a turn whose outcome is known, else 0


class OnPolicyLearner(Learner):
    def __init__(
        self, method: Method, task: Task, actor: StochasticActor, example: Inputs, generator: torch.Generator
    ) -> None:
        super().__init__()
        self._method = method
        self._task = task
        self._generator = generator
        self._step, self._unroll = actor.forward, actor.unroll  # Not the module: the policy saves its weights.
        self._num_envs = num_envs = len(example.alive)
        self.horizon = method.rollout_steps or max(16, math.ceil(2048 / (num_envs * process_group.current().size)))
        per_step = 4 * nested.size_in_bytes(example) + 12 * example.alive.numel() * max(method.hidden)
        require_memory(self.horizon * per_step, f"{self.horizon} steps of {num_envs:,} envs", task.device)

        self.critic = None
        if method.value_coef is not None:
            self.critic = Critic(
                lambda hidden: Encoder(task.observation_space, hidden, method.activation, task.encoder),
                method.hidden,
                method.activation,
                copies=actor.copies,
                central=method.central_critic,
                state_features=0 if example.state is None else example.state.shape[-1],
                memory_size=actor.memory_size,
            )
        self.return_moments = Moments()
        self.to(task.device)
        self.optimizer = Optimizer([*actor.parameters(), *self.parameters()], method.max_grad_norm)
        self._turns: list[Turn] = []
        self._outcomes: list[Outcome] = []

    @torch.no_grad()
    def act(self, inputs: Inputs) -> tuple[list[Tensor], Tensor | None]:
        distribution, memory = self._step(inputs.obs, inputs.mask, inputs.memory)
        action = distribution.sample(self._generator)
        self._turns.append(Turn(inputs, action, distribution.log_prob(action)))
        return action, memory

    def record(self, outcome: Outcome) -> None:
        self._outcomes.append(outcome)

    def update(self, following: Inputs, progress: float) -> dict[str, float]:
        method = self._method
        batch = self._batch(following)
        self._turns, self._outcomes = [], []
        if not process_group.current().any(bool(batch.weight.any()))[0]:
            return {}
        lr = method.lr * (1 - progress) if method.lr_decay else method.lr
        for _ in range(method.epochs):
            for rows in self._minibatches(batch):
                index = rows.flatten()
                minibatch = nested.apply(lambda x, index=index: x.index_select(0, index), batch)
                loss, figures = self._loss(minibatch, sequences=rows.shape[1])
                grad_norm = self.optimizer.step(loss, lr)
        return {"lr": lr, "grad_norm": grad_norm} | figures()

    def _minibatches(self, batch: Batch) -> Iterator[Tensor]:
        """Rows of the batch, ``[time, sequence]``. Without memory, a sequence is one step."""
        device, steps = batch.weight.device, len(batch.weight) // self._num_envs
        length = 1 if batch.turn.inputs.memory is None else min(self._method.sequence_length, steps)
        starts = torch.arange(0, steps, length, device=device).clamp_max(steps - length)  # The last may overlap.
        times = torch.arange(length, device=device)[:, None] + starts
        rows = (times[..., None] * self._num_envs + torch.arange(self._num_envs, device=device)).flatten(1)
        order = torch.randperm(rows.shape[1], generator=self._generator, device=device)
        count = min(max(1, round(rows.numel() / self._method.minibatch_size)), len(order))
        return iter(rows[:, order].tensor_split(count, 1))

    def _loss(self, batch: Batch, sequences: int) -> tuple[Tensor, Callable[[], dict[str, float]]]:
        """The loss, and a function that gives figures to log."""
        method, (inputs, action, old_log_prob) = self._method, batch.turn
        weight = (batch.weight / batch.weight.sum().clamp_min(1.0)).flatten()

        def mean(samples: Tensor) -> Tensor:
            return samples.flatten() @ weight

        if inputs.memory is None:
            distribution, _ = self._step(inputs.obs, inputs.mask, None)
        else:
            distribution = self._unroll(inputs.obs, inputs.mask, inputs.memory[:sequences], inputs.acting, batch.ended)
        log_ratio = (distribution.log_prob(action) - old_log_prob) * batch.weight
        terms = {"policy_loss": mean(method.policy_loss(log_ratio, batch.advantage))}
        loss = terms["policy_loss"]
        if method.value_coef is not None:
            terms["value_loss"] = mean(
                losses.value_loss(self._value(inputs), batch.value, batch.target, method.value_clip)
            )
            loss = loss + method.value_coef * terms["value_loss"]
        if method.entropy_coef > 0:
            loss = loss - method.entropy_coef * mean(distribution.entropy(action))

        def figures() -> dict[str, float]:
            extra = {"entropy": mean(distribution.entropy(action)), "kl": mean(log_ratio.expm1() - log_ratio)}
            return {name: term.item() for name, term in (terms | extra).items()}

        return loss, figures

    def _value(self, inputs: Inputs) -> Tensor:
        if self.critic is None:
            return torch.zeros_like(inputs.alive, dtype=torch.float32)
        value: Tensor = self.critic(inputs.obs, inputs.alive, inputs.state, inputs.memory)
        return value

    @torch.no_grad()
    def _batch(self, following: Inputs) -> Batch:
        """The rollout with its advantages and value targets."""
        method, moments = self._method, self.return_moments
        turns: Turn = nested.apply(lambda *steps: torch.cat(steps), *self._turns)
        reward, terminated, truncated = map(torch.stack, list(zip(*self._outcomes, strict=True))[:3])
        inputs, action, _ = nested.apply(lambda x: x.unflatten(0, reward.shape[:2]), turns)  # [time, env, agent]
        experience = Experience(
            obs=inputs.obs,
            mask=inputs.mask,
            action=self._task.heads.join(action),
            extras=inputs.extras or {},
            acting=inputs.acting,
            reward=reward,
            ended=terminated | truncated,
        )
        if self._task.review:
            self._task.review(experience)
        value = moments.denormalize(self._value(turns.inputs)).view_as(reward)

        # A life cut short goes on in principle: it is worth the value of its real last observation.
        end_value = torch.zeros_like(value)
        if cut := [(o.final, o.truncated.any(-1)) for o in self._outcomes if o.final is not None]:
            finals = [nested.apply(lambda x, envs=envs: x[envs], final) for final, envs in cut]
            worth = self._value(nested.apply(lambda *rows: torch.cat(rows), *finals))
            end_value[truncated.any(-1)] = moments.denormalize(worth)

        advantage, valid = returns.advantages(
            value=value,
            reward=experience.reward,
            acting=inputs.acting,
            ended=experience.ended,
            end_value=end_value.masked_fill(terminated, 0.0),
            last_value=moments.denormalize(self._value(following)),
            last_acting=following.acting,
            gamma=method.gamma,
            gae_lambda=method.gae_lambda,
        )
        target = value + advantage
        if method.normalize_values:
            moments.update(target[valid])
        if self.critic is None:  # Rewards to go shrink towards a rollout's end, so each time has its own baseline.
            count = valid.sum((1, 2), keepdim=True)
            advantage = advantage - (advantage.sum((1, 2), keepdim=True) / count).where(count > 1, 0.0)
        if len(known := advantage[valid]) > 1:
            advantage = (advantage - known.mean()) / (known.std() + 1e-8)
        columns = (experience.ended, moments.normalize(value), moments.normalize(target), advantage, valid.float())
        return Batch(turns, *(column.flatten(0, 1) for column in columns))
