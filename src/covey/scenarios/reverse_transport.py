import math
from dataclasses import dataclass

from torch import Tensor

from covey.sim import Blueprint, Box, Controls, Disc, Scenario, World, option

AGENT_RADIUS = 0.03  # m
GOAL_RADIUS = 0.09  # m
PROGRESS_REWARD = 100.0  # per metre


@dataclass(kw_only=True)
class ReverseTransport(Scenario):
    """Robots inside a heavy hollow package push it to a goal.

    Observation: position, velocity, the package's velocity, and its position minus the robot's and minus the goal's.
    The package and the goal start within +/- 1 m. The episode ends, as a success, when they meet.
    """

    n_agents: int = option(4, "how many robots", least=1)
    package_width: float = option(0.6, "m", above=2 * AGENT_RADIUS, most=1)
    package_length: float = option(0.6, "m", above=2 * AGENT_RADIUS, most=1)
    package_mass: float = option(50.0, "kg", above=0)

    def build(self, world: Blueprint) -> None:
        world.configure(substeps=5, contact_margin=0.006, contact_stiffness=500)
        world.add_agents("agents", self.n_agents, Disc(AGENT_RADIUS), controls=Controls(scale=0.5))
        world.add_bodies("goal", 1, Disc(GOAL_RADIUS), collide=False)
        crate = Box(self.package_length, self.package_width, hollow=True)
        world.add_bodies("package", 1, crate, movable=True, mass=self.package_mass)

    def reset(self, world: World) -> None:
        gap = math.hypot(self.package_length, self.package_width) / 2 + GOAL_RADIUS + 0.01
        world.scatter("package", "goal", within=(-1, 1), gap=gap)
        room = world["package"].size / 2 - AGENT_RADIUS
        world["agents"].pos = world["package"].pos + world.uniform(self.n_agents, 2, low=-room, high=room)

    def observe(self, world: World) -> Tensor:
        me, to_package = world["agents"], world.offset("agents", "package")
        return world.join(me.pos, me.vel, world["package"].vel, to_package, world.offset("goal", "package"))

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        return {"progress": (PROGRESS_REWARD, world.progress("package", "goal")[:, 0] * ~self.terminated(world))}

    def terminated(self, world: World) -> Tensor:
        inside = (world.offset("package", "goal").abs() < world["package"].size / 2).all(-1)
        return (inside | (world.touching("package", "goal") > 0))[:, 0]

    success = terminated
