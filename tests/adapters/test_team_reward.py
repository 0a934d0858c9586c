"""An env with `n_agents` and one reward is a team, in every form."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

import covey

SEEN, CHOICE = gym.Box(0, 9, (1,)), gym.Discrete(3)


class Squad(gymnasium.Env):
    """Agent k sees ``3 k + t``, and cannot choose k. For two steps, the reward has their choices as its digits."""

    n_agents, observation_space, action_space = 2, gym.Tuple([SEEN] * 2), gym.Tuple([CHOICE] * 2)
    joined, listed = staticmethod(tuple), staticmethod(list)

    def action_masks(self):
        return np.array([[0, 1, 1], [1, 0, 1]])

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.joined(np.float32([[0], [3]])), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.t, (first, second) = self.t + 1, self.listed(action)
        return self.joined(np.float32([[0], [3]]) + self.t), float(10 * first + second), self.t == 2, False, {}


class Stacked(Squad):
    observation_space, action_space, joined = gym.Box(0, 9, (2, 1)), gym.MultiDiscrete([3, 3]), staticmethod(np.array)

    def action_masks(self):
        return super().action_masks().ravel()


class Keyed(Squad):
    observation_space, action_space = gym.Dict(a_0=SEEN, a_1=SEEN), gym.Dict(a_0=CHOICE, a_1=CHOICE)
    joined, listed = staticmethod(lambda rows: {"a_0": rows[0], "a_1": rows[1]}), staticmethod(dict.values)


class InParts(Stacked):
    observation_space = gym.Dict(observation=Stacked.observation_space, action_mask=gym.MultiBinary([2, 3]))
    action_masks = None

    def joined(self, rows):
        return {"observation": rows, "action_mask": np.int8(Squad.action_masks(self))}


def wrapped_vector(mode):
    return lambda kind: VectorWrapper(SyncVectorEnv([kind] * 2, autoreset_mode=mode))


FORMS = {
    "class": lambda kind: kind,
    "wrapped": lambda kind: gymnasium.wrappers.TimeLimit(gymnasium.Wrapper(kind()), 5),
    "sync": lambda kind: SyncVectorEnv([kind] * 2),
    **{mode.value: wrapped_vector(mode) for mode in AutoresetMode},
    "async": lambda kind: AsyncVectorEnv([kind] * 2),
}


@pytest.mark.parametrize("kind", [Squad, Stacked, Keyed, InParts])
@pytest.mark.parametrize("form", FORMS)
def test_each_agent_has_its_own_view_mask_and_action_and_the_teams_reward(form, kind):
    env = covey.make(source := FORMS[form](kind), 2)
    frame = env.reset()["agents"]
    assert frame.obs.tolist() == [[[0], [3]]] * 2
    assert frame.mask.tolist() == [[[0, 1, 1], [1, 0, 1]]] * 2
    steps = [env.step(torch.tensor([[1, 2], [2, 0]])) for _ in range(2)]
    assert [step["agents"].reward.tolist() for step in steps] == [[[12, 12], [20, 20]]] * 2
    assert steps[1]["agents"].terminated.all()
    assert steps[1].final["agents"].obs.tolist() == [[[2], [5]]] * 2
    result = covey.evaluate(lambda _: torch.tensor([[1, 2]] * 2), env, episodes=6)
    assert (result.return_mean, result.length_mean) == (24, 2)
    if form == "async":
        source.close()


@pytest.mark.parametrize(
    ("kind", "info", "expected"),
    [
        (Squad, {"action_mask": [0, 0, 1]}, [[0, 0, 1]] * 2),
        (Keyed, {"a_0": {"action_mask": [0, 0, 1]}, "a_1": {"action_mask": [0, 1, 0]}}, [[0, 0, 1], [0, 1, 0]]),
    ],
)
def test_a_mask_in_the_info_reaches_each_agent(kind, info, expected):
    class Told(kind):
        action_masks = None

        def reset(self, **keywords):
            return super().reset(**keywords)[0], info

    assert covey.make(Told).reset()["agents"].mask[0].tolist() == expected


def test_groups_says_which_it_is():
    class Uncounted(Squad):
        n_agents = 3

    assert covey.make(Uncounted).groups["agents"].size == 1
    assert covey.make(Uncounted, groups={"agents": [0, 1]}).groups["agents"].size == 2
    assert covey.make(Squad, groups={"agents": ["agent"]}).groups["agents"].action_space == Squad.action_space


def test_an_agent_that_has_left_earns_the_teams_reward_and_ends_once():
    class Mortal(Squad):
        def step(self, action):
            obs, reward, over, _, info = super().step(action)
            return obs, reward, [True, over], False, info

    env = covey.make(Mortal)
    env.reset()
    frames = [env.step([[1, 2]])["agents"] for _ in range(2)]
    assert [(f.reward.tolist(), f.terminated.tolist()) for f in frames] == [
        ([[12, 12]], [[1, 0]]),
        ([[12, 12]], [[0, 1]]),
    ]
