"""What is kept of the steps of a rollout, and how they come back as batches, with the connectors applied."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.algos import Algorithm
from covey.algos.base import Networks
from covey.algos.compilation import Compilation
from covey.algos.learner import Source
from covey.algos.off_policy import OffPolicy, Replaying
from covey.connectors.base import Experience
from covey.connectors.pipeline import Pipeline
from covey.data import returns
from covey.data.batch import Batch, bootstrapped, joined
from covey.data.named_columns import NamedColumns
from covey.data.replay import ReplayBuffer, RingRows, Row, TurnSummary, summary_of
from covey.data.rollout import Rollout
from covey.parallel import process_group
from covey.policy.observer import Observer, side_by_side
from covey.training.posthumous import PosthumousCredit, teammates
from covey.util import members, nested
from covey.util.nested import Nested, Tensors
from covey.util.resources import require_memory

_BYTES_AT_ONCE = 2**22  # Small minibatches are read from the replay buffer many at a time, up to this.
_MOST_AT_ONCE = 16  # A target is then at most this many gradient steps stale.


class Storage(ABC):
    """It reads a `Rollout` with two parts, each with the "state", and the `columns` of the "policies" by name.

    Those "before" a step also have the action. The part "after" has what was seen before any env restarted; and
    under "earned", each policy's reward, terminated and truncated; "done" and "timed_out"; and if any are kept,
    each policy's "numbers", by column and key.
    """

    columns: Sequence[str]

    def __init__(
        self,
        compilation: Compilation,
        observer: Observer,
        rollout: Rollout,
        example: Mapping[str, Batch],
        posthumous: PosthumousCredit,
    ) -> None:
        self._compilation, self._observer, self._rollout, self._posthumous = compilation, observer, rollout, posthumous
        self._envs = len(next(iter(example.values())).alive)
        self._make_room(example)

    @property
    def random_steps(self) -> int:
        """How many more steps of the envs are to have random actions."""
        return 0

    def note_turns(self, step: int) -> None:  # noqa: B027
        """At that step of the rollout, a learning agent is about to wait."""

    def status(self, steps: int) -> Nested:  # noqa: B027
        """Tensors to read after a rollout of that many steps, for `close`."""

    @abstractmethod
    def close(self, steps: int, statuses: Sequence[Any]) -> None:
        """Take in that rollout, given each member's `status`."""

    @abstractmethod
    def sources(self, nets: Networks) -> list[Source]:
        """What one learner is then to learn from."""

    def state(self) -> Tensors:
        return {}

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:  # noqa: B027
        """Without `same_episodes`, those that were under way have been lost."""

    @abstractmethod
    def _make_room(self, example: Mapping[str, Batch]) -> None:
        """For steps like that one, given by policy. It refuses what would not fit in memory."""


class RolloutStorage(Storage):
    """Each round's steps are one batch, ``[time, env, agent]``. It is empty between rounds."""

    columns = ("obs", "mask", "alive", "acting", "extras", "memory", "position")

    def _make_room(self, example: Mapping[str, Batch]) -> None:
        steps, algorithm = self._rollout.steps, self._compilation.algorithm
        per_step = sum(
            6 * nested.size_in_bytes((each.obs, each.mask, each.memory, each.extras, each.state))
            + 12 * each.alive.numel() * _widest_layer(algorithm)
            for each in example.values()
        )
        require_memory(steps * per_step, f"{steps} steps of {self._envs:,} envs", self._rollout.cursor.device)

    def status(self, steps: int) -> Nested:
        before, after = (self._rollout.read(part, slice(steps)) for part in ("before", "after"))
        truncated = joined([after["earned"][name]["truncated"] for name in self._observer.learning])
        acted = {name: before["policies"][name]["acting"].any() for name in self._observer.learning}
        return acted, bootstrapped(truncated).sum()

    def close(self, steps: int, statuses: Sequence[Any]) -> None:
        acted = (tuple(name for name, flag in each.items() if flag) for each, _ in statuses)
        self._steps, self._acted = steps, members.agreed(acted, "which policies had a turn")
        bootstraps = max(count for _, count in statuses)
        # The bounds are far apart, since an update is recorded for each. The user's code may truncate other rows.
        bound = 2 * 4 ** math.ceil(math.log(max(bootstraps / self._envs / 2, 1), 4))
        self._bootstraps = self._envs * (steps if self._compilation.own_code else min(steps, bound))
        if any(self._observer.pipelines[name].reviews for name in self._observer.learning):
            self._compilation.run("reviewing", functools.partial(self._review, steps), [self._observer.pipelines])
        if self._posthumous.tracks:
            self._compilation.run("crediting", functools.partial(self._posthumous.credit, steps))

    def sources(self, nets: Networks) -> list[Source]:
        (acted,) = process_group.current().any(any(name in self._acted for name in nets.names))
        return [functools.partial(self._batch, self._steps, self._bootstraps, nets)] * acted

    def batches(self, steps: int) -> dict[str, Batch]:
        """By policy. They are copies, made at once if the user's code might keep them, and else as they are read."""
        parts, batches = [self._rollout.read(part, slice(steps)) for part in ("before", "after")], {}
        before, after = nested.apply(_copied, parts) if self._compilation.own_code else parts
        for name, columns in before["policies"].items():
            outcome = after["earned"][name] | {"done": after["done"][..., None].expand_as(columns["alive"])}
            now, following = (
                Batch(functools.partial(self._column, own | {"state": part["state"]}), links=None)
                for own, part in ((columns | outcome, before), (after["policies"][name], after))
            )
            batches[name], now.next, now.valid = now, following, now.acting
            for column, numbers in after["numbers"][name].items() if "numbers" in after else ():
                if column not in columns:  # `explore` may have added one of that name.
                    setattr(now, column, NamedColumns.of(column, numbers))
        return batches

    def _column(self, columns: Mapping[str, Nested], name: str) -> Nested:
        column = columns[name] if name in columns else getattr(Batch(), name)
        return column if self._compilation.own_code else nested.apply(_copied, column)

    def _batch(self, steps: int, bootstraps: int, nets: Networks) -> Batch:
        return self._observer.view(self.batches(steps), nets.names).replace(bootstraps=bootstraps)

    def _review(self, steps: int) -> None:
        earned = self._rollout.read("after", slice(steps))["earned"]
        for name, batch in self.batches(steps).items():
            if name in self._observer.learning and self._observer.pipelines[name].reviews:
                ended = batch.terminated | batch.truncated
                earned[name]["reward"].copy_(_reviewed(self._observer, name, batch, batch.acting, batch.reward, ended))


class ReplayStorage(Storage):
    """Batches are drawn from a replay buffer, whose observations pass through the connectors again as they are now."""

    def _make_room(self, example: Mapping[str, Batch]) -> None:
        algorithm, observer = self._compilation.algorithm, self._observer
        assert isinstance(algorithm, Replaying)
        self._algorithm, self._names = algorithm, list(example)
        self.columns = ("replay_input", "mask", "position", "acting") + ("memory",) * isinstance(algorithm, OffPolicy)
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
        policies = {name: {column: getattr(each, column) for column in self.columns} for name, each in example.items()}
        row = self._row({"policies": policies, "state": example[self._names[0]].state})
        span = max(self._span, self._turns)
        self.replay = ReplayBuffer(row, agents, algorithm.buffer_size, history=self._history, span=span)
        self._activation_bytes = 4 * sum(agents) * _widest_layer(algorithm)  # per row
        size, per_step = algorithm.minibatch_size, 4 * (self.replay.bytes_per_step + self._activation_bytes)
        require_memory(size * per_step, f"minibatch_size={size:,}", self.replay.device)
        self._first_wait = -1
        self._last_turns = torch.full_like(row.acting, -1, dtype=torch.int64)  # before each agent's latest death
        self._steps = 0.0  # env steps so far
        self._owed = 0.0  # gradient steps
        self._due = 0  # gradient steps for each learner, in this round

    @property
    def random_steps(self) -> int:
        return max(math.ceil((self._algorithm.warmup_steps - self._steps) / self._envs), 0)

    def note_turns(self, step: int) -> None:
        if not self.replay.by_turn and self._first_wait < 0:
            self._first_wait = step

    def close(self, steps: int, statuses: Sequence[Any]) -> None:
        if self._posthumous.tracks:
            self._compilation.run("crediting", functools.partial(self._credit, steps))
        if self.replay.make_room(self._rollout.read("after", 0).get("numbers", {}).get(self._names[0], {})):
            self._compilation.forget()
        start, self._first_wait = self._first_wait, -1
        if start >= 0:
            self._add(0, start)
            self.replay.take_turns()
            self._compilation.forget()
        self._compilation.run("replay", functools.partial(self._add, max(start, 0), steps))
        for _ in range(steps):
            self._steps += self._envs
            self._owed += self._algorithm.updates_per_step * (self._steps > self._algorithm.warmup_steps)
        due, self._owed = divmod(self._owed, 1)
        self._due = int(due)

    def sources(self, nets: Networks) -> list[Source]:
        size = self._algorithm.minibatch_size
        if not isinstance(self._algorithm, OffPolicy):
            return [functools.partial(self.sequences, nets, size // self._span)] * self._due
        size = max(1, size // self._turns) * self._turns
        per_step = self.replay.bytes_per_step * (self._history + 1) + self._activation_bytes
        at_once = min(max(1, _BYTES_AT_ONCE // (size * per_step)), _MOST_AT_ONCE)
        counts = (min(at_once, self._due - done) for done in range(0, self._due, at_once))
        return [functools.partial(self.transitions, nets, size * count) for count in counts]

    def transitions(self, nets: Networks, count: int) -> Batch:
        """``[count, agent]``: turns, each with the rewards of up to `n_step` and what followed those."""
        call, label = self._compilation.call, "+".join(nets.names)
        noise = self.replay.noise(count // self._turns, nets.generator)
        given = Batch(noise=noise, step=0)
        if self._turns > 1:  # The turns of a sequence have the same noise.
            step = torch.arange(self._turns, device=noise.device)[:, None].expand(-1, len(noise))
            given = Batch(noise=noise.repeat(self._turns, 1), step=step.reshape(-1, 1))
        by_turn = self.replay.by_turn
        start, window = call("places", functools.partial(self._drawn, by_turn), given, optional=True)
        given = Batch(stored=self._reviewed(nets, window, 1), numbers=self.replay.read_numbers(window.row), start=start)
        outcome, following, end = call(
            f"{label}/returns", functools.partial(self._returns, by_turn, nets), given, optional=True
        )
        batches, later = self._seen(nets, start, outcome), self._seen(nets, end, following)
        for name, batch in batches.items():
            batch.next, batch.time, later[name].time = later[name], self._turns, self._turns
        return self._observer.view(batches, nets.names)

    def sequences(self, nets: Networks, count: int) -> Batch:
        """``[time, count, agent]``: turns in a row, which may span several lives.

        The row after a life's last turn has its last observation, and is `alive` only if the life was truncated.
        """
        start = self.replay.draw(self.replay.noise(count, nets.generator), room=self._span - 1)
        window = self.replay.later(start, torch.arange(self._span, device=self.replay.device)[:, None, None])
        summary = summary_of(self._reviewed(nets, window, 0), window.ahead)
        columns = {"alive": summary.alive, "acting": summary.acted, "valid": summary.taken, "reward": summary.reward}
        numbers = nested.apply(lambda x: x.where(window.ahead > 0, 0.0), self.replay.read_numbers(window.row))
        return self._observer.view(self._seen(nets, window, columns | numbers), nets.names)

    def state(self) -> Tensors:
        clock = torch.tensor([self._steps, self._owed], dtype=torch.float64)
        return self.replay.state() | {"clock": clock, "last_turns": self._last_turns}

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:
        self._steps, self._owed = saved["clock"].tolist()
        self._last_turns.copy_(saved.get("last_turns", self._last_turns))
        self.replay.restore(saved, same_episodes=same_episodes)

    def _credit(self, steps: int) -> None:
        self.replay.add_rewards(self._last_turns, self._with_opponents(self._posthumous.credit(steps)))

    def _with_opponents(self, column: Tensor) -> Tensor:
        """``[env, agent]``, with zeros after the learning agents."""
        return torch.nn.functional.pad(column, (0, self._last_turns.shape[1] - column.shape[1]))

    def _add(self, start: int, stop: int) -> None:
        call = functools.partial(self._compilation.call, "replay rows", optional=True)
        for step in range(start, stop):
            before, after = (self._rollout.read(part, step) for part in ("before", "after"))
            row, earned = self._row(before), [after["earned"][name] for name in self._names]
            if self._posthumous.tracks:
                died = self._with_opponents(self._posthumous.deaths(step))
                self._last_turns.copy_(self.replay.rewarded_turn(row.acting).where(died, self._last_turns))
            outcome = {key: joined([each[key] for each in earned]) for key in earned[0]} | {"done": after["done"]}
            numbers = side_by_side([after["numbers"][name] for name in self._names]) if "numbers" in after else {}
            self.replay.add(row, self._row(after), outcome, numbers, call)

    def _row(self, part: Nested) -> Row:
        parts = [
            {"input": own["replay_input"], "mask": own["mask"], "action": own.get("action", self._idle[name])}
            | {"memory": own.get("memory"), "position": own["position"]}
            for name, own in part["policies"].items()
        ]
        return Row(parts, part["state"], joined([own["acting"] for own in part["policies"].values()]))

    def _drawn(self, by_turn: bool, rows: Batch) -> tuple[RingRows, RingRows]:
        """Where each transition starts; and ``[row, turn, ...]``, all the turns that it may span."""
        start = self.replay.later(self.replay.draw(rows.noise, room=self._turns), rows.step)
        turns = torch.arange(self._span + 1, device=self.replay.device)[:, None]
        return start, self.replay.later(RingRows(*(x[:, None] for x in start)), turns)

    def _returns(self, by_turn: bool, nets: Networks, rows: Batch) -> tuple[Nested, Tensors, RingRows]:
        """From the summaries of those turns: the columns of the first, those of the last, and where that is."""
        ahead = rows.start.ahead[:, None] - torch.arange(self._span + 1, device=self.replay.device)[:, None]
        summary = TurnSummary(*(x.transpose(0, 1) for x in summary_of(rows.stored, ahead)))  # [turn, row, agent]
        goes_on, next_alive = summary.alive[1:] & (summary.age[1:] > 0), summary.alive
        if self._algorithm.joint:  # A side has one life, which lasts while any of its agents is there.
            mates = teammates([nets], {name: self._observer.agents[name] for name in self._names})
            own = mates.sum(0) > 0
            goes_on = (summary.alive[1:].float() @ mates > 0).where(own, goes_on)
            all_ended = summary.acted.float() @ mates == 0
            next_alive = summary.alive & (summary.acted | all_ended)  # The truncated have left.
        taken = summary.taken[:-1]
        if not by_turn:  # All stop where any must be bootstrapped.
            stops = (summary.alive & ~summary.taken)[1:-1].any(-1, keepdim=True)
            taken = taken.any(-1, keepdim=True)
            taken = torch.cat([taken[:1], taken[1:] & ~stops]) if self._span > 1 else taken

        def summed(earned: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            rewards, lasts = [earned[0]], goes_on[0]
            for turn in range(1, self._span):
                rewards.append(earned[turn].where(lasts, 0.0))
                lasts = lasts & goes_on[turn]
            return returns.n_step_return(torch.stack(rewards), taken, goes_on, self._algorithm.gamma)

        total, discount, length = summed(summary.reward)
        numbers = nested.apply(lambda x: summed(x.transpose(0, 1))[0], rows.numbers)
        alive = next_alive[1 if self._turns > 1 else 0]
        for turn in range(1, self._span + 1):
            alive = next_alive[turn].where(length == turn, alive)
        acted, first = summary.acted[0], [{"first": summary.age[k] == 0} if self._turns > 1 else {} for k in (0, 1)]
        outcome = {"alive": acted, "acting": acted, "valid": summary.taken[0], "reward": total, "discount": discount}
        end = self.replay.later(rows.start, 1 if self._turns > 1 else length)  # What follows a sequence is one too.
        return outcome | numbers | first[0], {"alive": alive, "acting": alive} | first[1], end

    def _reviewed(self, nets: Networks, window: RingRows, time: int) -> Tensor:
        """Its summaries, with the learner's rewards as its connectors make them. `time` is the axis of turns."""
        stored = self.replay.stored_summary(window)
        for name in nets.names:
            if self._observer.pipelines[name].reviews:
                at = RingRows(*(x.transpose(0, time) for x in window))
                own = self.replay.columns[self._names.index(name)]
                summary = summary_of(by_time := stored.transpose(0, time), at.ahead)
                acting = summary.taken[..., own]
                if isinstance(self._algorithm, OffPolicy):  # One life. A side also earns what a later joiner does.
                    lasting = summary.taken.any(-1, keepdim=True) if self._algorithm.joint else acting
                    acting = acting & ((~lasting).cumsum(0) == 0)
                ended, seen = acting & ~torch.cat([acting[1:], acting[-1:]]), self._seen(nets, at, {})[name]
                by_time[..., own, 0] = _reviewed(self._observer, name, seen, acting, summary.reward[..., own], ended)
        return stored

    def _seen(self, nets: Networks, at: RingRows, columns: Nested) -> dict[str, Batch]:
        """Each policy's part of those rows, and of `columns`. In a turn-based game, the others' are other moments."""
        return {
            name: Batch(_ReplayedColumns(self.replay, i, self._observer.pipelines[name], at, columns), links=None)
            for i, name in enumerate(self._names)
            if name in nets.names or not self.replay.by_turn
        }


@dataclass
class _ReplayedColumns:
    """The source of one policy's columns, for some rows of a replay buffer."""

    replay: ReplayBuffer
    policy: int
    pipeline: Pipeline
    at: RingRows
    given: Mapping[str, Nested]
    """Over the agents of all policies."""
    connected: tuple[Any, Any] | None = None

    def __call__(self, name: str) -> Any:
        if name in self.given:
            own = nested.apply(lambda x: x[..., self.replay.columns[self.policy]].contiguous(), self.given[name])
            return NamedColumns.of(name, own) if isinstance(own, dict) else own
        if name in ("obs", "extras"):
            self.connected = self.connected or self._connect()
            return self.connected[name == "extras"]
        if name in ("mask", "action", "memory", "position"):
            return self.replay.read(self.at.row, self.policy, name)
        return self.replay.read_state(self.at.row) if name == "state" else getattr(Batch(), name)

    def _connect(self) -> tuple[Any, Any]:
        """The `obs` and `extras`. Connectors take one leading axis before the agents'."""
        replay, index, own = self.replay, self.at.row, self.replay.columns[self.policy]

        def stored(index: Tensor) -> Any:
            return replay.read(index.flatten(0, -2), self.policy, "input")

        if not self.pipeline.replays:
            source = replay.read(index, self.policy, "input")
            return source.obs, source.extras
        shape = (index.shape[:-1].numel(), own.stop - own.start)
        turns = [(stored(index), torch.ones(shape, dtype=torch.bool, device=replay.device))]
        age = replay.summary(self.at).age[..., own].reshape(shape) if self.pipeline.history else index
        for back in range(1, self.pipeline.history + 1):
            turns.insert(0, (stored(replay.later(self.at, -back).row), age >= back))
        with torch.no_grad():
            connected: tuple[Any, Any] = self.pipeline.replay(turns)
        return connected if index.ndim == 2 else nested.apply(lambda x: x.unflatten(0, index.shape[:-1]), connected)


def _copied(leaf: Any) -> Any:
    return leaf.clone(memory_format=torch.contiguous_format) if isinstance(leaf, Tensor) else leaf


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
