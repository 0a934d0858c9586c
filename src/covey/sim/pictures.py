"""Describing one env as a `Picture`."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.core.picture import Canvas, Figure, Picture
from covey.sim import dynamics
from covey.sim.engine import Engine
from covey.sim.hooks import Hooks
from covey.sim.kernels import types
from covey.sim.lidar import Lidar
from covey.sim.model import kind_of
from covey.sim.plan import Plan, TeamPlan
from covey.sim.segment import Segment
from covey.sim.shapes import Line, Map, Polygon, size_of
from covey.sim.stages import Stage, Values
from covey.sim.world import World
from covey.util.colors import PALETTE, rgb

_SHAPES = {types.DISC: "disc", types.LINE: "line", types.BOX: "box", types.HOLLOW_BOX: "hollow"}
_SHAPES |= {types.POLYGON: "polygon", types.MAP: "map"}
_MOST_RAYS = 36  # of a lidar. More would hide the picture.


class PictureMaker:
    """It copies the env into a world of its own on the CPU, so drawing cannot disturb the batch."""

    def __init__(self, live: Engine, hooks: Hooks, *, compiled: bool) -> None:
        """If it is `compiled`, so are its lidars, which is quicker than building Warp's kernel for them."""
        self._live, self._hooks = live, hooks
        self._world = World(Engine(live.plan, 1, torch.device("cpu")))
        self._scanner: Segment | None = None
        if compiled and any(_lidars(team) for team in live.plan.teams.values()):
            with contextlib.suppress(Untraceable):
                self._scanner = Segment([Stage("lidar", _scan)], self._world._engine, {}, ())

    @torch.no_grad()
    def __call__(self, index: int) -> Picture:
        world, plan, fields, canvas = self._world, self._live.plan, self._world._engine.fields, Canvas()
        self._live.flush()
        for name, field in fields.items():
            field.copy_(self._live.fields[name][index : index + 1])
        scans = ((self._scanner and self._scanner.run()) or _scan(world))["scans"]
        figures = [figure for name, team in plan.teams.items() for figure in _figures(world, plan, team, scans[name])]
        self._hooks.draw(world, canvas)
        return Picture(
            figures=figures,
            names=tuple(f"{name}_{i}" for name, team in plan.embodied.items() for i in range(team.count)),
            episode=int(fields["episode"]),
            step=int(fields["steps"]),
            canvas=canvas,
            view=plan.settings.view,
            bounds=(plan.settings.x_bounds, plan.settings.y_bounds),
        )


def _lidars(team: TeamPlan) -> dict[str, Lidar]:
    return {name: sensor for name, sensor in team.sensors.items() if isinstance(sensor, Lidar)}


def _scan(world: World) -> Values:
    teams = world._engine.plan.teams
    return {"scans": {name: [*map(world[name].sense, _lidars(team))] for name, team in teams.items()}}


def _figures(world: World, plan: Plan, team: TeamPlan, scans: list[Tensor]) -> Iterator[Figure]:
    color, agent, bodies = team.settings.color or _usual_color(plan, team), team.agent, world[team.name]
    if color == "hidden":
        return
    colors = np.broadcast_to(rgb(np.arange(team.count) if color == "each" else color), (team.count, 3))
    pos, angle, size = (field[0].numpy().astype(float) for field in (bodies.pos, bodies.angle, bodies.size))
    model = agent.dynamics if agent else dynamics.Static()
    slides = type(model) in (dynamics.Holonomic, dynamics.Kinematic) and len(model.ranges) == 2
    has_heading = not (slides or type(model) is dynamics.Static or isinstance(model, dynamics.VelocityController))
    said = bodies.memory["message"][0].numpy().copy() if agent and agent.radio else [None] * team.count
    rays = _rays(world, team, scans)
    shape: Any = _SHAPES[kind_of(team.shape)]
    for i in bodies.active[0].nonzero().flatten().tolist():
        declared, outline, cells = team.shapes[i % len(team.shapes)], None, None
        if isinstance(declared, Polygon):
            outline = np.multiply(declared.points, size[i] / size_of(declared))
        elif isinstance(declared, Map):
            floor = declared.plans[min(max(int(bodies.layout), 0), len(declared.plans) - 1)]
            outline, cells = floor.corners, floor.blocked
        yield Figure(
            name=f"{team.name}_{i}",
            shape=shape,
            pos=pos[i],
            angle=angle[i],
            size=size[i],
            outline=outline,
            cells=cells,
            color=colors[i],
            role="agent" if agent else "solid" if team.settings.collide or team.dynamic else "marker",
            moves=team.settings.movable and team.name not in plan.rods,
            heading=has_heading or (agent is not None and angle[i] != 0),
            message=said[i],
            rays=None if rays is None else rays[i],
        )


def _usual_color(plan: Plan, team: TeamPlan) -> str:
    if team.name in plan.groups:
        lone = len(plan.groups) == 1 and team.count <= len(PALETTE)
        return "each" if lone else list(PALETTE)[list(plan.groups).index(team.name) % len(PALETTE)]
    if team.name in plan.rods or (team.settings.collide and not team.dynamic):
        return "black" if isinstance(team.shape, Line) else "grey"
    return "red" if team.dynamic else "green"


def _rays(world: World, team: TeamPlan, scans: list[Tensor]) -> np.ndarray | None:
    """``[body, ray, 3]``, for all its lidars."""
    me, found = world[team.name], []
    for (name, sensor), (reading,) in zip(_lidars(team).items(), scans, strict=True):
        reach = sensor.range - reading if sensor.proximity else reading
        x, y = sensor._directions(world.device)
        ends = torch.view_as_real(torch.polar(reach, me.angle[0, :, None] + torch.atan2(y, x)))
        if (mounts := sensor._mounts(world._engine, team.name, name)) is not None:
            turned = torch.view_as_complex(mounts[0]) * torch.polar(torch.ones(team.count), me.angle[0])
            ends = ends + torch.view_as_real(turned)[:, None]
        found.append(torch.cat([me.pos[0, :, None] + ends, (reach < sensor.range)[..., None]], -1))
        found[-1] = found[-1][:, :: math.ceil(sensor.rays / _MOST_RAYS)]
    return torch.cat(found, 1).numpy() if found else None
