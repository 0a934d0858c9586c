import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey import dynamics
from covey.scenarios import BUILT_IN
from tests.support.worlds import sandbox


def crowd(mass, team=None, **constants):
    def build(world):
        world.configure(**constants)
        controls = covey.Controls(range=float(torch.tensor(mass).min()))
        world.add_agents("agents", 12, covey.Disc(0.1), mass=mass, controls=controls, **team or {})
        world.add_bodies("room", 1, covey.Box(1.1, 1.1, hollow=True))

    return sandbox(build, 8, reset=lambda world: world.scatter("agents", within=(-0.42, 0.42), gap=0.18))


def final_speed(env):
    for t in range(160):
        env.step(env.sample_actions() if t < 60 else torch.zeros(8, 12, 2))
    return env.world["agents"].vel.norm(dim=-1).max()


@pytest.mark.parametrize(
    ("mass", "keywords", "substeps"),
    [
        (1.0, {}, 1),
        (0.7, {}, 1),
        (0.15, {}, math.ceil(0.1 * math.sqrt(200 / 0.15))),
        ((0.01, 0.04, *[1] * 10), {}, math.ceil(0.1 * math.sqrt(100 * (100 + 25)))),
        (1.0, {"contact_stiffness": 5000, "dt": 0.055}, 6),
        (0.011, {"team": {"collide": "room"}}, 10),
        (0.01, {"team": {"collide": False}}, 1),
        (0.01, {"team": {"dynamics": dynamics.Kinematic()}}, 1),
    ],
)
def test_substeps_follow_the_quickest_contact_and_a_stable_world_keeps_one(mass, keywords, substeps):
    with warnings.catch_warnings(action="error"):
        assert crowd(mass, **keywords)._plan.settings.substeps == substeps


@settings(max_examples=12)
@given(st.floats(0.02, 5), st.sampled_from([100, 1000]), st.sampled_from([0.05, 0.1]))
def test_a_crowd_left_alone_comes_to_rest(mass, stiffness, dt):
    assert final_speed(crowd(mass, contact_stiffness=stiffness, dt=dt)) < 0.01


def test_too_few_substeps_explode_with_a_warning_whose_number_does():
    with pytest.warns(UserWarning, match=r"substeps=1, contacts between 'agents' and 'agents'.*substeps=4\) would do"):
        assert final_speed(crowd(0.15, substeps=1)) > 1
    assert final_speed(crowd(0.15, substeps=4)) < 0.01
    with pytest.raises(ValueError, match="would need 44,721 substeps"):
        crowd(1e-9)


def test_a_mass_that_is_lowered_later_gets_one_warning_if_substeps_were_set():
    env = crowd(1.0, substeps=1)
    env.step(env.sample_actions())
    env.world["agents"].mass[3] *= 0.3
    with pytest.warns(UserWarning, match=r"substeps=3\)") as told:
        [env.step(env.sample_actions()) for _ in range(3)]
    assert len(told) == 1


def test_and_otherwise_is_refused_with_the_number_to_set():
    def lighten(world):
        world["agents"].mass = 0.15

    env = sandbox(lambda world: world.add_agents("agents", 2, covey.Disc()), reset=lighten)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"world.configure\(substeps=4\)"):
            env.step(env.sample_actions())
    env.world["agents"].mass = 0.8
    env.step(env.sample_actions())


def test_a_lock_on_a_small_body_gets_the_substeps_that_it_needs():
    def build(world):
        world.add_agents("agents", 2, covey.Disc(0.02), pos=[(0, 0), (0.04, 0)], dynamics=dynamics.Rotation())
        world.add_pins(("agents", 0), ("agents", 1), at_a=(1, 0), at_b=(-1, 0), locked=True)

    env = sandbox(build)
    assert env._plan.settings.substeps == pytest.approx(0.1 * math.sqrt(2 / (0.02**2 / 2)), abs=1)
    for _ in range(30):
        env.step(torch.tensor([[[0.01], [-0.01]]]))
    assert env.world["agents"].angle.diff().abs() < 0.05


def test_no_built_in_scenario_is_changed_or_warned_of():
    for name in BUILT_IN:
        with warnings.catch_warnings(action="error"):
            plan = covey.make(name)._plan
        assert plan.substeps_given or plan.settings.substeps == 1, name
