from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import NEAR_MISS, Shaped, direction, total
from covey.sim import Blueprint, Disc, Lidar, World, option

WANTED_GAP = 0.1  # m between centres
STEPS_PER_RADIAN = 30  # of the leader's turn


@dataclass(kw_only=True)
class Flocking(Shaped):
    """Robots flock round a leader that circles by itself, among obstacles.

    Observation: position, velocity, position minus the leader's, and a lidar that sees obstacles.
    All start within +/- 1 m. Only the time limit ends an episode.
    """

    n_agents: int = option(4, "how many robots", least=1)
    n_obstacles: int = option(5, "how many obstacles", least=1)
    min_dist_between_entities: float = option(0.15, "m between centres, when they are placed", least=0)
    n_lidar_rays: int = option(12, "how many, over a full turn", least=1)
    collision_reward: float = option(-0.1, "reward per step for each robot touched, the leader included")
    dist_shaping_factor: float = option(1.0, "reward per m^2 of fall in the mean squared error of a robot's gaps")

    def build(self, world: Blueprint) -> None:
        world.configure(substeps=5, contact_stiffness=400)
        lidar = Lidar(self.n_lidar_rays, 0.2, sees="obstacles")
        world.add_agents("agents", self.n_agents, Disc(0.05), sensors={"lidar": lidar}, color="blue")
        world.add_agents("leader", 1, Disc(0.05), pos=(0, -1), script=_circle, color="orange")
        world.add_bodies("obstacles", self.n_obstacles, Disc(0.1))
        world.remember("costs", self.n_agents)

    def reset(self, world: World) -> None:
        world.scatter("obstacles", "agents", within=(-1, 1), gap=self.min_dist_between_entities, avoid="leader")

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        return world.join(me.pos, me.vel, -world.offset("agents", "leader"), me.sense("lidar"))

    def costs(self, world: World) -> Tensor:
        gaps = world.distance("agents", "leader") - WANTED_GAP
        others = world.distance("agents", "agents", all_pairs=True) - WANTED_GAP
        return torch.addcmul(total(others * others), gaps, gaps) / self.n_agents

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        touched = world.touching("agents", margin=NEAR_MISS) + world.touching("agents", "leader", margin=NEAR_MISS)
        return {"spacing": (self.dist_shaping_factor, self.gains(world)), "collision": (self.collision_reward, touched)}


def _circle(world: World) -> Tensor:
    return direction(world.steps[:, None] / STEPS_PER_RADIAN)
