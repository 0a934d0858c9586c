"""The interface of a dynamics model, and the models that remember nothing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from covey.sim.bodies import Bodies
from covey.sim.plan import Drive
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


@dataclass(frozen=True, kw_only=True)
class Holonomic(Dynamics, Checked):
    """Inputs: force along x and y (N), and with `rotation`, torque (N m)."""

    inputs = (("force.x", "N"), ("force.y", "N"), ("torque", "N m"))

    rotation: bool = option(False, "a third input turns it")

    @property
    def ranges(self) -> tuple[float, ...]:
        return (1.0,) * (2 + self.rotation)


@dataclass(frozen=True, kw_only=True)
class Kinematic(Dynamics, Checked):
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


@dataclass(frozen=True)
class DiffDrive(Dynamics):
    """A differential drive. Inputs: speed along the heading (m/s), and turn rate (rad/s, anticlockwise)."""

    drive = "wheels"
    inputs = (("speed", "m/s"), ("turn rate", "rad/s"))


@dataclass(frozen=True, kw_only=True)
class Bicycle(Dynamics, Checked):
    """The kinematic bicycle. Inputs: the centre's speed (m/s), and steering angle (rad)."""

    drive = "steering"
    inputs = (("speed", "m/s"), ("steering", "rad"))

    front: float = option(0.1, "m from the centre to the front axle", above=0)
    rear: float = option(0.1, "m from the centre to the rear axle", least=0)
    max_steering: float = option(math.pi / 6, "rad", above=0, most=1.55)

    @property
    def ranges(self) -> tuple[float, ...]:
        return 1.0, self.max_steering

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        speed, steering = inputs.unbind(-1)
        bend = steering.clamp(-self.max_steering, self.max_steering).tan() / (self.front + self.rear)  # rad/m
        slip = (bend * self.rear).atan()
        return torch.stack([speed, slip, bend * slip.cos()], -1)
