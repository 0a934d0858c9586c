"""The safety filter: by its formula, and against drivers who try to crash."""

import math

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import covey
from covey import dynamics
from covey.core.safety import SafetyRule
from covey.scenarios.fleet.buildings import buildings
from tests.support.hostile import drive, robots
from tests.support.worlds import close, sandbox

ANGLES = torch.arange(360) * math.tau / 360
BURGER = {"radius": 0.11, "margin": 0.03, "dt": 0.2, "braking_time": 0.088, "turn_acceleration": 3.2, "delay": 0}
BURGER |= {"age": 0, "rays": 360, "angle_min": 0.0, "angle_increment": math.tau / 360, "range_min": 0.12}
BURGER |= {"range_max": 3.5, "offset_x": (0, 0), "offset_y": (0, 0)}
WHEELS = SafetyRule(wheeled=True, low=(-0.22, -2.84), high=(0.22, 2.84), **BURGER)
SLIDES = SafetyRule(wheeled=False, low=(-0.22, -0.22), high=(0.22, 0.22), **BURGER)
OPEN = torch.full((360,), math.inf)


def wall_ahead(distance):
    return (distance / ANGLES.cos()).where(ANGLES.cos() > 0.01, math.inf)


def safe(rule, command, scan, velocity=(0.0, 0.0)):
    return rule(torch.tensor(command), scan, torch.tensor(velocity), torch.zeros(0, 2))[0]


@pytest.mark.parametrize("rule", [WHEELS, SLIDES])
def test_in_open_space_a_command_passes_unchanged(rule):
    commands = torch.tensor(rule.high) * (2 * torch.rand(2, 500, 2, generator=torch.Generator().manual_seed(0)) - 1)
    assert torch.equal(rule(commands[0], OPEN.expand(500, -1), commands[1], torch.zeros(500, 0, 2))[0], commands[0])


def test_before_a_wall_the_speed_is_that_which_covers_half_the_gap():
    gap = 0.2 * (1 - math.radians(2.5)) - 0.11 - 0.03  # m, with the allowance for a corner between two rays
    close(safe(WHEELS, (0.22, 0.0), wall_ahead(0.2)), (gap / 2 / (0.2 + 0.044), 0), 1e-3)
    close(safe(WHEELS, (-0.22, 0.0), wall_ahead(0.14)), (-0.22, 0))
    close(safe(WHEELS, (0.22, 2.0), wall_ahead(0.14)), (0, 2))
    close(safe(WHEELS, (0.0, 2.0), wall_ahead(0.14), velocity=(0.22, 0.0)), (0, 0))  # It must brake straight.


@pytest.mark.parametrize("distance", [0.14, 0.17, 0.2])
def test_a_holonomic_robot_gets_the_nearest_command_that_would_pass_unchanged(distance):
    grid, scan = torch.cartesian_prod(*[torch.linspace(-0.22, 0.22, 89)] * 2), wall_ahead(distance)
    found = SLIDES(grid, scan.expand(len(grid), -1), 0 * grid, torch.zeros(len(grid), 0, 2))[0]
    passing, wanted, found = grid[(found == grid).all(-1)], grid[::23], found[::23]
    assert 0.3 < len(passing) / len(grid) < 0.7
    close((found - wanted).norm(dim=-1), torch.cdist(wanted, passing).amin(-1), 0.006)


@pytest.mark.parametrize("unknown", [math.nan, 0.0, -math.inf, 0.05, -1.0])
@pytest.mark.parametrize("rule", [WHEELS, SLIDES])
def test_a_robot_does_not_drive_into_the_unknown_but_a_lone_ray_does_not_stop_it(rule, unknown):
    assert safe(rule, (0.22, 0.0), OPEN.where(ANGLES.cos() < 0.98, unknown))[0] <= 0.02
    close(safe(rule, (0.22, 0.0), torch.full((360,), unknown)), (0, 0))
    close(safe(rule, (0.22, 0.0), OPEN.where(ANGLES > 0, unknown)), (0.22, 0))
    assert safe(rule, (0.22, 0.0), wall_ahead(0.14).where(ANGLES > 0, unknown))[0] <= 0


ANYTHING = st.floats(width=32)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(ANYTHING, min_size=12, max_size=12), st.tuples(*[ANYTHING] * 4), st.sampled_from([WHEELS, SLIDES]))
def test_any_numbers_give_a_command_within_the_limits(readings, rest, rule):
    command = safe(rule, rest[:2], torch.tensor(readings).repeat_interleave(30), rest[2:])
    assert (command.abs() <= torch.tensor(rule.high)).all()
    assert all(map(math.isfinite, rest)) or not command.any()


@pytest.mark.parametrize("wheeled", [True, False])
def test_hostile_drivers_crash_without_the_filter_and_not_with_it(wheeled):
    figures = {"wheeled": wheeled, "count": 4, "envs": 8, "acceleration": 2.5, "rays": 120}
    least, touched, driven = drive(robots(safe=False, **figures), 100)
    assert least < 0 < touched
    least, touched, safely_driven = drive(robots(**figures), 100)
    assert (least > 0.015, touched, safely_driven > driven / 2) == (True, 0, True)


def either(low, high):
    return st.floats(low, high) | st.just((low, high))


ROBOTS = st.fixed_dictionaries(
    {
        "wheeled": st.booleans(),
        "radius": st.floats(0.08, 0.2),
        "speed": st.floats(0.15, 1.2),
        "turn": st.floats(1.5, 6),
        "dt": st.sampled_from([0.2, 0.1, 0.05]),
        "delay": st.integers(0, 4),
        "acceleration": st.none() | either(0.5, 5.0),
        "turn_acceleration": st.none() | either(1.0, 8.0),
        "rays": st.sampled_from([120, 180, 360]),
        "offset_x": st.just(0.0) | either(-0.04, 0.04),
        "min_range": either(0.0, 0.12),
        "dropout": either(0.0, 0.05),
        "noise": either(0.0, 0.005),
        "rate": st.none() | either(4.0, 10.0),
    }
)


@pytest.mark.slow
@settings(max_examples=25, deadline=None, derandomize=True, phases=[Phase.generate])
@given(ROBOTS, st.integers(0, 1000))
def test_in_a_million_steps_no_robot_touches_a_wall(figures, seed):
    least, _, driven = drive(robots(envs=160, plans=buildings(8, 4.0, seed), **figures), 250, seed)
    assert least > 0
    assert driven > 0.2


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"dynamics": dynamics.Holonomic()}, "DiffDrive"),
        ({"shape": covey.Box()}, "Disc"),
        ({"sensors": {}}, "needs one Lidar"),
        ({"sensors": {"scan": covey.Lidar(8)}}, "15 degrees"),
        ({"sensors": {"scan": covey.Lidar(90, offset_x=0.2)}}, "within the body"),
        ({"sensors": {"scan": covey.Lidar(90, 0.12)}}, "reaches beyond"),
    ],
)
def test_a_robot_that_the_filter_cannot_keep_safe_is_refused(parts, message):
    usual = {"shape": covey.Disc(0.1), "dynamics": dynamics.DiffDrive(), "sensors": {"scan": covey.Lidar(90)}}
    with pytest.raises(ValueError, match=f"team 'agents'.*{message}"):
        sandbox(lambda world: world.add_agents("agents", 1, safety=covey.SafetyFilter(), **usual | parts))


def test_what_a_lidar_does_not_cover_is_unknown():
    env = robots(plans=np.zeros((60, 60), bool), start=-2.4, end=2.4, rays=240)
    env.world["agents"].pos = (3, 3)
    for speed, moves in ((-0.2, False), (0.2, True)):
        env.step(torch.tensor([[[speed, 0.0]]]))
        assert bool(env.world["agents"].vel.any()) == moves
