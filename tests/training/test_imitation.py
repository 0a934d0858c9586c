import gymnasium.spaces as gym
import numpy as np
import pytest
import torch

import covey
from covey.connectors import RescaleActions
from covey.core.heads import Heads
from covey.nn.distribution import ActionDistribution, Gaussian
from tests.support.envs import Bandit, Recall
from tests.support.games import Nim, Tug, perfect

QUIET = {"verbose": False}


def test_the_loss_is_a_masked_cross_entropy_and_a_squared_error_in_half_ranges():
    heads = Heads(gym.Tuple([gym.Discrete(3), gym.Box(0, 4, (2,))]), {})
    parts = [torch.tensor([[np.log(3), 0, 9]]).float(), Gaussian(torch.tensor([[1.0, 2.0]]), torch.tensor(-5.0))]
    policy = ActionDistribution(heads, parts, (torch.tensor([[True, True, False]]), None))
    assert policy.miss([torch.tensor([1]), torch.tensor([[2.0, 0.0]])]) == pytest.approx(np.log(4) + 0.5**2 + 1)


def test_a_heuristics_clone_plays_well_keeps_exploring_and_starts_a_run(tmp_path):
    options = {"env_args": {"n_agents": 2}, **QUIET}
    clone = covey.imitate("navigation", "heuristic", steps=30_000, out=tmp_path, **options)
    assert covey.evaluate(clone, episodes=100).success_rate > 0.8
    assert clone.inspect(torch.zeros(1, 2, 18)).std.mean() == pytest.approx(1.2)  # the preset's
    for start in (clone, tmp_path):
        policy = covey.train("navigation", steps=250, init_from=start, algo_args={"lr": 1e-5}, **options)
        assert covey.evaluate(policy, episodes=100).success_rate > 0.8
    with pytest.raises(ValueError, match="holds a run already"):
        covey.imitate("navigation", "heuristic", out=tmp_path)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("algo", ["ppo", "dqn", "sac", "td3"])
def test_every_kind_of_actor_clones_a_function_in_a_game_of_turns_with_masks(algo):
    options = {"env_args": {"piles": tuple(range(1, 12))}, **QUIET}
    clone = covey.imitate(Nim, lambda step: perfect(step["agents"]), algo, steps=8000, **options)
    assert [clone.act_single(n, np.arange(3) < n) for n in range(1, 12)] == [0, 1, 2, 0, 0, 1, 2, 0, 0, 1, 2]
    covey.train(Nim, algo, steps=50, init_from=clone, **options)


def test_a_policy_is_cloned_for_each_group_through_connectors():
    expert = covey.imitate(Tug, "heuristic", steps=10_000, **QUIET)
    clone = covey.imitate(Tug, expert, "matd3", steps=10_000, connectors=[RescaleActions(0, 10)], **QUIET)
    for action in clone(covey.make(Tug, 50).reset()).values():
        assert (action - 0.5).abs().mean() < 0.03


def test_recorded_episodes_teach_a_memory():
    episodes = [{"obs": np.array([cue, 2, 2, 3, 2]), "action": [0, 0, 0, cue]} for cue in (0, 1)]
    clone = covey.imitate(Recall, episodes, steps=10_000, algo_args={"memory": "gru"}, **QUIET)
    assert covey.evaluate(clone, Recall, episodes=50).return_mean == 1


def test_recordings_of_several_groups_keep_their_agents_apart():
    obs = torch.rand(50, 2, 2) * 2 - 1
    episode = {"red": {"obs": obs, "action": obs}, "blue": {"obs": obs, "action": -obs}}
    clone = covey.imitate(Tug, [episode], steps=20_000, **QUIET)
    assert (clone.act(obs, group="red") - obs).abs().mean() < 0.03
    assert (clone.act(obs, group="blue") + obs).abs().mean() < 0.03


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "empty"),
        ([{"obs": np.zeros((3, 1)), "actions": [0, 0, 0]}], "Did you mean 'action'"),
        ([{"obs": np.zeros((5, 1)), "action": [0, 0, 0]}], "episode 0 of 'agents': obs"),
        ([{"obs": np.zeros((1, 1)), "action": [2]}], "episode 0 of 'agents'"),
        ([{"obs": np.zeros((1, 1)), "action": [1], "mask": [[1, 0]]}], "episode 0 of 'agents'.*(illegal|mask)"),
        ([{"obs": np.full((1, 1), np.nan), "action": [1]}], "finite"),
        ([np.zeros(3)], "episode 0 is not"),
    ],
)
def test_a_bad_recording_is_refused_with_its_place(episodes, message):
    with pytest.raises(ValueError, match=message):
        covey.imitate(Bandit(gym.Discrete(2)), episodes, steps=10)


def test_an_expert_that_breaks_the_rules_is_refused():
    with pytest.raises(ValueError, match=r"illegal|mask"):
        covey.imitate(Nim, lambda step: torch.full_like(step["agents"].obs, 2), steps=500)
    with pytest.raises(ValueError, match="cannot be cloned"):
        covey.imitate(Nim, "random", "dreamer")


def test_a_setting_of_the_optimiser_applies_to_the_cloning():
    def clone(**settings):
        keywords = {"steps": 400, "num_envs": 4, "algo_args": settings, "verbose": False}
        return covey.imitate("navigation", "heuristic", **keywords).act(torch.ones(1, 4, 18))

    usual = clone()
    assert torch.equal(usual, clone(gamma=0.5))
    for name, value in {"lr": 1e-4, "epochs": 1, "minibatch_size": 16}.items():
        assert not torch.equal(usual, clone(**{name: value})), name


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"algo_args": {"memory_units": 7}}, "memory_units has no effect without memory"),
        ({"algo_args": {"sequence_length": 7}}, "sequence_length has no effect without memory"),
        ({"env_args": {"collisions": False, "n_lidar_rays": 3}}, "n_lidar_rays has no effect without collisions"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(keywords, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        covey.imitate("navigation", "heuristic", steps=40, num_envs=2, out=tmp_path, **keywords)
    assert not any(tmp_path.iterdir())
