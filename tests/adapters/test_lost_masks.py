"""A mask is read wherever it lies, or else a refusal says what to type."""

import re
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from pettingzoo.utils import BaseWrapper, conversions

import covey
from tests.support.envs import Counter, InObs, Silent
from tests.support.foreign import Pair, Plain, Turns

LEGAL = [False, True, True]


def masks_of(source, **options):
    with warnings.catch_warnings(action="error"):
        return covey.make(source, **options).reset()["agents"].mask[0].tolist()


class KeyedByAgent(Turns):
    def action_masks(self):
        return {"p_0": np.array([False, True]), "p_1": np.array([True, False])}


class OfTheSelected(Turns):
    def action_masks(self):
        return KeyedByAgent.action_masks(self)[self.agent_selection]


class AskedForEach(Turns):
    def action_mask(self, agent):
        return KeyedByAgent.action_masks(self)[agent]


@pytest.mark.parametrize("kind", [KeyedByAgent, OfTheSelected, AskedForEach])
def test_each_agent_gets_its_own_mask_under_pettingzoos_conversions(kind):
    inner = kind()
    assert masks_of(conversions.aec_to_parallel(inner)) == [[False, True], [True, False]]
    assert inner.agent_selection == "p_0"
    assert masks_of(kind)[0] == [False, True]


@pytest.mark.parametrize("kind", [OfTheSelected, type("Unmasked", (Turns,), {"use_typemasks": False})])
def test_looking_for_masks_leaves_a_wrapped_env_to_select_its_own_agents(kind):
    assert (
        covey.evaluate("random", lambda: conversions.aec_to_parallel(BaseWrapper(kind())), episodes=2).length_mean == 3
    )


def test_a_mask_is_found_under_a_wrapper_that_keeps_its_env_by_any_name():
    class Homemade:
        def __init__(self):
            self.game = self.unwrapped = Plain(action_masks=lambda: LEGAL)
            self.reset, self.step = self.game.reset, self.game.step
            self.observation_space, self.action_space = Plain.observation_space, Plain.action_space

    assert masks_of(Homemade) == [LEGAL]


@pytest.mark.parametrize(
    ("space", "obs", "proper"),
    [
        (gym.MultiDiscrete([9, 9]), {"observation": (1, 2)}, gym.MultiDiscrete([9, 9])),
        (gym.Discrete(5), {"obs": 3}, gym.Discrete(5)),
        (gym.Dict(a=gym.Discrete(2)), {"observation": {"a": 1}}, gym.Dict(a=gym.Discrete(2))),
        (gym.Dict(a=gym.Discrete(2)), {"a": 1}, gym.Dict(a=gym.Discrete(2))),
        (gym.Dict(observation=gym.Discrete(2)), {"observation": 1}, gym.Discrete(2)),
    ],
)
def test_a_mask_that_the_space_does_not_declare_is_read(space, obs, proper):
    obs = obs | {"action_mask": [0, 0, 1]}
    env = Plain(observation_space=space, obs=obs)
    policy = covey.train(env, steps=20, num_envs=1, verbose=False)
    assert (set(env.actions), policy.groups["agents"].observation_space) == ({2}, proper)
    assert policy.act_single(obs, deterministic=False) == 2


WITH_KEY = gym.Dict(x=gym.Discrete(2), avail_actions=gym.MultiBinary(3))
NESTED = gym.Dict(inner=gym.Dict(x=gym.Discrete(2), action_mask=gym.MultiBinary(3)))


@pytest.mark.parametrize(
    "attributes",
    [
        {"valid_action_mask": lambda: np.array(LEGAL)},
        {"get_action_mask": lambda: [0, 1, 1]},
        {"legal_moves": np.int8(LEGAL)},
        {"_mask": np.float32(LEGAL)},
        {"illegal_actions_mask": lambda: [1, 0, 0]},
        {"legal_actions": lambda: [1, 2]},
        {"info": {"mask": LEGAL}},
        {"info": {"extra": {"legalActions": LEGAL}}},
        {"observation_space": WITH_KEY, "obs": {"x": 0, "avail_actions": np.int8(LEGAL)}},
        {"observation_space": NESTED, "obs": {"inner": {"x": 0, "action_mask": np.int8(LEGAL)}}},
    ],
)
def test_an_unread_mask_is_refused_with_advice_that_works(attributes):
    def make():
        return gymnasium.Wrapper(Plain(**attributes))

    with pytest.raises(ValueError, match="looks like an action mask") as told:
        covey.make(make, 2)
    (advice,) = re.findall(r"option (mask=.*); if", str(told.value))
    assert masks_of(make, **eval(f"dict({advice})")) == [LEGAL]
    with warnings.catch_warnings(action="error"):
        covey.make(make, mask=False)


def test_a_list_of_legal_actions_in_the_info_is_refused():
    with pytest.raises(ValueError, match=r"info\.legal_moves.*mask=function.*mask=False"):
        covey.make(Plain(info={"legal_moves": [1, 2]}))


def shop():
    return Plain(valid_action_mask=lambda: LEGAL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: shop, {"processes": 1}),
        (lambda: VectorWrapper(SyncVectorEnv([shop])), {}),
        (lambda: AsyncVectorEnv([shop]), {}),
        (lambda: Pair(get_avail_actions=lambda: [[0, 1, 1, 1]] * 2), {}),
        (lambda: Plain(action_mask=lambda state: LEGAL), {}),
    ],
)
def test_the_refusal_comes_from_every_form_of_env(make, options):
    source = make()
    with pytest.raises(ValueError, match=r"looks like an action mask.*mask="):
        covey.make(source, **options)
    getattr(source, "close", dict)()


def test_a_wrapper_that_flattens_the_mask_away_is_named():
    with pytest.raises(ValueError, match=r"InObs has obs\.action_mask, but a wrapper hides it"):
        covey.make(gymnasium.wrappers.FlattenObservation(InObs()))


@pytest.mark.parametrize(
    "attributes",
    [
        {"mask": np.ones((5, 5))},
        {"info": {"illegal": False, "mask": "none"}},
        {"is_legal": lambda action: True},
        {"disable_masks": pytest.fail},
        {"action_space": gym.Box(-1, 1, (3,)), "mask": np.ones(3)},
    ],
)
def test_what_is_no_mask_is_let_through(attributes):
    with warnings.catch_warnings(action="error"):
        covey.make(Plain(**attributes))


class DeadEnd(Counter):
    def legal(self):
        return super().legal() * (self.t < 2)


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_an_episode_with_no_legal_action_can_end_there(algo):
    with pytest.raises(ValueError, match=r"no legal choice.*empty_mask='end'"):
        covey.train(DeadEnd, algo, steps=20, num_envs=2, verbose=False)
    policy = covey.train(DeadEnd, algo, steps=1200, env_args={"empty_mask": "end"}, verbose=False)
    assert covey.evaluate(policy, DeadEnd, episodes=2, env_args={"empty_mask": "end"}).length_mean == 2


def test_such_an_end_is_a_termination_that_keeps_its_reward():
    env = covey.make(DeadEnd, empty_mask="end")
    env.reset()
    frames = [env.step([[action]])["agents"] for action in (0, 3)]
    assert [(f.reward.item(), f.terminated.item(), f.truncated.item()) for f in frames] == [(0, 0, 0), (3, 1, 0)]
    assert not covey.make(Silent, empty_mask="end", mask=False).reset().done.any()


def test_a_waiting_players_empty_mask_ends_nothing():
    game = "pettingzoo:classic/tictactoe-v3"
    assert covey.evaluate("random", game, episodes=4, env_args={"empty_mask": "end"}).length_mean >= 5


def test_gymnasiums_mask_of_bits_cannot_be_inverted():
    with pytest.raises(ValueError, match="with invert_mask"):
        covey.make(Plain(action_space=gym.MultiBinary(3), action_mask=np.int8([0, 1, 2])), invert_mask=True).reset()
