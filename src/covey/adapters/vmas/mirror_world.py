"""Copies of VMAS's entities, where the kernels can read them.

A scenario may replace or edit any state tensor at any time, so the entities stay the truth, and are copied in
before every launch.
"""

import warnings
from typing import Any, TypeAlias

import torch
from torch import Tensor

from covey.adapters.vmas.library import stock_name
from covey.sim.engine import Engine
from covey.sim.plan import Plan
from covey.sim.shapes import Box, Disc, Line, Shape

SHAPES: dict[str, Shape] = {"disc": Disc(), "line": Line(), "box": Box(), "hollow": Box(hollow=True)}
"""One of each kind. Sizes are part of the state."""

Outline: TypeAlias = tuple[str, tuple[float, float]]
"""A kind among `SHAPES`, and a size in metres as the engine holds it."""


class UnsupportedError(Exception):
    """The kernels cannot do what the scenario asks. The message says what that is."""


class VmasFallbacks(dict[str, str]):
    """For each part that has gone back to VMAS's own code, why."""

    def add(self, part: str, reason: object) -> None:
        if part not in self:
            self[part] = str(reason)
            warnings.warn(f"this scenario runs on VMAS's own {part}, which is slower: {reason}", stacklevel=1)


class MirrorWorld:
    """An engine whose bodies stand in for entities."""

    def __init__(self, plan: Plan, num_envs: int, device: torch.device) -> None:
        self.engine = Engine(plan, num_envs, device)
        self._slots = {
            name: (field if field.ndim == 3 else field[..., None]).unbind(1)
            for name, field in self.engine.fields.items()
            if name in ("pos", "vel", "angle", "spin", "force", "torque", "mass", "size", "gravity", "lock_angle")
        }
        """For each field, each body's or pin's ``[env, 1 or 2]``, which is how VMAS shapes it."""
        self._written: dict[tuple[str, int], Any] = {}

    def place(self, body: int, entity: Any, outline: Outline, *, with_angle: bool = False) -> None:
        """Put a body where `entity` is. A disc's angle is left out, unless asked for."""
        kind, size = outline
        self.write("pos", body, entity.state.pos, entity)
        if with_angle or kind != "disc":
            self.write("angle", body, entity.state.rot, entity)
        self.write("size", body, size, entity)

    def read(self, field: str, body: int) -> Tensor:
        """A new tensor, because hooks keep old states by reference."""
        return self._slots[field][body].clone(memory_format=torch.contiguous_format)

    def write(self, field: str, index: int, value: Any, owner: Any) -> None:
        """`value` is a tensor that broadcasts to the slot; or numbers, which are written only when they change."""
        slot = self._slots[field][index]
        if isinstance(value, Tensor):
            if value.requires_grad:
                raise UnsupportedError(f"the {field} of {owner.name!r} has a gradient")
            try:
                slot.copy_(value)
            except RuntimeError:
                raise UnsupportedError(f"the {field} of {owner.name!r} has shape {list(value.shape)}") from None
            self._written[field, index] = None
        elif self._written.get((field, index)) != value:
            slot.copy_(torch.tensor(value))
            self._written[field, index] = value


def outline_of(entity: Any) -> Outline:
    shape = entity.shape
    match stock_name(shape.__class__):
        case "Sphere":
            return "disc", (number(shape.radius, "a radius"), 1.0)
        case "Line":
            return "line", (number(shape.length, "a length"), 1.0)
        case "Box":
            size = number(shape.length, "a length"), number(shape.width, "a width")
            return "hollow" if shape.hollow else "box", size
    raise UnsupportedError(f"{entity.name!r} has a shape of its own, {type(shape).__name__}")


def number(value: Any, what: str) -> float:
    """A constant that the kernels share between envs."""
    if type(value) is float:
        return value
    if getattr(value, "requires_grad", False):
        raise UnsupportedError(f"{what} has a gradient")
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise UnsupportedError(f"{what} is not one number for all envs") from None
