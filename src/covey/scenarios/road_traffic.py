import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from covey.scenarios import roads
from covey.scenarios.parts import direction
from covey.scenarios.roads import LANE, in_frame
from covey.sim import Blueprint, Box, Canvas, Scenario, World, dynamics, option

ROADS = roads.generate()
LENGTH, WIDTH, AXLE = 0.16, 0.08, 0.06  # m: a car's size, and from its centre to each axle
TOP_SPEED, TOP_STEERING = 1.0, math.radians(35)  # m/s, rad
PREVIEW = (0.15, 0.35, 0.6)  # m ahead: the points of its route that a car observes
CLOSE = 0.05  # m between two cars
ROOM = 0.5  # m to the nearest car: a spot with this much is as good as any other
JITTER = 0.15  # m: a car starts up to this far ahead of its spot, or behind it


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """``[..., a, b]`` m^2, between points ``[..., a, 2]`` and ``[..., b, 2]``."""
    dx, dy = (a[..., :, None, axis] - b[..., None, :, axis] for axis in (0, 1))
    return dx.square() + dy.square()


@dataclass(kw_only=True)
class RoadTraffic(Scenario):
    """Cars follow their routes through crossings and merges, as fast as they can without crashing.

    Action: speed, from 0 to 1 m/s, and steering, up to 0.61 rad; if discrete, one of 3 speeds and one of 5 angles.
    To touch a car or the edge of its own lane is a crash, and the car starts again at a free spot, on a new route.
    Observation, with x ahead: speed, steering angle, how far it is left of the centre line, its gaps to the left and
    right edges, and three points of its route ahead. Then, for each of the cars nearest to the first of those: its
    position, its heading as a unit vector, the second point of its own route, and its speed.
    Lanes are 0.2 m wide, and lie within +/- 2.2 m. Only the time limit ends an episode.
    Info, for the episode so far and the mean car: `crashes`, which are `car_crashes` plus `edge_crashes`, `distance`
    along the route (m), and mean `speed` (m/s).
    """

    max_steps: ClassVar[int] = 200

    n_agents: int = option(20, "how many cars", least=1, most=len(ROADS.spots))
    neighbors: int = option(2, "how many other cars each observes; any that are missing read as zeros", least=1)
    pos_shaping_factor: float = option(1.0, "reward per metre along the route")
    crash_penalty: float = option(-10.0, "reward for a crash")
    closeness_penalty: float = option(-0.2, "reward per step for each car within 0.05 m")
    steering_penalty: float = option(-0.01, "reward per radian by which the steering changes")

    def build(self, world: Blueprint) -> None:
        world.configure(dt=0.05, view=((-2.4, 2.4), (-2.3, 2.15)))
        low, high = np.array([(0, -TOP_STEERING), (TOP_SPEED, TOP_STEERING)], np.float32)
        choices = spaces.MultiDiscrete([3, 5], start=[0, -2])
        world.add_agents(
            "agents",
            self.n_agents,
            Box(LENGTH, WIDTH),
            dynamics=dynamics.Bicycle(front=AXLE, rear=AXLE, max_steering=TOP_STEERING),
            action_space=spaces.Box(low, high) if world.continuous_actions else choices,
            collide=False,
            color="each",
        )
        world.remember("route", self.n_agents, dtype=torch.long)
        world.remember("along", self.n_agents)  # m along that route
        world.remember("inputs", (self.n_agents, 2))  # m/s, rad
        for name in ("progress", "crashed", "close", "swerve"):  # in the latest step: m, 0 or 1, cars, rad
            world.remember(name, self.n_agents)
        for name in ("car_crashes", "edge_crashes", "distance", "speeds"):  # the mean car's, summed over the steps
            world.remember(name)

    def reset(self, world: World) -> None:
        self.place(world, world["agents"].active)

    def control(self, world: World, actions: Tensor) -> Tensor:
        if not actions.is_floating_point():
            actions = actions * torch.tensor([TOP_SPEED / 2, TOP_STEERING / 2], device=world.device)
        world.memory["swerve"] = (actions - world.memory["inputs"])[..., 1].abs()
        world.memory["inputs"] = actions
        return actions

    def after_step(self, world: World) -> None:
        memory, along = world.memory, world.memory["along"]
        for _ in range(2):  # On a bend, one projection falls short or overshoots.
            along = along + ROADS.offset(memory["route"], along, world["agents"].pos)[..., 0]
        memory["progress"] = along - memory["along"]
        memory["along"] = along
        memory["close"] = world.touching("agents", margin=CLOSE)
        hit_car = world.touching("agents") > 0
        hit_edge = (self.edge_gaps(world).amin(-1) <= 0) & ~hit_car
        memory["crashed"] = hit_car | hit_edge
        memory["car_crashes"] += hit_car.float().mean(-1)
        memory["edge_crashes"] += hit_edge.float().mean(-1)
        memory["distance"] += memory["progress"].mean(-1)
        memory["speeds"] += memory["inputs"][..., 0].mean(-1)
        self.place(world, hit_car | hit_edge)

    def observe(self, world: World) -> Tensor:
        me, route, along, inputs = world["agents"], *(world.memory[name] for name in ("route", "along", "inputs"))
        heading, left = direction(me.angle), ROADS.offset(route, along, me.pos)[..., 1]
        points, _ = ROADS.at(route[..., None], along[..., None] + torch.tensor(PREVIEW, device=world.device))
        who = self.nearest_cars(world, points[:, :, 0])  # [env, agent, neighbour]
        envs = torch.arange(world.num_envs, device=world.device)[:, None, None]
        cars = torch.cat([me.pos, heading, points[:, :, 1], inputs[..., :1]], -1)[envs, who]
        (pos, facing, aim, speed), origin, axis = cars.split(2, -1), me.pos[:, :, None], heading[:, :, None]
        near = torch.cat([*(in_frame(each, axis) for each in (pos - origin, facing, aim - origin)), speed], -1)
        own = inputs, left, self.edge_gaps(world), in_frame(points - origin, axis)
        return world.join(*own, near * (who >= 0)[..., None])

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        return {
            "progress": (self.pos_shaping_factor, world.memory["progress"]),
            "crash": (self.crash_penalty, world.memory["crashed"]),
            "closeness": (self.closeness_penalty, world.memory["close"]),
            "steering": (self.steering_penalty, world.memory["swerve"]),
        }

    def info(self, world: World) -> dict[str, Tensor]:
        totals = {name: world.memory[name] for name in ("car_crashes", "edge_crashes", "distance")}
        crashes = totals["car_crashes"] + totals["edge_crashes"]
        return {"crashes": crashes, **totals, "speed": world.memory["speeds"] / world.steps.clamp_min(1)}

    def nearest_cars(self, world: World, points: Tensor) -> Tensor:
        """``[env, agent, neighbour]``: the other cars nearest to each one's point ``[env, agent, 2]``, or -1."""
        numbers, pos = torch.arange(self.n_agents, device=world.device), world["agents"].pos
        squares, found = squared_distances(points, pos), [numbers.expand(world.num_envs, -1)]
        for _ in range(self.neighbors):
            squares = squares.masked_fill(numbers == found[-1][..., None], math.inf)
            least, who = squares.min(-1)
            found.append(who.where(least < math.inf, -1))
        return torch.stack(found[1:], -1)

    def edge_gaps(self, world: World) -> Tensor:
        """``[env, agent, 2]`` m: from each car to the left and right edges of its lane; negative once it is over.

        They are measured at its corners and the middles of its sides, which on a bend is exact to a few millimetres.
        """
        me, x = world["agents"], torch.tensor([-LENGTH / 2, 0, LENGTH / 2], device=world.device)  # rear, middle, front
        centre, tangent = ROADS.at(world.memory["route"][..., None], world.memory["along"][..., None] + x)
        cos, sin = in_frame(direction(me.angle)[:, :, None], tangent).unbind(-1)  # [env, agent, x]
        left = in_frame(me.pos[:, :, None] - centre, tangent)[..., 1] + x * sin
        return LANE / 2 - torch.stack([(side * left + WIDTH / 2 * cos.abs()).amax(-1) for side in (1, -1)], -1)

    def place(self, world: World, which: Tensor) -> None:
        """Put the cars `which` (bool ``[env, agent]``) at rest on random routes, at spots far from the other cars.

        Spots are so far apart that a car can be in the way of only one, so enough of them are always free.
        """
        me, memory, spots = world["agents"], world.memory, ROADS.spots.to(world.device)
        room = squared_distances(spots, me.pos).masked_fill(which[:, None], math.inf).amin(-1).sqrt().clamp_max(ROOM)
        best_first = (world.uniform(len(spots), high=0.01) - room).argsort(dim=-1, stable=True)  # Ties go by lot.
        spot = best_first.gather(1, (which.cumsum(-1) - 1).clamp_min(0))
        choice = world.integers(self.n_agents, below=ROADS.spot_routes.shape[1])
        memory["route"] = ROADS.spot_routes.to(world.device)[spot, choice].where(which, memory["route"])
        along = ROADS.spot_along.to(world.device)[spot, choice] + world.uniform(self.n_agents, low=-JITTER, high=JITTER)
        memory["along"] = along.where(which, memory["along"])
        centre, tangent = ROADS.at(memory["route"], memory["along"])
        me.pos = centre.where(which[..., None], me.pos)
        me.angle = torch.atan2(tangent[..., 1], tangent[..., 0]).where(which, me.angle)
        me.vel, me.spin = me.vel * ~which[..., None], me.spin * ~which
        memory["inputs"] = memory["inputs"] * ~which[..., None]

    def draw(self, world: World, canvas: Canvas) -> None:
        ROADS.draw(canvas)

    def heuristic(self, world: World) -> Tensor:
        """Pure pursuit of the route. Where two cars' paths meet, the one further from a junction gives way."""
        me, ahead = world["agents"], torch.linspace(0, 0.6, 9, device=world.device)  # m
        paths, _ = ROADS.at(world.memory["route"][..., None], world.memory["along"][..., None] + ahead)
        heading = direction(me.angle)
        x, y = in_frame(paths[:, :, 2] - me.pos + AXLE * heading, heading).unbind(-1)  # from the rear axle
        steering = (4 * AXLE * y / (x.square() + y.square())).atan().clamp(-TOP_STEERING, TOP_STEERING)

        gaps = torch.cdist(paths.flatten(1, 2), paths.flatten(1, 2)).unflatten(2, (self.n_agents, -1)).amin(-1)
        meets = gaps.unflatten(1, (self.n_agents, -1)) < 0.8 * LANE  # [env, agent, point, other]
        free = ahead[:, None].where(meets, math.inf).amin(2)  # [env, agent, other] m
        rank = squared_distances(me.pos, ROADS.junctions.to(world.device)).amin(-1, keepdim=True)
        rank = (1 + rank).where(free > 0, rank / 100)  # A car that is already in the other's path goes first.
        free = free.where(rank > rank.mT, math.inf).amin(-1)
        return torch.stack([(5 * (free - 0.1)).clamp(0, TOP_SPEED), steering], -1)
