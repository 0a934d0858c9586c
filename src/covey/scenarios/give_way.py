import math
from dataclasses import dataclass

import torch
from torch import Tensor

from covey.scenarios.corridors import END, GOAL, SIDE, START, Corridors
from covey.scenarios.parts import NEAR_MISS, jittered
from covey.sim import Blueprint, Controls, World, option

BAY = SIDE + 0.48  # m from the corridor's axis to the back of a bay
SPAWN_NOISE = 0.02  # m


@dataclass(kw_only=True)
class GiveWay(Corridors):
    """Two robots must swap ends of a corridor, so one has to wait in a bay.

    It is 0.4 m wide, and reaches +/- 2.5 m. Observation: position, velocity, and if asked for, position minus the
    other's. It is a success if both are on their goals as the episode ends, which takes a `max_steps` of over 160.
    """

    v_range: float = option(0.5, "m/s: the top speed along each axis", above=0)
    use_velocity_controller: bool = option(True, "actions are velocities, not forces")
    dt_delay: int = option(0, "steps before an action takes effect", least=0, most=1000)
    mirror_passage: bool = option(False, "there is a bay on each side")
    done_on_completion: bool = option(False, "success ends the episode")
    observe_rel_pos: bool = option(False, "observe its position minus the other's")
    energy_rew_coeff: float = option(0.0, "reward lost per step for the greatest force")
    agent_collision_penalty: float = option(0.0, "reward per step for touching the other")
    passage_collision_penalty: float = option(0.0, "reward per step for each wall of a bay touched")
    obstacle_collision_penalty: float = option(0.0, "reward per step for each other wall touched")

    def build(self, world: Blueprint) -> None:
        world.configure(dt=0.05, view=((-END - 0.2, END + 0.2), (-0.9, 0.9)))
        steered = self.use_velocity_controller
        self.add_robots(
            world,
            [(-START, 0), (START, 0)],
            [(GOAL, 0), (-GOAL, 0)],
            dynamics=self.controller(self.v_range) if steered else None,
            controls=Controls(range=self.v_range if steered else self.max_force, delay=self.dt_delay),
            max_axis_speed=self.v_range,
        )
        halves = [[(k * SIDE, SIDE), (k * END, SIDE), (k * END, -SIDE)] for k in (-1, 1)]
        floor = [[(k * SIDE, -SIDE), (k * END, -SIDE)] for k in (-1, 1)]
        world.add_walls("walls", *halves, *(floor if self.mirror_passage else [[(-END, -SIDE), (END, -SIDE)]]))
        sides = (1, -1) if self.mirror_passage else (1,)
        world.add_walls(
            "bays", *([(-SIDE, k * SIDE), (-SIDE, k * BAY), (SIDE, k * BAY), (SIDE, k * SIDE)] for k in sides)
        )

    def reset(self, world: World) -> None:
        world["agents"].pos += world.uniform(2, 2, low=-SPAWN_NOISE, high=SPAWN_NOISE)

    def observe(self, world: World) -> Tensor:
        me = world["agents"]
        other = [me.pos - me.pos.flip(1)] if self.observe_rel_pos else []
        return jittered(world, world.join(me.pos, me.vel, *other), self.obs_noise)

    def reward(self, world: World) -> dict[str, tuple[float, Tensor]]:
        terms = {
            "progress": (self.pos_shaping_factor, world.progress("agents", "goals").sum(-1)),
            "arrival": (self.final_reward, self.success(world)),
        }
        if self.energy_rew_coeff:
            terms["energy"] = -self.energy_rew_coeff / math.sqrt(2) / self.max_force, world["agents"].force.norm(dim=-1)
        penalties = self.agent_collision_penalty, self.passage_collision_penalty, self.obstacle_collision_penalty
        for team, penalty in zip(("agents", "bays", "walls"), penalties, strict=True):
            if penalty:
                terms[f"touching_{team}"] = penalty, world.touching("agents", team, margin=NEAR_MISS)
        return terms

    def terminated(self, world: World) -> Tensor | None:
        return self.success(world) if self.done_on_completion else None

    def heuristic(self, world: World) -> Tensor:
        """The first robot waits in the bay until the second has passed, which waits until it is in there."""
        me = world["agents"]
        x, y = me.pos.unbind(-1)
        passed = x[:, 1] < x[:, 0] - 0.1
        free = torch.stack([passed, passed | (y[:, 0] > 0.3)], -1)
        targets = world["goals"].pos.where(free[..., None], me.pos.new_tensor([[0, 0.45], [0.7, 0]]))
        velocity = self.drive(world, targets, self.v_range)
        if self.use_velocity_controller:
            return velocity
        return (4 * (velocity - me.vel)).clamp(-self.max_force, self.max_force)
