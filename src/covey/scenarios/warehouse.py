import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from covey.sim import Blueprint, Box, Canvas, Disc, Lidar, Neighbors, Scenario, World, dynamics, option

RADIUS = 0.08  # m, of a robot
TOP_SPEED, TOP_TURN = 0.8, 3.0  # m/s, rad/s
REACH = 0.16  # m from a robot's centre to a package that it can pick up
DOCK_RADIUS = 0.22  # m
DOCKS = ((0.8, 0.55), (0.8, -0.55))  # m
SHELVES = ((-0.9, 0.3), (-0.9, 0.9))  # m: where packages appear
WAIT, PICK, DROP = range(3)
NOTHING = -1


@dataclass(kw_only=True)
class Warehouse(Scenario):
    """Wheeled robots pick up the packages that keep arriving, and drop each at the dock of its colour.

    Action: `drive` is speed (m/s) and turn rate (rad/s), and `hand` is 0 to wait, 1 to pick up or 2 to drop. The mask
    allows picking only with a package within 0.16 m, and dropping only at its dock. The walls are at +/- 1.1 m.
    Observation, with x ahead: whether it is loaded, the offset to its dock if so, the offset to and presence of the two
    nearest packages, and a lidar that sees robots and walls. Only the time limit ends an episode.
    """

    max_steps: ClassVar[int] = 200

    n_agents: int = option(3, "how many robots", least=1, most=20)
    n_packages: int = option(4, "how many can wait at once", least=1, most=20)
    arrival_rate: float = option(0.1, "the chance in each step that a missing package is replaced", least=0, most=1)
    pos_shaping_factor: float = option(0.5, "reward per metre towards the nearest package, or the dock")
    agent_collision_penalty: float = option(-0.1, "reward per step for each robot touched")

    def build(self, world: Blueprint) -> None:
        world.configure(substeps=2)
        top = np.array([TOP_SPEED, TOP_TURN], np.float32)
        drive = spaces.Box(-top, top) if world.continuous_actions else spaces.MultiDiscrete([3, 3], start=[-1, -1])
        world.add_agents(
            "agents",
            self.n_agents,
            Disc(RADIUS),
            dynamics=dynamics.DiffDrive(),
            action_space=spaces.Dict(drive=drive, hand=spaces.Discrete(3)),
            sensors={
                "packages": Neighbors(2, sees="packages", frame="body"),
                "lidar": Lidar(8, 0.4, sees=("agents", "walls"), proximity=True),
            },
            color="black",
        )
        world.add_bodies("packages", self.n_packages, Box(0.09, 0.09), collide=False, color="hidden")
        world.add_bodies("docks", len(DOCKS), Disc(DOCK_RADIUS), pos=DOCKS, collide=False, color="each")
        world.add_walls("walls", [(1.1, 1.1), (-1.1, 1.1), (-1.1, -1.1), (1.1, -1.1), (1.1, 1.1)])
        world.remember("address", self.n_packages, dtype=torch.long)  # each package's dock
        world.remember("load", self.n_agents, dtype=torch.long, initial=NOTHING)  # the dock of what each robot carries
        world.remember("hand", self.n_agents, dtype=torch.long)  # what each did in the latest step
        world.remember("progress", self.n_agents)  # m, likewise

    def reset(self, world: World) -> None:
        world.scatter("agents", within=(-0.9, 0.9), gap=3 * RADIUS)
        world["agents"].angle = world.uniform(self.n_agents, low=-math.pi, high=math.pi)
        self.stock(world, world["packages"].active.clone())

    def control(self, world: World, actions: dict[str, Tensor]) -> Tensor:
        memory, claims = world.memory, self.claims(world)
        picks, drops = (actions["hand"] == PICK) & claims.any(-1), (actions["hand"] == DROP) & self.at_dock(world)
        taken = claims & picks[..., None]
        addresses = (taken * memory["address"][:, None]).sum(-1)
        memory["load"] = addresses.where(picks, memory["load"]).masked_fill(drops, NOTHING)
        memory["hand"] = PICK * picks + DROP * drops
        world["packages"].active = world["packages"].active & ~taken.any(1)
        memory["progress"] = self.distance_to_go(world)
        drive = actions["drive"]
        return drive if drive.is_floating_point() else drive * torch.tensor([TOP_SPEED, TOP_TURN], device=world.device)

    def after_step(self, world: World) -> None:
        world.memory["progress"] = world.memory["progress"] - self.distance_to_go(world)
        self.stock(world, ~world["packages"].active & (world.uniform(self.n_packages) < self.arrival_rate))

    def observe(self, world: World) -> Tensor:
        me, loaded, near = world["agents"], world.memory["load"] != NOTHING, world["agents"].sense("packages")
        (x, y), cos, sin = self.to_dock(world).unbind(-1), loaded * me.angle.cos(), loaded * me.angle.sin()
        turned = torch.stack([x * cos + y * sin, y * cos - x * sin], -1)
        packages = torch.cat([near["items"][..., :2], near["present"][..., None]], -1)
        return world.join(loaded.float(), turned, packages, me.sense("lidar"))

    def action_mask(self, world: World) -> dict[str, Tensor | None]:
        may_pick = self.claims(world).any(-1)
        return {"drive": None, "hand": torch.stack([torch.ones_like(may_pick), may_pick, self.at_dock(world)], -1)}

    def reward(self, world: World) -> dict[str, Any]:
        return {
            "delivery": world.memory["hand"] == DROP,
            "pickup": (0.25, world.memory["hand"] == PICK),
            "progress": (self.pos_shaping_factor, world.memory["progress"]),
            "collision": (self.agent_collision_penalty, world.touching("agents")),
        }

    def stock(self, world: World, arriving: Tensor) -> None:
        world.scatter("packages", within=SHELVES, gap=0.2, where=arriving)
        world["packages"].active = world["packages"].active | arriving
        addresses = world.integers(self.n_packages, below=len(DOCKS))
        world.memory["address"] = addresses.where(arriving, world.memory["address"])

    def claims(self, world: World) -> Tensor:
        """Bool ``[env, agent, package]``: an empty robot and a package in its reach are each other's nearest."""
        free = (world.memory["load"] == NOTHING)[..., None] & world["packages"].active[:, None]
        distances = world.distance("agents", "packages", all_pairs=True).masked_fill(~free, math.inf)
        mine, theirs = (torch.zeros_like(free).scatter_(k, distances.min(k, True).indices, True) for k in (2, 1))
        return mine & theirs & (distances < REACH)

    def to_dock(self, world: World) -> Tensor:
        """``[env, agent, 2]`` m, for the robots that are loaded."""
        return world["docks"].pos.take_along_dim(world.memory["load"].clamp_min(0)[..., None], 1) - world["agents"].pos

    def at_dock(self, world: World) -> Tensor:
        return torch.logical_and(world.memory["load"] != NOTHING, self.to_dock(world).norm(dim=-1) < DOCK_RADIUS)

    def distance_to_go(self, world: World) -> Tensor:
        to_package = world.nearest("agents", "packages").nan_to_num(posinf=0)
        return to_package.where(world.memory["load"] == NOTHING, self.to_dock(world).norm(dim=-1))

    def draw(self, world: World, canvas: Canvas) -> None:
        packages, me, load = world["packages"], world["agents"], world.memory["load"]
        square = 0.045 * torch.tensor([(1, 1), (-1, 1), (-1, -1), (1, -1)])
        canvas.polygon(packages.pos[packages.active][:, None] + square, world.memory["address"][packages.active])
        canvas.disc(me.pos[load != NOTHING], 1.45 * RADIUS, load[load != NOTHING])

    def heuristic(self, world: World) -> dict[str, Tensor]:
        """Face the nearest package or the dock, drive there, and veer right of other robots."""
        obs = self.observe(world)
        x, y = obs[..., 1:3].where(obs[..., :1] > 0, obs[..., 3:5]).unbind(-1)
        bearing, blocked = torch.atan2(y, x), obs[..., [9, 10, 16]].amax(-1) > 0.25
        drive = torch.stack(
            [TOP_SPEED * bearing.cos().clamp_min(0) * ~blocked, 6 * bearing.masked_fill(blocked, -1)], -1
        )
        return {"drive": drive, "hand": PICK * self.claims(world).any(-1) + DROP * self.at_dock(world)}
