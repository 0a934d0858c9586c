import json

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from hypothesis import given

from covey.core import saved_spaces, spaces
from covey.util.moments import Moments
from tests.support.tasks import any_space

CPU = torch.device("cpu")


@given(any_space)
def test_spaces_survive_strict_json(space):
    again = saved_spaces.from_json(json.loads(json.dumps(saved_spaces.to_json(space), allow_nan=False)))
    assert again == space
    assert [path for path, _ in spaces.leaves(again)] == [path for path, _ in spaces.leaves(space)]


@given(any_space)
def test_features_match_gymnasiums_flatten(space):
    space.seed(0)
    value = space.sample()
    features = spaces.features(space, spaces.conform(space, value, (), CPU, "obs"))
    np.testing.assert_allclose(features, gym.flatten(space, value))


def test_dict_fields_are_found_by_key_not_position():
    space = gym.Dict([("b", gym.Box(0, 9, (1,))), ("a", gym.Box(0, 9, (1,)))])
    assert spaces.features(space, {"a": torch.tensor([1.0]), "b": torch.tensor([2.0])}).tolist() == [2, 1]


def test_unsupported_spaces_are_refused_by_name():
    with pytest.raises(ValueError, match=r"\['road'\] is a Sequence"):
        list(spaces.leaves(gym.Dict(road=gym.Sequence(gym.Discrete(2)))))


def test_running_moments_equal_those_of_all_the_samples():
    batches = [5 + 3 * torch.randn(n, 4) for n in (1, 7, 0, 100)]
    moments = Moments((4,))
    for batch in batches:
        moments.update(batch)
    everything = torch.cat(batches).double()
    torch.testing.assert_close(moments.mean, everything.mean(0), atol=1e-5, rtol=0)
    torch.testing.assert_close(moments.variance, everything.var(0, correction=0), atol=1e-5, rtol=0)
