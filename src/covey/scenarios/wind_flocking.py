import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import direction, either_side, line_angle
from covey.sim import Blueprint, Canvas, Controls, Disc, Scenario, World, dynamics, option

WANTED_GAP = 1.0  # m
FINISH = 10.0  # m along y
WARM_UP = {"energy": 10, "wind": 5}  # steps before those terms count


@dataclass(kw_only=True)
class WindFlocking(Scenario):
    """A large robot and a small one fly into the wind. The small one shields the other by going in front.

    Observation: position, velocity, and if asked for, the other's relative position and velocity.
    Each reward is the fall in a cost, times its factor. They start within +/- 0.5 m. Only time ends an episode.
    """

    wind: float = option(2.0, "m/s^2, towards -y")
    cover_angle_tolerance: float = option(1.0, "no unit: the shelter ends where 1 - cos(bearing) reaches this", above=0)
    use_controller: bool = option(True, "actions are velocities, not forces")
    v_range: float = option(0.5, "m/s: the top speed along each axis", above=0)
    f_range: float = option(100.0, "N: the greatest force along each axis", above=0)
    desired_vel: float | None = option(None, "m/s along y; by default v_range")
    observe_pos: bool = option(True, "observe its own position")
    observe_rel_pos: bool = option(False, "observe the other's relative position")
    observe_rel_vel: bool = option(False, "observe the other's relative velocity")
    vel_shaping_factor: float = option(1.0, "per m/s of error in velocity")
    dist_shaping_factor: float = option(1.0, "per metre of error in the gap of 1 m")
    wind_shaping_factor: float = option(1.0, "per m/s^2 of wind felt")
    pos_shaping_factor: float = option(0.0, "per metre left to y = 10")
    rot_shaping_factor: float = option(0.0, "per radian from flying abreast")
    energy_shaping_factor: float = option(0.0, "per newton of force")

    def build(self, world: Blueprint) -> None:
        world.configure(drag=0, linear_friction=0.1)
        controller = dynamics.VelocityController(gain=1.5, integral_time=0.6, derivative_time=0.002)
        world.add_agents(
            "agents",
            2,
            [Disc(0.05), Disc(0.03)],
            dynamics=controller if self.use_controller else None,
            controls=Controls(range=self.v_range if self.use_controller else self.f_range),
            max_axis_speed=self.v_range,
            max_axis_force=self.f_range,
        )
        world.remember("costs", 6)

    def reset(self, world: World) -> None:
        along = direction(world.uniform(1, low=-math.pi / 8, high=math.pi / 8))
        world["agents"].pos = WANTED_GAP / 2 * either_side(world, shuffle=True) * along
        world["agents"].gravity = 0, -self.wind

    def control(self, world: World, actions: Tensor) -> Tensor:
        world.memory["costs"] = self.costs(world)  # The force is still the last step's.
        return actions

    def after_step(self, world: World) -> None:
        exposure = ((1 + self.bearing(world).sin()) / self.cover_angle_tolerance).clamp_max(1)
        world["agents"].gravity[:, 0, 1] = -self.wind * exposure

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        parts = [me.pos, me.vel, me.pos.flip(1) - me.pos, me.vel.flip(1) - me.vel]
        wanted = [self.observe_pos, True, self.observe_rel_pos, self.observe_rel_vel]
        return world.join(*(part for part, shown in zip(parts, wanted, strict=True) if shown))

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        factors = {
            "velocity": self.vel_shaping_factor,
            "gap": self.dist_shaping_factor,
            "wind": self.wind_shaping_factor,
            "progress": self.pos_shaping_factor,
            "abreast": self.rot_shaping_factor,
            "energy": self.energy_shaping_factor,
        }
        gains = (world.memory["costs"] - self.costs(world)).unbind(-1)
        return {
            name: (factor, gain * (world.steps >= WARM_UP.get(name, 0)))
            for (name, factor), gain in zip(factors.items(), gains, strict=True)
        }

    def costs(self, world: World) -> Tensor:
        """``[env, 6]``, in the order of the reward's terms."""
        me = world["agents"]
        wanted = me.vel.new_tensor([0, self.v_range if self.desired_vel is None else self.desired_vel])
        costs = [
            (me.vel - wanted).norm(dim=-1).mean(-1),
            (world.nearest("agents")[:, 0] - WANTED_GAP).abs(),
            me.gravity.clone().norm(dim=-1).mean(-1),  # Autograd keeps it, and `after_step` changes it in place.
            (me.pos[..., 1].amax(-1) - FINISH).abs(),
            line_angle(self.bearing(world), 0),
            me.force.norm(dim=-1).mean(-1),
        ]
        return torch.stack(costs, -1)

    def bearing(self, world: World) -> Tensor:
        """``[env]`` rad: from the small robot to the large one."""
        x, y = (world["agents"].pos[:, 0] - world["agents"].pos[:, 1]).unbind(-1)
        return torch.atan2(y, x)

    def draw(self, world: World, canvas: Canvas) -> None:
        me = world["agents"]
        canvas.line(me.pos[:, 0], me.pos[:, 1], "grey", opacity=0.5)
        canvas.line(me.pos, me.pos - 0.15 * me.gravity, "sky", width=4)
