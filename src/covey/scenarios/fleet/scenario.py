import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from covey.scenarios.fleet import buildings, trips
from covey.scenarios.fleet.trips import Region
from covey.scenarios.fleet.window import DynamicWindow
from covey.scenarios.parts import direction
from covey.scenarios.roads import in_frame
from covey.sim import Blueprint, Controls, Disc, Lidar, Odometry, SafetyFilter, Scenario, World, dynamics, maps, option
from covey.sim.variation import Varied, ends_of

PATIENCE, SPARE_TIME = 1.5, 30.0  # The time limit: that of the longest way at top speed, times the first, plus seconds.
CLOSE = 0.06  # m
OBSTACLES = "walls", "agents", "parked"
ROUTE_MARGIN = 0.05  # m that a route keeps from the walls, beyond the filter's margin


@dataclass(kw_only=True)
class Fleet(Scenario):
    """Differential-drive robots follow waypoints to their goals in a building. By default, they are TurtleBot3 Burgers.

    Each episode takes one of `n_floors` generated plans, within +/- 5 m, or else your own `map`. A robot that arrives
    stays there, in the others' way. It is a success if all arrive and none has touched anything; `info` has the shares
    that `arrived` and that have `collided`. The time limit follows the longest way on the plan.
    Action: speed (m/s) and turn rate (rad/s). Observation, with x ahead: the `scan` (m, 0 where unknown), the measured
    `velocity` (m/s, rad/s), and the `waypoint` (m), which lies `lookahead` along the shortest way and ignores robots.
    An option that is typed as a pair may be ``(low, high)``, to draw it for each robot and episode.
    """

    planner: ClassVar[DynamicWindow] = DynamicWindow()

    n_agents: int = option(12, "how many robots", least=1)
    map: str | None = option(None, "the path of a ROS map, a MovingAI map or an image, in place of generated plans")
    cell: float | None = option(None, "m along a cell, unless the map says so itself; needs map", above=0)
    starts: Region | None = option(
        None, "m: ((x_low, x_high), (y_low, y_high)), where robots start; by default anywhere"
    )
    goals: Region | None = option(None, "likewise, for their goals")
    scen: str | None = option(None, "the path of a MovingAI .scen file, with the starts and goals; needs map")
    spacing: float = option(0.6, "m between two starts, and between two goals", above=0)
    clearance: float = option(0.3, "m from a start or a goal to the walls", above=0)
    goal_radius: float = option(0.15, "m: a robot this near has arrived", above=0)
    lookahead: float = option(0.8, "m along the way to the waypoint", above=0)
    floor_size: float = option(5.0, "m along each side of a generated plan", least=2, most=40)
    n_floors: int = option(64, "how many plans to generate", least=1, most=1024)
    floor_seed: int = option(0, "another seed gives other plans, such as to test on", least=0)
    safe: bool = option(True, "commands go through the safety filter")
    margin: float = option(0.03, "m that the filter keeps from everything", above=0)
    dt: float = option(0.2, "seconds between commands", above=0)
    delay: int = option(0, "steps before a command takes effect", least=0, most=20)
    agent_radius: float = option(0.11, "m", above=0)
    max_speed: float = option(0.22, "m/s", above=0)
    reverse_speed: float = option(0.0, "m/s: the most when backing up", least=0)
    max_turn_rate: float = option(2.84, "rad/s", above=0)
    max_acceleration: Varied = option(2.5, "m/s^2", above=0)
    max_turn_acceleration: Varied = option(3.2, "rad/s^2", above=0)
    n_lidar_rays: int = option(360, "how many, anticlockwise over a full turn from straight ahead", least=24)
    lidar_range: float = option(3.5, "m", above=0)
    lidar_min_range: Varied = option(0.12, "m: a hit that is nearer is unknown", least=0)
    lidar_rate: Varied = option(5.0, "scans per second", above=0)
    lidar_offset: Varied = option(0.0, "m from the robot's centre ahead to its lidar")
    lidar_noise: Varied = option(0.0, "m: the deviation of noise on each hit", least=0)
    lidar_dropout: Varied = option(0.0, "the chance that a ray is unknown", least=0, most=1)
    odometry_error: Varied = option(0.0, "the share by which speed and turn rate read too high", above=-1)
    pos_shaping_factor: float = option(1.0, "reward per metre by which the way to the goal gets shorter")
    final_reward: float = option(1.0, "reward for arriving")
    collision_penalty: float = option(-0.5, "reward per step for each robot or wall touched")
    closeness_penalty: float = option(-0.02, "reward per step in which anything is within 0.06 m")

    def __post_init__(self) -> None:
        if self.map is None and (given := [name for name in ("cell", "scen") if getattr(self, name) is not None]):
            raise ValueError(f"{given[0]} is for your own map: give that too")
        if self.scen is not None and (self.starts or self.goals):
            raise ValueError("scen has the starts and the goals, so leave out starts and goals")
        if self.spacing <= 2 * self.agent_radius or self.clearance <= self.agent_radius:
            raise ValueError(
                f"robots of radius {self.agent_radius} m need a spacing above twice that, and a clearance above it"
            )

    def build(self, world: Blueprint) -> None:
        world.configure(dt=self.dt)
        body, lidar = Disc(self.agent_radius), self.lidar()
        world.add_agents(
            "agents",
            self.n_agents,
            body,
            dynamics=dynamics.DiffDrive(
                max_acceleration=self.max_acceleration, max_turn_acceleration=self.max_turn_acceleration
            ),
            controls=Controls(
                range=(self.max_speed, self.max_turn_rate),
                low=(-self.reverse_speed, -self.max_turn_rate),
                delay=self.delay,
            ),
            sensors={
                "scan": lidar,
                "velocity": Odometry(speed_error=self.odometry_error, turn_error=self.odometry_error),
            },
            safety=SafetyFilter(margin=self.margin) if self.safe else None,
            color="each",
        )
        world.add_bodies("goals", self.n_agents, Disc(self.goal_radius), collide=False, color="each")
        world.add_bodies("parked", self.n_agents, body, color="grey")
        source = self.map or buildings.buildings(self.n_floors, self.floor_size, self.floor_seed)
        cell = self.cell if self.map else buildings.CELL
        world.add_map("walls", source, cell=cell, enclosed=True)
        floors, margin = maps.read(source, cell, None, True), self.margin + ROUTE_MARGIN
        if self.scen is None:
            sizes = self.agent_radius + margin, self.clearance, self.spacing
            table = trips.drawn(floors, self.n_agents, *sizes, (self.starts, self.goals))
        else:
            table = trips.from_scen(self.scen, floors.plans[0], self.n_agents)
        self._trips = torch.from_numpy(table)  # [episode, robot, 4]
        world.allow_time(
            PATIENCE * world.longest_path("agents", around="walls", margin=margin) / self.max_speed + SPARE_TIME
        )
        for name in ("to_go", "progress", "bumps", "close"):  # m along the way; and in the latest step, m and bodies
            world.remember(name, self.n_agents)
        world.remember("waypoint", (self.n_agents, 2))  # m
        world.remember("collided", self.n_agents, dtype=torch.bool)  # so far

    def lidar(self) -> Lidar:
        faults: dict[str, Any] = {
            key: getattr(self, f"lidar_{key}") for key in ("min_range", "rate", "noise", "dropout")
        }
        return Lidar(self.n_lidar_rays, self.lidar_range, sees=OBSTACLES, offset_x=self.lidar_offset, **faults)

    def reset(self, world: World) -> None:
        count = len(self._trips)
        episode = world.uniform(high=count).long().clamp_max(count - 1)
        if self.map is None:
            world["walls"].layout = episode[:, None] % self.n_floors
        world["agents"].pos, world["goals"].pos = self._trips.to(world.device)[episode].split(2, -1)
        world["agents"].angle = world.uniform(self.n_agents, low=-math.pi, high=math.pi)
        world["parked"].active = False
        world.memory["waypoint"] = world["agents"].pos
        self.plan(world)

    def plan(self, world: World) -> Tensor:
        """m, ``[env, agent]``: the progress since the last call. One that is off every way keeps its waypoint."""
        way: dict[str, Any] = {"around": "walls", "margin": self.margin + ROUTE_MARGIN}
        memory, to_go = world.memory, world.path_distance("agents", "goals", **way)
        has_way, waypoint = to_go.isfinite(), world.waypoint("agents", "goals", ahead=self.lookahead, **way)
        progress = (memory["to_go"] - to_go).where(has_way, 0.0)
        memory["to_go"] = to_go.where(has_way, memory["to_go"])
        memory["waypoint"] = waypoint.where(has_way[..., None], memory["waypoint"])
        return progress

    def after_step(self, world: World) -> None:
        me, memory, stride = world["agents"], world.memory, 2 * self.max_speed * self.dt
        memory["progress"] = self.plan(world).clamp(-stride, stride)
        memory["bumps"] = sum(world.touching("agents", team) for team in OBSTACLES)
        memory["close"] = sum(world.touching("agents", team, margin=CLOSE) for team in OBSTACLES)
        memory["collided"] = memory["collided"] | (memory["bumps"] > 0) | (world.touching("parked", "agents") > 0)
        me.active = world["goals"].active = me.active & (world.distance("agents", "goals") > self.goal_radius)
        world["parked"].pos, world["parked"].active = me.pos, ~me.active

    def observe(self, world: World) -> dict[str, Tensor]:
        me = world["agents"]
        waypoint = in_frame(world.memory["waypoint"] - me.pos, direction(me.angle))
        return {"scan": me.sense("scan"), "velocity": me.sense("velocity"), "waypoint": waypoint}

    def reward(self, world: World) -> dict[str, Any]:
        return {
            "progress": (self.pos_shaping_factor, world.memory["progress"]),
            "arrival": (self.final_reward, ~world["agents"].active),  # A robot that had already arrived earns nothing.
            "collision": (self.collision_penalty, world.memory["bumps"]),
            "closeness": (self.closeness_penalty, world.memory["close"] > 0),
        }

    def terminated(self, world: World) -> Tensor:
        return ~world["agents"].active.any(-1)

    def success(self, world: World) -> Tensor:
        return self.terminated(world) & ~world.memory["collided"].any(-1)

    def info(self, world: World) -> dict[str, Tensor]:
        arrived, collided = ~world["agents"].active, world.memory["collided"]
        return {"arrived": arrived.float().mean(-1), "collided": collided.float().mean(-1)}

    def heuristic(self, world: World) -> Tensor:
        """A dynamic-window planner, which observes what a policy does."""
        gain = ends_of(self.max_acceleration)[0], ends_of(self.max_turn_acceleration)[0]
        return self.planner(self.observe(world), self.agent_radius, (self.max_speed, self.max_turn_rate), gain)
