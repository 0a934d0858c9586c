"""The replay buffer: a ring of rows for each env, in tensors that are allocated once.

A row holds what all agents saw at one moment, what they did, and what they earned. What they saw next is the following
row, so each observation is stored once. An episode ends with a row of its last observations and no actions.

Once any agent has waited for its turn, each agent moves through the ring at its own pace. Its rows are then its own
turns, each with all that it earned until the next.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.data.batch import Batch
from covey.util import members, nested
from covey.util.nested import Nested, Tensors
from covey.util.resources import require_memory

REWARD, ALIVE, ACTED, AGE = range(4)
"""Where each of the `TurnSummary` lies, on the last axis of its ring. Checkpoints call that ring ``facts``."""


class RingRows(NamedTuple):
    """Rows of the buffer. All broadcast to ``[..., 1]``, or in a turn-based game to ``[..., agent]``."""

    env: Tensor
    turn: Tensor
    """Counted from the start of the run."""
    ahead: Tensor
    """How many turns have been written, from this one on."""
    row: Tensor
    """In the rings. A turn that is not written yet reads as the newest one."""


class TurnSummary(NamedTuple):
    """The small parts of some rows, ``[..., agent]``, over the agents of all policies."""

    reward: Tensor
    alive: Tensor
    """Its observation has a value: it acts here, or a time limit has just ended its life."""
    acted: Tensor
    taken: Tensor
    """It acted, and the next row is there."""
    age: Tensor
    """How many turns of this life came before."""


class Row(NamedTuple):
    """One moment, ``[env, ...]``."""

    parts: list[dict[str, Nested]]
    """For each policy, whatever is to be kept of it, ``[env, agent, ...]``."""
    state: Tensor | None
    acting: Tensor
    """``[env, agent]``, over the agents of all policies."""


class ReplayBuffer:
    def __init__(self, example: Row, agents: Sequence[int], size: int, *, history: int, span: int) -> None:
        """`agents` counts each policy's. `size` is in env steps. Reads reach `history` turns back and `span` ahead."""
        self._envs, self._history, self.device = len(example.acting), history, example.acting.device
        self._rows = size // self._envs
        if self._rows < (least := 2 * (span + history + 1)):
            envs = self._envs
            raise ValueError(f"buffer_size must be at least {least * envs:,} for {envs:,} envs, got {size:,}")
        self.columns = [slice(end - count, end) for end, count in zip(accumulate(agents), agents, strict=True)]
        """Each policy's place among all the agents."""
        summary = torch.zeros(*example.acting.shape, 4, device=self.device)
        row = {"parts": example.parts, "state": example.state, "facts": summary}
        self.bytes_per_step = nested.size_in_bytes(row) // self._envs
        require_memory(size * self.bytes_per_step, f"buffer_size={size:,}", self.device)
        # One more row takes the writes of those that have nothing to store, so that no write needs a branch.
        self._rings = nested.apply(lambda x: x.new_zeros((self._rows + 1) * self._envs, *x.shape[1:]), row)
        self._spare = nested.apply(lambda ring: ring[-self._envs :], self._rings)
        self._numbers: dict[str, Tensors] = {}  # By column and key, rings of what is added up as rewards are.
        self._env = torch.arange(self._envs, device=self.device)[:, None]
        self.by_turn = False
        """Whether an agent has ever waited. Until then, a row is one moment for all."""
        self._cursors = {
            "count": torch.zeros_like(self._env),  # [env, 1 or agent]: rows ever written
            "age": torch.zeros_like(example.acting, dtype=torch.int64),
            # They have just left an episode that goes on. Their last rows wait in the spare one, for the next moment.
            "left": torch.zeros_like(example.acting),
        }

    def take_turns(self) -> None:
        """An agent is about to wait. It replaces a tensor, so no earlier recording of this buffer is valid."""
        count, age, left = self._cursors.values()
        self.by_turn, self._cursors["count"] = True, count + left
        spare = nested.apply(torch.clone, self._spare)
        self._write(self._row_of(count + torch.zeros_like(age), self._env, left), spare["parts"], None, spare["facts"])
        left.zero_()

    def make_room(self, keys: Mapping[str, Iterable[str]]) -> bool:
        """For those numbers, by column. They are 0 in the earlier rows. After True, no earlier recording is valid."""
        new = [(column, key) for column in keys for key in keys[column] if key not in self._numbers.get(column, ())]
        facts, self._numbers = self._rings["facts"], {column: {} for column in keys} | self._numbers
        if new:
            require_memory(len(new) * facts[..., 0].nbytes, f"replaying {len(new):,} more numbers", self.device)
        for column, key in new:
            self._numbers[column][key] = facts.new_zeros(facts.shape[:2])
        return bool(new)

    def add(
        self,
        row: Row,
        final: Row,
        outcome: Tensors,
        numbers: Mapping[str, Tensors],
        call: Callable[[Callable[[Batch], Any], Batch], Any],
    ) -> None:
        """One step. `final` is what was seen after it, before any env restarted. `call` runs a function of rows.

        `outcome` has its `reward`, `terminated` and `truncated`, each ``[env, agent]``, and `done`. The `numbers`
        are by column and key, and go wherever the reward does.
        """
        rows = {"acting": row.acting, "acts_next": final.acting, "kept": row.parts, "spare": self._spare}
        given = Batch(**outcome, **self._cursors, **rows, env=self._env)
        found = call(functools.partial(self._entries, self.by_turn), given)
        if self.by_turn:
            self._credit(found["credited"], outcome["reward"])
            for ring, value in self._paired(numbers, outcome["reward"]):
                ring.view(-1).index_add_(0, _by_agent(found["credited"]).flatten(), value.flatten())
        self._write(found["index"], found.get("parts", row.parts), row.state, found["summary"], numbers)
        if self.by_turn:
            self._drop_turns(found["lost"])
        self._write(found["final_index"], final.parts, final.state, found["final_summary"])
        nested.assign(self._cursors, found["cursors"])

    def rewarded_turn(self, acting: Tensor) -> Tensor:
        """``[env, 1 or agent]``: the turn that gets the reward of a step that is about to be added, or -1."""
        count, age, _ = self._cursors.values()
        return count.where(acting, (count - 1).where(age > 0, -1)) if self.by_turn else count

    def add_rewards(self, turn: Tensor, reward: Tensor) -> None:
        """To earlier turns, if they are still there. Both are ``[env, agent]``."""
        kept = (turn >= 0) & (self._cursors["count"] - turn <= self._rows)
        self._credit(self._row_of(turn, self._env, kept), reward * kept)

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        """For `draw`."""
        return torch.rand(count, 1 + self._cursors["count"].shape[1], generator=generator, device=self.device)

    def draw(self, noise: Tensor, room: int = 1) -> RingRows:
        """A row for each of the `noise`, uniformly among those that have `room` more after them, if there are any."""
        env = (noise[:, 0] * self._envs).long()
        written = self._cursors["count"][env]
        oldest = (written - (self._rows - self._history)).clamp_min(0)
        turn = oldest + (noise[:, 1:] * (written - room - oldest).clamp_min(0)).long()
        return self._at(env[:, None], turn, written - turn)

    def later(self, at: RingRows, turns: Tensor | int) -> RingRows:
        return self._at(at.env, at.turn + turns, at.ahead - turns)

    def stored_summary(self, at: RingRows) -> Tensor:
        """``[..., agent, entry]``, for `summary_of`."""
        return _read(self._rings["facts"], at.row)

    def summary(self, at: RingRows) -> TurnSummary:
        return summary_of(self.stored_summary(at), at.ahead)

    def read(self, index: Tensor, policy: int, name: str) -> Nested:
        """``[..., agent, ...]``: what was kept under `name` for that policy."""
        own = index[..., self.columns[policy]] if self.by_turn else index
        return nested.apply(lambda ring: _read(ring, own), self._rings["parts"][policy][name])

    def read_numbers(self, index: Tensor) -> dict[str, Tensors]:
        """By column and key: ``[..., agent]``."""
        return {column: {key: _read(x, index) for key, x in rings.items()} for column, rings in self._numbers.items()}

    def read_state(self, index: Tensor) -> Tensor | None:
        return None if self._rings["state"] is None else _read(self._rings["state"], index)

    def state(self) -> Tensors:
        """Only as much of the ring as has been reached."""
        filled = min(int(members.current().read(self._cursors["count"]).max()), self._rows) * self._envs
        rings = {name: ring[:filled] for name, ring in self.rings().items()}
        return rings | nested.flatten({"spare": self._spare, "by_turn": torch.tensor(self.by_turn)} | self._cursors)

    def rings(self) -> Tensors:
        """Whole, under the names that `state` gives them. What was saved may be read straight into their first rows."""
        return nested.flatten({"rings": self._rings, "numbers": self._numbers})

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:
        """Without `same_episodes`, those that were under way have been lost."""
        self._numbers = {}
        for column, _, key in (name.partition("/") for name in nested.under("numbers", saved)):
            self.make_room({column: [key]})
        for name, ring in (self.rings() | nested.flatten({"spare": self._spare} if "left" in saved else {})).items():
            ring[: len(saved[name])] = saved[name]
        self.by_turn = bool(saved["by_turn"])
        self._cursors = {name: saved.get(name, own).to(self.device, copy=True) for name, own in self._cursors.items()}
        if not same_episodes:  # The moment after the last turn of those that left will never be written either.
            count, age, left = self._cursors.values()
            self._drop_turns(self._row_of(count - 1, self._env, (age > 0) | left))
            age.zero_(), left.zero_()

    def _entries(self, by_turn: bool, step: Batch) -> dict[str, Any]:
        """Where a step's rows go, what they hold, and the cursors afterwards."""
        acting, count, age, env, done = step.acting, step.count, step.age, step.env, step.done[:, None]
        summary = torch.stack([step.reward, *[acting.float()] * 2, age.float()], -1)
        found: dict[str, Any]
        if by_turn:
            found = {"credited": self._row_of(count - 1, env, ~acting & (age > 0)), "summary": summary}
            found["index"], count = self._row_of(count, env, acting), count + acting
        else:  # By now, the memories of the connectors of those that left have been cleared.
            left = step.left & ~acting
            kept = torch.cat([summary[..., :ALIVE], step.spare["facts"][..., ALIVE:]], -1)
            found = {"index": count % self._rows * self._envs + env, "summary": nested.select(left, kept, summary)}
            found["parts"] = [
                nested.apply(functools.partial(nested.select, left[:, columns]), last, part)
                for last, part, columns in zip(step.spare["parts"], step.kept, self.columns, strict=True)
            ]
            count = count + 1
        age, ended, nothing = age + acting, step.terminated | step.truncated | done, torch.zeros_like(step.reward)
        closing = ended & (age > 0) if by_turn else done
        if by_turn:  # It has no next turn whose value could be asked.
            found["lost"] = self._row_of(count - 1, env, step.truncated & ~step.acts_next & (age > 0))
        cursors = {"count": count + closing, "age": age.masked_fill(ended, 0), "left": ended & ~closing & (age > 0)}
        found["final_summary"] = torch.stack([nothing, step.truncated.float(), nothing, age.float()], -1)
        return found | {"final_index": self._row_of(count, env, closing), "cursors": cursors}

    def _at(self, env: Tensor, turn: Tensor, ahead: Tensor) -> RingRows:
        readable = (turn + (ahead - 1).clamp_max(0)).clamp_min(0)
        return RingRows(env, turn, ahead, readable % self._rows * self._envs + env)

    def _row_of(self, turn: Tensor, env: Tensor, where: Tensor) -> Tensor:
        """The row of that turn, or else the spare one."""
        return (turn % self._rows).where(where, self._rows) * self._envs + env

    def _credit(self, rows: Tensor, reward: Tensor) -> None:
        """Add to the rewards of those rows. Both are ``[env, agent]``."""
        self._rings["facts"].view(-1).index_add_(0, _by_agent(rows).flatten() * 4 + REWARD, reward.flatten())

    def _drop_turns(self, rows: Tensor) -> None:
        """Those turns ``[env, agent]`` will have no outcome, so they no longer count as played."""
        self._rings["facts"].view(-1).index_fill_(0, _by_agent(rows).flatten() * 4 + ACTED, 0)

    def _paired(self, numbers: Mapping[str, Tensors], like: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each ring of numbers, with its part of those, or else zeros."""
        for column, rings in self._numbers.items():
            for key, ring in rings.items():
                yield ring, numbers[column][key] if key in numbers.get(column, ()) else torch.zeros_like(like)

    def _write(
        self,
        index: Tensor,
        parts: Sequence[Nested],
        state: Tensor | None,
        summary: Tensor,
        numbers: Mapping[str, Tensors] = {},
    ) -> None:
        for ring, value in self._paired(numbers, summary[..., REWARD]) if self._numbers else ():
            _write(index, ring, value)
        if self.by_turn:  # There is no state then.
            for rings, part, columns in zip(self._rings["parts"], parts, self.columns, strict=True):
                _write(index[:, columns], rings, part)
            _write(index, self._rings["facts"], summary)
        else:
            _write(index, self._rings, {"parts": parts, "state": state, "facts": summary})


def summary_of(stored: Tensor, ahead: Tensor) -> TurnSummary:
    """`ahead` is as in `RingRows`."""
    reward, alive, acted, age = (stored * (ahead > 0)[..., None]).unbind(-1)
    return TurnSummary(reward, alive > 0, acted > 0, (acted > 0) & (ahead > 1), age)


def _by_agent(index: Tensor) -> Tensor:
    """From rows ``[..., agent]``, to indices in a ring whose first two axes are one."""
    return index * index.shape[-1] + torch.arange(index.shape[-1], device=index.device)


def _rows_of(index: Tensor) -> tuple[Tensor, bool]:
    """Indices in a ring, given one row for all agents, ``[..., 1]``, or one for each; and whether it is the latter."""
    return (index.flatten(), False) if index.shape[-1] == 1 else (_by_agent(index).flatten(), True)


def _read(ring: Tensor, index: Tensor) -> Tensor:
    rows, by_agent = _rows_of(index)
    return (ring.flatten(0, 1) if by_agent else ring).index_select(0, rows).view(*index.shape[:-1], *ring.shape[1:])


def _write(index: Tensor, rings: Nested, values: Nested) -> None:
    rows, by_agent = _rows_of(index)
    for ring, value in zip(nested.tensors(rings), nested.tensors(values), strict=True):
        ring, value = (ring.flatten(0, 1), value.flatten(0, 1)) if by_agent else (ring, value)
        ring.index_copy_(0, rows, value if value.dtype == ring.dtype else value.to(ring.dtype))
