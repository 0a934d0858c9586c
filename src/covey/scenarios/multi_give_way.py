from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.corridors import END, GOAL, SIDE, START, Corridors
from covey.scenarios.parts import NEAR_MISS, jittered
from covey.sim import Blueprint, Controls, World, option

ARMS = ((-1, 0), (0, 1), (1, 0), (0, -1))


@dataclass(kw_only=True)
class MultiGiveWay(Corridors):
    """Robots meet at a crossing of narrow corridors, and each must reach the end of the next.

    Observation: position, velocity, position minus the goal's, and the distance to the goal.
    The corridors are 0.4 m wide, and reach +/- 2.5 m. It is a success if all are on their goals when time is up.
    """

    n_agents: int = option(4, "how many robots", least=1, most=4)
    u_range: float = option(0.5, "m/s: the most that a robot can ask for", above=0)
    shared_rew: bool = option(True, "reward each robot for the whole team's progress")
    agent_collision_penalty: float = option(-0.1, "reward per step for each robot touched")

    def build(self, world: Blueprint) -> None:
        starts = [(START * x, START * y) for x, y in ARMS[: self.n_agents]]
        goals = [(GOAL * ARMS[i - 1][0], GOAL * ARMS[i - 1][1]) for i in range(self.n_agents)]
        self.add_robots(
            world, starts, goals, dynamics=self.controller(self.u_range), controls=Controls(range=self.u_range)
        )
        arm = (SIDE, SIDE), (END, SIDE), (END, -SIDE), (SIDE, -SIDE)
        world.add_walls("walls", *([(a * x - b * y, a * y + b * x) for a, b in arm] for x, y in ARMS))

    def reset(self, world: World) -> None:
        """Every episode starts as `build` left it."""

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        obs = world.join(me.pos, me.vel, world.offset("goals", "agents"), world.distance("agents", "goals"))
        return jittered(world, obs, self.obs_noise)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        weight, progress = self.pos_shaping_factor, world.progress("agents", "goals")
        if not weight:  # With no shaping, distance itself has a small cost.
            weight, progress = -1e-4, world.distance("agents", "goals")
        return {
            "progress": (weight, progress.sum(-1) if self.shared_rew else progress),
            "arrival": (self.final_reward, self.success(world)),
            "collision": (self.agent_collision_penalty, world.touching("agents", margin=NEAR_MISS)),
        }

    def heuristic(self, world: World) -> Tensor:
        """Robots 0 to 3 start in the west, north, east and south arms, and each one's goal is behind another.

        So robot 3 stands aside in the east arm while 0 and then 1 cross, and in the south arm while 2 does.
        """
        pos, count = world["agents"].pos, self.n_agents
        homes = pos.new_tensor([ARMS[i - 1] for i in range(len(ARMS))]) * GOAL
        x, y = torch.cat([pos, homes[count:].expand(len(pos), -1, -1)], 1).unbind(-1)  # An absent robot is no obstacle.
        west_is_free = y[:, 0] < -0.4
        north_is_free, third_is_home = west_is_free & (x[:, 1] < -0.4), y[:, 2] > 0.4
        south_is_free = (x[:, 3] > 0.35) | (y[:, 0] < -0.1)
        third_may_go = north_is_free & ((y[:, 3] < -0.35) | (x[:, 2] < 0.1) | (count < len(ARMS)))
        free = torch.stack([south_is_free, west_is_free, third_may_go, third_is_home], -1)
        waiting = pos.new_tensor([[-0.7, 0], [0, 0.7], [1.2, 0], [0, -0.6]])
        waiting = waiting.where(north_is_free[:, None, None], torch.cat([waiting[:3], pos.new_tensor([[0.6, 0]])]))
        return self.drive(world, homes.where(free[..., None], waiting)[:, :count], self.u_range)
