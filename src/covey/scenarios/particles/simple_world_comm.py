from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.scenarios.particles.parts import HUNTER, PREY, of_others, offsets
from covey.sim import Blueprint, Disc, Radio, Scenario, World, option

TEAMS = ("leader", "adversaries", "agents")


@dataclass(kw_only=True)
class SimpleWorldComm(Scenario):
    """Adversaries chase robots that forage among forests. The adversaries' leader sees everyone, and can speak.

    Observation: velocity, position, the offsets to each obstacle, food and forest; the offset to each other, and then
    each other's velocity if it is a robot, once for every forest and zero if unseen; -1 or 1 for being in each forest;
    and for the hunters, the leader's message. Only the time limit ends an episode.
    """

    num_good_agents: int = option(2, "how many are chased", least=1)
    num_adversaries: int = option(4, "how many chase, the leader included", least=2)
    num_landmarks: int = option(1, "how many obstacles", least=1)
    num_food: int = option(2, "how many pieces", least=1)
    num_forests: int = option(2, "how many forests", least=1)
    sight: bool = option(False, "all can see within their forest, or in the open. In VMAS only the leader sees")

    def build(self, world: Blueprint) -> None:
        world.configure(x_bounds=(-1, 1), y_bounds=(-1, 1), solid=False)  # As in VMAS, a quick robot sinks in deep.
        world.add_agents("leader", 1, Disc(0.075), radio=Radio(4), **HUNTER, color="purple")
        world.add_agents("adversaries", self.num_adversaries - 1, Disc(0.075), **HUNTER, color="red")
        world.add_agents("agents", self.num_good_agents, Disc(0.045), **PREY, color="blue")
        world.set_sides(["leader", "adversaries"], ["agents"])
        world.add_bodies("landmarks", self.num_landmarks, Disc(0.2))
        world.add_bodies("food", self.num_food, Disc(0.03), collide=False, color="orange")
        world.add_bodies("forests", self.num_forests, Disc(0.3), collide=False)

    def reset(self, world: World) -> None:
        world.scatter(*TEAMS, within=(-1, 1))
        world.scatter("landmarks", "food", "forests", within=(-0.9, 0.9))

    def observe(self, world: World) -> dict[str, Tensor]:
        inside = {team: (world.clearance(team, "forests", all_pairs=True) < 0) & self.sight for team in TEAMS}
        return {team: self.view(world, team, inside) for team in TEAMS}

    def view(self, world: World, me: str, inside: dict[str, Tensor]) -> Tensor:
        """`inside` is bool ``[env, agent, forest]`` for each team."""
        relative = torch.cat(offsets(world, me, *TEAMS), 2)  # [env, agent, other, 2]
        speeds = torch.cat([of_others(world, me, team, world[team].vel * (team == "agents")) for team in TEAMS], 2)
        mine = inside[me][:, :, None]
        theirs = torch.cat([of_others(world, me, team, inside[team]) for team in TEAMS], 2)
        in_the_open = ~(mine | theirs).any(-1, keepdim=True) & self.sight
        seen = ((mine & theirs) | in_the_open | (me == "leader"))[..., None]  # [env, agent, other, forest, 1]
        heard = [] if me == "agents" else [world["leader"].memory["message"]]
        things = offsets(world, me, "landmarks", "food", "forests")
        others = relative[:, :, :, None] * seen, speeds[:, :, :, None] * seen
        return world.join(world[me].vel, world[me].pos, *things, *others, 2.0 * inside[me] - 1, *heard)

    def reward(self, world: World) -> dict[str, Any]:
        caught = world.touching("agents", "leader") + world.touching("agents", "adversaries")
        hunting = {"catches": (5, caught.sum(-1))}
        foraging = {"food": (2, world.touching("agents", "food")), "distance": (-0.05, world.nearest("agents", "food"))}
        return {"leader": hunting, "adversaries": hunting, "agents": foraging | {"caught": (-5, caught)}}
