import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.scenarios.barrier import RADIUS, Barrier, place
from covey.scenarios.parts import Shaped, direction, either_side
from covey.sim import Blueprint, Controls, Disc, World, option

BARRIER = Barrier(0.103)
REACH = 0.25  # m from the ball to each robot, at the start
COLLISION_REWARD = -0.06
TOLERANCE = 0.01  # m


@dataclass(kw_only=True)
class BallPassage(Shaped):
    """Two robots knock a ball through a gap in a wall, to a goal.

    Observation: position, velocity, and position minus the goal's, the ball's and each gap's.
    The episode ends in success when the ball is on the goal, and in failure when it reaches the edge of the world.
    """

    n_passages: int = option(1, "how many gaps", least=1, most=BARRIER.slots - 1)
    fixed_passage: bool = option(False, "the gaps are in the middle")
    random_start_angle: bool = option(
        True, "the robots start either side of the ball at any angle, not above and below"
    )

    def build(self, world: Blueprint) -> None:
        world.add_agents("agents", 2, Disc(RADIUS), controls=Controls(scale=0.7), mass=2)
        world.add_bodies("goal", 1, Disc(RADIUS), collide=False)
        world.add_bodies("ball", 1, Disc(RADIUS), movable=True, drag=0, linear_friction=0.02, color="black")
        BARRIER.build(world, self.n_passages)
        world.remember("costs", 2)

    def reset(self, world: World) -> None:
        angle = world.uniform(1, low=-math.pi / 2, high=math.pi / 2 if self.random_start_angle else -math.pi / 2)
        reach = REACH * direction(angle)
        world["ball"].pos = 0.999 * place(world, reach, RADIUS, beyond=False)  # Never quite at the edge.
        world["agents"].pos = world["ball"].pos + either_side(world, shuffle=False) * reach
        world["goal"].pos = place(world, 0 * reach, RADIUS, beyond=True)
        if self.fixed_passage:
            first = math.ceil((BARRIER.slots - self.n_passages) / 2)
            BARRIER.lay(world, first + torch.arange(self.n_passages, device=world.device)[None])
        else:
            BARRIER.lay_at_random(world)

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        return world.join(
            me.pos, me.vel, *(-world.offset("agents", t, all_pairs=True) for t in ("goal", "ball", "gaps"))
        )

    def costs(self, world: World) -> Tensor:
        return torch.cat([world.nearest("ball", "gaps"), world.distance("ball", "goal")], -1)

    def reward(self, world: World) -> dict[str, Any]:
        to_gap, to_goal = self.gains(world).unbind(-1)
        touched = world.touching("agents", "blocks").sum(-1) + world.touching("ball", "blocks")[:, 0]
        return {
            "progress": to_goal.where(world["ball"].pos[:, 0, 1] > 0, to_gap),
            "collision": (COLLISION_REWARD, touched),
        }

    def terminated(self, world: World) -> Tensor:
        return self.success(world) | (world["ball"].pos[:, 0].abs() >= 1 - RADIUS).any(-1)

    def success(self, world: World) -> Tensor:
        return world.all_within("ball", "goal", TOLERANCE)
