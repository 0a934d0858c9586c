import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.barrier import RADIUS
from covey.scenarios.parts import line_angle
from covey.scenarios.tandem import BARRIER, Tandem
from covey.sim import Blueprint, Disc, World, option

LARGE = 3 * RADIUS  # m


@dataclass(kw_only=True)
class JointPassageSize(Tandem):
    """A small robot and a large one, joined by a rod, must each find the gap of their size.

    Observation: position, velocity, position minus the goal's, the wide gap's and the narrow gap's, the goal's
    direction, and if asked for, the rod's. The episode ends, as a success, when the rod lies on the goal.
    """

    joint_length: float = option(0.52, "m", above=0, most=0.6)
    random_start_angle: bool = option(False, "the rod starts at any angle, not upright")
    random_goal_angle: bool = option(False, "the goal lies at any angle")
    asym_package: bool = option(False, "the rod carries a weight")
    mass_ratio: float = option(1.0, "kg: the weight, or without one, the large robot", above=0)
    rot_shaping_factor: float = option(1.0, "reward per unit of the rod's cosine; with middle_angle_180, per rad")
    n_passages: int = option(3, "how many slots are open: with 4, both gaps are wide", least=3, most=4)
    fixed_passage: bool = option(False, "the gaps are always in one place")
    middle_angle_180: bool = option(False, "turning pays whichever way round the robots are")
    use_vel_controller: bool = option(False, "actions are velocities, not forces")

    def build(self, world: Blueprint) -> None:
        world.configure(substeps=5, contact_stiffness=1500, joint_stiffness=700 if self.asym_package else 400)
        steered = self.use_vel_controller
        self.add_parts(world, self.n_passages, Disc(LARGE), steered=steered, solid_rod=False, max_axis_force=10)
        world.remember("costs", 3)

    def reset(self, world: World) -> None:
        start, goal = world.uniform(2, 1, low=-math.pi, high=math.pi).unbind(1)
        start = start if self.random_start_angle else torch.full_like(start, math.pi / 2).copysign(start)
        self.place_parts(world, start, goal / 2 if self.random_goal_angle else 0 * goal + math.pi, LARGE, shuffle=False)
        wide, on_the_right = world.integers(1, below=BARRIER.slots - 1), world.uniform(1) < 0.5
        if self.fixed_passage:
            wide, on_the_right = torch.full_like(wide, 5), torch.ones_like(on_the_right)
        on_the_right = (on_the_right | (wide < self.n_passages)) & (wide < BARRIER.slots - 1 - self.n_passages)
        steps = torch.tensor([[0, 1, -3, -4], [0, 1, 4, 5]], device=world.device)[:, : self.n_passages]
        BARRIER.lay(world, wide + steps[on_the_right[:, 0].long()])

    def openings(self, world: World) -> tuple[Tensor, Tensor]:
        """``[env, 1, 2]`` m: the wide gap, and the narrow one."""
        gaps = world["gaps"].pos
        return gaps[:, :2].mean(1, keepdim=True), gaps[:, 2:3]

    def observe(self, world: World) -> Tensor:
        return self.observe_with(world, *(world["agents"].pos - gap for gap in self.openings(world)))

    def costs(self, world: World) -> Tensor:
        rod, (wide, narrow) = world["rod"], self.openings(world)
        askew = line_angle(rod.angle, 0) if self.middle_angle_180 else (narrow - wide)[..., 0].sign() * rod.angle.cos()
        return torch.cat([(rod.pos - (wide + narrow) / 2).norm(dim=-1), world.distance("rod", "goal"), askew], -1)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        to_gaps, to_goal, turning = self.gains(world).unbind(-1)
        return {
            "progress": (self.pos_shaping_factor, to_goal.where(world["rod"].pos[:, 0, 1] > 0, to_gaps)),
            "turning": (self.rot_shaping_factor, turning),
        } | self.penalties(world, 1.0)
