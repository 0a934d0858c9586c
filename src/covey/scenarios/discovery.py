from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import NEAR_MISS, steer
from covey.sim import Blueprint, Canvas, Disc, Lidar, Scenario, World, option

RADIUS = 0.05  # m, of robots and targets


@dataclass(kw_only=True)
class Discovery(Scenario):
    """Robots search for targets with a lidar, and must gather round one to cover it.

    Observation: position, velocity, and a lidar that sees targets; with `use_agent_lidar`, another that sees robots.
    A covered target moves elsewhere. If targets do not respawn, covering them all ends the episode.
    """

    n_agents: int = option(5, "how many robots", least=1)
    n_targets: int = option(7, "how many targets", least=1)
    x_semidim: float = option(1.0, "m: the world reaches +/- this", above=0)
    y_semidim: float = option(1.0, "m: the world reaches +/- this", above=0)
    min_dist_between_entities: float = option(0.2, "m between centres, when they are placed", least=0)
    lidar_range: float = option(0.35, "m", above=0)
    n_lidar_rays_entities: int = option(15, "how many, in the lidar that sees targets", least=1)
    use_agent_lidar: bool = option(False, "carry a second lidar, which sees robots")
    n_lidar_rays_agents: int = option(12, "how many, in that lidar", least=1)
    covering_range: float = option(0.25, "m from a target's centre", above=0)
    agents_per_target: int = option(2, "how many robots it takes to cover one; at most n_agents", least=1)
    targets_respawn: bool = option(True, "a covered target moves elsewhere, rather than vanishing")
    shared_reward: bool = option(False, "each robot gets half of the team's covering rewards")
    covering_rew_coeff: float = option(1.0, "reward for each robot that covers a target")
    agent_collision_penalty: float = option(0.0, "reward per step for each robot touched")
    time_penalty: float = option(0.0, "reward per step")

    def __post_init__(self) -> None:
        if self.agents_per_target > self.n_agents:
            raise ValueError(
                f"agents_per_target must be at most n_agents={self.n_agents}, got {self.agents_per_target}"
            )

    @property
    def area(self) -> tuple[tuple[float, float], tuple[float, float]]:
        return (-self.x_semidim, self.x_semidim), (-self.y_semidim, self.y_semidim)

    def build(self, world: Blueprint) -> None:
        world.configure(substeps=2, contact_stiffness=500, x_bounds=self.area[0], y_bounds=self.area[1])
        sensors = {"targets": Lidar(self.n_lidar_rays_entities, self.lidar_range, sees="targets")}
        if self.use_agent_lidar:
            sensors["agents"] = Lidar(self.n_lidar_rays_agents, self.lidar_range, start=0.05, sees="agents")
        world.add_agents("agents", self.n_agents, Disc(RADIUS), sensors=sensors, color="blue")
        world.add_bodies("targets", self.n_targets, Disc(RADIUS), color="green")
        world.remember("covered", self.n_agents)  # by each robot, in the latest step

    def reset(self, world: World) -> None:
        world.scatter("targets", "agents", within=self.area, gap=self.min_dist_between_entities)

    def after_step(self, world: World) -> None:
        targets = world["targets"]
        covered = world.touching("targets", "agents", margin=self.covering_range - 2 * RADIUS) >= self.agents_per_target
        near = world.distance("targets", "agents", all_pairs=True) < self.covering_range
        world.memory["covered"] = (near & covered[..., None]).sum(1)
        if self.targets_respawn:
            moving = torch.nn.functional.pad(covered, (0, self.n_agents))
            world.scatter("targets", "agents", within=self.area, gap=self.min_dist_between_entities, where=moving)
        else:
            targets.active = targets.active & ~covered

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        return world.join(me.pos, me.vel, me.sense("targets"), *([me.sense("agents")] if self.use_agent_lidar else []))

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        covered = world.memory["covered"]
        return {
            "covering": (self.covering_rew_coeff, covered.sum(-1) / 2 if self.shared_reward else covered),
            "collision": (self.agent_collision_penalty, world.touching("agents", margin=NEAR_MISS)),
            "time": (self.time_penalty, torch.ones(world.num_envs, device=world.device)),
        }

    def terminated(self, world: World) -> Tensor | None:
        return None if self.targets_respawn else ~world["targets"].active.any(-1)

    def draw(self, world: World, canvas: Canvas) -> None:
        targets = world["targets"]
        canvas.disc(targets.pos[targets.active], self.covering_range, "green", opacity=0.1)

    def heuristic(self, world: World) -> Tensor:
        """Each squad goes to the target nearest its first robot. Unlike a policy, it knows where they all are."""
        distances = world.distance("agents", "targets", all_pairs=True) + 1e3 * ~world["targets"].active[:, None]
        leaders = torch.arange(self.n_agents, device=world.device) // self.agents_per_target * self.agents_per_target
        chosen = distances.argmin(-1)[:, leaders]
        return steer(world["agents"], world["targets"].pos.take_along_dim(chosen[..., None], 1) - world["agents"].pos)
