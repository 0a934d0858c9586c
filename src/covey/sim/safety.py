"""Fitting the safety filter to a team, and running it on the team's sensors."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.core.safety import SafetyRule
from covey.sim.bodies import Bodies
from covey.sim.controls import per_input
from covey.sim.dynamics.models import AccelerationLimits, speed_of
from covey.sim.lidar import Lidar
from covey.sim.odometry import Odometry
from covey.sim.plan import Plan, TeamPlan
from covey.sim.shapes import Disc
from covey.sim.variation import ends_of
from covey.util.options import Checked, option

MEMORY = "recent_motion"
_WIDEST_SPACING = math.radians(15.01)


@dataclass(frozen=True, kw_only=True)
class SafetyFilter(Checked):
    """Changes each command to the nearest after which the robot can still stop short of all that its lidar shows.

    It is for a disc with `DiffDrive` or `Kinematic`, and takes the robot's limits from what `add_agents` is given.
    docs/safety.md says what it guarantees.
    """

    margin: float = option(0.03, "m to keep from everything", above=0)
    lidar: str | None = option(None, "the name of the sensor to go by, if the team has several")


def sensors_of(team: TeamPlan) -> tuple[str, str | None]:
    """The names of its lidar, and of its odometry. Without that, the filter knows the true velocity."""
    assert team.agent is not None
    wanted = team.agent.safety.lidar
    lidars = [name for name, each in team.sensors.items() if isinstance(each, Lidar) and wanted in (None, name)]
    if len(lidars) != 1:
        raise ValueError(f"a SafetyFilter needs one Lidar, or the name of one among the sensors {list(team.sensors)}")
    odometries = (name for name, each in team.sensors.items() if isinstance(each, Odometry) and not each.pose)
    return lidars[0], next(odometries, None)


def rule_of(plan: Plan, team: TeamPlan) -> SafetyRule:
    assert team.agent is not None
    model, controls, dt = team.agent.dynamics, team.agent.controls, plan.settings.dt
    is_stock = isinstance(model, AccelerationLimits) and type(model).command is AccelerationLimits.command
    if not is_stock or len(model.ranges) != 2 or not isinstance(team.shape, Disc):
        raise ValueError("a SafetyFilter is for a Disc that has the dynamics DiffDrive() or Kinematic()")
    assert isinstance(model, AccelerationLimits)
    lidar: Any = team.sensors[sensors_of(team)[0]]
    scan, radius = lidar._described(), team.size.max().item()
    if not 0 < abs(scan["angle_increment"]) <= _WIDEST_SPACING or lidar._farthest_offset >= radius:
        raise ValueError("a SafetyFilter needs a lidar within the body, whose rays are at most 15 degrees apart")
    if lidar.range <= radius + team.agent.safety.margin:
        raise ValueError(
            f"a SafetyFilter needs a lidar that reaches beyond the body and its margin, not {lidar.range} m"
        )
    *ends, scale = (per_input(controls, key, model.ranges) for key in ("low", "range", "scale"))
    low, high = (tuple(pick(a, b) for a, b in zip(*(scale * end for end in ends), strict=True)) for pick in (min, max))
    wheeled, most = model.drive == "wheels", [max(-a, b) for a, b in zip(low, high, strict=True)]
    top_speed = most[0] if wheeled else math.hypot(*most)
    return SafetyRule(
        wheeled=wheeled,
        low=(float(low[0]), float(low[1])),
        high=(float(high[0]), float(high[1])),
        radius=radius,
        margin=team.agent.safety.margin,
        dt=dt,
        braking_time=float(top_speed / ends_of(model.max_acceleration or math.inf)[0]),
        turn_acceleration=model.max_turn_acceleration and ends_of(model.max_turn_acceleration)[1],
        delay=controls.delay,
        age=max(math.ceil(1 / (dt * ends_of(lidar.rate or math.inf)[0]) - 1e-6) - 1, 0),
        offset_x=ends_of(lidar.offset_x),
        offset_y=ends_of(lidar.offset_y),
        **{key: value for key, value in scan.items() if key != "offset"},
    )


def filtered(me: Bodies, inputs: Tensor) -> Tensor:
    """``[env, agent, 2]``"""
    rule, lidar, odometry = me._engine.prepared(_fitted, me.name)
    scan, sensor = me.sense(lidar), me._plan.sensors[lidar]
    scan = rule.range_max - scan if getattr(sensor, "proximity", False) else scan
    if odometry is None:
        velocity = torch.stack([speed_of(me), me.spin], -1) if rule.wheeled else me.vel
    elif not rule.wheeled:
        (ahead, left, _), cos, sin = me.sense(odometry).unbind(-1), me.angle.cos(), me.angle.sin()
        velocity = torch.stack([cos * ahead - sin * left, sin * ahead + cos * left], -1)
    else:
        velocity = me.sense(odometry)
    safe, recent = rule(inputs, scan, velocity, me.memory[MEMORY] if rule.remembered else inputs, me.angle)
    if rule.remembered:
        me.memory[MEMORY] = recent
    result: Tensor = safe
    return result


def _fitted(engine: Any, team: str) -> tuple[SafetyRule, str, str | None]:
    return rule_of(engine.plan, engine.plan.teams[team]), *sensors_of(engine.plan.teams[team])
