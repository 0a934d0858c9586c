from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.parts import Shaped, either_side
from covey.sim import Blueprint, Canvas, Disc, World, option

TRACK_RADIUS = 0.5  # m
WANTED_SPEED = 1.0  # m/s
ROD_LENGTH = 0.2  # m


@dataclass(kw_only=True)
class BallTrajectory(Shaped):
    """Two robots take a ball round a circle, at 1 m/s.

    The circle reaches +/- 0.5 m. Observation: position, velocity, position minus the ball's, and position again.
    Each reward is the fall in a cost, times its factor. Only the time limit ends an episode.
    """

    joints: bool = option(True, "rods join the robots to the ball")
    speed_shaping_factor: float = option(1.0, "per m/s of error in the ball's speed")
    pos_shaping_factor: float = option(0.0, "per m^0.5: the root of the ball's distance from the circle")
    dist_shaping_factor: float = option(0.0, "per metre from each robot to the ball")

    def build(self, world: Blueprint) -> None:
        world.configure(drag=0, substeps=5, contact_stiffness=400)
        world.add_agents("agents", 2, Disc(0.03), drag=0.25)
        world.add_bodies("ball", 1, Disc(0.06), movable=True, linear_friction=0.04)
        if self.joints:
            world.configure(substeps=15, contact_stiffness=1500, joint_stiffness=900)
            world.add_rods("rods", "agents", "ball", ROD_LENGTH)
        world.remember("costs", 3)

    def reset(self, world: World) -> None:
        world.scatter("ball", within=(-TRACK_RADIUS, TRACK_RADIUS))
        world["agents"].pos = world["ball"].pos
        world["agents"].pos[..., :1] += ROD_LENGTH * either_side(world, shuffle=True)

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        return world.join(me.pos, me.vel, -world.offset("agents", "ball"), me.pos)

    def costs(self, world: World) -> Tensor:
        ball, apart = world["ball"], world.distance("agents", "ball").sum(-1, keepdim=True)
        off_track = (ball.pos.norm(dim=-1) - TRACK_RADIUS).abs().clamp_min(1e-12).sqrt()
        return torch.cat([(ball.vel.norm(dim=-1) - WANTED_SPEED).abs(), off_track, apart], -1)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        speed, track, nearness = self.gains(world).unbind(-1)
        return {
            "speed": (self.speed_shaping_factor, speed),
            "track": (self.pos_shaping_factor, track),
            "nearness": (self.dist_shaping_factor, nearness),
        }

    def draw(self, world: World, canvas: Canvas) -> None:
        canvas.disc((0, 0), TRACK_RADIUS, "green", fill=False)
