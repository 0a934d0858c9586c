"""Masks in the forms that Gymnasium's own `sample` takes."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym

import covey
from covey.connectors import MaskFromObs
from covey.core.heads import Heads
from tests.support.tasks import Strict, robots
from tests.support.worlds import scenario

GRID = gym.MultiDiscrete([[2, 3], [3, 2]], np.int8, start=[[0, 1], [-1, 0]])
GRID_MASK = ((np.int8([0, 1]), np.int8([0, 0, 1])), (np.int8([1, 0, 0]), np.int8([1, 0])))
SPACE = gym.Dict(grid=GRID, rest=gym.Tuple([gym.Box(0, 3, (1,), np.int32), gym.MultiBinary([1, 3])]))
MASK = {"grid": GRID_MASK, "rest": (None, np.int8([[0, 1, 2]]))}


def read(space, mask):
    return [part.astype(int).tolist() for part in Heads(space, {}).read_masks(mask, (), np.asarray, "mask")]


def outcomes(actions):
    return {(*np.ravel(action["grid"]).tolist(), *np.ravel(action["rest"][1]).tolist()) for action in actions}


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_a_policy_does_just_what_gymnasium_would_sample(algo):
    seen, expected = [], outcomes(SPACE.sample(mask=MASK) for _ in range(40))
    policy = covey.train(lambda: Strict(SPACE, seen, mask=MASK), algo, steps=64, num_envs=4, verbose=False)
    assert outcomes(seen) == expected == {(1, 3, -1, 0, 0, 1, 0), (1, 3, -1, 0, 0, 1, 1)}
    assert outcomes(policy.act_single(np.zeros(1), MASK, deterministic=False) for _ in range(20)) <= expected


def test_a_grid_of_choices_takes_nested_flat_and_stacked_masks():
    expected, rows = [[0, 1], [0, 0, 1], [1, 0, 0], [1, 0]], [np.concatenate(row) for row in GRID_MASK]
    for mask in (GRID_MASK, np.concatenate(rows), np.stack(rows), tuple(rows)):
        assert read(GRID, mask) == expected
    stacked = np.eye(4, dtype=bool).reshape(2, 2, 4)
    assert read(gym.MultiDiscrete(np.full((2, 2), 4)), stacked) == np.eye(4).tolist()


def test_bits_with_no_two_are_refused():
    bits = gym.MultiBinary(2)
    assert read(bits, np.int8([0, 1])) == [[[1, 0], [0, 1]]]
    with pytest.raises(ValueError, match=r"never leaves a bit free.*2 \* mask"):
        covey.train(lambda: Strict(bits, mask=np.int8([0, 1])), steps=64, num_envs=4, verbose=False)
    for mask in (np.array([False, True]), np.float32([0, 1]), [0, 1]):
        with pytest.raises(ValueError, match=r"ambiguous.*2 \* mask"):
            read(bits, mask)
    with pytest.raises(ValueError, match="got 3"):
        read(bits, np.int8([2, 3]))


@pytest.mark.filterwarnings("error")
def test_one_two_settles_the_form():
    heads = Heads(gym.MultiBinary(2), {})
    found = [heads.read_masks(mask, (), np.asarray, "mask")[0].tolist() for mask in ([2, 0], [1, 0])]
    assert found == [[[1, 1], [1, 0]], [[0, 1], [1, 0]]]


def test_a_scenario_may_give_gymnasiums_form():
    task = scenario(
        robots(action_space=gym.MultiBinary(3)),
        control=lambda world, actions: torch.zeros(world.num_envs, 1, 2),
        action_mask=lambda world: torch.tensor([0, 1, 2], dtype=torch.int8).expand(world.num_envs, 1, 3),
    )
    env = covey.make(task, 32)
    env.reset()
    assert env.sample_actions()["agents"][:, 0].unique(dim=0).tolist() == [[0, 1, 0], [0, 1, 1]]


def test_a_connector_may_take_it_from_the_observation():
    def env():
        space = gym.Dict(x=gym.Box(-1, 1), legal=gym.Box(0, 2, (3,), np.int8))
        change = lambda obs: {"x": obs, "legal": np.int8([0, 1, 2])}  # noqa: E731
        return gymnasium.wrappers.TransformObservation(Strict(gym.MultiBinary(3), seen), change, space)

    seen = []
    covey.train(env, steps=32, num_envs=4, env_args={"mask": False}, connectors=[MaskFromObs("legal")], verbose=False)
    assert {tuple(action) for action in seen} == {(0, 1, 0), (0, 1, 1)}
