"""Where collected steps are kept, and how they come back as batches, with the connectors applied."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from covey.algos import Algorithm
from covey.algos.base import Networks
from covey.algos.off_policy import OffPolicy, Replaying
from covey.connectors.pipeline import Pipeline
from covey.core import host, nested
from covey.core.experience import Experience
from covey.core.nested import Tensors
from covey.core.resources import require_memory
from covey.data import returns
from covey.data.batch import Batch
from covey.data.replay import Facts, Places, Replay, Row
from covey.data.rollout import Batches, Rollout
from covey.parallel import process_group
from covey.policy.observer import Observer
from covey.policy.runner import require_no_turns, someone_waits

_BYTES_AT_ONCE = 2**22  # Small minibatches are read from the replay buffer many at a time, up to this.
_MOST_AT_ONCE = 16  # A target is then at most this many gradient steps stale.


class Storage(Protocol):
    @property
    def warm(self) -> bool:
        """False while actions are to be random."""

    def check(self, step: Batches) -> None:
        """Before the agents act on `step`."""

    def add(self, step: Batches, final: Batches | None, done: Tensor) -> None:
        """`step` has actions and their outcomes. `final` is what was seen before any env restarted, if it is wanted."""

    def close(self, following: Batches) -> None:
        """A round of steps is over. `following` is what the agents see next."""

    def batches(self, nets: Networks) -> Iterator[Batch]:
        """What one learner is to learn from after that round."""

    def state(self) -> Tensors: ...

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None: ...


class RolloutStorage:
    """Each round's steps are one batch, ``[time, env, agent]``."""

    warm = True

    def __init__(self, algorithm: Algorithm, observer: Observer, example: Batches, horizon: int) -> None:
        self._observer, self._rollout, self._batches = observer, Rollout(), dict[str, Batch]()
        per_step = sum(
            4 * nested.size_in_bytes((each.obs, each.mask, each.memory, each.extras, each.state))
            + 12 * each.alive.numel() * _widest_layer(algorithm)
            for each in example.values()
        )
        alive = next(iter(example.values())).alive
        require_memory(horizon * per_step, f"{horizon} steps of {len(alive):,} envs", alive.device)

    def check(self, step: Batches) -> None:
        self._batches = {}

    def add(self, step: Batches, final: Batches | None, done: Tensor) -> None:
        self._rollout.add(step, final)

    def close(self, following: Batches) -> None:
        self._batches, self._rollout = self._rollout.read(following), Rollout()
        for name in self._observer.learning:
            if self._observer.pipelines[name].reviews:
                batch = self._batches[name]
                ended = batch.terminated | batch.truncated
                batch.reward = _reviewed(self._observer, name, batch, batch.acting, batch.reward, ended)

    def batches(self, nets: Networks) -> Iterator[Batch]:
        batch = self._observer.view(self._batches, nets.names)
        if process_group.current().any(host.some(batch.acting))[0]:
            yield batch

    def state(self) -> Tensors:
        return {}

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:
        """It is empty between rounds."""


class ReplayStorage:
    """Batches are drawn from a replay buffer, whose observations pass through the connectors again as they are now."""

    def __init__(self, algorithm: Replaying, observer: Observer, example: Batches, *, allows_turns: bool) -> None:
        self._algorithm, self._observer, self._allows_turns = algorithm, observer, allows_turns
        self._names = list(example)
        self._idle = {
            name: [
                each.alive.new_zeros(*each.alive.shape, *h.shape, dtype=torch.long if h.n else torch.float)
                for h in observer.heads[name]
            ]
            for name, each in example.items()
        }
        self._history = max(pipeline.history for pipeline in observer.pipelines.values())
        self._turns = algorithm.replayed_turns if isinstance(algorithm, OffPolicy) else 1
        self._span: int = vars(algorithm)["n_step" if isinstance(algorithm, OffPolicy) else "sequence_length"]
        self._span = 1 if self._turns > 1 else self._span
        agents = [observer.agents[name] for name in example]
        row = self._row(example, acted=False)
        span = max(self._span, self._turns)
        self.replay = Replay(row, agents, algorithm.buffer_size, history=self._history, span=span)
        self._activation_bytes = 4 * sum(agents) * _widest_layer(algorithm)  # per row
        size, per_step = algorithm.minibatch_size, 4 * (self.replay.bytes_per_step + self._activation_bytes)
        require_memory(size * per_step, f"minibatch_size={size:,}", self.replay.device)
        self._steps = 0.0  # env steps so far
        self._owed = 0.0  # gradient steps
        self._due = 0  # gradient steps for each learner, in this round

    @property
    def warm(self) -> bool:
        return self._steps >= self._algorithm.warmup_steps

    def check(self, step: Batches) -> None:
        for name in () if self.replay.by_turn else self._observer.learning:
            if someone_waits(step[name]):
                if not self._allows_turns:
                    advice = ". For turns, use dqn, sac, td3, ddpg, ppo, mappo, a2c, pg or dreamer"
                    central = self._algorithm.centralized or self._algorithm.joint
                    require_no_turns(
                        step[name], self._algorithm.name if central else "a critic_encoder", advice * central
                    )
                self.replay.take_turns()

    def add(self, step: Batches, final: Batches | None, done: Tensor) -> None:
        self.replay.add(self._row(step, acted=True), _everyone(step, "reward"))
        if final is not None:
            endings = _everyone(step, "terminated"), _everyone(step, "truncated"), host.array(done)
            self.replay.end(self._row(final, acted=False), *endings)
        self._steps += done.shape[0]
        self._owed += self._algorithm.updates_per_step * (self._steps > self._algorithm.warmup_steps)

    def close(self, following: Batches) -> None:
        due, self._owed = divmod(self._owed, 1)
        self._due = int(due)

    def batches(self, nets: Networks) -> Iterator[Batch]:
        size = self._algorithm.minibatch_size
        if not isinstance(self._algorithm, OffPolicy):
            yield from (self.sequences(nets, size // self._span) for _ in range(self._due))
            return
        size = max(1, size // self._turns) * self._turns
        per_step = self.replay.bytes_per_step * (self._history + 1) + self._activation_bytes
        at_once = min(max(1, _BYTES_AT_ONCE // (size * per_step)), _MOST_AT_ONCE)
        for done in range(0, self._due, at_once):
            yield self.transitions(nets, size * min(at_once, self._due - done))

    def transitions(self, nets: Networks, count: int) -> Batch:
        """``[count, agent]``: turns, each with the rewards of up to `n_step` and what followed those."""
        start = self.replay.draw(count // self._turns, nets.generator, room=self._turns)
        if in_sequence := self._turns > 1:
            start = Places(np.tile(start.env, (self._turns, 1)), _window(start, self._turns).turn.reshape(count, -1))
        facts = self._facts(nets, start, self._span + 1, one_life=True)  # [turn, row, agent]
        goes_on, next_alive = facts.alive[1:] & (facts.age[1:] > 0), facts.alive
        if self._algorithm.joint:  # A side has one life, which lasts while any of its agents is there.
            own, teams = self._columns(nets.names), host.array(nets.teams)
            goes_on[..., own] = _anyone(facts.alive[1:, :, own], teams @ teams.T)
            next_alive = facts.alive.copy()  # An agent that is truncated while its side goes on has left.
            next_alive[..., own] &= facts.acted[..., own] | ~_anyone(facts.acted[..., own], teams @ teams.T)
        taken, reward = facts.taken[:-1], facts.reward[:-1]
        if not self.replay.by_turn and taken.shape[-1] > 1:  # All stop where any must be bootstrapped.
            taken = _anyone(taken)
            taken[1:] &= ~_anyone((facts.alive & ~facts.taken)[1:-1])
        for turn in range(1, self._span):
            reward[turn:] *= goes_on[turn - 1]
        total, discount, length = returns.n_step_return(reward, taken, goes_on, self._algorithm.gamma)
        length = np.ones_like(length) if in_sequence else length  # What follows is then a sequence too.
        alive = next_alive[0]
        for turn in range(1, self._span + 1):
            alive = np.where(length == turn, next_alive[turn], alive)
        acted, first = facts.acted[0], [{"first": age == 0} if in_sequence else {} for age in facts.age[:2]]
        following = self._seen(nets, start.later(length), alive=alive, acting=alive, **first[1])
        outcome = {"valid": facts.taken[0], "reward": total, "discount": discount}
        batches = self._seen(nets, start, alive=acted, acting=acted, **outcome, **first[0])
        for name, batch in batches.items():
            batch.next, batch.time, following[name].time = following[name], self._turns, self._turns
        return self._observer.view(batches, nets.names)

    def sequences(self, nets: Networks, count: int) -> Batch:
        """``[time, count, agent]``: turns in a row, which may span several lives.

        The row after a life's last turn has its last observation, and is `alive` only if the life was truncated.
        """
        start = self.replay.draw(count, nets.generator, room=self._span - 1)
        facts = self._facts(nets, start, self._span, one_life=False)
        columns = {"alive": facts.alive, "acting": facts.acted, "valid": facts.taken, "reward": facts.reward}
        return self._observer.view(self._seen(nets, _window(start, self._span), **columns), nets.names)

    def state(self) -> Tensors:
        return self.replay.state() | {"clock": torch.tensor([self._steps, self._owed], dtype=torch.float64)}

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:
        self._steps, self._owed = saved["clock"].tolist()
        self.replay.restore(saved, same_episodes=same_episodes)

    def _row(self, step: Batches, *, acted: bool) -> Row:
        parts = [
            {"input": each.replay_input, "mask": each.mask, "action": each.action if acted else self._idle[name]}
            | {"memory": each.memory if isinstance(self._algorithm, OffPolicy) else None, "position": each.position}
            for name, each in step.items()
        ]
        return Row(parts, step[self._names[0]].state, _everyone(step, "acting"))

    def _columns(self, names: Sequence[str]) -> list[int]:
        places = (self.replay.columns[self._names.index(name)] for name in names)
        return [column for place in places for column in range(place.start, place.stop)]

    def _facts(self, nets: Networks, start: Places, turns: int, *, one_life: bool) -> Facts:
        """``[turn, row, agent]``, with the learner's own rewards as its connectors make them."""
        facts = self.replay.facts(window := _window(start, turns))
        for name in nets.names:
            if self._observer.pipelines[name].reviews:
                own = self.replay.columns[self._names.index(name)]
                acting = facts.taken[..., own]
                if one_life:  # A side also earns the rewards of an agent that joins it later.
                    acting = acting & np.logical_and.accumulate(
                        _anyone(facts.taken) if self._algorithm.joint else acting
                    )
                ended = acting & ~np.concatenate([acting[1:], acting[-1:]])
                shown = (host.tensor(x, self.replay.device) for x in (acting, facts.reward[..., own].copy(), ended))
                facts.reward[..., own] = host.array(
                    _reviewed(self._observer, name, self._seen(nets, window)[name], *shown)
                )
        return facts

    def _seen(self, nets: Networks, at: Places, **facts: np.ndarray) -> dict[str, Batch]:
        """Each policy's part of those rows, and of `facts`. In a turn-based game, the others' are other moments."""
        index = self.replay.index(at)
        return {
            name: Batch(_Replayed(self.replay, i, self._observer.pipelines[name], at, index, facts), links=None)
            for i, name in enumerate(self._names)
            if name in nets.names or not self.replay.by_turn
        }


@dataclass
class _Replayed:
    """The source of one policy's columns, for some rows of a replay buffer."""

    replay: Replay
    policy: int
    pipeline: Pipeline
    at: Places
    index: np.ndarray
    facts: dict[str, np.ndarray]
    """Over the agents of all policies."""
    connected: tuple[Any, Any] | None = None

    def __call__(self, name: str) -> Any:
        if name in self.facts:
            return host.tensor(self.facts[name][..., self.replay.columns[self.policy]], self.replay.device)
        if name in ("obs", "extras"):
            self.connected = self.connected or self._connect()
            return self.connected[name == "extras"]
        if name in ("mask", "action", "memory", "position"):
            return self.replay.read(self.index, self.policy, name)
        return self.replay.read_state(self.index) if name == "state" else getattr(Batch(), name)

    def _connect(self) -> tuple[Any, Any]:
        """The `obs` and `extras`. Connectors take one leading axis before the agents'."""
        replay, index, own = self.replay, self.index, self.replay.columns[self.policy]

        def stored(index: np.ndarray) -> Any:
            return replay.read(index.reshape(-1, index.shape[-1]), self.policy, "input")

        if not self.pipeline.replays:
            source = replay.read(index, self.policy, "input")
            return source.obs, source.extras
        shape = (index[..., 0].size, own.stop - own.start)
        turns = [(stored(index), torch.ones(shape, dtype=torch.bool, device=replay.device))]
        age = replay.facts(self.at).age[..., own].reshape(shape) if self.pipeline.history else index
        for back in range(1, self.pipeline.history + 1):
            turns.insert(0, (stored(replay.index(self.at.later(-back))), host.tensor(age >= back, replay.device)))
        with torch.no_grad():
            connected: tuple[Any, Any] = self.pipeline.replay(turns)
        return connected if index.ndim == 2 else nested.apply(lambda x: x.unflatten(0, index.shape[:-1]), connected)


def _window(start: Places, turns: int) -> Places:
    """``[turn, row, ...]``"""
    return start.later(np.arange(turns)[:, None, None])


def _everyone(step: Batches, name: str) -> np.ndarray:
    columns = [host.array(getattr(batch, name)) for batch in step.values()]
    return columns[0] if len(columns) == 1 else np.concatenate(columns, 1)


def _anyone(flags: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
    """Over the last axis, which it keeps: all its agents, or for each column of `among`, those that have a 1 there."""
    among = np.ones((flags.shape[-1], 1), np.float32) if among is None else among
    counts: np.ndarray = flags.astype(np.float32) @ among  # Far quicker than any() along a short axis.
    return counts > 0


@torch.no_grad()
def _reviewed(observer: Observer, name: str, batch: Batch, acting: Tensor, reward: Tensor, ended: Tensor) -> Tensor:
    """`reward` ``[time, row, agent]``, once that policy's connectors have seen these steps."""
    seen = {"obs": batch.obs, "mask": batch.mask, "extras": batch.extras or {}}
    shown = Experience(
        **seen, action=observer.heads[name].join(batch.action), acting=acting, reward=reward, ended=ended
    )
    observer.pipelines[name].to_learner(shown)
    return shown.reward


def _widest_layer(algorithm: Algorithm) -> int:
    hidden = getattr(algorithm, "hidden", ())
    return max(hidden, default=0) if isinstance(hidden, tuple | list) else 0
