"""A quadrotor that flies in three dimensions, seen from above."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from covey.sim.bodies import Bodies
from covey.sim.dynamics.models import Dynamics
from covey.util.options import Checked, option

GRAVITY = 9.81  # m/s^2


@dataclass(frozen=True, kw_only=True)
class Drone(Dynamics, Checked):
    """Inputs: thrust beyond its weight (N), and the torques of roll, pitch and yaw (N m). With zeros it hovers.

    The body has its x, y and yaw. ``me.memory`` has the rest: `tilt` (roll and pitch, rad), `rates` (of roll,
    pitch and yaw, rad/s), `velocity` (x, y and z, m/s) and `height` (m).
    """

    drive = "velocity"
    inputs = (("thrust", "N"), ("roll torque", "N m"), ("pitch torque", "N m"), ("yaw torque", "N m"))
    ranges = (2.0, 0.01, 0.01, 0.01)
    memory: ClassVar[Mapping[str, tuple[int, ...]]] = {
        "tilt": (2,),
        "rates": (3,),
        "velocity": (3,),
        "height": (),
        "asked": (2,),  # m/s: the velocity last commanded
    }

    inertia: tuple[float, float, float] = option((0.0081, 0.0081, 0.0142), "kg m^2, about x, y and z", above=0)

    def command(self, me: Bodies, inputs: Tensor, dt: float) -> Tensor:
        kept = me.memory
        disturbed = torch.nn.functional.pad(me.vel - kept["asked"], (0, 1))  # by a contact, or by the scenario
        velocity = kept["velocity"] + disturbed
        start = torch.cat([kept["tilt"], me.angle[..., None], kept["rates"], velocity, 0 * velocity], -1)
        lift = inputs[..., 0] / me.mass + GRAVITY  # m/s^2

        a = self._slope(start, lift, inputs)  # One step of the classic Runge-Kutta method.
        b = self._slope(start + dt / 2 * a, lift, inputs)
        c = self._slope(start + dt / 2 * b, lift, inputs)
        d = self._slope(start + dt * c, lift, inputs)
        mean = (a + 2 * b + 2 * c + d) / 6
        kept["tilt"], _, kept["rates"], kept["velocity"], moved = (start + dt * mean).split([2, 1, 3, 3, 3], -1)
        kept["height"] = kept["height"] + moved[..., 2]
        kept["asked"] = mean[..., 9:11]
        return mean[..., [9, 10, 2]]

    def _slope(self, state: Tensor, lift: Tensor, inputs: Tensor) -> Tensor:
        """The time derivative of `state`: angles, rates, velocity and displacement, 3 of each."""
        angles, rates, velocity, _ = state.split(3, -1)
        sin_roll, sin_pitch, sin_yaw = angles.sin().unbind(-1)
        cos_roll, cos_pitch, cos_yaw = angles.cos().unbind(-1)
        inertia = state.new_tensor(self.inertia)
        coupling = (inertia.roll(-1) - inertia.roll(-2)) * rates.roll(-1, -1) * rates.roll(-2, -1)
        acceleration = [
            lift * (cos_roll * sin_pitch * cos_yaw + sin_roll * sin_yaw),
            lift * (cos_roll * sin_pitch * sin_yaw - sin_roll * cos_yaw),
            lift * cos_roll * cos_pitch - GRAVITY,
        ]
        return torch.cat([rates, (inputs[..., 1:] - coupling) / inertia, torch.stack(acceleration, -1), velocity], -1)
