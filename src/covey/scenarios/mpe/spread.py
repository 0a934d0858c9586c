"""Tasks in which agents go to landmarks that they can see."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.mpe.sight import MpeSightTask
from covey.scenarios.mpe.task import MOST, Discs, MpeTeamTask, distances
from covey.sim import World, option

COVERED = 0.1  # m from an agent to a landmark


@dataclass(kw_only=True)
class MpeSimple(MpeTeamTask):
    """One agent goes to a landmark.

    Observation: velocity, and the offset to the landmark. The reward is minus the square of that distance.
    """

    def agents(self) -> dict[str, Discs]:
        return {"agents": Discs(1, color="blue")}

    def landmarks(self) -> dict[str, Discs]:
        return {"landmarks": Discs(1)}

    def observe(self, world: World) -> dict[str, Tensor]:
        return self.by_group(world, world["agents"].vel, world["landmarks"].pos - world["agents"].pos)

    def reward(self, world: World) -> Tensor:
        return -(world["landmarks"].pos - world["agents"].pos).square().sum(-1)


@dataclass(kw_only=True)
class MpeSpread(MpeSightTask, MpeTeamTask):
    """Agents cover as many landmarks, and avoid each other.

    Observation: velocity, position, the offsets to the landmarks and the other agents, and two zeros for each of those
    agents. All lose each landmark's distance from its nearest agent, and each loses 1 for each agent that it touches.
    """

    N: int = option(3, "how many agents, and how many landmarks", least=1, most=MOST)
    local_ratio: float = option(0.5, "the weight of an agent's collisions; the rest is the team's", least=0, most=1)
    terminate_on_success: bool = option(False, "end when an agent is within 0.1 m of each landmark")
    curriculum: bool = option(False, "follow curriculum_stage")
    curriculum_stage: int = option(0, "with curriculum, collisions cost nothing at stage 0", least=0, most=1)

    def agents(self) -> dict[str, Discs]:
        return {"agents": Discs(self.N, 0.15, "blue", solid=True)}

    def landmarks(self) -> dict[str, Discs]:
        return {"landmarks": Discs(self.N)}

    def observe(self, world: World) -> dict[str, Tensor]:
        me, (landmarks, _), (others, _) = world["agents"], self.see_landmarks(world), self.see_agents(world)
        return self.by_group(world, me.vel, me.pos, landmarks, others, torch.zeros_like(others))

    def reward(self, world: World) -> Tensor:
        gaps = distances(world, "agents", "landmarks").amin(1).sum(1, keepdim=True)
        collisions = self.touching(world, "agents", "agents").float().sum(-1) - 1
        penalised = not self.curriculum or self.curriculum_stage > 0
        return -(1 - self.local_ratio) * gaps - self.local_ratio * float(penalised) * collisions

    def terminated(self, world: World) -> Tensor | None:
        if not self.terminate_on_success:
            return None
        return (distances(world, "agents", "landmarks").amin(1) < COVERED).all(1)
