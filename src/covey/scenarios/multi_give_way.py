from dataclasses import dataclass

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
