"""A plan as the kernels see it."""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from covey.sim.kernels import forms, types
from covey.sim.kernels.grid import CROWD
from covey.sim.kernels.launch import struct, struct_array
from covey.sim.layouts import layouts_of
from covey.sim.plan import Plan, TeamPlan, as_names
from covey.sim.shapes import Box, Disc, Line, Map, Polygon, Shape
from covey.util import options
from covey.util.resources import require_memory

DRIVES = {"force": types.FORCE, "velocity": types.VELOCITY, "wheels": types.WHEELS, "steering": types.STEERING}
_KINDS = {Disc: types.DISC, Line: types.LINE, Polygon: types.POLYGON, Map: types.MAP}
_BYTES_PER_PAIR = 32  # while a list of pairs is being made


class PackedPlan:
    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        self._device = device
        teams = sorted(plan.teams.values(), key=_precedence)
        self._contacts = [pair for pair in itertools.combinations_with_replacement(teams, 2) if can_collide(*pair)]
        self.layouts = layouts_of(plan, device)
        has_layouts = any(kind_of(team.shape) >= types.POLYGON for team in teams)
        self.form = forms.EVERYTHING if has_layouts else forms.SIMPLE_SHAPES
        """That of all kernels but the physics."""
        self.nobody = types.Team()
        self._teams = {name: self._describe(team) for name, team in plan.teams.items()}

    def team(self, name: str) -> Any:
        return self._teams[self._plan.bodies_of(name).name]

    def teams(self, names: str | Iterable[str], *inner: int) -> Any:
        return struct_array(types.Team, [self.team(name) for name in as_names(names)], self._device, *inner)

    def groups(self) -> Any:
        """As `teams` gives them, with bodies or not."""
        return struct_array(types.Team, [self._teams[name] for name in self._plan.groups], self._device)

    def indices(self, team: str) -> Tensor:
        """``[body]``: the team's indices on the body axis."""
        bodies = self._plan.bodies_of(team).bodies
        return torch.arange(bodies.start, bodies.stop, dtype=torch.int32, device=self._device)

    def pairs(self, a: str, b: str) -> Tensor:
        """``[pair, 2]``: each body of `a` with each other body of `b`."""
        ours, theirs = self.indices(a), self.indices(b)
        what = f"all pairs of {len(ours):,} {a!r} and {len(theirs):,} {b!r}"
        require_memory(_BYTES_PER_PAIR * len(ours) * len(theirs), what, self._device)
        pairs = torch.cartesian_prod(ours, theirs)
        return pairs[pairs[:, 0] != pairs[:, 1]]

    @functools.cached_property
    def kinds(self) -> Tensor:
        """``[body]``"""
        return torch.tensor([kind_of(t.shape) for t in self._plan.owners], dtype=torch.int32, device=self._device)

    @functools.cached_property
    def physics(self) -> Any:
        plan, settings, kinds = self._plan, self._plan.settings, self.kinds.tolist()
        unbounded = (-math.inf, math.inf)
        low, high = zip(settings.x_bounds or unbounded, settings.y_bounds or unbounded, strict=True)
        pins = [pin._asdict() | {"bodies": pin[:2], "kinds": (kinds[pin.a], kinds[pin.b])} for pin in plan.pins]
        pinned = sorted(a << 32 | b for pin in plan.pins for a, b in (pin[:2], (pin.b, pin.a)))
        values = {
            "dynamic": self.teams(name for name, team in plan.teams.items() if team.dynamic),
            "contacts": self.teams((team.name for pair in self._contacts for team in pair), 2),
            "pins": struct_array(types.Pin, [struct(types.Pin, pin) for pin in pins], self._device),
            "pinned": torch.tensor(pinned, dtype=torch.int64, device=self._device),
            "h": settings.dt / settings.substeps,
            "stiffness": settings.contact_stiffness,
            "damping": settings.contact_damping,
            "friction": settings.contact_friction,
            "margin": settings.contact_margin,
            "bounded": bool(settings.x_bounds or settings.y_bounds),
            "low": low,
            "high": high,
        }
        return struct(types.Model, options.values(settings) | values)

    @functools.cached_property
    def by_body(self) -> Any:
        """For gradients: each body's team."""
        return self.teams(team.name for team in self._plan.owners)

    @functools.cached_property
    def physics_form(self) -> int:
        if any(kind_of(a.shape) >= types.POLYGON for a, _ in self._contacts):
            return forms.EVERYTHING
        settings, teams = self._plan.settings, self._teams.values()
        special = (
            self._plan.pins,
            settings.contact_damping or settings.contact_friction,
            any(min(a.count, b.count) >= CROWD for a, b in self._contacts),
            any(team.drive != types.FORCE or team.varied for team in teams),
        )
        if any(special):
            return forms.SIMPLE_SHAPES
        return forms.PUSHED_DISCS if all(isinstance(a.shape, Disc) for a, _ in self._contacts) else forms.PUSHED_SHAPES

    def _describe(self, team: TeamPlan) -> Any:
        constants = self._plan.constants(team)
        limited = any(value < math.inf for key, value in constants.items() if key.startswith("max_"))
        varied = any((team.name, name) in self._plan.varied for name in constants.keys() - {"noise", "delay"})
        derived = {
            "first": team.bodies.start,
            "last": team.bodies.stop,
            "kind": kind_of(team.shape),
            "crowded": team.count >= CROWD,
            "drive": DRIVES[team.agent.dynamics.drive if team.agent else "force"],
            "limited": bool(varied or limited or constants["linear_friction"] or constants["angular_friction"]),
            "varied": varied,
            "constants": struct(types.Constants, constants),
        }
        return struct(types.Team, options.values(team.settings) | derived)


def kind_of(shape: Shape) -> int:
    if isinstance(shape, Box):
        return types.HOLLOW_BOX if shape.hollow else types.BOX
    return next(kind for each, kind in _KINDS.items() if isinstance(shape, each))


def _precedence(team: TeamPlan) -> tuple[float, ...]:
    """Of two teams, the kernels take the greater kind first; and then the fixed discs, or the larger polygons."""
    size = team.size.max().item() if isinstance(team.shape, Polygon) else 0.0
    return -kind_of(team.shape), isinstance(team.shape, Disc) and team.dynamic, -size


def can_collide(a: TeamPlan, b: TeamPlan) -> bool:
    return a.accepts(b) and b.accepts(a) and (a.dynamic or b.dynamic) and (a is not b or a.count > 1)
