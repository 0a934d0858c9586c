import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

import covey
from tests.support.envs import Counter


class Uneven(Counter):
    """Its episodes last from 1 to 3 steps, by its own generator."""

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.length = self.np_random.integers(1, 4)
        return result


@pytest.mark.parametrize("mode", ["NextStep", AutoresetMode.NEXT_STEP, "Disabled"])
def test_it_plays_as_gymnasiums_own_vector_env(mode):
    ours = covey.to_gymnasium_vector(Uneven, num_envs=3, autoreset_mode=mode)
    theirs = SyncVectorEnv([Uneven] * 3, autoreset_mode=mode)
    assert ours.metadata["autoreset_mode"] is AutoresetMode(mode)
    _, info = ours.reset(seed=0)
    theirs.reset(seed=[0, 1_000_003, 2_000_006])
    done = np.zeros(3, bool)
    for _ in range(20):
        action = np.where(done, 3, info["action_mask"].argmax(1))  # A restart ignores even an illegal one.
        (*found, info), (*expected, their_info) = ours.step(action), theirs.step(action)
        np.testing.assert_equal((found, info), (expected, their_info))
        done = found[2] | found[3]
        if mode == "Disabled" and done.any():
            with pytest.raises(ValueError, match="reset it"):
                ours.step(action)
            (obs, info), (their_obs, _) = (env.reset(options={"reset_mask": done}) for env in (ours, theirs))
            np.testing.assert_equal(obs, their_obs)
            done = np.zeros(3, bool)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize("name", ["navigation", "vmas:navigation"])
def test_a_scenario_plays_the_same_episodes_a_step_later(name, joint):
    keywords = {"num_envs": 2, "seed": 0, "max_steps": 2}
    same = covey.to_gymnasium_vector(name, joint=joint, **keywords)
    later = covey.to_gymnasium_vector(covey.make(name, **keywords), joint=joint, autoreset_mode="NextStep")
    assert same.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
    np.testing.assert_equal(same.reset()[0], later.reset()[0])
    for _ in range(3):
        action = same.action_space.sample()
        np.testing.assert_equal(same.step(action), later.step(action))
        (start, *ending, info), (last, *our_ending, our_info) = same.step(action), later.step(action)
        np.testing.assert_equal((np.stack(info["final_obs"]), ending, info["final_info"]), (last, our_ending, our_info))
        obs, *nothing, _ = later.step(action)
        np.testing.assert_equal(obs, start)
        assert not np.any(nothing)


def test_envs_that_are_out_of_step_restart_singly():
    env = covey.to_gymnasium_vector("navigation", num_envs=2, max_steps=2, joint=True, autoreset_mode="NextStep")
    env.reset()
    env.step(action := env.action_space.sample())
    env.reset(options={"reset_mask": np.array([True, False])})
    assert [env.step(action)[3].tolist() for _ in range(5)] == [[0, 1], [1, 0], [0, 0], [0, 1], [1, 0]]


def test_gymnasiums_wrappers_accept_it():
    env = covey.to_gymnasium_vector("navigation", num_envs=2, max_steps=2, autoreset_mode="NextStep")
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(wrappers.NormalizeObservation(env)))
    env.reset()
    infos = [env.step(env.action_space.sample())[4] for _ in range(5)]
    assert [info["episode"]["l"][0] if "episode" in info else 0 for info in infos] == [0, 2, 0, 0, 2]


def test_a_mode_that_cannot_be_had_is_refused():
    with pytest.raises(ValueError, match="NextStep"):
        covey.to_gymnasium_vector("navigation", autoreset_mode="next_step")
    with pytest.raises(ValueError, match="cannot wait"):
        covey.to_gymnasium_vector(gymnasium.make_vec("CartPole-v1", 2), autoreset_mode="NextStep")
