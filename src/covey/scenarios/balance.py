import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import steer
from covey.sim import Blueprint, Box, Controls, Disc, Line, Scenario, World, option

AGENT_RADIUS = 0.03  # m
PACKAGE_RADIUS = 0.05  # m
BEAM_LENGTH = 0.8  # m
BEAM_HEIGHT = -1 + 2 * AGENT_RADIUS  # m, at the start
PROGRESS_REWARD = 100.0  # per metre
FALL_REWARD = -10.0
VIEW = (-1.15, 1.15), (-1.15, 1.15)  # m


@dataclass(kw_only=True)
class Balance(Scenario):
    """Robots lift a beam against gravity, and carry the package that rolls on it to a goal.

    Observation: position, velocity, position minus the package's and minus the beam's, the package's
    position minus the goal's, its velocity, and the beam's velocity, spin and angle (modulo pi).
    The episode ends in success when the package touches the goal, and in failure when it or the beam falls.
    The beam is 0.8 m long, gravity is 0.05 m/s^2, and the goal lies within +/- 1 m along x, and 1 to 2 m up.
    """

    n_agents: int = option(3, "how many robots; no more fit under the beam", least=2, most=13)
    package_mass: float = option(5.0, "kg", above=0)
    random_package_pos_on_line: bool = option(True, "the package starts anywhere along the beam")
    stop_at_bounds: bool = option(False, "a body at the top or bottom edge loses its vertical speed")

    def build(self, world: Blueprint) -> None:
        world.configure(gravity=(0, -0.05), y_bounds=(-1, 1), stop_at_bounds=self.stop_at_bounds, view=VIEW)
        world.configure(solid=False)  # As in VMAS, the beam falls into the floor, which ends the episode.
        reach = (BEAM_LENGTH - AGENT_RADIUS) / 2
        row = [(x, -1.0) for x in torch.linspace(-reach, reach, self.n_agents).tolist()]
        world.add_agents("agents", self.n_agents, Disc(AGENT_RADIUS), pos=row, controls=Controls(scale=0.7))
        world.add_bodies("goal", 1, Disc(0.05), collide=False)
        on_beam = (0, BEAM_HEIGHT + PACKAGE_RADIUS)
        world.add_bodies("package", 1, Disc(PACKAGE_RADIUS), pos=on_beam, mass=self.package_mass, movable=True)
        world.add_bodies(
            "line", 1, Line(BEAM_LENGTH), pos=(0, BEAM_HEIGHT), mass=5, movable=True, rotatable=True, color="black"
        )
        world.add_bodies("floor", 1, Box(10, 1), pos=(0, -1.5 - AGENT_RADIUS))

    def reset(self, world: World) -> None:
        world.scatter("goal", within=((-1, 1), (0, 1)))
        room = 1 - BEAM_LENGTH / 2
        shift = world.uniform(1, low=-room, high=room)  # [env, 1]
        for team in ("agents", "line", "package"):
            world[team].pos[..., 0] += shift
        if self.random_package_pos_on_line:
            reach = BEAM_LENGTH / 2 - PACKAGE_RADIUS
            world["package"].pos[..., 0] += world.uniform(1, low=-reach, high=reach)

    def observe(self, world: World) -> Tensor:
        me, package, line = world["agents"], world["package"], world["line"]
        tilt = torch.stack([line.spin, line.angle % math.pi], -1)
        common = world.join(world.offset("goal", "package"), package.vel, line.vel, tilt)  # [env, 1, 8]
        return world.join(me.pos, me.vel, -world.offset("agents", "package"), -world.offset("agents", "line"), common)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        return {
            "progress": (PROGRESS_REWARD, world.progress("package", "goal")),
            "fall": (FALL_REWARD, self.fallen(world)),
        }

    def terminated(self, world: World) -> Tensor:
        return self.fallen(world) | self.success(world)

    def success(self, world: World) -> Tensor:
        return world.touching("package", "goal")[:, 0] > 0

    def fallen(self, world: World) -> Tensor:
        return (world.touching("line", "floor") + world.touching("package", "floor"))[:, 0] > 0

    def heuristic(self, world: World) -> Tensor:
        """Each robot keeps its place under the beam, and lifts so as to tilt the package towards the goal."""
        me, line, package = world["agents"], world["line"], world["package"]
        place = torch.linspace(-0.3, 0.3, self.n_agents, device=world.device)  # m along the beam
        to_goal, along = world.offset("package", "goal"), world.offset("line", "package")[..., 0]
        aim = (along + to_goal[..., 0]).clamp(-0.3, 0.3) - along
        tilt = (4 * package.vel[..., 0] - aim).clamp(-0.2, 0.2)  # rad
        lift = 0.45 + to_goal[..., 1].clamp(-0.2, 0.5) + 12 * place * (tilt - line.angle) + 3 * place * along
        return torch.stack([steer(me, line.pos + place[:, None] - me.pos)[..., 0], lift], -1)
