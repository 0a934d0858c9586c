"""covey neither changes another library's env nor misreads it."""

import copy
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from pettingzoo import ParallelEnv

import covey
from covey.adapters import copies
from tests.support.foreign import Plain, Turns


def first_rewards(source, num_envs=3, **options):
    with covey.make(source, num_envs, **options) as env:
        env.reset()
        return env.step(env.sample_actions())["agents"].reward.flatten().tolist()


class Rebuilt(Plain, gymnasium.utils.EzPickle):
    def __init__(self, pay=1.0):
        gymnasium.utils.EzPickle.__init__(self, pay)
        Plain.__init__(self, pay=pay, lock=threading.Lock(), table={"owner": self})


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("processes", [0, 1])
def test_copies_keep_what_was_set_on_the_original(processes):
    env = gymnasium.wrappers.TransformReward(Rebuilt(2.0), abs)
    env.unwrapped.pay = -5.0
    assert copy.deepcopy(env).unwrapped.pay == 2
    assert first_rewards(env, processes=processes) == [5, 5, 5]


def test_a_copy_shares_nothing_and_refers_to_itself():
    env = Rebuilt()
    env.table["walls"] = [1]
    copied = copies.duplicate(env)
    assert (copied.table["owner"] is copied, copied.table["walls"], copied.lock is env.lock) == (True, [1], False)
    assert copied.table["walls"] is not env.table["walls"]


def test_a_real_env_with_a_physics_engine_keeps_its_settings():
    pytest.importorskip("Box2D")
    env = gymnasium.make("LunarLander-v3")
    env.unwrapped.enable_wind = True
    env.reset(seed=0)
    copied = copies.duplicate(env)
    assert np.array_equal(copied.reset(seed=1)[0], env.reset(seed=1)[0])
    assert np.array_equal(copied.step(0)[0], env.step(0)[0])


def test_arrays_and_infos_that_envs_use_again_are_not_kept():
    buffer, mask, info = np.zeros(1, np.float32), np.zeros(3), {"log": []}

    class Thrifty(Plain):
        def step(self, action):
            buffer[0], mask[:] = action, np.arange(3) >= action
            info["log"].append(action)
            return buffer, 0.0, False, False, info

    env = covey.make(lambda: Thrifty(action_masks=lambda: mask), 3, illegal="pass")
    env.reset()
    step = env.step([[0], [1], [2]])
    env.step([[2], [2], [2]])
    assert (step["agents"].obs.flatten().tolist(), step["agents"].mask.sum(-1).flatten().tolist()) == (
        [0, 1, 2],
        [3, 2, 1],
    )
    assert [each["log"] for each in step.info["envs"]] == [[0], [0, 1], [0, 1, 2]]


def test_players_whose_observations_share_an_array_each_get_their_own():
    class Thrifty(Turns):
        buffer = np.zeros(1, np.float32)

        def observe(self, agent):
            self.buffer[0] = int(agent[-1])
            return self.buffer

    assert covey.make(Thrifty).reset()["agents"].obs.flatten().tolist() == [0, 1]


def test_a_waiting_player_may_observe_none_but_not_one_that_acts():
    class Hidden(Turns):
        def observe(self, agent):
            return super().observe(agent) if agent == self.agent_selection and self.t < 6 else None

    for algo in ("ppo", "dqn"):
        policy = covey.train(Hidden, algo, steps=1100, verbose=False)
        assert covey.evaluate(policy, Hidden, episodes=2).length_mean == 6
    Hidden.observe = lambda *_: None
    with pytest.raises(ValueError, match="got None"):
        covey.make(Hidden).reset()


class PaidInSums(Turns):
    def pay(self):
        for agent in self.agents if self.t % 2 == 0 else ():
            self._cumulative_rewards[agent] += 1


class PaidAsUsual(Turns):
    def pay(self):
        self.rewards = dict.fromkeys(self.agents, self.t % 2 == 0)
        self._accumulate_rewards()


class NeverCleared(Turns):
    def pay(self):
        if self.t % 2 == 0:
            PaidAsUsual.pay(self)


@pytest.mark.parametrize("kind", [PaidInSums, PaidAsUsual])
def test_a_turn_based_return_is_what_last_gives(kind):
    assert (covey.evaluate("random", kind, episodes=2).return_mean, covey.check(kind)) == (3, [])


def test_rewards_that_disagree_with_last_are_named():
    (problem,) = covey.check(NeverCleared)
    assert "do not add up to what its last() gives" in problem


def test_such_rewards_stop_a_run_until_it_is_told_which_count():
    with pytest.raises(ValueError, match="turn_rewards='last'"):
        covey.train(NeverCleared, steps=50, num_envs=1, verbose=False)
    for way, earned in (("last", 3), ("rewards", 5)):  # The second pays the stale 1 again at turns 3 and 5.
        assert covey.evaluate("random", NeverCleared, episodes=2, env_args={"turn_rewards": way}).return_mean == earned


def with_config(read, default):
    return lambda config=default: Plain(pay=read(config))


class StoresItsConfig(Plain):
    def __init__(self, config=None):
        super().__init__(config=config)

    def reset(self, *, seed=None, options=None):
        self.pay = self.config.get("pay", 7)
        return super().reset()


@pytest.mark.parametrize(
    ("source", "options", "pay"),
    [
        (with_config(lambda config: 3 if config is None else config["pay"], None), {}, 3),
        (with_config(lambda config: 3 if config is None else config["pay"], None), {"pay": 4}, 4),
        (with_config(lambda config: config.get("pay", 5), None), {}, 5),
        (with_config(lambda config: config["pay"] * config["times"], {"pay": 2, "times": 3}), {}, 6),
        (with_config(lambda config: config["pay"] * config["times"], {"pay": 2, "times": 3}), {"pay": 3}, 9),
        (StoresItsConfig, {}, 7),
    ],
)
def test_a_configs_default_stands_as_far_as_it_can(source, options, pay):
    assert first_rewards(source, **options) == [pay] * 3


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("processes", [0, 2])
def test_each_env_is_told_its_vector_index(processes):
    assert first_rewards(lambda config: Plain(pay=config.vector_index), processes=processes) == [0, 1, 2]
    assert first_rewards(lambda config=None: Plain(pay=getattr(config, "vector_index", 9))) == [0, 1, 2]


def test_rllibs_methods_give_each_agents_spaces():
    class Uneven:
        possible_agents, observation_space, action_space = ("big", "small"), gym.Discrete(9), gym.Discrete(9)

        def get_observation_space(self, agent):
            return gym.Discrete(len(agent))

        get_action_space = get_observation_space

        def reset(self, *, seed=None, options=None):
            return dict.fromkeys(self.possible_agents, 0), {}

        step = reset

    sizes = {name: (g.observation_space.n, g.action_space.n) for name, g in covey.make(Uneven).groups.items()}
    assert sizes == {"big": (3, 3), "small": (5, 5)}


@pytest.mark.parametrize("gone", [lambda: 1 / 0, lambda: None, lambda: np.zeros(0)])
def test_a_finished_env_need_have_no_state(gone):
    class Brief(ParallelEnv):
        possible_agents, state_space = ("a_0", "a_1"), gym.Box(0, 9, (1,))
        observation_space = action_space = staticmethod(lambda _: gym.Discrete(2))

        def state(self):
            return np.float32([4]) if self.agents else gone()

        def reset(self, seed=None, options=None):
            self.agents = list(self.possible_agents)
            return dict.fromkeys(self.agents, 0), {}

        def step(self, actions):
            self.agents = []
            return *(dict.fromkeys(actions, value) for value in (0, 0.0, False, True)), {}

    env = covey.make(Brief)
    env.reset()
    assert torch.equal(env.step(env.sample_actions()).final.state, torch.tensor([[4.0]]))
    covey.train(Brief, "mappo", steps=20, num_envs=2, verbose=False)


def test_copies_with_other_action_spaces_are_refused():
    sizes = iter(range(2, 9))
    with pytest.raises(ValueError, match="different action spaces"):
        covey.make(lambda: Plain(action_space=gym.Discrete(next(sizes))), 2)
