from dataclasses import dataclass

from torch import Tensor

from covey.scenarios.particles.parts import add_goals, offsets, scatter_and_choose_goals
from covey.sim import Blueprint, Disc, Scenario, World, option


@dataclass(kw_only=True)
class SimpleAdversary(Scenario):
    """Robots want to be near the goal among the landmarks, without showing their adversaries which it is.

    Observation: for `agents`, the offset to the goal; then for all, the offsets to each landmark, adversary and agent.
    All start within +/- 1 m. Only the time limit ends an episode.
    """

    n_agents: int = option(3, "how many robots in all; there is one landmark fewer", least=2)
    n_adversaries: int = option(1, "how many of them are adversaries; fewer than n_agents", least=1)

    def __post_init__(self) -> None:
        if self.n_adversaries >= self.n_agents:
            raise ValueError(f"n_adversaries must be less than n_agents={self.n_agents}, got {self.n_adversaries}")

    def build(self, world: Blueprint) -> None:
        world.add_agents("adversaries", self.n_adversaries, Disc(0.15), collide=False, color="red")
        world.add_agents("agents", self.n_agents - self.n_adversaries, Disc(0.15), collide=False, color="blue")
        world.set_sides(["adversaries"], ["agents"])
        world.add_bodies("landmarks", self.n_agents - 1, Disc(0.08), collide=False, color="black")
        add_goals(world, 1, 0.08, "green")

    def reset(self, world: World) -> None:
        scatter_and_choose_goals(world, "adversaries", "agents")

    def observe(self, world: World) -> dict[str, Tensor]:
        public = "landmarks", "adversaries", "agents"
        return {
            "adversaries": world.join(*offsets(world, "adversaries", *public)),
            "agents": world.join(*offsets(world, "agents", "goals", *public)),
        }

    def reward(self, world: World) -> dict[str, Tensor]:
        theirs = world.distance("adversaries", "goals")
        return {"adversaries": -theirs, "agents": theirs.sum(-1) - world.nearest("goals", "agents")[:, 0]}
