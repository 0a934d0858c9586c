import pytest
import torch

import covey
from covey.scenarios.warehouse import DOCKS, DROP, PICK, WAIT


def use_hands(env, *hands):
    return env.step({"agents": {"drive": torch.zeros(1, 2, 2), "hand": torch.tensor([hands])}})["agents"]


@pytest.fixture
def env():
    """Two robots are in reach of one package, and the second is nearer."""
    env = covey.make("warehouse", n_agents=2, n_packages=1, arrival_rate=0, illegal="pass")
    env.reset()
    env.world["agents"].pos, env.world["packages"].pos = [(-0.15, 0), (0.1, 0)], (0, 0)
    env.world.memory["address"] = 1
    env.observe()
    return env


def test_only_the_nearer_robot_can_pick_and_it_can_drop_only_at_the_right_dock(env):
    assert env.observe()["agents"].mask["hand"].tolist() == [[[True, False, False], [True, True, False]]]
    assert use_hands(env, WAIT, PICK).reward.tolist() == [[0, 0.25]]
    assert not env.world["packages"].active.any()
    for dock, allowed in zip(DOCKS, (False, True), strict=True):
        env.world["agents"].pos[0, 1] = torch.tensor(dock)
        assert env.observe()["agents"].mask["hand"][0, 1].tolist() == [True, False, allowed]
    frame = use_hands(env, WAIT, DROP)
    assert frame.reward.tolist() == [[0, 1]]
    assert not frame.mask["hand"][..., 1:].any()


def test_an_illegal_pick_or_drop_that_is_let_through_does_nothing(env):
    assert not use_hands(env, PICK, DROP).reward.any()
    assert env.world["packages"].active.all()
    assert env.illegal_actions == 2


def test_packages_are_replaced_at_the_arrival_rate():
    env = covey.make("warehouse", 2000, arrival_rate=0.3)
    env.reset()
    env.world["packages"].active = False
    env.observe()
    env.step(env.sample_actions())
    assert env.world["packages"].active.float().mean() == pytest.approx(0.3, abs=0.02)
