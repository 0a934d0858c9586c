import math
from dataclasses import dataclass

from torch import Tensor

from covey.scenarios.parts import direction, either_side, steer
from covey.sim import Blueprint, Disc, Scenario, World, option

RADIUS = 0.03  # m, of the robots and the ball
ROD_LENGTH = 0.25  # m
SIDE, END = 0.125, 1.0  # m from the middle of the track to its walls
TOLERANCE = 0.01  # m


@dataclass(kw_only=True)
class BuzzWire(Scenario):
    """Two robots, each joined to a ball by a rod, carry it along a narrow track without touching the sides.

    The track is 0.25 m wide, and reaches +/- 1 m. Observation: position, velocity, and position minus the goal's.
    The episode ends in success when the ball is on the goal, and in failure when anything touches the track.
    """

    random_start_angle: bool = option(True, "the rods start up to 30 degrees from level")
    pos_shaping_factor: float = option(1.0, "reward per metre of progress")
    collision_reward: float = option(-10.0, "reward for each touch")

    def build(self, world: Blueprint) -> None:
        world.configure(substeps=15, joint_stiffness=900, contact_stiffness=1500)
        world.add_agents("agents", 2, Disc(RADIUS))
        world.add_bodies("goal", 1, Disc(RADIUS), collide=False)
        world.add_bodies("ball", 1, Disc(RADIUS), movable=True)
        world.add_rods("rods", "agents", "ball", ROD_LENGTH, color="grey")
        world.add_walls("track", [(SIDE, END), (-SIDE, END), (-SIDE, -END), (SIDE, -END), (SIDE, END)])

    def reset(self, world: World) -> None:
        world.scatter("ball", within=((-RADIUS, RADIUS), (2 * RADIUS - END, -RADIUS)))
        world.scatter("goal", within=((-RADIUS, RADIUS), (2 * TOLERANCE - RADIUS, END - 2 * RADIUS)))
        angle = world.uniform(1, low=-math.pi / 6, high=math.pi / 6) * self.random_start_angle
        world["agents"].pos = world["ball"].pos + ROD_LENGTH * either_side(world, shuffle=False) * direction(angle)

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        return world.join(me.pos, me.vel, -world.offset("agents", "goal"))

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        return {
            "progress": (self.pos_shaping_factor, world.progress("ball", "goal")),
            "collision": (self.collision_reward, self.touches(world)),
        }

    def touches(self, world: World) -> Tensor:
        return world.touching("agents", "track").sum(-1) + world.touching("ball", "track")[:, 0]

    def terminated(self, world: World) -> Tensor:
        return self.success(world) | (self.touches(world) > 0)

    def success(self, world: World) -> Tensor:
        return world.all_within("ball", "goal", TOLERANCE)

    def heuristic(self, world: World) -> Tensor:
        """Each robot goes to a rod's length beside a point that leads the ball to the goal."""
        me, ball = world["agents"], world["ball"]
        ahead = ball.pos + (world.offset("ball", "goal") * me.pos.new_tensor([1, 6])).clamp(-ROD_LENGTH, ROD_LENGTH)
        beside = ROD_LENGTH * either_side(world, shuffle=False) * me.pos.new_tensor([1, 0])
        return steer(me, ahead + beside - me.pos)
