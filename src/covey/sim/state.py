"""Where the state lives: one buffer, holding one contiguous ``[env, ...]`` tensor for each field.

A kernel then streams through only the fields that it needs, and one launch can still copy whole envs.
"""

import functools
import math
from typing import TypeAlias

import torch
from torch import Tensor

from covey.sim.kernels.types import CONSTANTS
from covey.sim.plan import Plan
from covey.util.resources import require_memory

LASTING = ("mass", "size", "gravity", "constants", "episode", "env_id", "seed")
"""The fields that outlast an episode."""

_VECTORS, _SCALARS = ("pos", "prev_pos", "vel", "force", "size", "gravity"), ("angle", "spin", "torque", "mass")
_PHYSICAL = (*_VECTORS, *_SCALARS, "command")
BODY_FIELDS = (*_PHYSICAL, "active")

_WORD = 8  # bytes
_STAGGER = 40  # words between fields, so that the same env of each does not fall in the same cache set


Views: TypeAlias = dict[str, dict[str, Tensor]]
"""What hooks read and write: a team's fields under ``team``, its memory under ``team.``, the scenario's under ``.``."""
JOINTS = "/"
"""The owner, among `Views`, of the locks' angles."""


def fields_of(plan: Plan) -> dict[str, Tensor]:
    """For each field, a tensor with the shape and dtype of one env's part."""
    n, like = plan.num_bodies, functools.partial(torch.empty, dtype=torch.float32, device="meta")
    return {
        **dict.fromkeys(_VECTORS, like(n, 2)),
        "command": like(n, 3),
        "constants": like(n * len(CONSTANTS)),
        "layout": like(n * bool(plan.maps), dtype=torch.int32),
        "lock_angle": like(len(plan.pins)),
        **dict.fromkeys(_SCALARS, like(n)),
        **dict.fromkeys(("active", "alive", "joined"), like(n, dtype=torch.bool)),
        **dict.fromkeys(("episode", "env_id", "seed"), like((), dtype=torch.int64)),
        "steps": like((), dtype=torch.int32),
        **{f"memory/{name}": start for name, start in plan.memory.items()},
    }


class WorldState:
    """The state of `num_envs` envs. It starts as the plan declares it."""

    def __init__(self, plan: Plan, num_envs: int, device: torch.device) -> None:
        fields = fields_of(plan)
        self.env_bytes = sum(field.nbytes for field in fields.values())
        require_memory(num_envs * self.env_bytes, f"{num_envs:,} worlds of {plan.num_bodies:,} bodies", device)
        words = [math.ceil(num_envs * field.nbytes / _WORD) + _STAGGER for field in fields.values()]
        self.buffer = torch.zeros(sum(words), dtype=torch.int64, device=device)
        self.fields: dict[str, Tensor] = {}
        self._spans: dict[str, tuple[int, int]] = {}
        start = 0
        for (name, field), count in zip(fields.items(), words, strict=True):
            flat = self.buffer[start : start + count].view(field.dtype)
            self.fields[name] = flat[: num_envs * field.numel()].view(num_envs, *field.shape)
            if name.startswith("memory/"):  # Writing to it need not make the engine inspect the bodies again.
                self.fields[name] = self.fields[name].data
            self._spans[name] = (start * _WORD, field.nbytes)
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
        starts = starts if plan.embodied else {}
        self._cleared = [name for name in fields if name not in LASTING and (plan.embodied or name not in _PHYSICAL)]
        starts |= {f"memory/{name}": start for name, start in plan.memory.items()}
        self._choices = [(plan.teams[name].bodies, len(each.plans)) for name, each in plan.maps.items()]
        self._starts = {name: value.to(device) for name, value in starts.items()}
        self.clear()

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
        for name in self._cleared:
            if name in self._starts:
                self.fields[name].copy_(self._starts[name])
            else:
                self.fields[name].fill_(name == "active")
        for body, count in self._choices:
            self.fields["layout"][:, body] = self.fields["env_id"][:, None] % count

    def spans(self, names: tuple[str, ...] | None = None) -> Tensor:
        """``[field, 2]``: where each field starts in `buffer`, and its size per env, in bytes."""
        return torch.tensor([self._spans[name] for name in names or self._spans], device=self.buffer.device)
