from dataclasses import dataclass

from torch import Tensor

from covey.sim import Blueprint, Disc, Scenario, World


@dataclass(kw_only=True)
class Simple(Scenario):
    """One robot drives to one landmark.

    Observation: velocity, and the offset to the landmark.
    All start within +/- 1 m. Only the time limit ends an episode.
    """

    def build(self, world: Blueprint) -> None:
        world.add_agents("agents", 1, Disc(0.05), collide=False)
        world.add_bodies("landmarks", 1, Disc(0.05), collide=False)

    def reset(self, world: World) -> None:
        world.scatter("agents", "landmarks", within=(-1, 1))

    def observe(self, world: World) -> Tensor:
        return world.join(world["agents"].vel, world.offset("agents", "landmarks"))

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        return {"distance": (-1, world.distance("agents", "landmarks").square())}
