import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from covey.scenarios.parts import direction
from covey.sim import Blueprint, Controls, Disc, Lidar, Scenario, World, dynamics, option

TOP_SPEED, TOP_TURN = 0.6, 3.0  # m/s, rad/s
GOAL_RADIUS = 0.15  # m
CELL = 0.125  # m, on a generated floor plan
ROOM, DOOR = 10, 4  # cells: from one wall to the next, and across a door
PATIENCE = 1.5  # the time limit, over that of the longest way at top speed
REDRAWS = 3  # of a robot and its goal, while no path joins them


@dataclass(kw_only=True)
class Maze(Scenario):
    """Differential-drive robots with lidar each find their way to a goal, on a floor plan that they do not see.

    Each episode takes one of `n_floors` generated plans of rooms and doors, or else your own `map`. A robot that
    reaches its goal leaves. The episode is a success when all have, and `info` has the shares that `arrived`, and that
    have `collided` with a robot or a wall. On a large plan, the time limit grows to suit the longest way.
    Action: speed and turn rate. Observation, with x ahead: the direction to the goal as the crow flies, the distance up
    to 4 m, its speed and turn rate, and range minus each lidar reading. Three rooms reach +/- 1.9 m.
    """

    max_steps: ClassVar[int] = 300
    version: ClassVar[int] = 2

    n_agents: int = option(4, "how many robots", least=1)
    agent_radius: float = option(0.1, "m; on a generated plan, less than 0.25 to fit the doors", above=0)
    map: str | None = option(None, "the path of a ROS map, a MovingAI map or an image, in place of generated plans")
    cell: float | None = option(None, "m along a cell, unless the map says so itself; needs map", above=0)
    rooms: int = option(3, "how many, of 1.25 m, along each side of a generated plan", least=1, most=20)
    extra_doors: float = option(0.6, "the chance of a door where no room needs one to be reached", least=0, most=1)
    n_floors: int = option(128, "how many plans to generate", least=1, most=4096)
    floor_seed: int = option(0, "another seed gives other plans, such as to test on", least=0)
    lidar_range: float = option(2.0, "m", above=0)
    n_lidar_rays: int = option(24, "how many, over a full turn", least=1)
    pos_shaping_factor: float = option(1.0, "reward per metre by which the path to the goal gets shorter")
    final_reward: float = option(1.0, "reward for arriving")
    collision_penalty: float = option(-0.05, "reward per step for each robot or wall touched")

    def __post_init__(self) -> None:
        if self.cell is not None and self.map is None:
            raise ValueError(f"cell is for your own map. A generated plan has cells of {CELL} m")
        if self.map is None and 2 * self.agent_radius >= DOOR * CELL:
            raise ValueError(f"robots of radius {self.agent_radius} m do not fit through doors of {DOOR * CELL} m")

    def build(self, world: Blueprint) -> None:
        world.add_agents(
            "agents",
            self.n_agents,
            Disc(self.agent_radius),
            dynamics=dynamics.DiffDrive(),
            controls=Controls(scale=(TOP_SPEED, TOP_TURN)),
            sensors={"lidar": Lidar(self.n_lidar_rays, self.lidar_range, sees=("walls", "agents"), proximity=True)},
            color="each",
        )
        world.add_bodies("goals", self.n_agents, Disc(GOAL_RADIUS), collide=False, color="each")
        if self.map is None:
            plans = floor_plans(self.n_floors, self.rooms, self.extra_doors, self.floor_seed)
            world.add_map("walls", plans, cell=CELL, origin=(-CELL * len(plans[0]) / 2,) * 2, enclosed=True)
        else:
            world.add_map("walls", self.map, cell=self.cell, enclosed=True)
        world.allow_time(PATIENCE * world.longest_path("agents", around="walls") / TOP_SPEED)
        world.remember("collided", self.n_agents, dtype=torch.bool)  # so far
        world.remember("to_go", self.n_agents)  # m along the path
        world.remember("progress", self.n_agents)  # m, in the latest step
        world.remember("bumps", self.n_agents)  # likewise

    def reset(self, world: World) -> None:
        if self.map is None:
            world["walls"].layout = world.integers(1, below=self.n_floors)
        gap = 2 * max(self.agent_radius, GOAL_RADIUS)
        world.scatter("agents", "goals", within="walls", gap=gap)
        for _ in range(REDRAWS if self.map else 0):  # A real floor plan may have closed rooms.
            cut_off = world.path_distance("agents", "goals", around="walls").isinf()
            world.scatter("agents", "goals", within="walls", gap=gap, where=torch.cat([cut_off, cut_off], 1))
        world["agents"].angle = world.uniform(self.n_agents, low=-math.pi, high=math.pi)
        world.memory["to_go"] = world.path_distance("agents", "goals", around="walls")

    def after_step(self, world: World) -> None:
        memory, to_go = world.memory, world.path_distance("agents", "goals", around="walls")
        memory["progress"], memory["to_go"] = (memory["to_go"] - to_go).nan_to_num(0, 0, 0), to_go
        memory["bumps"] = world.touching("agents") + world.touching("agents", "walls")
        memory["collided"] = memory["collided"] | (memory["bumps"] > 0)
        world["agents"].active = world["goals"].active = world["agents"].active & (to_go > GOAL_RADIUS)

    def observe(self, world: World) -> Tensor:
        me, to_goal = world["agents"], world.offset("agents", "goals")
        bearing = torch.atan2(to_goal[..., 1], to_goal[..., 0]) - me.angle
        speed = (me.vel * direction(me.angle)).sum(-1)
        return world.join(direction(bearing), to_goal.norm(dim=-1).clamp_max(4.0), speed, me.spin, me.sense("lidar"))

    def reward(self, world: World) -> dict[str, Any]:
        return {
            "progress": (self.pos_shaping_factor, world.memory["progress"]),
            "arrival": (self.final_reward, ~world["agents"].active),  # A robot that had already left earns nothing.
            "collision": (self.collision_penalty, world.memory["bumps"]),
        }

    def terminated(self, world: World) -> Tensor:
        return ~world["agents"].active.any(-1)

    success = terminated

    def info(self, world: World) -> dict[str, Tensor]:
        arrived, collided = ~world["agents"].active, world.memory["collided"]
        return {"arrived": arrived.float().mean(-1), "collided": collided.float().mean(-1)}

    def heuristic(self, world: World) -> Tensor:
        """It knows the plan: of the nearby points that its lidar finds free, it heads for that with the least path."""
        me, step = world["agents"], 1.5 * self.agent_radius
        turns = torch.arange(self.n_lidar_rays, device=world.device) * math.tau / self.n_lidar_rays
        turns = (turns + math.pi) % math.tau - math.pi  # rad from the heading to each ray
        points = me.pos[:, :, None] + step * direction(me.angle[..., None] + turns)
        lengths = world.path_distance("agents", "goals", around="walls", at=points).nan_to_num(posinf=1e3)
        # How far it could drive along each ray before its side met what another ray has hit.
        hits, between = self.lidar_range - me.sense("lidar")[:, :, None], turns - turns[:, None]
        in_the_way = (hits * between.sin().abs() < 1.2 * self.agent_radius) & (between.cos() > 0.2)
        free = (hits * between.cos()).masked_fill(~in_the_way, self.lidar_range).amin(-1)
        turn = turns[(lengths + 10 * (step + self.agent_radius - free).clamp_min(0) + 0.02 * turns.abs()).argmin(-1)]
        return torch.stack([(2 * turn.cos() - 1).clamp_min(0), (2 * turn).clamp(-1, 1)], -1)


@functools.lru_cache(maxsize=4)
def floor_plans(count: int, rooms: int, extra_doors: float, seed: int) -> tuple[np.ndarray, ...]:
    return tuple(floor_plan(rooms, extra_doors, np.random.default_rng([seed, k])) for k in range(count))


def floor_plan(rooms: int, extra_doors: float, random: np.random.Generator) -> np.ndarray:
    """Bool ``[row, column]``, true where blocked: a square of rooms, all joined by doors, and some with a pillar."""
    blocked = np.zeros((rooms * ROOM + 1,) * 2, bool)
    blocked[::ROOM] = blocked[:, ::ROOM] = True
    for row, column in itertools.product(range(rooms), repeat=2):
        if random.random() < 0.3:
            top, left = np.multiply((row, column), ROOM) + random.integers(DOOR, ROOM - DOOR, 2)
            blocked[top : top + 2, left : left + 2] = True
    joined = np.arange(rooms * rooms).reshape(rooms, rooms)  # Rooms with the same number can reach each other.
    walls = [(*room, turned) for room in itertools.product(range(1, rooms), range(rooms)) for turned in (0, 1)]
    for row, column, turned in random.permutation(walls):  # Kruskal's algorithm. Each is above a room, or to its left.
        cells, numbers = (blocked.T, joined.T) if turned else (blocked, joined)
        if numbers[row - 1, column] != numbers[row, column] or random.random() < extra_doors:
            joined[joined == numbers[row - 1, column]] = numbers[row, column]
            width = ROOM - 1 if random.random() < 0.25 else DOOR
            start = column * ROOM + random.integers(1, ROOM - width + 1)
            cells[row * ROOM, start : start + width] = False
    return blocked
