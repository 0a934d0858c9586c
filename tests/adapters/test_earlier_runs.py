"""A run from before format 3 plays its env as it did, though a new run would read that differently or refuse it."""

from dataclasses import replace
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces as gym

import covey
from covey.api import training
from covey.policy.assignment import plan_policies
from covey.policy.facade import mapping_of
from tests.support.foreign import Pair, Plain

ENVS = {
    "one reward": lambda: Pair(pay=1.0, n_agents=2),
    "unread mask": lambda: Plain(legal_moves=np.int8([0, 1, 1])),
    "running wrapper": lambda: gymnasium.wrappers.NormalizeObservation(Plain()),
    "far": lambda: Plain(observation_space=gym.Box(0, 1e7, (1,), np.float64), obs=np.full(1, 5.7e6)),
    "board": lambda: Plain(observation_space=gym.Box(0, 1, (5, 9, 26)), obs=np.zeros((5, 9, 26), np.float32)),
}


def earlier_plan(*arguments, **keywords):
    return {name: replace(spec, since_format_3=False) for name, spec in plan_policies(*arguments, **keywords).items()}


def shapes(policy):
    return policy.groups, {name: weight.shape for name, weight in mapping_of(policy).weights().items()}


@pytest.mark.filterwarnings("ignore:this run goes on as it began")
@pytest.mark.parametrize("name", ENVS)
def test_it_resumes_and_is_evaluated(name, tmp_path):
    env, options = ENVS[name], {"num_envs": 2, "verbose": False}
    with (
        mock.patch.object(training, "plan_policies", earlier_plan),
        mock.patch("covey.adapters.game_batch._agent_count", return_value=None),
        mock.patch("covey.adapters.precision._origin", return_value=None),
        mock.patch("covey.adapters.unread_masks.objection", return_value=None),
        mock.patch("covey.adapters.running_statistics.objection", return_value=None),
    ):
        before = covey.train(env, steps=8, out=tmp_path, **options)
    assert shapes(covey.train(env, steps=16, out=tmp_path, **options)) == shapes(before)
    assert covey.evaluate(tmp_path, env, episodes=2).return_mean == 1
    if name in ("unread mask", "running wrapper"):
        with pytest.raises(ValueError, match=r"mask=|NormalizeObservation"):
            covey.train(env, steps=8, **options)
    else:
        assert shapes(covey.train(env, steps=8, **options)) != shapes(before)
