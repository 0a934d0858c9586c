"""Where the state lives: one row of bytes per env, seen through named views.

Because an env is one row, restarting or copying any subset of envs is a single torch call.
"""

import math

import torch
from torch import Tensor

from covey.core.resources import require_memory
from covey.sim.plan import Plan
from covey.sim.shapes import size_of

_WORD = 8  # bytes


class Layout:
    """The fields of a row: first those that every episode starts afresh, then those that outlast it."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        n = plan.num_bodies
        self._fields: dict[str, tuple[slice, tuple[int, ...], torch.dtype]] = {}
        self.words = 0
        for name in ("pos", "prev_pos", "vel", "force"):
            self._add(name, (n, 2), torch.float32)
        for name in ("angle", "spin", "torque"):
            self._add(name, (n,), torch.float32)
        for name in ("active", "alive"):
            self._add(name, (n,), torch.bool)
        self._add("steps", (), torch.int32)
        for name, memory in plan.memory.items():
            self._add(f"memory/{name}", memory.shape, memory.dtype)
        self.episodic = slice(0, self.words)
        self._add("mass", (n,), torch.float32)
        self._add("size", (n, 2), torch.float32)
        for name in ("episode", "env_id", "seed"):
            self._add(name, (), torch.int64)
        self.lasting = slice(self.episodic.stop, self.words)
        self.blank = self._blank(plan).to(device)
        """``[1, word]``: an env as the plan declares it."""

    @property
    def row_bytes(self) -> int:
        return self.words * _WORD

    def views(self, rows: Tensor) -> dict[str, Tensor]:
        """Each field of `rows` ``[env, word]``, as an ``[env, ...]`` tensor that shares its memory."""
        return {
            name: rows[:, words].view(dtype)[:, : math.prod(shape)].view(len(rows), *shape)
            for name, (words, shape, dtype) in self._fields.items()
        }

    def _add(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        words = math.ceil(math.prod(shape) * dtype.itemsize / _WORD)
        self._fields[name] = (slice(self.words, self.words + words), shape, dtype)
        self.words += words

    def _blank(self, plan: Plan) -> Tensor:
        require_memory(2 * self.row_bytes, "the bodies and memory of one world")
        row = torch.zeros(1, self.words, dtype=torch.int64)
        fields = self.views(row)
        fields["active"].fill_(True)
        fields["size"].fill_(1.0)  # The entry that a disc or line does not use must still be positive.
        for team in plan.teams.values():
            size = size_of(team.shape)
            fields["pos"][:, team.bodies] = team.pos
            fields["angle"][:, team.bodies] = team.angle
            fields["mass"][:, team.bodies] = team.settings.mass
            fields["size"][:, team.bodies, : len(size)] = torch.tensor(size)
        for name, memory in plan.memory.items():
            fields[f"memory/{name}"][:] = memory.initial
        return row
