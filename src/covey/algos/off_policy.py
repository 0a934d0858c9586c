"""What the algorithms that learn from a replay buffer share: their settings, their schedule and their batches."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from covey.algos import returns
from covey.algos.base import Algorithm, Inputs, Learner, Outcome, Task
from covey.algos.replay import Facts, Replay, Seen
from covey.core.experience import Experience
from covey.core.nested import Tensors
from covey.core.options import option
from covey.core.resources import require_memory
from covey.nn.distribution import uniform
from covey.nn.layers import Activation

_BYTES_AT_ONCE = 2**22  # Small batches are read from the buffer many at a time, up to this.
_MOST_AT_ONCE = 16  # A target is then at most this many gradient steps stale.


@dataclass(frozen=True, kw_only=True)
class Replaying(Algorithm):
    replays: ClassVar[bool] = True

    lr: float = option(2e-3, "Adam's learning rate", above=0)
    gamma: float = option(0.99, "discount per turn", least=0, most=1)
    buffer_size: int = option(100_000, "env steps that the replay buffer holds", least=1)
    warmup_steps: int = option(1000, "env steps of uniformly random legal actions, before any learning", least=0)
    rollout_steps: int = option(4, "turns per agent between rounds of learning", least=1)
    updates_per_step: float = option(4.0, "gradient steps for each step of the whole batch of envs", above=0)
    minibatch_size: int = option(128, "env steps per gradient step, each with all of its agents", least=1)
    max_grad_norm: float | None = option(10.0, "longer gradients are scaled down to this", above=0)


@dataclass(frozen=True, kw_only=True)
class OffPolicy(Replaying):
    lr_decay: bool = option(True, "lower the rate linearly to 0 over the run")
    n_step: int = option(3, "turns of real reward in each target", least=1, most=1000)
    target_rate: float = option(0.02, "how far the target network moves to the trained one per step", above=0, most=1)
    hidden: tuple[int, ...] = option((64, 64), "the widths of each network's layers", least=1)
    activation: Activation = option("relu", "relu, tanh, elu or silu")
    share_weights: bool = option(True, "a policy's agents use one network, rather than one each")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.hidden:
            raise ValueError("hidden must have at least one layer, got ()")


class ReplayLearner(Learner):
    """A subclass explores, and says how to learn from the buffer."""

    def __init__(
        self, settings: Replaying, task: Task, example: Inputs, generator: torch.Generator, *, joint: bool, span: int
    ) -> None:
        super().__init__()
        self._joint = joint
        self._require_teamwork(example, settings)
        self.horizon = settings.rollout_steps
        self._task, self._generator, self._schedule = task, generator, settings
        self._replay = Replay(task, example, settings.buffer_size, joint=joint, span=span)
        per_step = 4 * self._replay.bytes_per_step + 16 * task.agents * max(getattr(settings, "hidden", [0]))
        require_memory(settings.minibatch_size * per_step, f"minibatch_size={settings.minibatch_size:,}", task.device)
        self._steps = 0.0  # env steps so far
        self._owed = 0.0  # gradient steps
        self._progress = 0.0

    @torch.no_grad()
    def act(self, inputs: Inputs) -> tuple[list[Tensor], Tensor | None]:
        self._require_teamwork(inputs, self._schedule)
        action, memory = self._explore(inputs, warm=self._steps >= self._schedule.warmup_steps)
        self._replay.add(inputs, action)
        self._steps += len(inputs.alive)
        self._owed += self._schedule.updates_per_step * (self._steps > self._schedule.warmup_steps)
        return action, memory

    def record(self, outcome: Outcome) -> None:
        self._replay.record(outcome)

    def update(self, following: Inputs, progress: float) -> dict[str, float]:
        count, self._owed = divmod(self._owed, 1)
        self._progress = progress
        return self._learn(int(count)) if count else {}

    def experience(self) -> Tensors:
        clock = torch.tensor([self._steps, self._owed, self._progress], dtype=torch.float64)
        return self._replay.state() | {"clock": clock}

    def recall(self, saved: Tensors, *, same_episodes: bool) -> None:
        self._steps, self._owed, self._progress = saved["clock"].tolist()
        self._replay.restore(saved, same_episodes=same_episodes)

    def adopt_weights(self) -> None:
        for module in self.modules():
            if isinstance(module, Target):
                module.follow(1, 1)

    def _require_teamwork(self, inputs: Inputs, settings: Replaying) -> None:
        if self._joint and inputs.alive is not inputs.acting and (inputs.alive & ~inputs.acting).any():
            raise ValueError(
                f"{settings.name} needs agents that act at once. For turns, use "
                "dqn, sac, ppo, mappo, a2c, pg or dreamer"
            )

    def _falling(self, first: float, last: float, share: float) -> float:
        """A value that moves in a straight line over that `share` of the run."""
        return last if self._progress >= share else first + (last - first) * self._progress / share

    def _random(self, inputs: Inputs) -> list[Tensor]:
        return uniform(self._task.heads, inputs.mask, inputs.alive).sample(self._generator)

    @abstractmethod
    def _explore(self, inputs: Inputs, *, warm: bool) -> tuple[list[Tensor], Tensor | None]:
        """As `Actor.act`. Until it is `warm`, the actions are `_random`."""

    @abstractmethod
    def _learn(self, count: int) -> dict[str, float]:
        """Take that many gradient steps, and return figures to log."""


class Transitions(NamedTuple):
    """``[batch, agent, ...]``"""

    now: Seen
    action: list[Tensor]
    reward: Tensor
    """Discounted, over up to `n_step` turns."""
    discount: Tensor
    """On the value of what followed them; 0 if the life had ended."""
    then: Seen
    real: Tensor
    """Bool: the agent did take that turn."""
    alive_then: Tensor


def transitions(
    replay: Replay, task: Task, settings: OffPolicy, count: int, generator: torch.Generator, *, team: bool = False
) -> Iterator[Transitions]:
    """`count` minibatches, many joined together. A learner works out all their targets at once, which is quicker.

    With `team`, the agents have one life between them, which lasts while any of them is there.
    """
    size, steps = settings.minibatch_size, torch.arange(settings.n_step + 1, device=task.device)[:, None, None]
    per_step = replay.bytes_per_step * (task.history + 1) + 4 * task.agents * max(settings.hidden)  # bytes
    at_once = min(max(1, _BYTES_AT_ONCE // (size * per_step)), _MOST_AT_ONCE)
    for done in range(0, count, at_once):
        start = replay.draw(size * min(at_once, count - done), generator)
        facts = replay.facts(start.later(steps))  # [turn, batch, agent]
        taken, reward = facts.taken[:-1], facts.reward[:-1]
        if task.review:
            turns = start.later(steps)
            reward = reviewed(task, replay.seen_in_turn(turns), replay.actions(turns), facts, one_life=True)[:-1]
        if team:
            goes_on = facts.alive[1:].any(-1, keepdim=True).expand_as(taken)
        else:  # In a team's rows, an agent's next life may follow at once.
            goes_on = facts.alive[1:] & (facts.age[1:] > 0)
            reward = torch.cat([reward[:1], reward[1:] * goes_on[:-1].cumprod(0)])
        total, discount, length = returns.n_step_return(reward, taken, goes_on, settings.gamma)
        now, then = (replay.seen(at)._replace(extras={}) for at in (start, start.later(length)))
        alive_then = facts.alive.gather(0, length[None])[0]
        yield Transitions(now, replay.actions(start), total, discount, then, taken[0] & facts.alive[0], alive_then)


def reviewed(task: Task, seen: Seen, action: list[Tensor], facts: Facts, *, one_life: bool) -> Tensor:
    """The rewards of rows in a row, ``[turn, batch, agent]``, once the connectors have seen them."""
    assert task.review is not None
    acting = facts.taken & facts.alive
    acting = acting.cumprod(0).bool() if one_life else acting
    ended = acting & ~torch.cat([acting[1:], acting[-1:]])
    shown = {"obs": seen.obs, "mask": seen.mask, "extras": seen.extras, "action": task.heads.join(action)}
    task.review(batch := Experience(**shown, acting=acting, reward=facts.reward, ended=ended))
    return batch.reward


class Lesson(NamedTuple):
    """Transitions with their targets worked out, ``[batch, agent, ...]``; for a team's value, ``[batch, 1]``."""

    now: Seen
    action: list[Tensor]
    real: Tensor
    target: Tensor
    weight: Tensor
    """Adds up to 1 over the real samples of each minibatch, and is 0 for the others."""


def lesson_of(batch: Transitions, target: Tensor, counted: Tensor, size: int) -> Lesson:
    weight = counted.view(-1, size * counted.shape[1]).float()
    weight = (weight / weight.sum(1, keepdim=True).clamp_min(1)).view_as(counted)
    return Lesson(batch.now, batch.action, batch.real, target.where(counted, 0.0), weight)


class Target(nn.Module):
    """A copy of some networks that trails them (Polyak averaging)."""

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(copy.deepcopy(networks))
        self._trailing, self._leading = (
            [t.data for t in (*each.parameters(), *each.buffers()) if t.is_floating_point() and t.numel()]
            for each in (self.networks, nn.ModuleList(networks))
        )
        self.requires_grad_(False)

    def follow(self, rate: float, steps: int) -> None:
        torch._foreach_lerp_(self._trailing, self._leading, 1 - (1 - rate) ** steps)
