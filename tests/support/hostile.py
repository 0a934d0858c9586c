"""Robots whose drivers do their best to crash."""

import math

import numpy as np
import torch

import covey
from covey import dynamics
from covey.scenarios.fleet.buildings import CELL, buildings
from tests.support.worlds import sandbox


def robots(*, wheeled=True, safe=True, count=1, envs=1, plans=None, radius=0.11, speed=0.22, turn=2.84, dt=0.2, **rest):
    """`rest` has the `delay`, the `acceleration` and `turn_acceleration`, and the options of the lidar."""
    limits = {f"max_{key}": rest.pop(key, None) for key in ("acceleration", "turn_acceleration")}
    controls = covey.Controls(range=(speed, turn if wheeled else speed), delay=rest.pop("delay", 0))
    lidar = covey.Lidar(rest.pop("rays", 360), 3.5, **rest)

    def build(world):
        world.configure(dt=dt)
        model = (dynamics.DiffDrive if wheeled else dynamics.Kinematic)(**limits)
        parts = {"dynamics": model, "controls": controls, "sensors": {"scan": lidar}}
        world.add_agents("agents", count, covey.Disc(radius), safety=covey.SafetyFilter() if safe else None, **parts)
        world.add_map("walls", buildings(8, 4.0, 1) if plans is None else plans, cell=CELL, enclosed=True)

    def reset(world):
        world.scatter("agents", within="walls", gap=2 * radius + 0.05, avoid="walls")
        world["agents"].angle = world.uniform(count, high=7)

    return sandbox(build, envs, {"compile": False}, reset=reset, observe=lambda world: world["agents"].sense("scan"))


def drive(env, steps, seed=0):
    """The least clearance from a wall (m), the share of robots that touched another, and the mean metres driven.

    Each robot changes now and then between random commands, extreme ones, ramming what is nearest, and spinning.
    """
    world, me, generator = env.world, env.world["agents"], torch.Generator().manual_seed(seed)
    high = torch.from_numpy(np.array(env.groups["agents"].action_space.high))
    wheeled, batch = bool(high[0] != high[1]), me.angle.shape
    least, touched, driven, mood = math.inf, torch.zeros(batch, dtype=torch.bool), 0.0, torch.zeros(batch)
    scan = env.observe()["agents"].obs
    for step in range(steps):
        draw = torch.rand(*batch, 4, generator=generator)
        mood = (5 * draw[..., 2]).floor().where((draw[..., 3] < 0.08) | (step == 0), mood)
        bearing = scan.where(scan > 0, 9).argmin(-1) * math.tau / scan.shape[-1]
        if wheeled:
            ram = torch.stack([bearing.cos().sign(), 3 * bearing.sin() * bearing.cos().sign()], -1)
        else:
            ram = 2 * torch.stack([(bearing + me.angle).cos(), (bearing + me.angle).sin()], -1)
        noise = 2 * draw[..., :2] - 1
        moods = torch.stack([noise, noise.sign(), ram, torch.ones_like(noise), torch.eye(2)[0].expand_as(noise)], -2)
        chosen = moods.gather(2, mood.long()[..., None, None].expand(*batch, 1, 2))[:, :, 0]
        scan = env.step(high * chosen.clamp(-1, 1))["agents"].obs
        least = min(least, world.clearance("agents", "walls").min().item())
        touched |= world.touching("agents") > 0
        driven += (me.pos - me.prev_pos).norm(dim=-1).mean().item()
    return least, touched.float().mean().item(), driven
