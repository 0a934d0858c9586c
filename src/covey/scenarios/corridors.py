from dataclasses import dataclass
from typing import Any

from torch import Tensor

from covey.scenarios.parts import Cruise
from covey.sim import Blueprint, Box, Disc, Scenario, World, option

RADIUS = 0.16  # m
END = 2.5  # m from the middle to each end
SIDE = 0.2  # m from a corridor's axis to its walls
START, GOAL = END - 0.5, END - RADIUS - 0.05  # m from the middle


@dataclass(kw_only=True)
class Corridors(Scenario):
    """Robots in corridors that are too narrow for two. An action is the velocity that one wants."""

    a_range: float = option(1.0, "m/s^2: the greatest acceleration along each axis", above=0)
    linear_friction: float = option(0.1, "m/s^2", least=0)
    min_input_norm: float = option(0.08, "m/s: asking for less means stop", least=0)
    box_agents: bool = option(False, "robots are boxes, not discs")
    obs_noise: float = option(0.0, "each observed value is off by up to this, in its own unit", least=0)
    pos_shaping_factor: float = option(1.0, "reward per metre of progress")
    final_reward: float = option(0.01, "reward in a step when all are on their goals")

    @property
    def max_force(self) -> float:
        """N, along each axis."""
        return self.a_range + self.linear_friction

    def add_robots(self, world: Blueprint, starts: list[Any], goals: list[Any], **team: Any) -> None:
        substeps, stiffness = (16, 10_000) if self.box_agents else (5, 500)
        world.configure(drag=0, linear_friction=self.linear_friction, substeps=substeps, contact_stiffness=stiffness)
        shape = Box(2 * RADIUS, 0.24) if self.box_agents else Disc(RADIUS)
        world.add_agents(
            "agents", len(starts), shape, pos=starts, rotatable=False, max_axis_force=self.max_force, **team
        )
        world.add_bodies("goals", len(goals), Disc(RADIUS / 2), pos=goals, collide=False, color="each")

    def controller(self, top_speed: float) -> Cruise:
        return Cruise(gain=2, integral_time=6, derivative_time=0.002, top_speed=top_speed, deadband=self.min_input_norm)

    def success(self, world: World) -> Tensor:
        return world.all_within("agents", "goals", RADIUS / 2)

    def drive(self, world: World, targets: Tensor, speed: float) -> Tensor:
        """For a heuristic: velocities of up to `speed` m/s along the corridors, to `targets` ``[env, agent, 2]``.

        A robot whose target is in another arm first goes to the middle.
        """
        pos = world["agents"].pos
        elsewhere = ((targets.abs() < SIDE / 2) & (pos.abs() > SIDE / 2)).any(-1, keepdim=True)
        wanted = 2.5 * (targets * ~elsewhere - pos)  # m/s
        return wanted.mul((speed / wanted.norm(dim=-1, keepdim=True)).clamp_max(1))
