"""Where the state lives: one buffer, holding one contiguous ``[env, ...]`` tensor for each field.

A kernel then streams through only the fields that it needs, and one launch can still copy whole envs.
"""

import copy
import math
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from covey.sim.kernels.types import CONSTANTS
from covey.sim.plan import Plan
from covey.util.resources import require_memory

LASTING = ("mass", "size", "gravity", "constants", "episode", "env_id", "seed")
"""The fields that outlast an episode."""

BODY_FIELDS = (
    "pos",
    "prev_pos",
    "vel",
    "angle",
    "spin",
    "force",
    "torque",
    "command",
    "active",
    "mass",
    "size",
    "gravity",
)

_WORD = 8  # bytes
_STAGGER = 40  # words between fields, so that the same env of each does not fall in the same cache set


Views: TypeAlias = dict[str, dict[str, Tensor]]
"""What hooks read and write: a team's fields under ``team``, its memory under ``team.``, the scenario's under ``.``."""
JOINTS = "/"
"""The owner, among `Views`, of the locks' angles."""


class Field(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        """Bytes per env."""
        return math.prod(self.shape) * self.dtype.itemsize


def fields_of(plan: Plan) -> dict[str, Field]:
    n = plan.num_bodies
    return {
        **dict.fromkeys(("pos", "prev_pos", "vel", "force", "size", "gravity"), Field((n, 2), torch.float32)),
        "command": Field((n, 3), torch.float32),
        "constants": Field((n * len(CONSTANTS),), torch.float32),
        "layout": Field((n * bool(plan.maps),), torch.int32),
        "lock_angle": Field((len(plan.pins),), torch.float32),
        **dict.fromkeys(("angle", "spin", "torque", "mass"), Field((n,), torch.float32)),
        **dict.fromkeys(("active", "alive", "joined"), Field((n,), torch.bool)),
        **dict.fromkeys(("episode", "env_id", "seed"), Field((), torch.int64)),
        "steps": Field((), torch.int32),
        **{f"memory/{name}": Field(memory.shape, memory.dtype) for name, memory in plan.memory.items()},
    }


class WorldState:
    """The state of `num_envs` envs. It starts as the plan declares it."""

    def __init__(self, plan: Plan, num_envs: int, device: torch.device) -> None:
        fields = fields_of(plan)
        self.env_bytes = sum(field.size for field in fields.values())
        require_memory(num_envs * self.env_bytes, f"{num_envs:,} worlds of {plan.num_bodies:,} bodies", device)
        words = [math.ceil(num_envs * field.size / _WORD) + _STAGGER for field in fields.values()]
        self.buffer = torch.zeros(sum(words), dtype=torch.int64, device=device)
        self.fields: dict[str, Tensor] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        start = 0
        for (name, field), count in zip(fields.items(), words, strict=True):
            flat = self.buffer[start : start + count].view(field.dtype)
            self.fields[name] = flat[: num_envs * math.prod(field.shape)].view(num_envs, *field.shape)
            if name.startswith("memory/"):  # Writing to it need not make the engine inspect the bodies again.
                self.fields[name] = self.fields[name].data
            self._spans[name] = (start * _WORD, field.size)
            start += count
        self.fields["size"].fill_(1.0)  # The entry that a disc or line does not use must still be positive.
        self.fields["env_id"].copy_(torch.arange(num_envs))
        teams, gravity = plan.teams.values(), torch.tensor(plan.settings.gravity)
        for team in teams:
            self.fields["mass"][:, team.bodies] = team.mass
            self.fields["gravity"][:, team.bodies] = gravity + torch.tensor(team.settings.gravity)
            self.fields["size"][:, team.bodies, : team.size.shape[1]] = team.size
        declared = [torch.tensor([*plan.constants(t).values()], dtype=torch.float32).repeat(t.count) for t in teams]
        self.declared = torch.cat(declared).to(device)
        """The `constants` of an env, until they are changed."""
        self.fields["constants"].copy_(self.declared)
        starts = {"pos": torch.cat([t.pos for t in teams]), "angle": torch.cat([t.angle for t in teams])}
        starts |= {f"memory/{name}": memory.initial for name, memory in plan.memory.items()}
        self._choices = [(plan.teams[name].bodies, len(each.plans)) for name, each in plan.maps.items()]
        self._starts = {name: value.to(device) for name, value in starts.items()}
        self.clear()

    def with_fields(self, fields: dict[str, Tensor]) -> "WorldState":
        """For stand-ins, which lie in no buffer."""
        other = copy.copy(self)
        other.fields = fields
        return other

    def views(self, plan: Plan) -> Views:
        views: Views = {JOINTS: {"lock_angle": self.fields["lock_angle"]}, ".": {}}
        for name, team in plan.teams.items():
            views[name] = {field: self.fields[field][:, team.bodies] for field in BODY_FIELDS}
            views[name]["size"] = views[name]["size"][..., : team.size.shape[1]]
            views[name]["constants"] = self.fields["constants"].unflatten(1, (-1, len(CONSTANTS)))[:, team.bodies]
            if name in plan.maps:
                views[name]["layout"] = self.fields["layout"][:, team.bodies]
            views[f"{name}."] = {}
        for key in plan.memory:
            owner, _, name = key.rpartition(".")
            views[f"{owner}."][name] = self.fields[f"memory/{key}"]
        return views

    def clear(self) -> None:
        """Put back everything that does not outlast an episode."""
        for name, field in self.fields.items():
            if name in self._starts:
                field.copy_(self._starts[name])
            elif name not in LASTING:
                field.fill_(name == "active")
        for body, count in self._choices:
            self.fields["layout"][:, body] = self.fields["env_id"][:, None] % count

    def spans(self, names: tuple[str, ...] | None = None) -> Tensor:
        """``[field, 2]``: where each field starts in `buffer`, and its size per env, in bytes."""
        return torch.tensor([self._spans[name] for name in names or self._spans], device=self.buffer.device)
