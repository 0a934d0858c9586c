"""Tasks in which one landmark is the goal, and an adversary does not know which."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.mpe.sight import MpeSightTask
from covey.scenarios.mpe.task import MOST, Discs, goal_positions, length, one_hot, positions, velocities
from covey.sim import Blueprint, Canvas, World, option


class MpeGoalTask(MpeSightTask):
    """Its groups are "adversary", which has one agent, and "agent"."""

    def build(self, world: Blueprint) -> None:
        super().build(world)
        world.set_sides(["adversary"], ["agent"])
        world.remember("goal", 1, dtype=torch.long)

    def reset(self, world: World) -> None:
        super().reset(world)
        world.memory["goal"] = world.integers(1, below=len(world["landmarks"]))

    def gap(self, world: World, group: str) -> Tensor:
        """m, ``[env]``: from the goal to the nearest of that group."""
        return length(goal_positions(world) - world[group].pos).amin(1)

    def draw(self, world: World, canvas: Canvas) -> None:
        canvas.disc(goal_positions(world)[0], 0.12, "green", fill=False)


@dataclass(kw_only=True)
class MpeAdversary(MpeGoalTask):
    """Agents reach the goal among the landmarks, without showing an adversary which it is.

    Observation: the offsets to the goal (but not for the adversary), the landmarks and the others. The adversary
    loses its distance from the goal. The agents gain that, and lose the distance of their nearest.
    """

    N: int = option(2, "how many agents besides the adversary, and how many landmarks", least=1, most=MOST)

    def agents(self) -> dict[str, Discs]:
        return {"adversary": Discs(1, 0.15, "red"), "agent": Discs(self.N, 0.15, "blue")}

    def landmarks(self) -> dict[str, Discs]:
        return {"landmarks": Discs(self.N, 0.08)}

    def observe(self, world: World) -> dict[str, Tensor]:
        seen = self.by_group(world, self.see_landmarks(world)[0], self.see_agents(world)[0])
        return seen | {"agent": world.join(goal_positions(world) - world["agent"].pos, seen["agent"])}

    def reward(self, world: World) -> dict[str, Tensor]:
        theirs = self.gap(world, "adversary")
        return {"adversary": -theirs, "agent": theirs - self.gap(world, "agent")}


@dataclass(kw_only=True)
class MpePush(MpeGoalTask):
    """An agent goes to its goal, and an adversary pushes it away.

    Observation: velocity, and the offsets to the landmarks and the other. The agent also has the offset to the goal
    and its colour before the landmarks, and their colours after them. Each loses its distance from the goal, and the
    adversary gains the agent's.
    """

    def agents(self) -> dict[str, Discs]:
        return {"adversary": Discs(1, color="red", solid=True), "agent": Discs(1, color="blue", solid=True)}

    def landmarks(self) -> dict[str, Discs]:
        return {"landmarks": Discs(2)}

    def observe(self, world: World) -> dict[str, Tensor]:
        (landmarks, slots), (others, _) = self.see_landmarks(world), self.see_agents(world)
        colors = 0.1 + 0.8 * one_hot(torch.arange(1, 3, device=world.device), 3)
        goal = goal_positions(world) - positions(world, self.agents())
        hint = 0.25 + 0.5 * one_hot(world.memory["goal"] + 1, 3)
        vel, shown = velocities(world, self.agents()), slots.fill(colors.expand(world.num_envs, 1, 2, 3))
        return {
            "adversary": self.by_group(world, vel, landmarks, others)["adversary"],
            "agent": self.by_group(world, vel, goal, hint, landmarks, shown, others)["agent"],
        }

    def reward(self, world: World) -> dict[str, Tensor]:
        ours = self.gap(world, "agent")
        return {"adversary": ours - self.gap(world, "adversary"), "agent": -ours}
