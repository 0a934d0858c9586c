import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.scenarios.barrier import RADIUS, Barrier, place
from covey.scenarios.parts import NEAR_MISS, Cruise, Shaped, direction, either_side, jittered, line_angle
from covey.sim import Blueprint, Disc, Line, World, option

BARRIER = Barrier(0.1476)
TOLERANCE = 0.01  # m, and rad


@dataclass(kw_only=True)
class Tandem(Shaped):
    """Two robots, joined by a rod, take it through a wall and lay it on a goal. That ends the episode, as a success."""

    joint_length: float = option(0.5, "m", above=0, most=0.6)
    random_start_angle: bool = option(True, "the rod starts at any angle")
    random_goal_angle: bool = option(True, "the goal lies at any angle")
    asym_package: bool = option(True, "the rod carries a weight")
    mass_ratio: float = option(5.0, "kg: the weight, or without one, the second robot", above=0)
    mass_position: float = option(0.75, "the weight's share of the way from the middle to robot 1", least=-1, most=1)
    observe_joint_angle: bool = option(False, "observe the rod's direction")
    joint_angle_obs_noise: float = option(0.0, "rad: the deviation of noise on it; needs observe_joint_angle", least=0)
    obs_noise: float = option(0.0, "each observed value is off by up to this, in its own unit", least=0)
    pos_shaping_factor: float = option(1.0, "reward per metre of progress")
    rot_shaping_factor: float = option(1.0, "reward per rad of turning the right way")
    collision_reward: float = option(0.0, "reward per step for each block or wall touched")
    energy_reward_coeff: float = option(0.0, "reward lost per step for one robot's greatest action")

    def __post_init__(self) -> None:
        if self.joint_angle_obs_noise and not self.observe_joint_angle:
            raise ValueError("joint_angle_obs_noise needs observe_joint_angle=True")

    def add_parts(
        self, world: Blueprint, gaps: int, second: Disc, *, steered: bool, solid_rod: bool, **team: Any
    ) -> None:
        if self.asym_package:
            world.configure(substeps=10, contact_stiffness=2500, drag=0.15)
        model = Cruise(gain=2, integral_time=10, derivative_time=1e-5) if steered else None
        masses = 1, 1 if self.asym_package else self.mass_ratio
        world.add_agents("agents", 2, [Disc(RADIUS), second], mass=masses, dynamics=model, **team)
        world.add_rods("rod", ("agents", 0), ("agents", 1), self.joint_length, collide=solid_rod and "blocks")
        if self.asym_package:
            weight = {"movable": True, "mass": self.mass_ratio, "collide": ("blocks", "walls"), "color": "black"}
            world.add_bodies("weight", 1, Disc(2 * RADIUS / 3), **weight)
            world.add_pins("weight", "rod", at_b=(self.mass_position, 0))
        world.add_bodies("goal", 1, Line(self.joint_length), collide=False)
        edge = 1 + RADIUS
        world.add_walls("walls", [(edge, edge), (-edge, edge), (-edge, -edge), (edge, -edge), (edge, edge)])
        BARRIER.build(world, gaps)

    def place_parts(self, world: World, start: Tensor, goal: Tensor, radius: float, *, shuffle: bool) -> None:
        """`start` and `goal` are angles, ``[env, 1]``."""
        reach, goal_reach = (self.joint_length / 2 * direction(angle) for angle in (start, goal))
        centre, ends = place(world, reach, radius, beyond=False), either_side(world, shuffle=shuffle) * reach
        world["agents"].pos = centre + ends
        if self.asym_package:
            world["weight"].pos = centre + self.mass_position * ends[:, 1:]
        world["goal"].pos, world["goal"].angle = place(world, goal_reach, radius, beyond=True), goal

    def observe_with(self, world: World, *from_gaps: Tensor) -> Tensor:
        me, rod = world["agents"], []
        if self.observe_joint_angle:
            rod = [direction(world.normal(2, mean=world["rod"].angle, std=self.joint_angle_obs_noise))]
        parts = me.pos, me.vel, -world.offset("agents", "goal"), *from_gaps, direction(world["goal"].angle), *rod
        return jittered(world, world.join(*parts), self.obs_noise)

    def penalties(self, world: World, greatest_force: float, *also: tuple[str, str]) -> dict[str, tuple[float, Tensor]]:
        """`greatest_force` is N along each axis. `also` are more pairs of teams that should not touch."""
        terms = {}
        if self.collision_reward:
            pairs = [(a, b) for a in ("agents", "weight") if a in world.teams for b in ("blocks", "walls")]
            touched = torch.cat([world.touching(a, b, margin=NEAR_MISS) for a, b in (*pairs, *also)], -1)
            terms["collision"] = self.collision_reward, touched.sum(-1)
        if self.energy_reward_coeff:
            effort = world["agents"].force.norm(dim=-1).sum(-1)
            terms["energy"] = -self.energy_reward_coeff / math.sqrt(2) / greatest_force, effort
        return terms

    def terminated(self, world: World) -> Tensor:
        aligned = line_angle(world["rod"].angle, world["goal"].angle)[:, 0] <= TOLERANCE
        return aligned & world.all_within("rod", "goal", TOLERANCE)

    success = terminated
