"""Describing one env of a VMAS world as a `Picture`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from covey.adapters.vmas.library import lineage
from covey.core.picture import Figure, Picture, View
from covey.util.colors import as_numbers

_VAST = 3  # times as large as VMAS's window


def picture_of(scenario: Any, index: int, names: Mapping[Any, str], *, episode: int, step: int) -> Picture:
    """`names` has what covey calls the agents that policies play. Other bodies keep VMAS's names."""
    world = scenario.world
    agents = set(world.agents)
    named = [(entity, names.get(entity.name, entity.name)) for entity in world.entities]
    x, y = (None if half is None else _bounds(half, index) for half in (world.x_semidim, world.y_semidim))
    return Picture(
        figures=[_figure(each, name, index, each in agents) for each, name in named if each.is_rendering[index]],
        names=tuple(name for _, name in named),
        episode=episode,
        step=step,
        view=_view(scenario),
        bounds=(x, y),
    )


def _view(scenario: Any) -> View | None:
    """Pictures fit all the bodies, unless a vast floor would dwarf the rest: then they keep to VMAS's window."""
    half = float(scenario.viewer_zoom) ** 2  # m
    fixed = (entity for entity in scenario.world.landmarks if not entity.movable)
    if all(entity.shape.circumscribed_radius() < _VAST * half for entity in fixed):
        return None
    x, y = map(float, scenario.render_origin)
    return (x - half, x + half), (y - half, y + half)


def _bounds(half: Any, index: int) -> tuple[float, float]:
    halves = as_numbers(half, "a bound").ravel()  # m: one, or one for each env
    return -halves[index % len(halves)], halves[index % len(halves)]


def _figure(entity: Any, name: str, index: int, is_agent: bool) -> Figure:
    pos, angle = as_numbers(entity.state.pos[index], "pos"), entity.state.rot[index].item()
    shape, size = _outline(entity.shape)
    color = as_numbers(entity.color, f"the color of {entity.name!r}")
    speaks = is_agent and entity.state.c is not None
    steers = is_agent and not lineage(entity.dynamics.__class__) & {"Holonomic", "Static"}
    return Figure(
        name=name,
        shape=shape,
        pos=pos,
        angle=angle,
        size=np.array(size, float),
        color=(color[index] if color.ndim > 1 else color)[:3].clip(0, 1),
        role="agent" if is_agent else "solid" if entity.collide or entity.movable or entity.rotatable else "marker",
        moves=bool(entity.movable) and not entity.is_joint,
        heading=steers or (is_agent and angle != 0),
        message=as_numbers(entity.state.c[index], "a message") if speaks else None,
        rays=_rays(entity, index) if is_agent else None,
    )


def _outline(shape: Any) -> tuple[Any, list[float]]:
    """Only OpenGL could draw a shape of the user's own, so the disc around it stands in."""
    kinds = lineage(shape.__class__)
    if "Box" in kinds:
        return "hollow" if shape.hollow else "box", [float(shape.length), float(shape.width)]
    return ("line", [float(shape.length)]) if "Line" in kinds else ("disc", [float(shape.circumscribed_radius())])


def _rays(agent: Any, index: int) -> np.ndarray | None:
    """``[ray, 3]``: the latest readings of all its lidars. Measuring again could disturb the scenario."""
    found = []
    for sensor in agent.sensors:
        if "Lidar" in lineage(sensor.__class__) and sensor._render and sensor._last_measurement is not None:
            reach, angles = sensor._last_measurement[index], sensor._angles[index] + agent.state.rot[index]
            ends = agent.state.pos[index] + reach[:, None] * torch.stack([angles.cos(), angles.sin()], -1)
            found.append(torch.cat([ends, (reach < sensor._max_range)[:, None]], -1))
    return as_numbers(torch.cat(found), "rays") if found else None
