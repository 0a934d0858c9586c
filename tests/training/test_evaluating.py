"""Evaluation leaves training's random streams alone, and gives no score for NaN."""

import json
import math
import random
import sys
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch

import covey
from covey.api.tracking import WandbReporter
from covey.cli.main import main
from covey.policy.facade import mapping_of
from tests.support.envs import Counter


class Draw(gymnasium.Env):
    """Its tasks come from the global generators, which it seeds."""

    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            random.seed(seed), np.random.seed(seed), torch.default_generator.manual_seed(seed)
        self.task = random.random(), np.random.rand(), torch.rand(()).item()
        return np.zeros(1, "f"), {}

    def step(self, action):
        return np.zeros(1, "f"), 0.0, True, False, {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def tasks_of(**keywords):
    class Logged(Draw):
        def step(self, action):
            tasks.append(self.task)
            return super().step(action)

    tasks = []
    covey.train(Logged, steps=48, num_envs=2, algo_args={"rollout_steps": 4}, verbose=False, **keywords)
    return tasks


@pytest.mark.parametrize(
    "keywords",
    [
        {"eval_every": 16, "eval_env": Draw, "eval_episodes": 2},
        {"callbacks": [lambda _, policy: covey.evaluate(policy, Draw, episodes=2)]},
        {"callbacks": [lambda *_: covey.make(Draw, 2).reset(seed=3)]},
    ],
)
def test_training_plays_the_episodes_that_it_would_without_evaluation(keywords):
    assert tasks_of(**keywords) == tasks_of()


def test_a_film_leaves_the_generators_as_they_were(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", mock.Mock())
    policy = covey.train(batch := covey.make(Draw, 2), steps=2, verbose=False)
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    with WandbReporter("project", mock.Mock(env=batch, policy=policy), None) as reporter:
        assert "video" in reporter._video()
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == before


def test_a_callbacks_own_draws_go_on_from_call_to_call():
    draws = []
    tasks_of(callbacks=[lambda *_: draws.extend([random.random(), np.random.rand(), torch.rand(()).item()])])
    assert len(set(draws)) == len(draws) == 18


class Spoilt(Counter):
    def __init__(self, obs=0.0, reward=0.0, score=0.0):
        super().__init__()
        self.spoilt = float(obs), float(reward), float(score)

    def step(self, action):
        print("stepping")
        obs, reward, *ends, info = super().step(action)
        return obs + self.spoilt[0], reward + self.spoilt[1], *ends, info | {"score": self.spoilt[2]}


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"obs": math.nan}, "obs must be finite"),
        ({"reward": math.nan}, "reward must be finite"),
        ({"reward": -math.inf}, "reward must be finite"),
        ({"reward": 3e38}, "overflowed"),
    ],
)
def test_nan_stops_an_evaluation(fault, message):
    for policy in ("random", covey.train(Counter, steps=2, num_envs=2, verbose=False)):
        with pytest.raises((ValueError, FloatingPointError), match=message):
            covey.evaluate(policy, Spoilt, env_args=fault, episodes=2)


def test_weights_with_nan_get_no_score():
    policy = covey.train(Counter, steps=2, num_envs=2, verbose=False)
    next(mapping_of(policy).all_modules.parameters()).data.fill_(math.nan)
    with pytest.raises(ValueError, match="weights have NaN"):
        covey.evaluate(policy, Counter, episodes=1)


def test_eval_says_how_far_its_run_got_and_its_json_is_valid(tmp_path, capsys):
    keywords = {"algo_args": {"rollout_steps": 4}, "callbacks": [lambda *_: True], "verbose": False}
    covey.train(Counter, steps=100, num_envs=2, out=tmp_path, **keywords)
    words = ["eval", str(tmp_path), "--episodes", "2", "--env", f"{__file__}:Spoilt", "--env-args", "score=inf"]
    assert main(words) == 0
    assert "has trained for 8 of its 100 steps" in capsys.readouterr().out
    assert main([*words, "--json"]) == 0
    shown = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (shown["trained_steps"], shown["planned_steps"], shown["info"]) == (8, 100, {"score": None})
    assert main([*words, "reward=nan", "--json"]) == 2
    assert capsys.readouterr().out == ""
