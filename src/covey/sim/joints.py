"""Pins and rods: declaring them, and putting them in place as an episode starts."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from covey.sim.engine import Engine
from covey.sim.plan import Anchor, PinPlan, Plan
from covey.sim.shapes import Disc, Line, Polygon, Shape
from covey.sim.state import JOINTS
from covey.util import options

Members: TypeAlias = str | tuple[str, int | slice | Sequence[int]]
"""A team, or some of its bodies."""


def members(plan: Plan, given: Members) -> list[int]:
    """Indices on the body axis."""
    name, which = given if isinstance(given, tuple) and len(given) == 2 else (given, slice(None))
    indices = range(plan.num_bodies)[plan.bodies_of(name).bodies]
    try:
        return list(indices[which]) if isinstance(which, slice) else [indices[i] for i in torch.tensor(which).view(-1)]
    except (IndexError, TypeError, RuntimeError):
        raise ValueError(f"team {name!r} has {len(indices)} bodies, and {which!r} does not pick among them") from None


def paired(a: Sequence[int], b: Sequence[int]) -> tuple[list[int], list[int]]:
    """One to one, or each with the other side's only body."""
    count = max(len(a), len(b))
    if not a or not b or not {len(a), len(b)} <= {1, count}:
        raise ValueError(f"cannot join {len(a)} bodies to {len(b)}: give as many on each side, or one")
    return list(a) * (count // len(a)), list(b) * (count // len(b))


def add_pins(plan: Plan, a: list[int], b: list[int], at_a: Any, at_b: Any, locked: Any, angle: Any) -> None:
    locked, angle = options.read("locked", locked, bool), options.read("angle", angle, float | None)
    if angle is not None and not locked:
        raise ValueError("only a locked joint has an angle")
    if any(i == j for i, j in zip(a, b, strict=True)):
        raise ValueError("a body cannot be joined to itself")
    owners = plan.owners
    anchors = [_anchors(at, [owners[i].shape for i in side]) for at, side in ((at_a, a), (at_b, b))]
    plan.pins += [PinPlan(i, j, on_a, on_b, locked, angle) for i, j, on_a, on_b in zip(a, b, *anchors, strict=True)]


def settler(engine: Engine) -> Callable[[], None]:
    """See `World.settle_joints`."""
    plan, views, device = engine.plan, engine.views, engine.device
    a, b = torch.tensor([pin[:2] for pin in plan.pins], device=device).T
    anchors = torch.tensor([pin.on_b for pin in plan.pins], dtype=torch.float32, device=device)
    fixed = anchors.new_tensor([math.nan if pin.angle is None else pin.angle for pin in plan.pins])

    def whole(field: str) -> Tensor:
        return torch.cat([views[team][field] for team in plan.teams], 1)

    def reach(team: str) -> Tensor:
        size = views[team]["size"] * (1.0 if isinstance(plan.teams[team].shape, Disc | Polygon) else 0.5)
        return size.expand(-1, -1, 2) if size.shape[-1] else torch.ones_like(views[team]["pos"]) / 2

    def settle() -> None:
        for team, pins in plan.rods.items():
            x, y = (anchors[pins] * torch.cat([reach(name) for name in plan.teams], 1)[:, b[pins]]).unbind(-1)
            angle = whole("angle")[:, b[pins]]
            arms = torch.stack([x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()], -1)
            start, end = (whole("pos")[:, b[pins]] + arms).chunk(2, 1)
            engine.write(views[team], "pos", (start + end) / 2)
            engine.write(views[team], "angle", torch.atan2(*(end - start).flip(-1).unbind(-1)))
        angles = whole("angle")
        engine.write(views[JOINTS], "lock_angle", (angles[:, a] - angles[:, b]).where(fixed.isnan(), fixed))

    return settle


def _anchors(given: Any, shapes: Sequence[Shape]) -> list[Anchor]:
    """An anchor beyond a disc's rim is taken back to it, and a line has no width."""
    read = options.read("an anchor", given, Anchor | tuple[Anchor, ...])
    anchors = list(read) if read and isinstance(read[0], tuple) else [read] * len(shapes)
    if len(anchors) != len(shapes) or any(abs(part) > 1 for anchor in anchors for part in anchor):
        raise ValueError(f"an anchor is (x, y), each from -1 to 1; give one, or {len(shapes)}. Got {given}")
    return [_on(shape, *at) for shape, at in zip(shapes, anchors, strict=True)]


def _on(shape: Shape, x: float, y: float) -> Anchor:
    beyond = max(1.0, math.hypot(x, y)) if isinstance(shape, Disc) else 1.0
    return x / beyond, 0.0 if isinstance(shape, Line) else y / beyond
