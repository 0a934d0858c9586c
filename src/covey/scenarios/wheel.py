import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import direction, steer
from covey.sim import Blueprint, Canvas, Controls, Disc, Line, Scenario, World, option


@dataclass(kw_only=True)
class Wheel(Scenario):
    """Robots push a heavy bar round its pivot, at a set speed.

    Observation: position, velocity, the offsets to the pivot and to the bar's two ends, the bar's angle (modulo pi)
    and speed, and that speed's error. Robots start within +/- 1 m. Only the time limit ends an episode.
    """

    n_agents: int = option(4, "how many robots", least=1)
    line_length: float = option(2.0, "m", above=0)
    line_mass: float = option(30.0, "kg", above=0)
    desired_velocity: float = option(0.05, "rad/s, either way round", least=0)

    def build(self, world: Blueprint) -> None:
        world.add_agents("agents", self.n_agents, Disc(0.03), controls=Controls(scale=0.6))
        world.add_bodies("line", 1, Line(self.line_length), rotatable=True, mass=self.line_mass, color="black")

    def reset(self, world: World) -> None:
        world.scatter("agents", within=(-1, 1))
        world["line"].angle = world.uniform(1, low=-math.pi / 2, high=math.pi / 2)

    def observe(self, world: World) -> Tensor:
        me, line, to_pivot = world["agents"], world["line"], world.offset("agents", "line")
        arm = self.line_length / 2 * direction(line.angle)
        turning = torch.stack([line.angle % math.pi, line.spin.abs(), self.error(world)], -1)
        return world.join(me.pos, me.vel, to_pivot, to_pivot + arm, to_pivot - arm, turning)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        return {"speed": (-1, self.error(world))}

    def error(self, world: World) -> Tensor:
        """``[env, 1]`` rad/s"""
        return (world["line"].spin.abs() - self.desired_velocity).abs()

    def draw(self, world: World, canvas: Canvas) -> None:
        canvas.disc(world["line"].pos, 0.03, "black")

    def heuristic(self, world: World) -> Tensor:
        """Push anticlockwise near the end of the arm that lies ahead, and ease off near the wanted speed."""
        me, line = world["agents"], world["line"]
        across = direction(line.angle + math.pi / 2)
        side = -(me.pos * across).sum(-1, keepdim=True).sign()
        press = 0.03 + 5 * (self.desired_velocity - line.spin[..., None])  # m past the bar
        return steer(me, side * (0.45 * self.line_length * direction(line.angle) + press * across) - me.pos)
