"""The replay buffer: a ring of each agent's own turns, in tensors that are allocated once.

A row holds what an agent saw, what it did, and all that it earned until its next turn. What it saw next is the
following row, so each observation is stored once. A life ends with a row of its last observation and no action.
A team that learns as one gets a row for every member whenever any of them acts, so their rows stay aligned.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from covey.algos.base import Inputs, Outcome, Task
from covey.core import nested
from covey.core.nested import Nested, Tensors
from covey.core.resources import require_memory


class Places(NamedTuple):
    """Rows of the buffer. The two broadcast to ``[..., agent]``."""

    env: Tensor
    turn: Tensor
    """Counted from the start of the run."""

    def later(self, turns: Tensor | int) -> "Places":
        return Places(self.env, self.turn + turns)


class Facts(NamedTuple):
    """The small parts of some rows, ``[..., agent]``."""

    reward: Tensor
    alive: Tensor
    """False in the row that ends a life, unless a time limit did that."""
    taken: Tensor
    """The agent or its team acted here, and the next row is there."""
    age: Tensor
    """How many turns of this life came before."""


class Seen(NamedTuple):
    obs: Nested
    mask: Nested
    extras: dict[str, Nested]
    state: Tensor | None


class Replay:
    def __init__(self, task: Task, example: Inputs, size: int, *, joint: bool, span: int) -> None:
        """`size` is in env steps. `span` is the most turns in a row that will be read."""
        self._task, self._joint = task, joint
        envs, agents = self._shape = example.alive.shape
        self._rows = size // envs
        if self._rows < (least := 2 * (span + task.history + 1)):
            raise ValueError(f"buffer_size must be at least {least * envs:,} for {envs:,} envs, got {size:,}")
        device = task.device
        self._idle = [
            torch.zeros(envs, agents, *head.shape, dtype=torch.long if head.n else torch.float, device=device)
            for head in task.heads
        ]
        row = {
            "seen": (example.source, example.mask),
            "action": self._idle,
            "facts": torch.zeros(envs, agents, 4, device=device),
        }
        self.bytes_per_step = nested.size_in_bytes((row, example.state)) // envs
        require_memory(size * self.bytes_per_step, f"buffer_size={size:,}", device)
        # One more row takes the writes of the agents that have nothing to store, so that no write needs a branch.
        self._store = nested.apply(lambda x: x.new_zeros((self._rows + 1) * envs * agents, *x.shape[2:]), row)
        self._states = nested.apply(lambda x: x.new_zeros((self._rows + 1) * envs, *x.shape[1:]), example.state)
        self._leaves, self._rewards = nested.tensors(self._store), self._store["facts"][:, 0]
        self._lanes = torch.arange(envs * agents, device=device).view(envs, agents)
        self._nowhere = self._lanes + self._rows * envs * agents
        self._count = torch.zeros_like(self._lanes)  # rows ever written
        self._age = torch.zeros_like(self._lanes)
        self._latest = self._nowhere.clone()  # where the rewards of a life go
        self._living = torch.zeros_like(example.alive)
        self._no_reward = torch.zeros(envs, agents, device=device)

    def add(self, inputs: Inputs, action: Sequence[Tensor]) -> None:
        writing = self._together(inputs.acting)
        places = self._write(writing, inputs, action, inputs.acting, writing)
        self._latest = places.where(writing, self._latest)
        self._living = self._living | inputs.acting
        self._age += inputs.acting

    def record(self, outcome: Outcome) -> None:
        self._rewards.index_add_(0, self._latest.view(-1), outcome.reward.flatten())
        if outcome.final is not None:
            ended = outcome.terminated | outcome.truncated
            self._living = self._living & ~ended
            closing = (self._latest != self._nowhere) & ~self._together(self._living | (outcome.final.alive & ~ended))
            if not self._joint:  # Cut short while it waited, it has no next turn whose value could be asked.
                self._store["facts"][
                    self._latest.where(outcome.truncated & ~outcome.final.acting, self._nowhere), 2
                ] = 0
            source = nested.apply(_finite, outcome.final.source)  # An env may show anything once a life is over.
            final = outcome.final._replace(source=source, state=nested.apply(_finite, outcome.final.state))
            self._write(closing, final, self._idle, outcome.truncated, torch.zeros_like(closing))
            self._latest = self._nowhere.where(closing, self._latest)
            self._age.masked_fill_(ended, 0)

    def draw(self, count: int, generator: torch.Generator, room: int = 1) -> Places:
        """``[count, agent]``, uniformly among the rows that have `room` more after them, where there are any."""
        device = self._task.device
        env = torch.randint(self._shape[0], (count, 1), generator=generator, device=device)
        written = self._count[env[:, 0]]
        oldest = (written - self._rows + self._task.history).clamp_min_(0)
        share = torch.rand(count, 1 if self._joint else self._shape[1], generator=generator, device=device)
        return Places(env, oldest + (share * (written - room - oldest).clamp_min_(0)).long())

    def facts(self, at: Places) -> Facts:
        reward, alive, acted, age = _rows(self._store["facts"], self._index(at)).unbind(-1)
        left = self._count[at.env[..., 0]] - at.turn
        return Facts(reward.where(left > 0, 0.0), (alive > 0) & (left > 0), (acted > 0) & (left > 1), age)

    def actions(self, at: Places) -> list[Tensor]:
        index = self._index(at)
        return [_rows(part, index) for part in self._store["action"]]

    def seen(self, at: Places) -> Seen:
        """As the connectors would show it now. `at` is ``[batch, agent]``."""
        index = self._index(at)
        source, mask = nested.apply(lambda part: _rows(part, index), self._store["seen"])
        turns = [(source, torch.ones_like(index, dtype=torch.bool))]
        for back in range(1, self._task.history + 1):
            real = _rows(self._store["facts"], index)[..., 3] >= back
            earlier = self._index(at.later(-back * real))
            turns.insert(0, (nested.apply(lambda part, i=earlier: _rows(part, i), self._store["seen"][0]), real))
        obs, extras = self._task.replay(turns)
        return Seen(obs, mask, extras, nested.apply(lambda part: part[index[:, 0] // self._shape[1]], self._states))

    def seen_in_turn(self, at: Places) -> Seen:
        """Likewise, where `at.turn` is ``[turn, batch, agent]``."""
        seen = self.seen(Places(at.env.repeat(len(at.turn), 1), at.turn.flatten(0, 1)))
        result: Seen = nested.apply(lambda part: part.unflatten(0, at.turn.shape[:2]), seen)
        return result

    def state(self) -> Tensors:
        """Only as much of the ring as has been reached."""
        rows = min(int(self._count.max()), self._rows)
        filled = nested.apply(lambda part: part[: rows * len(part) // (self._rows + 1)], self._rings())
        return nested.flatten({"rings": filled, "cursors": self._cursors()})

    def restore(self, saved: Tensors, *, same_episodes: bool) -> None:
        for name, ring in nested.flatten({"rings": self._rings()}).items():
            ring[: len(saved[name])] = saved[name]
        self._count, self._age, self._latest, self._living = nested.unflatten(
            nested.under("cursors", saved), self._cursors()
        )
        if not same_episodes:  # The latest turn of each life has lost its outcome.
            self._store["facts"][self._latest, 2] = 0
            self._age, self._latest, self._living = 0 * self._age, self._nowhere, torch.zeros_like(self._living)

    def _rings(self) -> Nested:
        return {"agents": self._store, "envs": self._states}

    def _cursors(self) -> Nested:
        return self._count, self._age, self._latest, self._living

    def _together(self, flags: Tensor) -> Tensor:
        return flags.any(1, keepdim=True).expand_as(flags) if self._joint else flags

    def _index(self, at: Places) -> Tensor:
        """A row that is not written yet reads as the newest one."""
        turn = at.turn.minimum(self._count[at.env[..., 0]] - 1).clamp_min(0)
        return turn % self._rows * self._lanes.numel() + self._lanes[at.env[..., 0]]

    def _write(self, where: Tensor, inputs: Inputs, action: Sequence[Tensor], alive: Tensor, acted: Tensor) -> Tensor:
        index = torch.add(self._lanes, self._count % self._rows, alpha=self._lanes.numel()).where(where, self._nowhere)
        facts, flat = torch.stack([self._no_reward, alive, acted, self._age], -1), index.view(-1)
        row = {"seen": (inputs.source, inputs.mask), "action": list(action), "facts": facts}
        for ring, part in zip(self._leaves, nested.tensors(row), strict=True):
            ring.index_copy_(0, flat, (part if part.dtype == ring.dtype else part.to(ring.dtype)).flatten(0, 1))
        if self._states is not None and inputs.state is not None:
            self._states.index_copy_(0, index[:, 0] // self._shape[1], inputs.state)
        self._count += where
        return index


def _finite(part: Tensor) -> Tensor:
    return part.nan_to_num(0, 0, 0) if part.is_floating_point() else part


def _rows(ring: Tensor, index: Tensor) -> Tensor:
    return ring.index_select(0, index.reshape(-1)).view(*index.shape, *ring.shape[1:])
