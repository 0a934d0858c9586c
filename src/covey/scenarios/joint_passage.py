import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.scenarios.barrier import DEPTH, RADIUS
from covey.scenarios.parts import line_angle
from covey.scenarios.tandem import BARRIER, Tandem
from covey.sim import Blueprint, Controls, Disc, World, option

FORCE = 0.8  # N, along each axis


@dataclass(kw_only=True)
class JointPassage(Tandem):
    """Two robots, joined by an unevenly loaded rod, thread it through a gap and lay it on a goal.

    Observation: position, velocity, position minus the goal's and each gap's, the goal's direction, and if asked
    for, the rod's. The episode ends, as a success, when the rod lies on the goal.
    """

    n_passages: int = option(1, "how many gaps", least=1, most=BARRIER.slots - 1)
    fixed_passage: bool = option(True, "the gaps are in the middle")
    all_passed_rot: bool = option(True, "turning to the goal pays once both robots are through, not the rod's middle")
    use_controller: bool = option(False, "actions are velocities, not forces")

    def build(self, world: Blueprint) -> None:
        world.configure(substeps=7, contact_stiffness=1500, joint_stiffness=900 if self.asym_package else 400)
        team: dict[str, Any] = {"controls": Controls(scale=FORCE), "max_axis_force": FORCE}
        self.add_parts(world, self.n_passages, Disc(RADIUS), steered=self.use_controller, solid_rod=True, **team)
        world.remember("costs", 4)

    def reset(self, world: World) -> None:
        start, goal = world.uniform(2, 1, low=-math.pi / 2, high=math.pi / 2).unbind(1)
        self.place_parts(world, start * self.random_start_angle, goal * self.random_goal_angle, RADIUS, shuffle=True)
        if self.fixed_passage:
            outwards = [(k + 1) // 2 * (1 if k % 2 else -1) for k in range(self.n_passages)]
            BARRIER.lay(world, BARRIER.slots // 2 + torch.tensor([outwards], device=world.device))
        else:
            BARRIER.lay_at_random(world)

    def observe(self, world: World) -> Tensor:
        return self.observe_with(world, -world.offset("agents", "gaps", all_pairs=True))

    def costs(self, world: World) -> Tensor:
        turns = [line_angle(world["rod"].angle, wanted) for wanted in (math.pi / 2, world["goal"].angle)]
        return torch.cat([world.nearest("rod", "gaps"), world.distance("rod", "goal"), *turns], -1)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        to_gap, to_goal, upright, aligned = self.gains(world).unbind(-1)
        beyond = world["rod"].pos[:, 0, 1] > 0
        through = (world["agents"].pos[..., 1] > DEPTH / 2).all(-1) if self.all_passed_rot else beyond
        return {
            "progress": (self.pos_shaping_factor, to_goal.where(beyond, to_gap)),
            "turning": (self.rot_shaping_factor, aligned.where(through, upright)),
        } | self.penalties(world, FORCE, ("rod", "blocks"))
