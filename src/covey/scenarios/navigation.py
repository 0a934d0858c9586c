from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import NEAR_MISS, draw_links, steer
from covey.sim import Blueprint, Canvas, Disc, Lidar, Neighbors, Scenario, World, option

GOAL_RADIUS = 0.05  # m
SPAWN_CLEARANCE = 0.05  # m between two robots as an episode starts


@dataclass(kw_only=True)
class Navigation(Scenario):
    """Each robot drives to its own goal without hitting the others.

    Observation: position, velocity, position minus the goal's, then range minus each lidar reading. With `neighbors`
    it is a dict: `self` has the first three, and `neighbors` is a set that takes the lidar's place.
    By default all start within +/- 1 m. The episode ends, as a success, when every robot covers the centre of its goal.
    With `collisions`, `info` has the share of the robots that have `collided` with another, or with a wall.
    """

    n_agents: int = option(4, "how many robots", least=1)
    min_agents: int | None = option(None, "each episode has from this many robots up to n_agents", least=1)
    agent_radius: float = option(0.1, "m", above=0)
    collisions: bool = option(True, "robots collide, are penalised for it, and carry a lidar")
    world_spawning_x: float = option(1.0, "m: robots and goals start within +/- this", above=0)
    world_spawning_y: float = option(1.0, "m: robots and goals start within +/- this", above=0)
    enforce_bounds: bool = option(False, "robots cannot leave the starting area")
    stop_at_bounds: bool = option(False, "a robot at the edge loses its speed; needs enforce_bounds")
    walls: bool = option(False, "four walls enclose the starting area")
    shield: bool = option(False, "mask moves that could collide; needs collisions and continuous_actions=False")
    agents_with_same_goal: int = option(1, "this many of n_agents share a goal; 2+ need collisions=False", least=1)
    split_goals: bool = option(False, "each half shares a goal; needs agents_with_same_goal = n_agents / 2")
    observe_all_goals: bool = option(False, "observe every robot's goal, not just its own")
    egocentric: bool = option(False, "observe no position, and a goal as at most 1 m away: alike in any arena")
    lidar_range: float = option(0.35, "m", above=0)
    n_lidar_rays: int = option(12, "how many, over a full turn", least=1)
    neighbors: int = option(0, "observe up to this many robots within lidar_range, not the lidar", least=0)
    shared_rew: bool = option(True, "reward each robot for the whole team's progress")
    pos_shaping_factor: float = option(1.0, "reward per metre of progress")
    final_reward: float = option(0.01, "reward in a step when all are within 0.05 m of their goals")
    agent_collision_penalty: float = option(-1.0, "reward per step for each robot touched")
    comms_range: float = option(0.0, "m: pictures link the robots that are this near", least=0)

    def __post_init__(self) -> None:
        sharing = self.agents_with_same_goal
        if sharing > 1 and (self.collisions or sharing > self.n_agents):
            raise ValueError(f"agents_with_same_goal={sharing} needs collisions=False and that many agents")
        if self.split_goals and 2 * sharing != self.n_agents:
            raise ValueError(f"split_goals needs agents_with_same_goal to be half of n_agents, got {sharing}")
        if (self.min_agents or 0) > self.n_agents:
            raise ValueError(f"min_agents must be at most n_agents={self.n_agents}, got {self.min_agents}")
        if self.shield and not self.collisions:
            raise ValueError("shield needs collisions=True: without it there is nothing to avoid")
        if self.stop_at_bounds and not self.enforce_bounds:
            raise ValueError("stop_at_bounds needs enforce_bounds=True: without it there are no bounds")

    @property
    def area(self) -> tuple[tuple[float, float], tuple[float, float]]:
        return (-self.world_spawning_x, self.world_spawning_x), (-self.world_spawning_y, self.world_spawning_y)

    def build(self, world: Blueprint) -> None:
        world.configure(substeps=2, stop_at_bounds=self.stop_at_bounds)
        if self.enforce_bounds:
            world.configure(x_bounds=self.area[0], y_bounds=self.area[1])
        lidar = Lidar(self.n_lidar_rays, self.lidar_range, sees="agents", proximity=True)
        sensors = {"near": Neighbors(self.neighbors, self.lidar_range) if self.neighbors else lidar}
        collide = self.collisions or (self.walls and "walls")
        world.add_agents(
            "agents", self.n_agents, Disc(self.agent_radius), collide=collide, sensors=sensors, color="each"
        )
        world.add_bodies("goals", self.n_agents, Disc(GOAL_RADIUS), collide=False, color="each")
        if self.walls:
            x, y = (high + self.agent_radius + SPAWN_CLEARANCE for _, high in self.area)
            world.add_walls("walls", [(x, y), (-x, y), (-x, -y), (x, -y), (x, y)])
        if self.collisions:
            world.remember("collided", self.n_agents, dtype=torch.bool)  # so far

    def reset(self, world: World) -> None:
        world.scatter("agents", "goals", within=self.area, gap=2 * self.agent_radius + SPAWN_CLEARANCE)
        if (sharing := self.agents_with_same_goal) > 1:
            goals = world["goals"].pos
            if self.split_goals:
                goals[:, sharing:] = goals[:, 1:2].clone()
            goals[:, :sharing] = goals[:, :1].clone()
        if self.min_agents:
            count = world.uniform(1, low=self.min_agents, high=self.n_agents + 1)  # [env, 1]
            present = torch.arange(1, self.n_agents + 1, device=world.device) <= count
            world["agents"].active = world["goals"].active = present

    def after_step(self, world: World) -> None:
        if self.collisions:
            bumps = world.touching("agents", margin=NEAR_MISS)
            bumps = bumps + world.touching("agents", "walls") if self.walls else bumps
            world.memory["collided"] = world.memory["collided"] | (bumps > 0)

    def observe(self, world: World) -> Tensor | dict[str, Tensor]:
        me = world["agents"]
        if self.observe_all_goals:
            from_goals = -world.offset("agents", "goals", all_pairs=True)
        else:
            from_goals = world.offset("goals", "agents")
        own: tuple[Tensor, ...] = me.pos, me.vel, from_goals
        if self.egocentric:
            own = me.vel, from_goals / from_goals.norm(dim=-1, keepdim=True).clamp_min(1.0)
        if self.neighbors:
            return {"self": world.join(*own), "neighbors": me.sense("near")}
        lidar = [me.sense("near")] if self.collisions else []
        return world.join(*own, *lidar)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        progress = world.progress("agents", "goals")
        terms = {
            "progress": (self.pos_shaping_factor, progress.sum(-1) if self.shared_rew else progress),
            "arrival": (self.final_reward, world.all_within("agents", "goals", GOAL_RADIUS)),
        }
        if self.collisions:
            terms["collision"] = (self.agent_collision_penalty, world.touching("agents", margin=NEAR_MISS))
        return terms

    def action_mask(self, world: World) -> Tensor | None:
        return world.safe_moves("agents") if self.shield else None

    def terminated(self, world: World) -> Tensor:
        return world.all_within("agents", "goals", self.agent_radius)

    success = terminated

    def info(self, world: World) -> dict[str, Tensor]:
        if not self.collisions:
            return {}
        return {
            "collided": world.memory["collided"].float().sum(-1) / world["agents"].active.float().sum(-1).clamp_min(1)
        }

    def draw(self, world: World, canvas: Canvas) -> None:
        draw_links(world, canvas, self.comms_range)

    def heuristic(self, world: World) -> Tensor:
        """Straight for the goal, veering to the right of any robot that is close."""
        to_goal, others = world.offset("agents", "goals"), world.offset("agents", "agents", all_pairs=True)
        crowding = (3.5 * self.agent_radius - others.norm(dim=-1, keepdim=True)).clamp_min(0) / self.agent_radius
        away = -(crowding * others).sum(2) * to_goal.norm(dim=-1, keepdim=True).clamp_max(0.3) / 0.3
        veer = torch.stack([-away[..., 1], away[..., 0]], -1)
        return steer(world["agents"], to_goal.clamp(-0.15, 0.15) + away + veer)
