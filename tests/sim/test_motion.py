"""Free motion and action decoding, against formulas and against VMAS."""

import pytest
import torch
from gymnasium import spaces as gym
from vmas.simulator import core

import covey
from tests.support import peer
from tests.support.tasks import robots
from tests.support.worlds import close, push, sandbox


def robot(make=None, team=None, **settings):
    def build(world):
        world.configure(**settings)
        robots(**team or {})(world)

    return sandbox(build, make=make)


@pytest.mark.parametrize(("substeps", "xs"), [(1, [0.01, 0.0275, 0.050625]), (2, [0.0075, 0.0225, 0.043125])])
def test_a_pushed_robot_follows_semi_implicit_euler_with_drag_once_per_step(substeps, xs):
    env = robot(substeps=substeps)
    me = env.world["agents"]
    for x, speed in zip(xs, [0.1, 0.175, 0.23125], strict=True):
        push(env, (1.0, 0.0))
        close(me.pos, [x, 0])
        close(me.vel, [speed, 0])
    for _ in range(60):
        push(env, (1.0, 0.0))
    close(me.vel, [0.4, 0])


def test_changing_a_mass_changes_the_motion_of_that_env_alone():
    env = sandbox(robots(), 2)
    env.world["agents"].mass[1] = 4
    push(env, (1.0, 0.0))
    close(env.world["agents"].vel[:, 0, 0], [0.1, 0.025])


@pytest.mark.parametrize(("stop", "speed"), [(False, 0.4), (True, 0.0)])
def test_bounds_hold_the_centre_and_keep_velocity_unless_told_to_stop(stop, speed):
    env = robot(x_bounds=(-1, 0.1), stop_at_bounds=stop)
    for _ in range(60):
        push(env, (1.0, 1.0))
    close(env.world["agents"].pos[..., 0], 0.1)
    close(env.world["agents"].vel, [speed, 0.4])


def test_fixed_bodies_do_not_move():
    env = robot(team={"movable": False, "rotatable": False}, gravity=(0, -1))
    env.world["agents"].torque = 1.0
    push(env, (1.0, 0.0))
    assert not env.world["agents"].pos.any()
    assert not env.world["agents"].angle.any()


CASES = {
    "plain": ({}, {}, {}),
    "world": (
        {
            "dt": 0.05,
            "substeps": 3,
            "drag": 0.1,
            "linear_friction": 0.8,
            "angular_friction": 2.0,
            "gravity": (0.1, -0.5),
        },
        {},
        {},
    ),
    "own": (
        {"linear_friction": 0.1, "gravity": (0.0, -0.2)},
        {"mass": 2.5, "drag": 0.0, "linear_friction": 3.0, "angular_friction": 9.0, "gravity": (0.3, 0.1)},
        {},
    ),
    "lengths": (
        {"substeps": 2},
        {},
        {"max_force": ("max_f", 0.5), "max_speed": ("max_speed", 0.2), "max_torque": ("max_t", 0.002)},
    ),
    "axes": (
        {},
        {},
        {"max_axis_force": ("f_range", 0.5), "max_axis_speed": ("v_range", 0.2), "max_torque": ("t_range", 0.002)},
    ),
}


@pytest.mark.parametrize("shape", ["disc", "line", "box"])
@pytest.mark.parametrize("case", CASES)
def test_friction_gravity_limits_and_bounds_match_vmas(case, shape):
    settings, own, limits = CASES[case]
    theirs = core.World(200, torch.device("cpu"), x_semidim=0.9, y_semidim=0.8, **settings)
    agent = core.Agent("a", shape=peer.vmas_shape(peer.SHAPES[shape]), **own, **dict(limits.values()))
    theirs.add_agent(agent)

    def build(world):
        world.configure(x_bounds=(-0.9, 0.9), y_bounds=(-0.8, 0.8), **settings)
        world.add_agents("agents", 1, peer.SHAPES[shape], **own, **{name: value for name, (_, value) in limits.items()})

    env, teams = sandbox(build, 200), {"agents": [agent]}
    peer.shake(agent, 1.0)
    agent.state.vel[0], agent.state.ang_vel[0] = 0, 0
    agent.state.force, agent.state.torque = 2 * torch.rand(200, 2) - 1, 0.005 * torch.randn(200, 1)
    peer.copy_state(teams, env.world)
    env.world["agents"].torque = agent.state.torque
    env.step(agent.state.force[:, None])
    theirs.step()
    errors = peer.errors(teams, env.world)
    assert max(errors["pos"].max(), errors["angle"].max()) < peer.POSITION
    assert max(errors["vel"].max(), errors["spin"].max()) < peer.VELOCITY


def forces(controls, actions):
    env = sandbox(robots(len(actions), controls=controls), make={"continuous_actions": False})
    env.step(torch.tensor([actions]))
    return env.groups["agents"].action_space, env.world["agents"].force[0]


def test_the_nine_discrete_actions_start_with_rest():
    space, force = forces(covey.Controls(), list(range(9)))
    assert space == gym.Discrete(9)
    assert force.tolist() == [[0, 0], [0, -1], [0, 1], [-1, 0], [-1, -1], [-1, 1], [1, 0], [1, -1], [1, 1]]


def test_levels_ranges_and_scales_may_differ_between_inputs():
    keywords = {"levels": (5, 2), "range": (2, 1), "scale": (1, 3)}
    space, force = forces(covey.Controls(**keywords, multidiscrete=True), [[0, 0], [1, 1], [2, 0], [3, 0], [4, 1]])
    assert space == gym.MultiDiscrete([5, 2])
    assert force.tolist() == [[0, -3], [-2, 3], [-1, -3], [1, -3], [2, 3]]
    assert torch.equal(forces(covey.Controls(**keywords), [0, 3, 4, 6, 9])[1], force)


def test_continuous_actions_are_clamped_and_then_scaled():
    env = robot(team={"controls": covey.Controls(range=(2, 0.5), scale=3)})
    push(env, (1.5, -9.0))
    assert env.world["agents"].force.tolist() == [[[4.5, -1.5]]]


@pytest.mark.parametrize(
    ("field", "value"), [("mass", -1.0), ("mass", 0.0), ("size", -0.1), ("pos", torch.nan), ("vel", torch.inf)]
)
def test_a_state_that_physics_cannot_use_is_refused_before_it_runs(field, value):
    env = sandbox(robots(2), 3)
    getattr(env.world["agents"], field)[2, 1] = value
    with pytest.raises(ValueError, match=f"env 2: the {field} of agents_1 must be"):
        push(env, (1.0, 0.0))
    assert not env.world["agents"].pos[0].any()
