import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import draw_links
from covey.sim import Blueprint, Canvas, Disc, Lidar, Scenario, World, option

AROUND = ((1, 0), (-1, 0), (0, 1), (0, -1), (-1, -1), (1, -1), (-1, 1), (1, 1))  # cells


@dataclass(kw_only=True)
class Sampling(Scenario):
    """Robots collect samples from a hidden density. Each cell of a grid pays once.

    Observation: position, velocity, a lidar that sees robots if they collide, and what the eight cells around are
    worth. Only the time limit ends an episode.
    """

    n_agents: int = option(3, "how many robots", least=1)
    agent_radius: float = option(0.025, "m; less than xdim and ydim", above=0)
    collisions: bool = option(True, "robots collide, and carry a lidar")
    spawn_same_pos: bool = option(False, "all start at the origin; needs collisions=False")
    lidar_range: float = option(0.2, "m", above=0)
    xdim: float = option(1.0, "m: the field reaches +/- this; a multiple of grid_spacing", above=0)
    ydim: float = option(1.0, "m: the field reaches +/- this; a multiple of grid_spacing", above=0)
    grid_spacing: float = option(0.05, "m: the side of a cell", above=0)
    n_gaussians: int = option(3, "how many peaks the density has", least=1)
    cov: float = option(0.05, "m^2: each peak's variance", above=0)
    norm: bool = option(True, "rewards are shares of the highest density, as observations always are")
    shared_rew: bool = option(True, "reward each robot for the whole team's samples")
    comms_range: float = option(0.0, "m: pictures link the robots that are this near", least=0)

    def __post_init__(self) -> None:
        if self.spawn_same_pos and self.collisions:
            raise ValueError("spawn_same_pos needs collisions=False")
        for half, cells in zip((self.xdim, self.ydim), self.cells, strict=True):
            if not math.isclose(cells * self.grid_spacing, 2 * half) or half <= self.agent_radius:
                raise ValueError("xdim and ydim must be multiples of grid_spacing, and more than agent_radius")

    @property
    def cells(self) -> tuple[int, int]:
        return 2 * round(self.xdim / self.grid_spacing), 2 * round(self.ydim / self.grid_spacing)

    def build(self, world: Blueprint) -> None:
        x, y = self.xdim - self.agent_radius, self.ydim - self.agent_radius
        world.configure(x_bounds=(-x, x), y_bounds=(-y, y))
        sensors = {"lidar": Lidar(12, self.lidar_range, start=0.05, sees="agents")} if self.collisions else {}
        world.add_agents("agents", self.n_agents, Disc(self.agent_radius), collide=self.collisions, sensors=sensors)
        world.add_bodies("peaks", self.n_gaussians, Disc(), collide=False, color="hidden")
        world.remember("visited", math.prod(self.cells), dtype=torch.bool)
        world.remember("highest", 1)
        world.remember("sampled", self.n_agents)  # in the latest step

    def reset(self, world: World) -> None:
        x, y = self.xdim - self.agent_radius, self.ydim - self.agent_radius
        world.scatter("peaks", within=((-self.xdim, self.xdim), (-self.ydim, self.ydim)))
        if not self.spawn_same_pos:
            world.scatter("agents", within=((-x, x), (-y, y)))
        world.memory["highest"] = self.density_map(world, 0.0).amax((1, 2))[:, None].clamp_min(1e-30)

    def after_step(self, world: World) -> None:
        cell, worth = self.look(world, *world["agents"].pos.unbind(-1))
        first = ~(cell[:, :, None] == cell[:, None]).tril(-1).any(-1)  # Of robots in one cell, the first is paid.
        scale = 1 if self.norm else world.memory["highest"] / (math.tau * self.cov)
        world.memory["sampled"] = scale * worth * first
        world.memory["visited"].scatter_(1, cell, True)

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        return world.join(me.pos, me.vel, *([me.sense("lidar")] if self.collisions else []), self.around(world))

    def reward(self, world: World) -> dict[str, Tensor]:
        sampled = world.memory["sampled"]
        return {"samples": sampled.sum(-1) if self.shared_rew else sampled}

    def around(self, world: World) -> Tensor:
        """``[env, agent, 8]``"""
        pos = world["agents"].pos
        x, y = ((pos[..., k, None] + self.grid_spacing * pos.new_tensor(AROUND)[:, k]).flatten(1) for k in (0, 1))
        return (self.look(world, x, y)[1] * (x.abs() <= self.xdim) * (y.abs() <= self.ydim)).view(len(x), -1, 8)

    def look(self, world: World, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """For points ``[env, point]``: each one's cell, and what a sample there is worth."""
        x, y = self.within_reach(x, self.xdim), self.within_reach(y, self.ydim)
        column, row = ((part / self.grid_spacing + n / 2).long() for part, n in zip((x, y), self.cells, strict=True))
        cell, peaks = column * self.cells[1] + row, world["peaks"].pos
        squares = (x[:, None] - peaks[..., :1]).square() + (y[:, None] - peaks[..., 1:]).square()  # [env, peak, point]
        density = (squares / (-2 * self.cov)).exp().sum(1)
        return cell, density / world.memory["highest"] * ~world.memory["visited"].gather(1, cell)

    def density_map(self, world: World, shift: float) -> Tensor:
        """``[env, x, y]``, at `shift` cells from each cell's low corner. A Gaussian is a product over the axes."""
        bells = []
        for axis, (half, count) in enumerate(zip((self.xdim, self.ydim), self.cells, strict=True)):
            cells = torch.arange(count, device=world.device) + shift
            ticks = self.within_reach(cells * self.grid_spacing - half, half)
            bells.append(((ticks - world["peaks"].pos[..., axis, None]).square() / (-2 * self.cov)).exp())
        return bells[0].mT @ bells[1]

    def within_reach(self, coordinate: Tensor, half: float) -> Tensor:
        return coordinate.clamp(self.agent_radius - half, half - self.agent_radius)

    def draw(self, world: World, canvas: Canvas) -> None:
        left = self.density_map(world, 0.5) / world.memory["highest"] * ~world.memory["visited"].view(self.cells)
        canvas.field(left, ((-self.xdim, self.xdim), (-self.ydim, self.ydim)), "sky")
        draw_links(world, canvas, self.comms_range)

    def heuristic(self, world: World) -> Tensor:
        """Towards the best of the eight cells around."""
        return world["agents"].pos.new_tensor(AROUND)[self.around(world).argmax(-1)]
