"""`imitate` learns from all of its data, and only the expert's agents."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import covey
from covey.adapters import recordings
from covey.adapters.playback import Playback
from covey.policy.facade import mapping_of
from tests.support.games import Tug

PLACES = torch.linspace(0, 1, 1000)[:, None]


class Road(gymnasium.Env):
    """It shows how much of its episode has passed."""

    observation_space, action_space = gym.Box(0, 1, (1,)), gym.Discrete(2)

    def __init__(self, length=1000):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.float32([0]), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t / self.length]), 0.0, self.t == self.length, False, {}


def turn(place):
    return (place[..., 0] > 0.5).long()


def played_back(lengths, turns, *, shuffled):
    """``[turn, env]``: the number of each step that five envs show."""
    env, numbers = covey.make(Road), torch.arange(sum(lengths)).split(lengths)
    recording = recordings.read(env, [{"obs": each[:, None].float(), "action": 0 * each} for each in numbers])
    playback = Playback(env, recording, 5, 0, shuffled=shuffled)
    steps = [playback.reset(), *(playback.step(playback.actions()) for _ in range(turns - 1))]
    return torch.stack([step["agents"].obs.flatten().long() for step in steps]), steps


def test_a_shuffled_pass_has_each_step_once():
    seen, _ = played_back([90, 3, 7], 40, shuffled=True)
    assert [each.flatten().sort().values.tolist() for each in seen.split(20)] == [[*range(100)]] * 2
    assert seen[:4].max() - seen[:4].min() > 50


def test_for_a_memory_the_steps_stay_in_order_and_are_all_reached():
    seen, steps = played_back([90, 3, 7], 40, shuffled=False)
    assert ((seen[1:] - seen[:-1]) % 100 == 1).all()
    assert seen.unique().tolist() == [*range(100)]
    assert torch.equal(torch.stack([step.done for step in steps[1:]]), torch.isin(seen[1:], torch.tensor([0, 90, 93])))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("expert", "env_args"),
    [
        ([{"obs": PLACES, "action": turn(PLACES)}], {}),
        (lambda step: turn(step["agents"].obs), {"length": 400}),
        (lambda step: turn(step["agents"].obs), {"max_steps": 1000}),
    ],
    ids=["recorded", "live", "longer than an env's share"],
)
def test_both_halves_of_a_long_episode_are_learned(expert, env_args):
    clone = covey.imitate(Road, expert, steps=10_000, env_args=env_args, verbose=False)
    assert (clone.act(PLACES[:, None]).flatten() == turn(PLACES)).float().mean() > 0.95


def pulls(frame):
    return torch.full_like(frame.obs, 0.25)


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("opponent", ["random", "frozen", "heuristic", pulls])
def test_an_experts_opponent_stays_as_it_was(opponent, tmp_path):
    options = {"steps": 64, "num_envs": 4, "verbose": False}
    opponent = covey.train(Tug, seed=1, **options) if opponent == "frozen" else opponent
    expert = covey.train(Tug, policies={"blue": opponent, "red_0": "left", "red_1": "right"}, **options)
    clone = covey.imitate(Tug, expert, out=tmp_path, **options)
    env = covey.make(Tug, 3)
    step = env.reset()
    for each in (clone, covey.load(tmp_path, code={"pulls": pulls} if opponent is pulls else {})):
        assert [*mapping_of(each).learning] == ["left", "right"]
        assert torch.equal(each(step)["blue"], mapping_of(expert).fork(0)(step)["blue"])
