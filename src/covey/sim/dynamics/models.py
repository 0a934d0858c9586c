"""The interface of a dynamics model, and the models that remember nothing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from covey.sim.bodies import Bodies
from covey.sim.plan import Drive
from covey.sim.variation import Varied, WithRanges, drawn
from covey.util.options import Checked, option


class Dynamics:
    """Turns a team's inputs into a command, once per step, in plain torch. The physics does the rest."""

    drive: ClassVar[Drive] = "force"
    """What `command` gives.

    - ``"force"``: N along x and y, and optionally N m.
    - ``"velocity"``: m/s along x and y, and optionally rad/s.
    - ``"wheels"``: m/s along the heading, and rad/s.
    - ``"steering"``: m/s, the rad from the heading to the course, and rad of turn per metre.
    """

    memory: ClassVar[Mapping[str, tuple[int, ...]]] = {}
    """The shape of each thing it remembers. ``me.memory[name]`` is zeros as an episode starts, and while inactive."""

    inputs: ClassVar[tuple[tuple[str, str], ...]] = ()
    """The name and unit of each input, for an exported policy's metadata. They may be left out."""

    @property
    def ranges(self) -> tuple[float, ...]:
        """One entry per input: its default range is +/- this. A subclass may make it a plain attribute."""
        return (1.0, 1.0)

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        """``[env, agent, 2 or 3]``, for `inputs` ``[env, agent, input]`` that hold for `dt` seconds."""
        return inputs

    def _passes_inputs_on(self) -> bool:
        return type(self).command is Dynamics.command


@dataclass(frozen=True, kw_only=True)
class AccelerationLimits(Dynamics, WithRanges):
    """For inputs that are a velocity. A limit may be ``(low, high)``, to draw it for each agent and episode."""

    max_acceleration: Varied | None = option(None, "m/s^2, to speed up and to brake; by default any", above=0)
    max_turn_acceleration: Varied | None = option(None, "rad/s^2; by default any", above=0)

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        if self.max_acceleration is None and self.max_turn_acceleration is None:
            return inputs
        now = speed_of(me)[..., None] if self.drive == "wheels" else me.vel
        parts = [_limited(me, "acceleration", self.max_acceleration, now, inputs[..., : now.shape[-1]], dt)]
        if inputs.shape[-1] > now.shape[-1]:
            spin = me.spin[..., None]
            parts.append(_limited(me, "turn acceleration", self.max_turn_acceleration, spin, inputs[..., -1:], dt))
        return torch.cat(parts, -1)

    def _passes_inputs_on(self) -> bool:
        is_free = self.max_acceleration is None and self.max_turn_acceleration is None
        return is_free and type(self).command is AccelerationLimits.command


def speed_of(me: Bodies) -> Tensor:
    """m/s along the heading, ``[env, agent]``."""
    return me.vel[..., 0] * me.angle.cos() + me.vel[..., 1] * me.angle.sin()


def _limited(me: Bodies, name: str, limit: Varied | None, now: Tensor, wanted: Tensor, dt: float) -> Tensor:
    """``[env, agent, axis]``: as far from `now` towards `wanted` as the `limit` allows in `dt` seconds."""
    if limit is None:
        return wanted
    change = wanted - now
    most: float | Tensor = dt * drawn(me._engine, me.name, name, limit)
    excess = (change.square().sum(-1) / most**2).clamp_min(1).sqrt()
    return now + change / excess[..., None]


@dataclass(frozen=True, kw_only=True)
class Holonomic(Dynamics, Checked):
    """Inputs: force along x and y (N), and with `rotation`, torque (N m)."""

    inputs = (("force.x", "N"), ("force.y", "N"), ("torque", "N m"))

    rotation: bool = option(False, "a third input turns it")

    @property
    def ranges(self) -> tuple[float, ...]:
        return (1.0,) * (2 + self.rotation)


@dataclass(frozen=True, kw_only=True)
class Kinematic(AccelerationLimits):
    """Inputs: velocity along x and y (m/s), and with `rotation`, spin (rad/s)."""

    drive = "velocity"
    inputs = (("vel.x", "m/s"), ("vel.y", "m/s"), ("spin", "rad/s"))

    rotation: bool = option(False, "a third input turns it")

    @property
    def ranges(self) -> tuple[float, ...]:
        return (1.0,) * (2 + self.rotation)


@dataclass(frozen=True)
class Forward(Dynamics):
    """Input: force along the heading (N)."""

    inputs = (("force", "N"),)
    ranges = (1.0,)

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        return inputs * torch.stack([me.angle.cos(), me.angle.sin()], -1)


@dataclass(frozen=True)
class Rotation(Dynamics):
    """Input: torque (N m)."""

    inputs = (("torque", "N m"),)
    ranges = (1.0,)

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        return torch.cat([me.force, inputs], -1)


@dataclass(frozen=True)
class Static(Dynamics):
    """No inputs, for an agent that only speaks or acts through `Scenario.control`."""

    ranges = ()


@dataclass(frozen=True, kw_only=True)
class DiffDrive(AccelerationLimits):
    """A differential drive. Inputs: speed along the heading (m/s), and turn rate (rad/s, anticlockwise)."""

    drive = "wheels"
    inputs = (("speed", "m/s"), ("turn rate", "rad/s"))


@dataclass(frozen=True, kw_only=True)
class Bicycle(Dynamics, WithRanges):
    """The kinematic bicycle. Inputs: the centre's speed (m/s), and steering angle (rad)."""

    drive = "steering"
    inputs = (("speed", "m/s"), ("steering", "rad"))

    front: float = option(0.1, "m from the centre to the front axle", above=0)
    rear: float = option(0.1, "m from the centre to the rear axle", least=0)
    max_steering: float = option(math.pi / 6, "rad", above=0, most=1.55)
    max_acceleration: Varied | None = option(None, "m/s^2, to speed up and to brake; by default any", above=0)

    @property
    def ranges(self) -> tuple[float, ...]:
        return 1.0, self.max_steering

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        speed, steering = inputs.unbind(-1)
        if self.max_acceleration is not None:
            now = me.vel.norm(dim=-1, keepdim=True) * speed_of(me).sign()[..., None]
            speed = _limited(me, "acceleration", self.max_acceleration, now, speed[..., None], dt)[..., 0]
        bend = steering.clamp(-self.max_steering, self.max_steering).tan() / (self.front + self.rear)  # rad/m
        slip = (bend * self.rear).atan()
        return torch.stack([speed, slip, bend * slip.cos()], -1)
