"""What the cooperative games share."""

from torch import Tensor

from covey.core.infos import TEAM_RETURN
from covey.sim import Blueprint, Scenario, World
from covey.util import nested


class Cooperative(Scenario):
    """It gives ``info["team_return"]``, ``[env]``: the episode's total so far, as papers report it."""

    def build(self, world: Blueprint) -> None:
        world.remember("team_return")

    def team_reward(self, world: World) -> Tensor:
        """``[env]``, for the latest step. By default, the sum of all that `reward` gives, each ``[env, agent]``."""
        first, *rest = (part.sum(1) for part in nested.tensors(self.reward(world)))
        return sum(rest, first)

    def after_step(self, world: World) -> None:
        world.memory["team_return"] += self.team_reward(world)

    def info(self, world: World) -> dict[str, Tensor]:
        return {TEAM_RETURN: world.memory["team_return"]}
