"""Tasks in which slow adversaries chase quick agents among obstacles."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.mpe.sight import MpeSightTask, Slots, of_others
from covey.scenarios.mpe.task import MOST, Discs, distances, positions, velocities
from covey.sim import Blueprint, World, option

HUNTER = Discs(1, 0.075, "red", solid=True, thrust=3.0, top_speed=1.0)
OBSTACLE = Discs(1, 0.2, "grey", solid=True, start=0.9)
STAGE_SPEEDS = (0.5, 0.75, 1.0)  # the share of their thrust and top speed that the agents have
SHADES = {"obstacles": (0.25, 0.25, 0.25), "food": (0.15, 0.15, 0.65), "forests": (0.6, 0.9, 0.6)}
ROLES = {"agent": (1.0, 0.0, 0.0), "adversary": (0.0, 1.0, 0.0), "leadadversary": (0.0, 0.0, 1.0)}


class MpePursuitTask(MpeSightTask):
    """The last group, "agent", is chased by all the others."""

    def hunters(self) -> list[str]:
        return list(self.agents())[:-1]

    def build(self, world: Blueprint) -> None:
        super().build(world)
        world.set_sides(self.hunters(), ["agent"])

    def catches(self, world: World) -> Tensor:
        """``[env, agent]``: how many adversaries touch each of the chased."""
        return torch.cat([self.touching(world, "agent", name) for name in self.hunters()], 2).float().sum(2)

    def straying(self, world: World) -> Tensor:
        """``[env, agent]``: the penalty on each of the chased for leaving the square."""
        far = world["agent"].pos.abs()
        return torch.where(far < 1, 10 * (far - 0.9).clamp_min(0), (2 * far - 2).exp().clamp_max(10)).sum(-1)

    def chased_velocities(self, world: World, slots: Slots) -> dict[str, Tensor]:
        """m/s, ``[env, agent, feature]`` by group. Adversaries have zeros in sorted slots, and are else left out."""
        hunters = torch.zeros_like(positions(world, self.hunters()))
        seen = self.by_group(world, slots.fill(of_others(torch.cat([hunters, world["agent"].vel], 1))))
        if self.sorts(self.num_agent_neighbors):
            return seen
        return {name: each[..., 2 * (hunters.shape[1] - (name != "agent")) :] for name, each in seen.items()}


@dataclass(kw_only=True)
class MpeTag(MpePursuitTask):
    """Slow adversaries chase quick agents among obstacles.

    Observation: velocity, position, the offsets to the obstacles and the others, and the velocities of the other
    chased agents. Each touch gives every adversary 10, and costs the agent 10. Agents also pay for leaving the square.
    """

    num_good: int = option(1, "how many are chased", least=1, most=MOST)
    num_adversaries: int = option(3, "how many chase", least=1, most=MOST)
    num_obstacles: int = option(2, "how many obstacles", least=0, most=MOST)
    terminate_on_success: bool = option(False, "end when all the chased are touched at once")
    curriculum: bool = option(False, "follow curriculum_stage")
    curriculum_stage: int = option(0, "with curriculum, the chased have 50, 75 or 100% of their speed", least=0, most=2)

    def agents(self) -> dict[str, Discs]:
        share = STAGE_SPEEDS[self.curriculum_stage] if self.curriculum else 1.0
        return {
            "adversary": HUNTER._replace(number=self.num_adversaries),
            "agent": Discs(self.num_good, color="blue", solid=True, thrust=4.0 * share, top_speed=1.3 * share),
        }

    def landmarks(self) -> dict[str, Discs]:
        return _present(obstacles=OBSTACLE._replace(number=self.num_obstacles))

    def observe(self, world: World) -> dict[str, Tensor]:
        groups, (others, slots) = self.agents(), self.see_agents(world)
        own = velocities(world, groups), positions(world, groups)
        seen = self.by_group(world, *own, self.see_landmarks(world)[0], others)
        return {name: world.join(seen[name], vel) for name, vel in self.chased_velocities(world, slots).items()}

    def reward(self, world: World) -> dict[str, Tensor]:
        catches = self.catches(world)
        return {"adversary": 10 * catches.sum(1), "agent": -10 * catches - self.straying(world)}

    def terminated(self, world: World) -> Tensor | None:
        return (self.catches(world) > 0).all(1) if self.terminate_on_success else None


@dataclass(kw_only=True)
class MpeWorldComm(MpePursuitTask):
    """Agents seek food and hide in forests from adversaries, whose leader sees all and can speak.

    Observation: velocity, position, and the offsets to the landmarks and the others. Adversaries then have the agents'
    velocities, 1 or -1 for being in each forest, and the leader's word; agents have the forests, then the velocities.
    A touch gives every adversary 5 and costs the agent 5, and food gives it 2.
    """

    num_good: int = option(2, "how many are chased", least=1, most=MOST)
    num_adversaries: int = option(4, "how many chase, with the leader", least=1, most=MOST)
    num_obstacles: int = option(1, "how many obstacles", least=0, most=MOST)
    num_food: int = option(2, "how many pieces of food", least=1, most=MOST)
    num_forests: int = option(2, "how many forests", least=0, most=MOST)

    def agents(self) -> dict[str, Discs]:
        return _present(
            leadadversary=HUNTER._replace(color="purple", words=4),
            adversary=HUNTER._replace(number=self.num_adversaries - 1),
            agent=Discs(self.num_good, 0.045, "blue", solid=True, thrust=4.0, top_speed=1.3),
        )

    def landmarks(self) -> dict[str, Discs]:
        return _present(
            obstacles=OBSTACLE._replace(number=self.num_obstacles),
            food=Discs(self.num_food, 0.03, "orange", start=0.9),
            forests=Discs(self.num_forests, 0.3, "green", start=0.9),
        )

    def cover(self, world: World) -> tuple[Tensor, Tensor | None]:
        """Bool ``[env, agent, forest]``: who is in which; and ``[env, agent, other]``: whom each can see."""
        if not self.num_forests:
            return positions(world, self.agents())[..., :0] > 0, None
        inside = torch.cat([self.touching(world, name, "forests") for name in self.agents()], 1)
        places = torch.cat([inside, ~inside.any(2, keepdim=True)], 2)  # The open ground is one more place.
        leads = torch.arange(places.shape[1], device=world.device)[:, None] == 0
        return inside, (places[:, :, None] & of_others(places)).any(3) | leads

    def observe(self, world: World) -> dict[str, Tensor]:
        groups, (inside, visible) = self.agents(), self.cover(world)
        (landmarks, their_slots), (others, slots) = self.see_landmarks(world), self.see_agents(world, visible)
        parts = [velocities(world, groups), positions(world, groups), landmarks]
        if self.sorts(self.num_landmark_neighbors):  # A slot no longer tells what is in it.
            parts.append(their_slots.fill(_labels(world, self.landmarks(), SHADES)[:, None]))
        parts.append(others)
        if self.sorts(self.num_agent_neighbors):
            parts.append(slots.fill(of_others(_labels(world, groups, ROLES))))
        seen, forests = self.by_group(world, *parts), self.by_group(world, 2 * inside.float() - 1)
        vel, heard = self.chased_velocities(world, slots), world.memory["leadadversary_said"]
        hunters = {name: world.join(seen[name], vel[name], forests[name], heard) for name in self.hunters()}
        return hunters | {"agent": world.join(seen["agent"], forests["agent"], vel["agent"])}

    def reward(self, world: World) -> dict[str, Tensor]:
        catches = self.catches(world)
        caught = 5 * catches.sum(1, keepdim=True)
        hunters = {name: caught - 0.1 * distances(world, name, "agent").amin(2) for name in self.hunters()}
        meals = self.touching(world, "agent", "food").float().sum(2)
        hunger = distances(world, "agent", "food").amin(2)
        return hunters | {"agent": 2 * meals - 0.05 * hunger - 5 * catches - 2 * self.straying(world)}


def _present(**teams: Discs) -> dict[str, Discs]:
    return {name: kind for name, kind in teams.items() if kind.number}


def _labels(world: World, teams: dict[str, Discs], labels: dict[str, tuple[float, float, float]]) -> Tensor:
    """``[env, disc, 3]``: each disc has its team's."""
    rows = [labels[name] for name, kind in teams.items() for _ in range(kind.number)]
    return torch.tensor(rows, device=world.device).expand(world.num_envs, -1, -1)
