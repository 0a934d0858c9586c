"""Feedback controllers: models whose input is a target, and whose command is the force that pursues it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from covey.sim.bodies import Bodies
from covey.sim.dynamics.models import Dynamics
from covey.util.options import Checked, option


@dataclass(frozen=True, kw_only=True)
class VelocityController(Dynamics, Checked):
    """Inputs: the velocity wanted along x and y (m/s). A PID controller in standard form finds the force.

    If the team has a `max_force` or `max_axis_force`, the integral is capped so that it cannot wind up.
    """

    inputs = (("vel.x", "m/s"), ("vel.y", "m/s"))
    memory: ClassVar[Mapping[str, tuple[int, ...]]] = {"integral": (2,), "error": (2,)}  # m, and m/s

    gain: float = option(5.0, "m/s^2 per m/s of error", above=0)
    integral_time: float = option(0.25, "s; 0 for no integral term", least=0)
    derivative_time: float = option(0.0, "s", least=0)

    def _overshoots(self, dt: float, drag: float) -> bool:
        """Jury's test: whether the loop, with no limit on its force, swings wider at every step."""
        integral = dt / self.integral_time if self.integral_time else 0.0
        return self.gain * (dt * (2 + integral) + 4 * self.derivative_time) >= 2 * (2 - drag)

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        error = inputs - me.vel
        total = error + (self.derivative_time / dt) * (error - me.memory["error"])
        if self.integral_time:
            limits = me._plan.settings.max_force, me._plan.settings.max_axis_force
            force = min((limit for limit in limits if limit is not None), default=math.inf)
            cap = 0.5 * force * self.integral_time / (dt * self.gain)
            me.memory["integral"] = integral = (me.memory["integral"] + dt * error).clamp(-cap, cap)
            total = total + integral / self.integral_time
        me.memory["error"] = error
        return (self.gain * me.mass)[..., None] * total


@dataclass(frozen=True, kw_only=True)
class PositionController(VelocityController):
    """Inputs: the position wanted (m). It asks a `VelocityController` for a velocity towards it."""

    inputs = (("pos.x", "m"), ("pos.y", "m"))

    approach_rate: float = option(2.0, "m/s asked for per metre still to go", above=0)
    cruise_speed: float = option(0.5, "m/s: the most that is asked for", above=0)

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        wanted = self.approach_rate * (inputs - me.pos)
        excess = (wanted.norm(dim=-1, keepdim=True) / self.cruise_speed).clamp_min(1.0)
        return super().command(me, wanted / excess, dt)
