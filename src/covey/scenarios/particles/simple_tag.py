from dataclasses import dataclass

from torch import Tensor

from covey.scenarios.particles.parts import HUNTER, PREY, of_others, offsets
from covey.sim import Blueprint, Disc, Scenario, World, option

CATCH_REWARD = 10.0
SHAPING = 0.1  # per metre


@dataclass(kw_only=True)
class SimpleTag(Scenario):
    """Slow adversaries chase quick robots among obstacles.

    Observation: velocity, position, the offsets to each obstacle, adversary and robot, and the robots' velocities.
    Only the time limit ends an episode.
    """

    num_good_agents: int = option(1, "how many are chased", least=1)
    num_adversaries: int = option(3, "how many chase", least=1)
    num_landmarks: int = option(2, "how many obstacles", least=1)
    bound: float = option(1.0, "m: the world reaches +/- this", above=0.1)
    respawn_at_catch: bool = option(False, "a robot that is caught starts again elsewhere")
    shape_agent_rew: bool = option(False, "reward robots for their distance from each adversary")
    shape_adversary_rew: bool = option(False, "penalise adversaries for their distance from the nearest robot")
    agents_share_rew: bool = option(False, "each robot gets the sum of their rewards")
    adversaries_share_rew: bool = option(True, "each adversary gets the sum of their rewards")
    observe_same_team: bool = option(True, "observe teammates")
    observe_pos: bool = option(True, "observe its own position")
    observe_vel: bool = option(True, "observe its own velocity")

    def build(self, world: Blueprint) -> None:
        area = -self.bound, self.bound
        world.configure(substeps=10, contact_stiffness=500, x_bounds=area, y_bounds=area)
        world.add_agents("adversaries", self.num_adversaries, Disc(0.075), **HUNTER, color="red")
        world.add_agents("agents", self.num_good_agents, Disc(0.05), **PREY, color="blue")
        world.set_sides(["adversaries"], ["agents"])
        world.add_bodies("landmarks", self.num_landmarks, Disc(0.2))
        world.remember("adversaries", self.num_adversaries)  # rewards, noted before anyone respawns
        world.remember("agents", self.num_good_agents)

    def reset(self, world: World) -> None:
        world.scatter("adversaries", "agents", within=(-self.bound, self.bound))
        world.scatter("landmarks", within=(0.1 - self.bound, self.bound - 0.1))

    def after_step(self, world: World) -> None:
        caught = world.touching("agents", "adversaries")
        world.memory["agents"] = -CATCH_REWARD * caught
        world.memory["adversaries"] = CATCH_REWARD * world.touching("adversaries", "agents")
        if self.shape_agent_rew:
            world.memory["agents"] += SHAPING * world.distance("agents", "adversaries", all_pairs=True).sum(-1)
        if self.shape_adversary_rew:
            world.memory["adversaries"] -= SHAPING * world.nearest("adversaries", "agents")
        if self.respawn_at_catch:
            world.scatter("agents", within=(-self.bound, self.bound), where=caught > 0)
            world["agents"].vel = world["agents"].vel * (caught == 0)[..., None]

    def observe(self, world: World) -> dict[str, Tensor]:
        return {team: self.view(world, team) for team in ("adversaries", "agents")}

    def view(self, world: World, team: str) -> Tensor:
        own = [world[team].vel] * self.observe_vel + [world[team].pos] * self.observe_pos
        seen = [other for other in ("adversaries", "agents") if other != team or self.observe_same_team]
        speeds = [of_others(world, team, "agents", world["agents"].vel)] if "agents" in seen else []
        return world.join(*own, *offsets(world, team, "landmarks", *seen), *speeds)

    def reward(self, world: World) -> dict[str, Tensor]:
        shared = {"adversaries": self.adversaries_share_rew, "agents": self.agents_share_rew}
        return {team: world.memory[team].sum(-1) if shared[team] else world.memory[team] for team in shared}
