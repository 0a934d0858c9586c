"""Wrappers whose statistics a policy cannot keep are refused by name."""

import gym as old_gym
import gymnasium
import pytest
from gymnasium import wrappers
from stable_baselines3.common import vec_env

import covey
from tests.support.foreign import Plain

OBSERVATIONS, REWARDS = "normalize_obs", r"NormalizeRewards\(\)"


def vector(mode="sync", **keywords):
    return gymnasium.make_vec("CartPole-v1", 2, mode, **keywords)


def baselines(**keywords):
    return vec_env.VecMonitor(vec_env.VecNormalize(vec_env.DummyVecEnv([Plain]), **keywords))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: wrappers.TimeLimit(wrappers.NormalizeObservation(Plain()), 9),
            f"NormalizeObservation.*{OBSERVATIONS}",
        ),
        (lambda: lambda: wrappers.NormalizeReward(Plain()), f"NormalizeReward .*{REWARDS}"),
        (lambda: old_gym.wrappers.NormalizeReward(Plain()), f"NormalizeReward .*{REWARDS}"),
        (lambda: wrappers.vector.NormalizeObservation(vector()), f"NormalizeObservation.*{OBSERVATIONS}"),
        (lambda: wrappers.vector.NormalizeReward(vector("vector_entry_point")), f"NormalizeReward .*{REWARDS}"),
        (lambda: vector(wrappers=[wrappers.NormalizeObservation]), "NormalizeObservation"),
        (lambda: vector("async", wrappers=[wrappers.NormalizeReward]), "NormalizeReward"),
        (baselines, f"VecNormalize.*{OBSERVATIONS}.*{REWARDS}"),
        (lambda: baselines(norm_obs=False), "VecNormalize scales rewards"),
    ],
)
def test_a_running_wrapper_is_refused_with_what_to_use_instead(make, message):
    env = make()
    with pytest.raises(ValueError, match=message):
        covey.train(env, steps=10, verbose=False)
    assert len(covey.check(env)) == 1
    getattr(env, "close", dict)()


@pytest.mark.posix
def test_one_in_a_subprocess_is_refused_too():
    env = vec_env.SubprocVecEnv([lambda: wrappers.NormalizeObservation(Plain())], start_method="fork")
    with pytest.raises(ValueError, match="NormalizeObservation scales"):
        covey.make(env)
    env.close()


def test_one_that_is_frozen_or_off_is_a_fixed_part_of_the_env():
    frozen = wrappers.NormalizeReward(Plain())
    frozen.update_running_mean = False
    for env in (frozen, baselines(training=False), baselines(norm_obs=False, norm_reward=False)):
        assert covey.evaluate("random", env, episodes=2).return_mean == pytest.approx(1)
