"""Drag, friction, limits, noise and delay that differ between envs and bodies."""

import copy

import pytest
import torch

import covey
from covey import dynamics
from tests.support.worlds import sandbox

VALUES = {
    "drag": [0.0, 0.6],
    "linear_friction": [0.2, 0.7],
    "angular_friction": [1.0, 9.0],
    "max_speed": [0.1, 0.3],
    "max_axis_speed": [0.1, 0.2],
    "max_force": [0.2, 0.9],
    "max_axis_force": [0.2, 0.6],
    "max_torque": [0.001, 0.01],
}
PUSH = torch.tensor([1.0, -0.5, 0.02])


def robots(envs=1, make=None, team=None, **hooks):
    def build(world):
        world.add_agents(
            "agents", 2, covey.Disc(), collide=False, **{"dynamics": dynamics.Holonomic(rotation=True)} | (team or {})
        )

    return sandbox(build, envs, make, **hooks)


def driven(env, steps=5):
    for _ in range(steps):
        env.step(PUSH.expand(env.num_envs, 2, 3))
    return torch.cat([env.world["agents"].pos, env.world["agents"].angle[..., None]], -1)


@pytest.mark.parametrize("name", VALUES)
def test_each_body_moves_as_if_its_team_were_built_with_its_value(name):
    low, high = (driven(robots(team={name: value}))[0, 0] for value in VALUES[name])
    assert not torch.allclose(low, high)
    env = robots(2)
    driven(env, 1)  # It has run without them.
    setattr(env.world["agents"], name, torch.tensor([VALUES[name], VALUES[name][::-1]]))
    env.reset()
    torch.testing.assert_close(driven(env), torch.stack([low, high, high, low]).view(2, 2, 3))


def randomize(world):
    me = world["agents"]
    me.drag, me.max_force = world.uniform(2, low=0.1, high=0.4), world.uniform(1, low=0.3, high=1)
    me.noise, me.delay = world.uniform(1, high=0.01), world.integers(2, below=3)


def test_a_hook_draws_them_for_each_episode_and_that_compiles():
    team = {"controls": covey.Controls(delay=2)}
    eager, compiled = (robots(20, {"compile": flag, "max_steps": 4}, team, reset=randomize) for flag in (False, True))
    first = eager.world["agents"].drag.clone()
    torch.testing.assert_close(driven(compiled, 7), driven(eager, 7))
    assert torch.equal(compiled.world["agents"].delay, eager.world["agents"].delay)
    assert len(torch.cat([first, eager.world["agents"].drag]).unique()) == 80


def test_a_compiled_step_follows_a_constant_that_is_first_set_later():
    env = robots(make={"compile": True})
    driven(env, 3)
    env.world["agents"].max_speed[:, 1] = 0.05
    driven(env, 1)
    speed = env.world["agents"].vel.norm(dim=-1)[0]
    assert speed[0] > 0.2
    assert speed[1] == pytest.approx(0.05)


def test_each_has_its_own_delay_and_noise():
    env = robots(2, team={"controls": covey.Controls(delay=3)})
    env.world["agents"].delay = [[0, 1], [3, 2]]
    for t in range(1, 6):
        env.step(torch.full((2, 2, 3), t / 8))
        assert torch.equal(env.world["agents"].force[..., 0], (t - env.world["agents"].delay).clamp_min(0) / 8)

    for declared, shares in ((0.0, [1, 1]), ((0.02, 0.01, 0.0), [1, 0.5])):
        env = robots(4000, team={"controls": covey.Controls(noise=declared)})
        env.world["agents"].noise = [0.1, 0.4]
        env.step(torch.zeros(4000, 2, 3))
        expected = torch.tensor([[0.1], [0.4]]) * torch.tensor(shares)
        torch.testing.assert_close(env.world["agents"].force.std(0), expected, rtol=0.05, atol=0)


def test_snapshots_and_copies_carry_them():
    env, fresh = robots(), robots()
    env.world["agents"].drag = 0.9
    fresh.restore(env.snapshot())
    clone = copy.deepcopy(env)
    assert torch.equal(expected := driven(env), driven(fresh))
    assert torch.equal(expected, driven(clone))
    assert not torch.allclose(expected, driven(robots()))


def test_drag_has_a_gradient():
    env, drag = robots(make={"differentiable": True}), torch.tensor(0.3, requires_grad=True)
    env.world["agents"].drag = drag
    driven(env, 2)[0, 0, 0].backward()  # x = h^2 F (1 + (1 - drag) + 1)
    assert drag.grad == pytest.approx(-0.01)


def test_the_shield_knows_each_robots_force_limit():
    def build(world):
        world.configure(x_bounds=(-9, 0.1), drag=0)
        world.add_agents("agents", 2, covey.Disc(), pos=[(0, 0), (0, 5)])

    world = sandbox(build, make={"continuous_actions": False}).world
    world["agents"].vel = (0.2, 0)
    world["agents"].max_force = [1, 0.2]  # They need 2 cm and 10 cm to stop.
    assert world.safe_moves("agents")[0, :, 0].tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "value", "team", "message"),
    [
        ("drag", 1.5, {}, "from 0 to 1, got 1.5"),
        ("max_speed", float("nan"), {}, "at least 0, got nan"),
        ("noise", [1, 2, 3], {}, r"must broadcast to shape \[1, 2\]"),
        ("delay", 1, {}, r"Controls\(delay=0\)"),
        ("delay", 0.5, {"controls": covey.Controls(delay=1)}, "whole"),
        ("drag", 0.1, {"dynamics": dynamics.DiffDrive()}, "no use for drag"),
    ],
)
def test_a_value_that_cannot_be_is_refused(name, value, team, message):
    with pytest.raises(ValueError, match=message):
        setattr(robots(team=team).world["agents"], name, value)
