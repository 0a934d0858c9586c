from dataclasses import dataclass

from torch import Tensor

from covey.scenarios.parts import steer
from covey.sim import Blueprint, Disc, Scenario, World, option


@dataclass(kw_only=True)
class SimpleSpread(Scenario):
    """Robots spread out to cover as many landmarks, without bumping into each other.

    Observation: position, velocity, then the offset to each landmark and to each other robot.
    All start within +/- 1 m. Only the time limit ends an episode.
    """

    n_agents: int = option(3, "how many robots, and how many landmarks", least=1)
    obs_agents: bool = option(True, "observe the other robots")

    def build(self, world: Blueprint) -> None:
        world.configure(solid=False)  # As in VMAS, robots may start on one spot.
        world.add_agents("agents", self.n_agents, Disc(0.15))
        world.add_bodies("landmarks", self.n_agents, Disc(0.05), collide=False, color="black")

    def reset(self, world: World) -> None:
        world.scatter("agents", "landmarks", within=(-1, 1))

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        seen = ("landmarks", "agents") if self.obs_agents else ("landmarks",)
        return world.join(me.pos, me.vel, *(world.offset("agents", team, all_pairs=True) for team in seen))

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        return {
            "distance": (-self.n_agents, world.nearest("landmarks", "agents").sum(-1)),
            "collision": (-1, world.touching("agents").sum(-1)),  # Both robots of a pair count it.
        }

    def heuristic(self, world: World) -> Tensor:
        """Robot i takes landmark i."""
        return steer(world["agents"], world.offset("agents", "landmarks"))
