"""covey's look: how a `Picture` is painted on a `Surface`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.core.picture import Figure, Mark, Picture, marks_of
from covey.render.surface import Surface

_INK, _WHITE, _GRID, _BOUNDS = (0.18, 0.18, 0.2), (1.0, 1.0, 1.0), (0.0, 0.0, 0.0, 0.06), (0.45, 0.45, 0.48)
_MOST_DETAILED = 64  # agents. A larger swarm is clearer without rays, labels and messages.
_MOST_BARS = 16


def paint(surface: Surface, picture: Picture, trails: Mapping[str, np.ndarray]) -> None:
    """`trails` has recent positions ``[step, 2]`` by name, oldest first."""
    markers, solids, agents = ([f for f in picture.figures if f.role == role] for role in ("marker", "solid", "agent"))
    detailed = agents if len(agents) <= _MOST_DETAILED else []
    if picture.names:  # With no bodies, nothing is to scale.
        _ground(surface, picture)
    for figure in markers:
        _body(surface, figure, (*figure.color, 0.25), (*figure.color, 1.0))
    for mark in marks_of(picture.canvas):
        _mark(surface, mark)
    for figure in solids + agents:
        for age, step in enumerate(zip(trail := trails.get(figure.name, ()), trail[1:], strict=False), 1):
            surface.path(step, (*figure.color, 0.55 * age / len(trail)), 2.5)
    for figure in detailed:
        for *end, hit in () if figure.rays is None else figure.rays:
            surface.path([figure.pos, end], (*figure.color, 0.6 if hit else 0.16), 1)
            if hit:
                surface.disc(end, 2.5 * surface.dot, figure.color)
    for figure in solids:
        _body(surface, figure, figure.color, 0.65 * figure.color)
    for stack in _stacks(agents) if detailed else ([figure] for figure in agents):
        _agents(surface, stack, labelled=len(detailed) > 1)
    for figure in detailed:
        if figure.message is not None:
            _message(surface, figure, figure.message)


def corners_of(figure: Figure, scale: float = 1.0) -> np.ndarray:
    """``[corner, 2]`` m. For a disc, those of the square around it."""
    half = [figure.size[0]] * 2 if figure.shape == "disc" else np.r_[figure.size, 0, 0][:2] / 2
    corners = np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]]) * half if figure.outline is None else figure.outline
    angle = 0.0 if figure.shape == "disc" else figure.angle
    turn = np.array([[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]])
    return np.asarray(figure.pos + scale * corners @ turn)


def _ground(surface: Surface, picture: Picture) -> None:
    """A grid, the bounds, and a bar that gives the scale."""
    low, high = surface.corners
    wanted = (high - low).max() / 4
    pitch = max(p for k in (1, 2, 5) if (p := k * 10 ** math.floor(math.log10(wanted))) <= wanted)  # m
    for axis in (0, 1):
        for k in range(math.ceil(low[axis] / pitch), math.floor(high[axis] / pitch) + 1):
            surface.path(np.where(np.arange(2) == axis, k * pitch, surface.corners), _GRID, 1)
    fence = np.array([picture.bounds[axis] or surface.corners[:, axis] for axis in (0, 1)]).T
    for axis in (0, 1):
        for edge in picture.bounds[axis] or ():
            surface.path(np.where(np.arange(2) == axis, edge, fence), _BOUNDS, 1.2)
    start = low + 8 * surface.dot
    surface.path([start, np.add(start, (pitch, 0))], _BOUNDS, 2)
    surface.text(np.add(start, (pitch + 5 * surface.dot, 0)), f"{pitch:g} m", _BOUNDS, 11, "lm")


def _body(surface: Surface, figure: Figure, fill: Any, rim: Any, scale: float = 1.0) -> None:
    if figure.shape == "disc":
        radius = max(scale * figure.size[0], 1.5 * surface.dot)
        surface.disc(figure.pos, radius, fill)
        surface.disc(figure.pos, radius, rim, 1.3)
        return
    corners = corners_of(figure, scale)
    if figure.cells is not None:
        surface.cells(figure.cells, corners, fill)
    elif figure.shape in ("box", "polygon"):
        surface.polygon(corners, fill)
        surface.path([*corners, corners[0]], rim, 1.3)
    elif figure.role == "marker":
        surface.path([*corners, corners[0]] if figure.shape == "hollow" else corners[:2], (*rim[:3], 0.5), 4)
    else:
        surface.path([*corners, corners[0]] if figure.shape == "hollow" else corners[:2], fill, 3, rounded=True)


def _stacks(agents: Sequence[Figure]) -> list[list[Figure]]:
    """The agents, with those that would hide each other put together."""
    stacks: list[list[Figure]] = []
    for agent in sorted(agents, key=lambda figure: -figure.size.max()):
        near = (stack for stack in stacks if math.dist(stack[0].pos, agent.pos) < 0.25 * agent.size.min())
        if (stack := next(near, None)) is None:
            stacks.append([agent])
        else:
            stack.append(agent)
    return stacks


def _agents(surface: Surface, stack: Sequence[Figure], *, labelled: bool) -> None:
    """Stacked agents shrink towards the top of the stack, and are counted."""
    for k, agent in enumerate(stack):
        scale = 1 - k / len(stack)
        _body(surface, agent, agent.color, _WHITE if k else 0.65 * agent.color, scale)
        corners = corners_of(agent, scale)
        if agent.heading:
            reach = scale * agent.size[0] * (1 if agent.shape == "disc" else 0.5)
            turns = agent.angle + np.array([0, 0.6, -0.6])
            surface.polygon(agent.pos + reach * np.c_[np.cos(turns), np.sin(turns)] * [[0.95], [0.5], [0.5]], _WHITE)
    if len(stack) > 1:
        surface.text(corners_of(stack[0]).max(0), f"x{len(stack)}", _INK, 13, "lb")
    elif labelled and np.ptp(corners, axis=0).min() > (36 if agent.heading else 18) * surface.dot:
        surface.text(agent.pos, agent.name.rpartition("_")[2], _WHITE if agent.color.mean() < 0.55 else _INK, 12)


def _message(surface: Surface, speaker: Figure, message: np.ndarray) -> None:
    """A bar for each channel, above the speaker; or, of many channels, the number of the loudest."""
    foot = np.array([speaker.pos[0], corners_of(speaker)[:, 1].max() + 5 * surface.dot])
    if len(message) > _MOST_BARS:
        surface.text(foot, f"says {message.argmax()}" if message.any() else "", _INK, 12, "mb")
        return
    square, left = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * surface.dot, foot - (3 * len(message) * surface.dot, 0)
    for k, value in enumerate(message.clip(0, 1)):
        corner = np.add(left, (6 * k * surface.dot, 0))
        surface.polygon(corner + square * (4.5, 14), (*speaker.color, 0.18))
        if value > 0:
            surface.polygon(corner + square * (4.5, 14 * value), speaker.color)


def _mark(surface: Surface, mark: Mark) -> None:
    if mark.kind in ("disc", "ring"):
        surface.disc(mark.points[0], mark.detail, mark.color, 1.5 if mark.kind == "ring" else None)
    elif mark.kind == "line":
        surface.path(mark.points, mark.color, mark.detail)
    elif mark.kind == "polygon":
        surface.polygon(mark.points, mark.color)
    elif mark.kind == "text":
        surface.text(mark.points[0], str(mark.detail), mark.color)
