"""An older run plays its env as it did, though a new run would read that differently or refuse it.

A new run that starts from its weights is like any other new run.
"""

from dataclasses import replace
from unittest import mock

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import covey
from covey.connectors import FrameStack
from covey.policy.config import RunConfig
from covey.policy.facade import mapping_of
from covey.policy.module import PolicyModule
from covey.policy.specs import Conventions
from covey.training import format1
from covey.training.run import Run
from tests.support.foreign import Pair, Plain, missed_mask
from tests.support.tasks import Strict

ENVS = {
    "one reward": lambda: Pair(pay=1.0, n_agents=2),
    "unread mask": lambda: Plain(legal_moves=np.int8([0, 1, 1])),
    "running wrapper": lambda: gymnasium.wrappers.NormalizeObservation(Plain()),
    "far": lambda: Plain(observation_space=gym.Box(0, 1e7, (1,), np.float64), obs=np.full(1, 5.7e6)),
    "board": lambda: Plain(observation_space=gym.Box(0, 1, (5, 9, 26)), obs=np.zeros((5, 9, 26), np.float32)),
}
QUICK = {"num_envs": 2, "verbose": False}


def train_as_format_2(env, out, *, began_in_format_1=False, **keywords):
    """With that release's conventions, blind spots and keys."""
    conventions = Conventions(**format1.CONVENTIONS) if began_in_format_1 else Conventions(image_sides="longest")
    build, to_json = PolicyModule.__init__, RunConfig.to_json

    def old_module(self, spec, *arguments):
        scaling = "connectors" if began_in_format_1 else spec.stack_scaling
        build(self, replace(spec, conventions=conventions, stack_scaling=scaling), *arguments)

    def old_json(config):
        data = to_json(config) | {"format": 2}
        del data["critics_see_opponents"], data["refuses_unfit_env"]
        for spec in data["policies"].values():
            raw_stacks = spec.pop("stack_scaling") == "cnn" and not began_in_format_1
            spec |= {"legacy": began_in_format_1, "raw_stacks": raw_stacks}
            del spec["conventions"], spec["origins"]
        return data

    with (
        mock.patch.object(PolicyModule, "__init__", old_module),
        mock.patch.object(RunConfig, "to_json", old_json),
        mock.patch("covey.adapters.game_batch._agent_count", return_value=None),
        mock.patch("covey.adapters.precision._origin", return_value=None),
        mock.patch("covey.adapters.objections.to_unread_mask", return_value=None),
        mock.patch("covey.adapters.objections.to_running_statistics", return_value=None),
    ):
        return covey.train(env, out=out, **QUICK | {"steps": 8} | keywords)


def shapes(policy):
    return policy.groups, {name: weight.shape for name, weight in mapping_of(policy).weights().items()}


@pytest.mark.filterwarnings("ignore:this run goes on as it began")
@pytest.mark.parametrize("name", ENVS)
def test_it_resumes_and_is_evaluated(name, tmp_path):
    env = ENVS[name]
    before = train_as_format_2(env, tmp_path)
    assert shapes(covey.train(env, steps=16, out=tmp_path, **QUICK)) == shapes(before)
    assert covey.evaluate(tmp_path, env, episodes=2).return_mean == 1
    if name in ("unread mask", "running wrapper"):
        for source in (None, tmp_path):
            with pytest.raises(ValueError, match=r"mask=|NormalizeObservation"):
                covey.train(env, steps=8, init_from=source, **QUICK)
    else:
        assert shapes(covey.train(env, steps=8, **QUICK)) != shapes(before)


@pytest.mark.filterwarnings("ignore:this run goes on as it began")
@pytest.mark.parametrize("name", ["one reward", "unread mask"])
def test_its_eval_env_is_read_as_its_env_is(name, tmp_path):
    keywords = {"eval_env": ENVS[name], "eval_every": 8, "eval_episodes": 2}
    train_as_format_2(ENVS[name], tmp_path, **keywords)
    covey.train(ENVS[name], steps=16, out=tmp_path, **QUICK | keywords)
    assert Run(tmp_path).saved_steps() == 16
    assert Run(tmp_path).rows()[-1]["eval/return_mean"] == 1


@pytest.mark.parametrize(
    ("action", "obs", "other"),
    [
        (gym.Discrete(2), gym.Box(0, 1, (6, 7, 2)), "CNNs, .*6 x 7 pixels.* padded by 1 x 0"),
        (gym.Discrete(2), gym.Box(0, 1, (5, 9, 26)), "CNNs, .*9 x 26 pixels.*5 x 9 pixels"),
        (gym.Discrete(2), gym.Box(0, 255, (2, 5, 5, 3), np.uint8), r"CNNs, \[\]"),
        (gym.Box(5, np.inf, (1,)), gym.Box(0, 1, (2,)), "centres and half ranges"),
        (gym.Box(-1e10, 1e10, (1,)), gym.Box(0, 1, (2,)), "centres and half ranges"),
        (gym.Box(1e6, 1e6 + 1, (1,), np.float64), gym.Box(0, 1, (2,)), "actions"),
        (gym.Box(0, 4, (2,)), gym.Box(0, 1, (7, 7, 2)), None),
        (gym.Box(-np.inf, np.inf, (2,)), gym.Box(0, 1, (2,)), None),
    ],
)
def test_a_new_run_takes_its_weights_only_if_they_mean_the_same_today(action, obs, other, tmp_path):
    env = lambda: Strict(action, obs=obs)  # noqa: E731
    old = train_as_format_2(env, tmp_path, began_in_format_1=True)
    seen, keywords = obs.sample(), {"steps": 8, "algo_args": {"lr": 1e-12}, "init_from": tmp_path, **QUICK}
    np.testing.assert_array_equal(covey.load(tmp_path).act_single(seen), old.act_single(seen))
    if other:
        with pytest.raises(ValueError, match=f"trained with other {other}.*imitate"):
            covey.train(env, **keywords)
    else:
        new = mapping_of(covey.train(env, **keywords)).modules["agents"]
        assert new.spec.conventions == Conventions()
        torch.testing.assert_close(new.actor.state_dict(), mapping_of(old).modules["agents"].actor.state_dict())


def test_a_new_run_reads_an_image_as_it_did_if_it_is_told_to(tmp_path):
    old, axes = train_as_format_2(ENVS["board"], tmp_path), {"image_axes": "channels_first"}
    assert shapes(covey.train(ENVS["board"], steps=8, algo_args=axes, init_from=tmp_path, **QUICK)) == shapes(old)


def test_a_new_run_centres_what_it_rounded_and_moves_the_running_mean(tmp_path):
    train_as_format_2(ENVS["far"], tmp_path / "plain")
    weights = mapping_of(covey.train(ENVS["far"], steps=8, init_from=tmp_path / "plain", **QUICK)).weights()
    assert weights["0.centering.origin_0"].tolist() == [5.7e6]
    assert weights["0.pipeline.pieces.0.moments.0.mean"].tolist() == [0]
    assert weights["0.pipeline.pieces.0.moments.0.count"] == 16
    train_as_format_2(ENVS["far"], tmp_path / "stacked", connectors=[FrameStack(2)])
    with pytest.raises(ValueError, match="far from 0"):
        covey.train(ENVS["far"], steps=8, connectors=[FrameStack(2)], init_from=tmp_path / "stacked", **QUICK)


@pytest.mark.filterwarnings("ignore:changed since")
@pytest.mark.parametrize(
    "algo",
    [
        covey.PPO(),
        covey.DQN(warmup_steps=4, minibatch_size=4, buffer_size=99),
        covey.Dreamer(warmup_steps=4, minibatch_size=4, sequence_length=2, imagined_steps=1, buffer_size=99),
    ],
    ids=lambda algo: algo.name,
)
def test_it_resumes_with_the_masks_that_it_missed(algo, tmp_path):
    with mock.patch("tests.support.foreign.OnlyOne.action_masks", None):
        train_as_format_2(missed_mask, tmp_path, algo=algo, steps=16)
    assert not Run(tmp_path).config().masked
    with pytest.warns(UserWarning, match="began without the action masks"):
        covey.train(missed_mask, algo, steps=32, out=tmp_path, **QUICK)
    policy = covey.train(missed_mask, algo, steps=48, out=tmp_path, **QUICK)
    assert Run(tmp_path).config().masked == ("agents",)
    assert policy.inspect(covey.make(missed_mask).reset()).probs.tolist() == [[[0, 1], [0, 1]]]
