import json

import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from hypothesis import Phase, given, settings

from covey.core import saved_spaces, spaces
from covey.core.actions import as_members
from covey.util import nested
from tests.support.tasks import Still, awkward_spaces, group_with

MOST = np.finfo(np.float32).max


@settings(max_examples=200, phases=[Phase.generate])
@given(awkward_spaces)
def test_samples_and_clamped_actions_are_members(space):
    env = Still(group_with(space))
    sample = env.sample_actions()["agents"]
    for at in np.ndindex(3, 2):
        assert space.contains(nested.apply(lambda x, at=at: x.numpy()[(*at, ...)], sample))
    for far in (-3e38, 3e38):
        push = lambda leaf, x, far=far: torch.full(x.shape, far) if isinstance(leaf, gym.Box) else x  # noqa: E731
        env.step({"agents": spaces.map_parts(space, sample, "", push)})
        received = env.received[-1]["agents"]
        assert space.contains(
            spaces.map_parts(space, received, "", lambda leaf, x: as_members(leaf, x.numpy())[0, 0, ...])
        )
    again = saved_spaces.from_json(json.loads(json.dumps(saved_spaces.to_json(space), allow_nan=False)))
    assert again == space
    assert again.contains(nested.apply(lambda x: x.numpy()[0, 0, ...], sample))


@pytest.mark.parametrize(
    ("box", "origin", "mean", "std"),
    [
        (gym.Box(-np.inf, np.inf), 0, 0, 1),
        (gym.Box(-1e10, 1e10), 0, 0, 1),
        (gym.Box(-MOST, MOST), 0, 0, 1),
        (gym.Box(-65504, 65504, dtype=np.float16), 0, 0, 1),
        (gym.Box(5, np.inf), 5, 1.167, 0.799),  # a normal variable about 1, folded at 0
        (gym.Box(-1e10, -5), -5, -1.167, 0.799),
        (gym.Box(0.1, 0.1, dtype=np.float64), 0.1, 0, 0),
        (gym.Box(1e9, 1e9 + 1, dtype=np.float64), 1e9, 0.5, 12**-0.5),
        (gym.Box(2**63 - 4, 2**63 - 1, dtype=np.int64), 2**63 - 4, 1.5, 1.25**0.5),
        (gym.Box(0, 1, dtype=np.bool_), 0, 0.5, 0.5),
    ],
)
def test_samples_spread_over_a_sensible_part_of_the_range(box, origin, mean, std):
    draws = (Still(group_with(box), num_envs=5000).sample_actions()["agents"].numpy() - origin).astype(float)
    assert (draws.mean(), draws.std()) == pytest.approx((mean, std), abs=0.03)


def test_a_box_of_integers_rounds_and_clamps_but_refuses_nan():
    env = Still(group_with(gym.Box(-2, 5, (3,), np.int8)))
    env.step(torch.tensor([-7.0, 1.6, np.inf]).expand(3, 2, 3))
    assert env.received[0]["agents"][0, 0].tolist() == [-2, 2, 5]
    with pytest.raises(ValueError, match="must be a number, got NaN"):
        env.step(torch.full((3, 2, 3), np.nan))


BOX = {"type": "Box", "dtype": "float32", "low": [0], "high": [1]}


@pytest.mark.parametrize(
    "data",
    [
        BOX | {"shape": [10**6, 10**6]},
        BOX | {"shape": [-(10**6), -(10**6)]},
        BOX | {"shape": [10**400]},
        BOX | {"shape": [2], "dtype": "U100000000"},
        BOX | {"shape": [2], "dtype": "uint8", "high": [300]},
        {"type": "MultiBinary", "n": 10**13},
        {"type": "Dict", "parts": [["a", {"type": "Tuple", "parts": [BOX | {"shape": [10**13]}]}]]},
    ],
)
def test_an_impossible_saved_space_is_refused(data):
    with pytest.raises(ValueError, match="a saved space"):
        saved_spaces.from_json(data)
