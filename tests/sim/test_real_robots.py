"""Limits on acceleration, one-sided ranges, and the faults of lidars and odometry."""

import math

import pytest
import torch

import covey
from covey import dynamics
from tests.support.worlds import close, push, sandbox

BOTH_WAYS = pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])


def robot(envs=1, make=None, **parts):
    """It faces a wall that is 1 m away."""

    def build(world):
        world.add_agents("agents", 1, covey.Disc(0.1), **{"dynamics": dynamics.DiffDrive()} | parts)
        world.add_walls("walls", [(1, -9), (1, 9)])

    def observe(world):
        return world.join(*(world["agents"].sense(name) for name in parts.get("sensors", ())), world["agents"].angle)

    return sandbox(build, envs, make, observe=observe)


def readings(env, action=(0.0, 0.0)):
    return push(env, action)["agents"].obs[:, 0, :-1]


def test_a_robot_gains_and_loses_speed_at_its_limits():
    env = robot(dynamics=dynamics.DiffDrive(max_acceleration=2, max_turn_acceleration=3))
    me, seen = env.world["agents"], []
    for action in [(0.5, 1.0)] * 4 + [(-0.1, 0.0)] * 3:
        push(env, action)
        seen.append([(me.vel * torch.stack([me.angle.cos(), me.angle.sin()], -1)).sum().item(), me.spin.item()])
    close(torch.tensor(seen).T, [[0.2, 0.4, 0.5, 0.5, 0.3, 0.1, -0.1], [0.3, 0.6, 0.9, 1.0, 0.7, 0.4, 0.1]], 1e-5)


def test_the_limit_is_on_the_whole_of_a_holonomic_velocity_and_on_a_bicycles_speed():
    push(env := robot(dynamics=dynamics.Kinematic(max_acceleration=1)), (0.3, 0.4))
    close(env.world["agents"].vel, (0.06, 0.08))
    env = robot(dynamics=dynamics.Bicycle(max_acceleration=1))
    for _ in range(3):
        push(env, (-1.0, 0.4))
    close(env.world["agents"].vel.norm(), 0.3)


@BOTH_WAYS
def test_a_range_is_drawn_for_each_env_and_holds_for_an_episode(compile):
    env = robot(500, {"max_steps": 3, "compile": compile}, dynamics=dynamics.DiffDrive(max_acceleration=(1, 2)))
    speeds = [(push(env, (1.0, 0.0)), env.world["agents"].vel[:, 0, 0].clone())[1] for _ in range(4)]
    close(speeds[1], 2 * speeds[0])
    close(speeds[0].quantile(torch.tensor([0, 0.5, 1])), (0.1, 0.15, 0.2), 0.01)
    assert torch.corrcoef(torch.stack([speeds[0], speeds[3]]))[0, 1].abs() < 0.15


def test_a_range_may_be_one_sided():
    controls = covey.Controls(range=(0.4, 2), low=(0, -1), multidiscrete=True)
    env = robot(controls=controls)
    assert env.groups["agents"].action_space.low.tolist() == [0, -1]
    push(env, (-0.4, -2.0))
    close(torch.cat([env.world["agents"].vel[0], env.world["agents"].spin], -1), (0, 0, -1))
    env = robot(3, {"continuous_actions": False}, controls=controls)
    env.step(torch.arange(3)[:, None, None].expand(3, 1, 2))
    close(env.world["agents"].vel.norm(dim=-1)[:, 0], (0, 0.2, 0.4))
    close(env.world["agents"].spin[:, 0], (0, -1, 2))


@BOTH_WAYS
def test_a_lidar_measures_from_where_it_is_mounted(compile):
    env = robot(make={"compile": compile}, sensors={"scan": covey.Lidar(4, 2, offset_x=0.08, offset_y=0.05)})
    close(readings(env), (0.92, 2, 2, 2))
    env.world["agents"].angle = math.pi / 2
    close(readings(env), (2, 2, 2, 1.05), 1e-5)
    spread = readings(robot(300, sensors={"scan": covey.Lidar(1, 2, offset_x=(-0.05, 0.05))}))
    close(torch.stack([spread.min(), spread.max()]), (0.95, 1.05), 0.003)


def test_a_mounted_lidar_has_the_gradient_of_its_lever():
    env = robot(make={"differentiable": True}, sensors={"scan": covey.Lidar(1, 2, offset_y=0.05)})
    action = torch.zeros(1, 1, 2, requires_grad=True)
    env.step(action)["agents"].obs[0, 0, 0].backward()
    close(action.grad, (-0.1, 0.1 * 0.05), 1e-5)


@pytest.mark.parametrize("proximity", [False, True])
def test_a_hit_that_is_too_near_or_dropped_reads_as_a_distance_of_0(proximity):
    def distances(envs, **faults):
        found = readings(robot(envs, sensors={"scan": covey.Lidar(8, 2, proximity=proximity, **faults)}))
        return 2 - found if proximity else found

    close(distances(1, min_range=1.2), (0, 2**0.5, 2, 2, 2, 2, 2, 2**0.5), 1e-5)
    assert (distances(1000, dropout=0.2) == 0).float().mean() == pytest.approx(0.2, abs=0.015)


@BOTH_WAYS
def test_a_slow_lidar_holds_its_scan_also_through_a_snapshot(compile):
    env = robot(make={"compile": compile, "max_steps": 8}, sensors={"scan": covey.Lidar(1, 2, rate=4)})
    seen = [readings(env, (0.1, 0.0)).item() for _ in range(4)]
    assert env.restore(env.snapshot())["agents"].obs[0, 0, 0] == seen[-1]
    seen += [readings(env, (0.1, 0.0)).item() for _ in range(4)]
    close(torch.tensor(seen), (1, 1, 0.97, 0.97, 0.95, 0.95, 0.95, 1), 1e-5)


@BOTH_WAYS
def test_odometry_errs_as_it_is_told_and_its_pose_drifts(compile):
    errors = {"speed_error": 0.1, "turn_error": -0.5}
    sensors = {"speeds": covey.Odometry(**errors), "pose": covey.Odometry(pose=True, **errors)}
    env = robot(make={"compile": compile}, sensors=sensors, pos=(-1, 0))
    for _ in range(10):
        seen = readings(env, (0.5, 1.0))
        env.observe()
    close(seen, (0.55, 0.5, -1 + 1.1 * math.sin(0.5), 1.1 * (1 - math.cos(0.5)), 0.5), 1e-3)


def test_odometry_is_noisy_and_in_the_bodys_frame():
    sensors = {"speeds": covey.Odometry(speed_noise=0.02, turn_noise=0.1)}
    seen = readings(robot(2000, sensors=sensors, dynamics=dynamics.Kinematic(), angle=math.pi / 2), (0.5, 0.0))
    close(seen.mean(0), (0, -0.5, 0), 0.008)
    close(seen.std(0) / torch.tensor([0.02, 0.02, 0.1]), 1, 0.06)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: covey.Lidar(dropout=(0.2, 0.1)), "low end first"),
        (lambda: covey.Lidar(min_range=1), "less than its range"),
        (lambda: covey.Controls(low=0.1), "at most 0"),
        (lambda: dynamics.DiffDrive(max_acceleration=(0, 1)), "above 0"),
    ],
)
def test_figures_that_cannot_be_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
