"""What all of mpe2's tasks share: discs, their actions, and the integrator."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from covey.scenarios.cooperative import Cooperative
from covey.sim import Blueprint, Canvas, Disc, Scenario, World

DT = 0.1  # s
DAMPING = 0.25  # the share of velocity that is lost in a step
STIFFNESS = 100.0  # N per m of overlap
MARGIN = 1e-3  # m over which the contact force bends in
MOVES = 5  # stay, left, right, down, up
MOST = 100  # discs of a kind
_TINY = 1e-12  # stands in for a length of 0 in a division


class Discs(NamedTuple):
    """A team of agents or landmarks."""

    number: int
    radius: float = 0.05  # m
    color: str = "grey"
    solid: bool = False
    """Whether it collides with the other solid ones."""
    start: float = 1.0
    """m: each coordinate starts uniformly within +/- this."""
    thrust: float = 5.0
    """N, of an agent. With 0 it cannot move."""
    top_speed: float | None = None  # m/s
    mass: float = 1.0  # kg
    words: int = 0
    """How many an agent can say."""


class MpeTask(Scenario):
    """A subclass lists its `agents` and `landmarks` in mpe2's order, and defines `observe` and `reward`."""

    max_steps = 25
    continuous_actions = False

    def agents(self) -> dict[str, Discs]:
        """By group. Each has at least one."""
        raise NotImplementedError

    def landmarks(self) -> dict[str, Discs]:
        """By team. Each has at least one."""
        raise NotImplementedError

    def build(self, world: Blueprint) -> None:
        world.configure(dt=DT)
        for name, kind in self.agents().items():
            moves = MOVES * bool(kind.thrust)
            discrete = spaces.Discrete(max(moves, 1) * max(kind.words, 1))
            space = spaces.Box(0, 1, (moves + kind.words,)) if world.continuous_actions else discrete
            world.add_agents(name, kind.number, Disc(kind.radius), action_space=space, collide=False, color=kind.color)
            if kind.words:
                world.remember(f"{name}_said", (kind.number, kind.words))
        for name, kind in self.landmarks().items():
            world.add_bodies(name, kind.number, Disc(kind.radius), collide=False, color=kind.color)

    def reset(self, world: World) -> None:
        for name, kind in (self.agents() | self.landmarks()).items():
            world[name].pos = world.uniform(kind.number, 2, low=-kind.start, high=kind.start)

    def advance(self, world: World, actions: Any) -> None:
        agents = self.agents()
        contacts = self.contact_forces(world)
        for name, kind in agents.items():
            move, words = _decode(actions[name] if len(agents) > 1 else actions, kind)
            if words is not None:
                world.memory[f"{name}_said"] = words
            if move is not None:
                team, force = world[name], kind.thrust * move + contacts.get(name, 0.0)
                team.pos = team.pos + DT * team.vel  # with the velocity from before the force acts
                vel = (1 - DAMPING) * team.vel + DT / kind.mass * force
                if kind.top_speed is not None:
                    vel = vel * (kind.top_speed / length(vel).clamp_min(kind.top_speed))[..., None]
                team.vel = vel

    def contact_forces(self, world: World) -> dict[str, Tensor]:
        """N, ``[env, agent, 2]``, on each solid group."""
        solids = {name: kind for name, kind in (self.agents() | self.landmarks()).items() if kind.solid}
        forces: dict[str, Any] = {}
        for name, other in itertools.product([name for name in self.agents() if name in solids], solids):
            away = -offsets(world[name].pos, world[other].pos)  # A disc's own is 0, and so is the force.
            distance = length(away)
            overlap = MARGIN * functional.softplus((solids[name].radius + solids[other].radius - distance) / MARGIN)
            push = away * (STIFFNESS * overlap / distance.clamp_min(_TINY))[..., None]
            forces[name] = forces.get(name, 0.0) + push.sum(2)
        return forces

    def touching(self, world: World, a: str, b: str) -> Tensor:
        """Bool ``[env, a, b]``: the discs overlap. Each overlaps itself."""
        kinds = self.agents() | self.landmarks()
        return distances(world, a, b) < kinds[a].radius + kinds[b].radius

    def by_group(self, world: World, *parts: Tensor) -> dict[str, Tensor]:
        """Each group's ``[env, agent, feature]``, from `parts` that have a row for every agent of the task."""
        groups = self.agents()
        return dict(zip(groups, world.join(*parts).split([kind.number for kind in groups.values()], 1), strict=True))

    def state(self, world: World) -> Tensor:
        """All agents' observations, end to end."""
        seen: Any = self.observe(world)
        return torch.cat([seen[name].flatten(1) for name in self.agents()], 1)

    def draw(self, world: World, canvas: Canvas) -> None:
        for name, kind in self.agents().items():
            if kind.words and world.steps[0] > 0:
                letters = [chr(ord("A") + word) for word in world.memory[f"{name}_said"][0].argmax(-1).tolist()]
                canvas.text(world[name].pos[0] + torch.tensor([0, kind.radius + 0.08]), letters)


class MpeTeamTask(MpeTask, Cooperative):
    """A task with ``info["team_return"]``."""

    def build(self, world: Blueprint) -> None:
        MpeTask.build(self, world)
        Cooperative.build(self, world)
        world.set_sides(list(self.agents()))


def length(vectors: Tensor) -> Tensor:
    """Along the last axis."""
    return vectors.square().sum(-1).sqrt()


def offsets(origins: Tensor, points: Tensor) -> Tensor:
    """m, ``[env, origin, point, 2]``, from ``[env, origin, 2]`` and ``[env, point, 2]``."""
    return points[:, None] - origins[:, :, None]


def distances(world: World, a: str, b: str) -> Tensor:
    """m, ``[env, a, b]``, between the centres of two teams' discs."""
    return length(offsets(world[a].pos, world[b].pos))


def positions(world: World, teams: Iterable[str]) -> Tensor:
    """m, ``[env, disc, 2]``: of those teams, one after the other."""
    return torch.cat([world[name].pos for name in teams], 1)


def velocities(world: World, teams: Iterable[str]) -> Tensor:
    """m/s, ``[env, disc, 2]``: likewise."""
    return torch.cat([world[name].vel for name in teams], 1)


def goal_positions(world: World) -> Tensor:
    """m, ``[env, goal, 2]``: of the landmarks that ``memory["goal"]`` picks."""
    return world["landmarks"].pos.take_along_dim(world.memory["goal"][..., None], 1)


def _decode(actions: Tensor, kind: Discs) -> tuple[Tensor | None, Tensor | None]:
    """The move ``[env, agent, 2]`` and the words ``[env, agent, word]``; or None, for a group without them."""
    moves = MOVES * bool(kind.thrust)
    if actions.is_floating_point():
        pushes, words = actions[..., :moves].clamp(0, 1), actions[..., moves:].clamp(0, 1)
    else:
        move, word = (actions % MOVES, actions // MOVES) if moves and kind.words else (actions, actions)
        pushes, words = one_hot(move, MOVES), one_hot(word, max(kind.words, 1))
    return pushes[..., 2::2] - pushes[..., 1::2] if moves else None, words if kind.words else None


def one_hot(index: Tensor, count: int) -> Tensor:
    """Float ``[..., count]``, and all zeros where `index` is out of range."""
    return (index[..., None] == torch.arange(count, device=index.device)).float()
