"""The replay buffer: a ring of rows for each env, in tensors that are allocated once.

A row holds what all agents saw at one moment, what they did, and what they earned. What they saw next is the following
row, so each observation is stored once. An episode ends with a row of its last observations and no actions.

Once any agent has waited for its turn, each agent moves through the ring at its own pace. Its rows are then its own
turns, each with all that it earned until the next.

Observations and actions stay on the env's device. Places, rewards and flags are numpy arrays.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from covey.core import host, nested
from covey.core.nested import Nested, Tensors
from covey.core.resources import require_memory

REWARD, ALIVE, ACTED, AGE = range(4)
"""Where each of the `Facts` lies, on the last axis of their ring."""


class Places(NamedTuple):
    """Rows of the buffer. The two broadcast to ``[..., 1]``, or in a turn-based game to ``[..., agent]``."""

    env: np.ndarray
    turn: np.ndarray
    """Counted from the start of the run."""

    def later(self, turns: np.ndarray | int) -> "Places":
        return Places(self.env, self.turn + turns)


class Facts(NamedTuple):
    """The small parts of some rows, ``[..., agent]``, over the agents of all policies."""

    reward: np.ndarray
    alive: np.ndarray
    """Its observation has a value: it acts here, or a time limit has just ended its life."""
    acted: np.ndarray
    taken: np.ndarray
    """It acted, and the next row is there."""
    age: np.ndarray
    """How many turns of this life came before."""


class Row(NamedTuple):
    """One moment, ``[env, ...]``."""

    parts: list[dict[str, Nested]]
    """For each policy, whatever is to be kept of it, ``[env, agent, ...]``."""
    state: Tensor | None
    acting: np.ndarray
    """``[env, agent]``, over the agents of all policies."""


class Replay:
    def __init__(self, example: Row, agents: Sequence[int], size: int, *, history: int, span: int) -> None:
        """`agents` counts each policy's. `size` is in env steps. Reads reach `history` turns back and `span` ahead."""
        self._envs, self._history, self.device = len(example.acting), history, nested.tensors(example.parts)[0].device
        self._rows = size // self._envs
        if self._rows < (least := 2 * (span + history + 1)):
            envs = self._envs
            raise ValueError(f"buffer_size must be at least {least * envs:,} for {envs:,} envs, got {size:,}")
        ends = np.cumsum(agents).tolist()
        self.columns = [slice(end - count, end) for end, count in zip(ends, agents, strict=True)]
        """Each policy's place among all the agents."""
        row = {"parts": example.parts, "state": example.state, "facts": torch.zeros(*example.acting.shape, 4)}
        self.bytes_per_step = nested.size_in_bytes(row) // self._envs
        require_memory(size * self.bytes_per_step, f"buffer_size={size:,}", self.device)
        # One more row takes the writes of those that have nothing to store, so that no write needs a branch.
        self._tensors = nested.apply(lambda x: x.new_zeros((self._rows + 1) * self._envs, *x.shape[1:]), row)
        rings = nested.apply(_Ring, self._tensors)
        self._parts, self._state, self._facts = rings["parts"], rings["state"], self._tensors["facts"].numpy()
        self._leaves: list[list[Any]] = [nested.tensors(part) for part in self._parts]
        self._env, self._agent = np.arange(self._envs)[:, None], np.arange(ends[-1])
        self._nowhere = self._env + self._rows * self._envs
        self.by_turn = False
        """Whether an agent has ever waited. Until then, a row is one moment for all."""
        self._count = np.zeros_like(self._env)  # [env, 1 or agent]: rows ever written
        self._age = np.zeros(example.acting.shape, np.int64)
        # Those who have just left an episode that goes on. Their last rows wait in the spare one, for the next moment.
        self._left: np.ndarray | None = None

    def take_turns(self) -> None:
        """An agent is about to wait."""
        if not self.by_turn:
            self.by_turn, self._count = True, self._count + np.zeros_like(self._age)
            if self._left is not None:
                spare = nested.apply(torch.clone, self._spare())
                self._write(Row(spare["parts"], None, self._left), spare["facts"].numpy(), self._left)
                self._left = None

    def add(self, row: Row, reward: np.ndarray) -> None:
        facts = self._packed(reward, row.acting, row.acting)
        if self.by_turn:
            self._facts[np.where(row.acting, self._nowhere, self._latest()), self._agent, REWARD] += reward
        elif self._left is not None:  # By now, their connectors' memories have been cleared.
            left, spare = self._left & ~row.acting, self._spare()
            facts[left, ALIVE:] = spare["facts"].numpy()[left, ALIVE:]
            parts = [
                nested.apply(functools.partial(nested.select, host.tensor(left[:, columns], self.device)), last, part)
                for last, part, columns in zip(spare["parts"], row.parts, self.columns, strict=True)
            ]
            row = row._replace(parts=parts)
        self._write(row, facts, row.acting if self.by_turn else None)
        self._age += row.acting
        self._left = None

    def end(self, final: Row, terminated: np.ndarray, truncated: np.ndarray, done: np.ndarray) -> None:
        """After `add`, if that step ended any life or episode. `final` is what was seen before any env restarted."""
        ended, closing = terminated | truncated | done[:, None], done[:, None]
        if self.by_turn:
            closing = ended & (self._age > 0)
            self._lose_outcomes(truncated & ~final.acting)  # It has no next turn whose value could be asked.
        elif (left := ended & ~closing & (self._age > 0)).any():
            self._left = left
        parts, state = nested.apply(_finite, (final.parts, final.state))  # After a life, an env may show anything.
        self._write(Row(parts, state, final.acting), self._packed(0, truncated, 0), closing)
        self._age[ended] = 0

    def draw(self, count: int, generator: torch.Generator, room: int = 1) -> Places:
        """`count` rows, uniformly among those that have `room` more after them, where there are any."""
        env = host.array(torch.randint(self._envs, (count, 1), generator=generator, device=self.device))
        written = self._count[env[:, 0]]
        oldest = np.maximum(written - (self._rows - self._history), 0)
        share = host.array(torch.rand(written.shape, generator=generator, device=self.device))
        return Places(env, oldest + (share * np.maximum(written - room - oldest, 0)).astype(np.int64))

    def facts(self, at: Places) -> Facts:
        left = self._count[at.env[..., 0]] - at.turn
        index = at.turn % self._rows * self._envs + at.env
        found = self._facts[index, self._agent] if self.by_turn else self._facts.take(index[..., 0], 0)
        written, acted = left > 0, found[..., ACTED] > 0
        reward, alive = np.where(written, found[..., REWARD], np.float32(0)), found[..., ALIVE] > 0
        return Facts(reward, alive & written, acted & written, acted & (left > 1), found[..., AGE] * written)

    def index(self, at: Places) -> np.ndarray:
        """For `read`. A row that is not written yet reads as the newest one."""
        turn = np.maximum(np.minimum(at.turn, self._count[at.env[..., 0]] - 1), 0)
        index: np.ndarray = turn % self._rows * self._envs + at.env
        return index

    def read(self, index: np.ndarray, policy: int, name: str) -> Nested:
        """``[..., agent, ...]``: what was kept under `name` for that policy."""
        own = index[..., self.columns[policy]] if self.by_turn else index
        return nested.apply(lambda ring: ring.read(own), self._parts[policy][name])

    def read_state(self, index: np.ndarray) -> Tensor | None:
        return None if self._state is None else self._state.read(index)

    def state(self) -> Tensors:
        """Only as much of the ring as has been reached."""
        filled = min(int(self._count.max()), self._rows) * self._envs
        cursors = {"count": self._count, "age": self._age, "by_turn": self.by_turn, "left": self._left}
        rings = nested.apply(lambda ring: ring[:filled], self._tensors)
        spare = None if self._left is None else self._spare()
        return nested.flatten({"rings": rings, "spare": spare, **nested.apply(torch.tensor, cursors)})

    def rings(self) -> Tensors:
        """Whole, under the names that `state` gives them. What was saved may be read straight into their first rows."""
        return nested.flatten({"rings": self._tensors})

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:
        """Without `same_episodes`, those that were under way have been lost."""
        for name, ring in self.rings().items():
            ring[: len(saved[name])] = saved[name]
        self.by_turn = bool(saved["by_turn"])
        self._count, self._age = (host.array(saved[name]).copy() for name in ("count", "age"))
        self._left = host.array(saved["left"]).copy() if "left" in saved else None
        for name, row in nested.flatten({"spare": self._spare()}).items() if "left" in saved else ():
            row.copy_(saved[name])
        if not same_episodes:
            if self._left is not None:  # The moment after their last turn will never be written either.
                self._age += self._left
            self._lose_outcomes(np.ones_like(self._age, bool))
            self._age, self._left = np.zeros_like(self._age), None

    def _spare(self) -> Nested:
        return nested.apply(lambda ring: ring[-self._envs :], self._tensors)

    def _packed(self, reward: np.ndarray | int, alive: np.ndarray, acted: np.ndarray | int) -> np.ndarray:
        facts = np.empty((*self._age.shape, 4), np.float32)
        facts[..., REWARD], facts[..., ALIVE], facts[..., ACTED], facts[..., AGE] = reward, alive, acted, self._age
        return facts

    def _latest(self) -> np.ndarray:
        """``[env, agent]``: the row of each living agent's latest turn."""
        return np.where(self._age > 0, (self._count - 1) % self._rows * self._envs + self._env, self._nowhere)

    def _lose_outcomes(self, where: np.ndarray) -> None:
        """The latest turn of those agents will not be learned from."""
        self._facts[np.where(where, self._latest(), self._nowhere), self._agent, ACTED] = 0

    def _write(self, row: Row, facts: np.ndarray, where: np.ndarray | None) -> None:
        """`where` is shaped like the count; None for everywhere."""
        index = self._count % self._rows * self._envs + self._env
        index = index if where is None else np.where(where, index, self._nowhere)
        whole = _key(index)
        for rings, part, columns in zip(self._leaves, row.parts, self.columns, strict=True):
            key = _key(index[:, columns]) if self.by_turn else whole
            for ring, value in zip(rings, nested.tensors(part), strict=True):
                ring.write(key, value)
        self._facts[whole] = facts
        if row.state is not None:
            self._state.write(whole, row.state)
        self._count += 1 if where is None else where


class _Ring:
    """``[row, agent, ...]``, on any device."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self._array = tensor.numpy() if tensor.is_cpu and tensor.dtype != torch.bfloat16 else None

    def write(self, key: tuple[np.ndarray, ...], value: Tensor) -> None:
        if self._array is None:
            self._tensor[self._moved(key)] = value.to(self._tensor.dtype)
        else:
            self._array[key] = host.array(value)

    def read(self, index: np.ndarray) -> Tensor:
        key = _key(index)
        if self._array is None:
            return self._tensor[self._moved(key)]
        return torch.from_numpy(self._array.take(key[0], 0) if len(key) == 1 else self._array[key])

    def _moved(self, key: tuple[np.ndarray, ...]) -> tuple[Tensor, ...]:
        return tuple(host.tensor(each, self._tensor.device) for each in key)


def _key(index: np.ndarray) -> tuple[np.ndarray, ...]:
    """From one row for all, ``[..., 1]``, or one for each agent, to what indexes a ring."""
    return (index[..., 0],) if index.shape[-1] == 1 else (index, np.arange(index.shape[-1]))


def _finite(part: Tensor) -> Tensor:
    return part.nan_to_num(0, 0, 0) if part.is_floating_point() else part
