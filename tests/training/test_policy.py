import numpy as np
import pytest
import torch

import covey
from tests.support.tasks import lure, robots
from tests.support.worlds import scenario

DISCRETE = {"continuous_actions": False}


@pytest.fixture(scope="module")
def policy():
    return covey.train("navigation", steps=2000, verbose=False)


@pytest.fixture(scope="module")
def masked():
    return covey.train(lure(), steps=2000, env_args=DISCRETE, verbose=False)


def test_every_way_of_acting_gives_the_same_action(policy):
    step = covey.make("navigation", 3).reset()
    obs = step["agents"].obs
    action = policy.act(obs)
    assert torch.equal(policy(step)["agents"], action)
    assert torch.equal(policy.act(obs.double().numpy(), group="agents"), action)
    single = policy.act_single(obs[2, 1].numpy())
    assert isinstance(single, np.ndarray)
    np.testing.assert_allclose(single, action[2, 1], atol=1e-6)


def test_acting_is_deterministic_unless_asked_and_stays_in_range(policy):
    obs = torch.randn(50, 7, 18)  # Shared weights serve a team of any size.
    assert torch.equal(policy.act(obs), policy.act(obs))
    drawn = policy.act(obs, deterministic=False)
    assert not torch.equal(drawn, policy.act(obs, deterministic=False))
    assert drawn.abs().max() == 1
    assert (policy.log_prob(obs, policy.act(obs)) >= policy.log_prob(obs, drawn)).all()


def test_acting_and_evaluating_do_not_move_the_normaliser(policy):
    obs = torch.randn(2, 4, 18)
    before = policy.act(obs)
    policy.act(100 * obs)
    covey.evaluate(policy, episodes=3)
    assert torch.equal(policy.act(obs), before)


def test_a_policy_trained_with_masks_obeys_them_and_refuses_to_act_without(masked):
    obs, only_four = torch.ones(100, 1, 1), (torch.arange(9) == 4).expand(100, 1, 9)
    assert (masked.act(obs, only_four, deterministic=False) == 4).all()
    assert masked.act_single([1.0], np.int8(only_four[0, 0].numpy())) == 4
    assert masked.log_prob(obs[:2], torch.tensor([[4], [5]]), only_four[:2]).tolist() == [[0], [-np.inf]]
    with pytest.raises(ValueError, match="trained with action masks"):
        masked.act(obs)
    assert masked.act(obs, allow_unmasked=True).shape == (100, 1)
    with pytest.raises(ValueError, match="no legal choice"):
        masked.act(obs, torch.zeros_like(only_four))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: p.act(torch.zeros(4, 18)), r"shape \[env, agent, 18\], got \[4, 18\]"),
        (lambda p: p.act(torch.zeros(1, 4, 17)), r"shape \[1, 4, 18\], got \[1, 4, 17\]"),
        (lambda p: p.act(torch.full((1, 4, 18), torch.nan)), "NaN"),
        (lambda p: p.act(torch.zeros(1, 4, 18), group="agent"), "Did you mean 'agents'"),
        (lambda p: p(torch.zeros(1, 4, 18)), "called with a Step"),
        (
            lambda p: covey.evaluate(p, "balance"),
            "differs between training and this env: one has the observation_space",
        ),
        (
            lambda p: covey.evaluate(p, env_args=DISCRETE),
            "differs between training and this env: one has the action_space",
        ),
        (lambda p: covey.evaluate(p, episodes=0), "episodes must be at least 1"),
    ],
)
def test_bad_input_is_refused(policy, call, message):
    with pytest.raises(ValueError, match=message):
        call(policy)


def test_evaluation_does_not_overcount_short_episodes():
    def terminated(world):  # One step in the even envs, and nine in the odd ones.
        return world.steps >= world["agents"].mass[:, 0]

    def reward(world):
        return {"one": torch.ones(world.num_envs), "own": torch.tensor([0.0, 2.0]).expand(world.num_envs, 2)}

    env = covey.make(scenario(robots(2), terminated=terminated, reward=reward, success=lambda w: w.steps > 1), 4)
    env.world["agents"].mass[1::2] = 9
    result = covey.evaluate("random", env, episodes=20)
    assert (result.episodes, result.length_mean, result.success_rate) == (20, 5, 0.5)
    assert (result.return_mean, result.return_std) == (10, 8)
    assert result.groups["agents"].reward_terms == {"one": 5, "own": 5}
    assert covey.evaluate("random", env, episodes=7).episodes == 7


def test_evaluation_repeats_for_a_seed_and_counts_illegal_actions(policy):
    first, again, other = (covey.evaluate(policy, episodes=4, seed=s, deterministic=False) for s in (1, 1, 2))
    assert first == again != other
    reckless = covey.evaluate(
        lambda step: torch.full((3, 1), 8), lure(), episodes=3, env_args=DISCRETE | {"illegal": "pass"}
    )
    assert (reckless.illegal_actions, reckless.success_rate) == (150, None)
