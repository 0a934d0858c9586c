import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import steer
from covey.sim import Blueprint, Box, Controls, Disc, Scenario, World, option

AGENT_RADIUS = 0.03  # m
GOAL_RADIUS = 0.15  # m
PROGRESS_REWARD = 100.0  # per metre


@dataclass(kw_only=True)
class Transport(Scenario):
    """Robots push heavy packages to a goal.

    Observation: position and velocity; then for each package, its position minus the goal's and minus the robot's, its
    velocity, and whether it touches the goal. The episode ends, as a success, when all of them do.
    """

    n_agents: int = option(4, "how many robots", least=1)
    n_packages: int = option(1, "how many packages", least=1)
    package_width: float = option(0.15, "m", above=0)
    package_length: float = option(0.15, "m", above=0)
    package_mass: float = option(50.0, "kg", above=0)

    def build(self, world: Blueprint) -> None:
        edge = 1 + 2 * AGENT_RADIUS + max(self.package_length, self.package_width)
        world.configure(x_bounds=(-edge, edge), y_bounds=(-edge, edge))
        world.add_agents("agents", self.n_agents, Disc(AGENT_RADIUS), controls=Controls(scale=0.6))
        world.add_bodies("goal", 1, Disc(GOAL_RADIUS), collide=False)
        crate = Box(self.package_length, self.package_width)
        world.add_bodies("packages", self.n_packages, crate, movable=True, mass=self.package_mass)

    def reset(self, world: World) -> None:
        world.scatter("agents", within=(-1, 1), gap=2 * AGENT_RADIUS)
        gap = math.hypot(self.package_length, self.package_width) / 2 + GOAL_RADIUS + 0.01
        world.scatter("goal", "packages", within=(-1, 1), gap=gap, avoid="agents")

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        seen = [
            -world.offset("packages", "goal")[:, None],
            world.offset("agents", "packages", all_pairs=True),
            world["packages"].vel[:, None],
            world.touching("packages", "goal")[:, None],
        ]
        return world.join(me.pos, me.vel, *(part[:, :, k] for k in range(self.n_packages) for part in seen))

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        on_the_way = 1 - world.touching("packages", "goal")
        return {"progress": (PROGRESS_REWARD, (on_the_way * world.progress("packages", "goal")).sum(-1))}

    def terminated(self, world: World) -> Tensor:
        return (world.touching("packages", "goal") > 0).all(-1)

    success = terminated

    def heuristic(self, world: World) -> Tensor:
        """Go round to the back of the first package, and push."""
        course = torch.nn.functional.normalize(world.offset("packages", "goal")[:, :1], dim=-1)
        from_package = world["agents"].pos - world["packages"].pos[:, :1]
        ahead = (from_package * course).sum(-1, keepdim=True)  # m
        beside = torch.nn.functional.normalize(from_package - ahead * course, dim=-1)
        size = max(self.package_length, self.package_width)
        way_round = 0.9 * size * (beside - course) - from_package
        return steer(world["agents"], torch.where(ahead < -0.45 * size, size * course - from_package, 3 * way_round))
