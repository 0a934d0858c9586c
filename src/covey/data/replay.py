"""The replay buffer: a ring of rows for each env, in tensors that are allocated once.

A row holds what all agents saw at one moment, what they did, and what they earned. What they saw next is the following
row, so each observation is stored once. An episode ends with a row of its last observations and no actions.

Once any agent has waited for its turn, each agent moves through the ring at its own pace. Its rows are then its own
turns, each with all that it earned until the next.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey.core import nested
from covey.core.nested import Nested, Tensors
from covey.core.resources import require_memory

REWARD, ALIVE, ACTED, AGE = range(4)
"""Where each of the `Facts` lies, on the last axis of their ring."""


class Places(NamedTuple):
    """Rows of the buffer. The two broadcast to ``[..., 1]``, or in a turn-based game to ``[..., agent]``."""

    env: Tensor
    turn: Tensor
    """Counted from the start of the run."""

    def later(self, turns: Tensor | int) -> "Places":
        return Places(self.env, self.turn + turns)


class Facts(NamedTuple):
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


class Replay:
    def __init__(self, example: Row, agents: Sequence[int], size: int, *, history: int, span: int) -> None:
        """`agents` counts each policy's. `size` is in env steps. Reads reach `history` turns back and `span` ahead."""
        self._envs, self._history, self._device = len(example.acting), history, example.acting.device
        self._rows = size // self._envs
        if self._rows < (least := 2 * (span + history + 1)):
            envs = self._envs
            raise ValueError(f"buffer_size must be at least {least * envs:,} for {envs:,} envs, got {size:,}")
        ends = torch.tensor(agents).cumsum(0).tolist()
        self.columns = [slice(end - count, end) for end, count in zip(ends, agents, strict=True)]
        """Each policy's place among all the agents."""
        facts = torch.zeros(*example.acting.shape, 4, device=self._device)
        row = {"parts": example.parts, "state": example.state, "facts": facts}
        self.bytes_per_step = nested.size_in_bytes(row) // self._envs
        require_memory(size * self.bytes_per_step, f"buffer_size={size:,}", self._device)
        # One more row takes the writes of those that have nothing to store, so that no write needs a branch.
        self._rings = nested.apply(lambda x: x.new_zeros((self._rows + 1) * self._envs, *x.shape[1:]), row)
        self._leaves = [nested.tensors(part) for part in self._rings["parts"]]
        self._facts: Tensor = self._rings["facts"]
        self._env = torch.arange(self._envs, device=self._device)[:, None]
        self._nowhere = self._env + self._rows * self._envs
        self.by_turn = False
        """Whether an agent has ever waited. Until then, a row is one moment for all."""
        self._count = torch.zeros_like(self._env)  # [env, 1 or agent]: rows ever written
        self._age = torch.zeros_like(example.acting, dtype=torch.long)
        # Those who have just left an episode that goes on. Their last rows wait in the spare one, for the next moment.
        self._left: Tensor | None = None

    def take_turns(self) -> None:
        """An agent is about to wait."""
        if not self.by_turn:
            self.by_turn, self._count = True, self._count.expand_as(self._age).clone()
            if self._left is not None:
                spare = nested.apply(torch.clone, self._spare())
                self._write(Row(spare["parts"], None, self._left), spare["facts"], self._left)
                self._left = None

    def add(self, row: Row, reward: Tensor) -> None:
        facts = torch.stack([reward, row.acting, row.acting, self._age], -1)
        if self.by_turn:
            waiting = self._latest().where(~row.acting, self._nowhere)
            self._facts[..., REWARD].view(-1).index_add_(0, _flat(self._facts, waiting), reward.flatten())
        elif self._left is not None:  # By now, their connectors' memories have been cleared.
            left, spare = self._left & ~row.acting, self._spare()
            facts[..., ALIVE:] = nested.select(left, spare["facts"], facts)[..., ALIVE:]
            parts = [
                nested.apply(functools.partial(nested.select, left[:, columns]), last, part)
                for last, part, columns in zip(spare["parts"], row.parts, self.columns, strict=True)
            ]
            row = row._replace(parts=parts)
        self._write(row, facts, row.acting if self.by_turn else None)
        self._age, self._left = self._age + row.acting, None

    def end(self, final: Row, terminated: Tensor, truncated: Tensor, done: Tensor) -> None:
        """After `add`, if that step ended any life or episode. `final` is what was seen before any env restarted."""
        ended, closing = terminated | truncated | done[:, None], done[:, None]
        if self.by_turn:
            closing = ended & (self._age > 0)
            self._lose_outcomes(truncated & ~final.acting)  # It has no next turn whose value could be asked.
        elif (left := ended & ~closing & (self._age > 0)).any():
            self._left = left
        nothing = torch.zeros_like(truncated, dtype=torch.float32)
        finite = nested.apply(_finite, final)  # An env may show anything once a life is over.
        self._write(finite, torch.stack([nothing, truncated, nothing, self._age], -1), closing)
        self._age = self._age.masked_fill(ended, 0)

    def draw(self, count: int, generator: torch.Generator, room: int = 1) -> Places:
        """`count` rows, uniformly among those that have `room` more after them, where there are any."""
        env = torch.randint(self._envs, (count, 1), generator=generator, device=self._device)
        written = self._count[env[:, 0]]
        oldest = (written - self._rows + self._history).clamp_min_(0)
        share = torch.rand(written.shape, generator=generator, device=self._device)
        return Places(env, oldest + (share * (written - room - oldest).clamp_min_(0)).long())

    def facts(self, at: Places) -> Facts:
        reward, alive, acted, age = _read(self._facts, self.index(at)).unbind(-1)
        left = self._count[at.env[..., 0]] - at.turn
        written, acted = left > 0, acted > 0
        return Facts(reward.where(written, 0.0), (alive > 0) & written, acted & written, acted & (left > 1), age)

    def index(self, at: Places) -> Tensor:
        """For `read`. A row that is not written yet reads as the newest one."""
        turn = at.turn.minimum(self._count[at.env[..., 0]] - 1).clamp_min(0)
        return turn % self._rows * self._envs + at.env

    def read(self, index: Tensor, policy: int, name: str) -> Nested:
        """``[..., agent, ...]``: what was kept under `name` for that policy."""
        own = index[..., self.columns[policy]] if self.by_turn else index
        return nested.apply(lambda ring: _read(ring, own), self._rings["parts"][policy][name])

    def read_state(self, index: Tensor) -> Tensor | None:
        return None if self._rings["state"] is None else _read(self._rings["state"], index)

    def state(self) -> Tensors:
        """Only as much of the ring as has been reached."""
        filled = min(int(self._count.max()), self._rows) * self._envs
        cursors = {"count": self._count, "age": self._age, "by_turn": torch.tensor(self.by_turn)}
        if self._left is not None:
            cursors |= {"left": self._left, "spare": self._spare()}
        return nested.flatten({"rings": nested.apply(lambda ring: ring[:filled], self._rings), **cursors})

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:
        """Without `same_episodes`, those that were under way have been lost."""
        for name, ring in nested.flatten({"rings": self._rings}).items():
            ring[: len(saved[name])] = saved[name]
        self.by_turn = bool(saved["by_turn"])
        self._count, self._age = (saved[name].to(self._device, copy=True) for name in ("count", "age"))
        self._left = saved["left"].to(self._device, copy=True) if "left" in saved else None
        for name, row in nested.flatten({"spare": self._spare()}).items() if "left" in saved else ():
            row.copy_(saved[name])
        if not same_episodes:
            if self._left is not None:  # The moment after their last turn will never be written either.
                self._age += self._left
            self._lose_outcomes(torch.ones_like(self._age, dtype=torch.bool))
            self._age, self._left = torch.zeros_like(self._age), None

    def _spare(self) -> Nested:
        return nested.apply(lambda ring: ring[-self._envs :], self._rings)

    def _latest(self) -> Tensor:
        """``[env, agent]``: the row of each living agent's latest turn."""
        return ((self._count - 1) % self._rows * self._envs + self._env).where(self._age > 0, self._nowhere)

    def _lose_outcomes(self, where: Tensor) -> None:
        """The latest turn of those agents will not be learned from."""
        self._facts[..., ACTED].view(-1)[_flat(self._facts, self._latest().where(where, self._nowhere))] = 0

    def _write(self, row: Row, facts: Tensor, where: Tensor | None) -> None:
        """`where` is shaped like the count; None for everywhere."""
        index = torch.add(self._env, self._count % self._rows, alpha=self._envs)
        index = index if where is None else index.where(where, self._nowhere)
        for rings, part, columns in zip(self._leaves, row.parts, self.columns, strict=True):
            for ring, value in zip(rings, nested.tensors(part), strict=True):
                _store(ring, index[:, columns] if self.by_turn else index, value)
        _store(self._facts, index, facts)
        if row.state is not None:
            _store(self._rings["state"], index, row.state)
        self._count += 1 if where is None else where


def _finite(part: Tensor) -> Tensor:
    return part.nan_to_num(0, 0, 0) if part.is_floating_point() else part


def _flat(ring: Tensor, index: Tensor) -> Tensor:
    """From each agent's row, ``[..., agent]``, to places along the ring's first two axes joined."""
    return (index * ring.shape[1] + torch.arange(ring.shape[1], device=index.device)).view(-1)


def _read(ring: Tensor, index: Tensor) -> Tensor:
    if index.shape[-1] == 1:
        return ring.index_select(0, index.reshape(-1)).view(*index.shape[:-1], *ring.shape[1:])
    return ring.flatten(0, 1).index_select(0, _flat(ring, index)).view(*index.shape, *ring.shape[2:])


def _store(ring: Tensor, index: Tensor, value: Tensor) -> None:
    value = value if value.dtype == ring.dtype else value.to(ring.dtype)
    if index.shape[-1] == 1:
        ring.index_copy_(0, index.view(-1), value)
    else:
        ring.flatten(0, 1).index_copy_(0, _flat(ring, index), value.flatten(0, 1))
