import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces as gym
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from hypothesis import given, settings

import covey
from covey.parallel.children import WorkerError
from covey.policy.facade import mapping_of
from covey.util import nested
from tests.support.envs import TAXI, Bandit, ByAttribute, ByMethod, Counter, Fragile, InObs, RllibStyle, Silent
from tests.support.tasks import any_space

EVEN, ODD = [True, False, True, False], [False, True, False, True]


class OldGym:
    """Four-value steps, a bare reset, and the real old spaces."""

    def __init__(self):
        import gym as old

        self.inner = ByAttribute()
        self.observation_space, self.action_space = old.spaces.Box(0, 100, (1,)), old.spaces.Discrete(4)

    action_mask = property(lambda self: self.inner.action_mask)

    def reset(self):
        return self.inner.reset()[0]

    def step(self, action):
        obs, reward, terminated, truncated, _ = self.inner.step(action)
        return obs, reward, terminated or truncated, {"TimeLimit.truncated": truncated}


class Inverted(Counter):
    def show(self):
        return np.float32([self.t]), {"blocked": 1 - self.legal()}


def assert_plays_like_counter(env):
    """Two episodes of three steps, in which the lowest legal action is taken."""
    step = env.reset()
    for t in range(6):
        frame = step["agents"]
        assert (frame.obs.flatten().tolist(), frame.mask[0, 0].tolist()) == ([t % 3] * 2, ODD if t % 3 == 1 else EVEN)
        step = env.step(frame.mask.int().argmax(-1))
        assert step["agents"].reward.flatten().tolist() == [t % 3 == 1] * 2
        assert step["agents"].truncated.all() == step.done.all() == (t % 3 == 2)
        assert not step["agents"].terminated.any()
        if t % 3 == 2:
            assert (step.final["agents"].obs[1].item(), step.final["agents"].mask[1, 0].tolist()) == (3, ODD)


@pytest.mark.parametrize(
    ("source", "options", "place"),
    [
        (Counter, {}, "info.action_mask"),
        (InObs, {}, "obs.action_mask"),
        (RllibStyle, {"length": 3}, "obs.action_mask"),
        (ByMethod(), {}, "env.action_masks"),
        (lambda: gymnasium.wrappers.TimeLimit(gymnasium.Wrapper(ByMethod()), 9), {}, "env.action_masks"),
        (ByAttribute, {}, "env.action_mask"),
        (OldGym, {}, "env.action_mask"),
        (Silent, {"mask": "legal"}, "env.legal"),
        (Silent, {"mask": Counter.legal}, "env.legal"),
        (Inverted, {"mask": "blocked", "invert_mask": True}, "info.blocked"),
    ],
)
def test_every_mask_convention_gives_the_same_steps(source, options, place):
    env = covey.make(source, 2, **options)
    assert env.mask_sources == {"agents": place}
    assert env.groups["agents"].observation_space == Counter.observation_space
    assert_plays_like_counter(env)


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("single", [Counter, ByMethod])
def test_a_vector_env_in_any_auto_reset_mode_gives_the_same_steps(single, kind, mode):
    vector = kind([single] * 2, autoreset_mode=mode)
    assert_plays_like_counter(covey.make(vector))
    vector.close()


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_wrapped_vector_env_trains_and_its_dummy_step_is_not_played(mode):
    def wrapped():
        return VectorWrapper(SyncVectorEnv([Counter] * 4, autoreset_mode=mode))

    result = covey.evaluate(
        covey.train(wrapped(), steps=2000, algo_args={"rollout_steps": 25}, verbose=False), wrapped(), episodes=12
    )
    assert (result.return_mean, result.length_mean) == (2 + 3 + 2, 3)


def test_an_env_that_gave_no_mask_is_not_taken_to_have_no_legal_action():
    env = covey.make(VectorWrapper(SyncVectorEnv([Counter, Silent])))
    assert env.reset()["agents"].mask[:, 0].tolist() == [EVEN, [True] * 4]


def test_gymnasium_envs_match_gymnasium_itself():
    env, theirs = covey.make(f"gym:{TAXI}", 3, seed=5), gymnasium.make(TAXI)
    step, (obs, info) = env.reset(), theirs.reset(seed=5)
    for _ in range(450):
        assert (step["agents"].obs[0].item(), step["agents"].mask[0, 0].tolist()) == (obs, list(info["action_mask"]))
        action = env.sample_actions()["agents"]
        step, (obs, reward, terminated, truncated, info) = env.step(action), theirs.step(action[0].item())
        assert (step["agents"].reward[0].item(), step.done[0].item()) == (reward, terminated or truncated)
        if terminated or truncated:
            obs, info = theirs.reset()
    assert len(env.reset()["agents"].obs.unique()) == 3


def test_partial_resets_time_limits_and_waiting_work_as_in_the_simulator():
    env = covey.make(Counter, 2, length=9, max_steps=2, auto_reset=False)
    env.reset()
    env.step(env.sample_actions())
    assert env.reset([True, False])["agents"].obs.flatten().tolist() == [0, 1]
    assert [env.step(env.sample_actions())["agents"].truncated.flatten().tolist() for _ in range(3)] == [
        [0, 1],
        [1, 0],
        [0, 0],
    ]
    with pytest.raises(ValueError, match="no snapshots"):
        env.snapshot()


TABLE = np.int8([[1, 0, 0], [0, 0, 1]])


@pytest.mark.slow_after(11)
@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (gym.MultiDiscrete([2, 3]), np.int8([0, 1, 1, 0, 1]), {(1, 0), (1, 2)}),
        (gym.MultiDiscrete([2, 3]), ([0, 1], np.int8([1, 0, 1])), {(1, 0), (1, 2)}),
        (gym.MultiDiscrete([2, 3]), np.int8([0, 1, 0, 0, 0]), {(1, 0)}),
        (gym.MultiDiscrete([2, 2]), np.int8([[0, 1], [1, 0]]), {(1, 0)}),
        (gym.MultiBinary(2), np.int8([0, 1, 1, 1]), {(1, 0), (1, 1)}),
        (gym.Discrete(3, start=-1), np.int8([1, 0, 1]), {(-1,), (1,)}),
        (gym.MultiDiscrete([2, 3]), (np.int8([1, 1]), TABLE), {(0, 0), (1, 2)}),
        (gym.Dict(unit=gym.Discrete(2), order=gym.Discrete(3)), {"order": TABLE}, {(0, 0), (1, 2)}),
        (gym.Tuple([gym.Box(-1, 1, (2,)), gym.Discrete(3)]), (None, np.int8([0, 1, 0])), {(1,)}),
    ],
)
@pytest.mark.parametrize("algo", ["ppo", "a2c", "pg"])
def test_every_mask_shape_holds_in_training(space, mask, allowed, algo):
    bandit = Bandit(space, mask, pay=lambda obs, action: obs.item())
    covey.train(bandit, algo, steps=60, num_envs=1, algo_args={"rollout_steps": 20, "lr": 1e-4}, verbose=False)
    choices = [
        (a["unit"], a["order"]) if isinstance(a, dict) else a[1:] if isinstance(a, tuple) else np.ravel(a)
        for a in bandit.actions
    ]
    assert set(map(tuple, choices)) == allowed


@settings(max_examples=25)
@given(any_space, any_space)
def test_any_nesting_of_spaces_trains_and_acts_on_raw_observations(observation_space, action_space):
    make = functools.partial(Bandit, action_space, None, observation_space)
    policy = covey.train(make, steps=8, num_envs=2, algo_args={"memory": "gru"}, verbose=False)
    action = policy.act_single(observation_space.sample())
    assert action_space.contains(nested.apply(np.asarray, action) if isinstance(action_space, gym.Box) else action)


def test_text_is_dropped_with_a_notice_and_the_policy_takes_raw_observations():
    space = gym.Dict(mission=gym.Text(5), pair=gym.Tuple([gym.Text(2), gym.Discrete(3)]))
    with pytest.warns(UserWarning, match="is text") as notices:
        policy = covey.train(Bandit(gym.Discrete(2), None, space), steps=4, num_envs=2, verbose=False)
    assert "obs['mission']" in str(notices[0].message)
    assert policy.groups["agents"].observation_space == gym.Dict(pair=gym.Tuple([gym.Discrete(3)]))
    assert policy.act_single(space.sample()) in (0, 1)


class Disagreeing(Counter):
    def action_masks(self):
        return np.ones(4)


def broken(**changes):
    """A Counter whose steps have some values replaced."""

    class Broken(Silent):
        legal = None

        def step(self, action):
            return tuple(
                (
                    {"obs": np.float32([0]), "reward": 0, "terminated": False, "truncated": False, "info": {}} | changes
                ).values()
            )

    return Broken


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (Disagreeing, {}, "masks in info.action_mask and env.action_masks disagree"),
        (Counter, {"mask": "leggal"}, "mask='leggal' is not a key"),
        (Counter, {"lenght": 2}, "Did you mean 'length'"),
        (Counter(), {"length": 2}, "already made"),
        ("gym:Taxy-v4", {}, "Did you mean: `Taxi`"),
        (f"gym:{TAXI}", {"rain": True}, "unexpected keyword argument 'rain'"),
        ("Taxi-v4", {}, "write gym:Taxi-v4"),
        ("pettingzoo:classic/tictacto-v3", {}, "Did you mean 'classic/tictactoe-v3'"),
        (Bandit(gym.Discrete(2), None, gym.Dict(g=gym.OneOf([gym.Discrete(2)]))), {}, r"\['g'\] is a OneOf"),
        (Bandit(gym.Text(3)), {}, "action space is a Text"),
        (Bandit(gym.Discrete(3), np.ones(4)), {}, r"must have shape \[3\], got \[4\]"),
        (Bandit(gym.Discrete(2), np.array([0, -np.inf])), {}, "only 1 .legal. and 0"),
        (Bandit(gym.Discrete(2), np.zeros(2)), {}, "env 0, agent agents_0: action has no legal choice"),
        (broken(obs=np.zeros(2)), {}, r"env 0, agent agents_0: obs must have shape \[1\], got \[2\]"),
        (broken(obs=np.array([np.nan])), {}, "obs must be finite, got nan"),
        (Bandit(gym.MultiDiscrete([2, 2])), {"mask_parents": {1: 0}}, "mask_parents must be a dict whose keys"),
        (broken(reward=None), {}, "reward must be one number"),
        (broken(reward=np.inf), {}, "reward must be finite"),
        (broken(info={"action_mask": np.ones(4)}), {}, "had none after reset"),
    ],
)
def test_what_is_wrong_with_an_env_is_named(source, options, message):
    def play():
        env = covey.make(source, **options)
        env.reset()
        env.step(env.sample_actions())

    with pytest.raises(ValueError, match=message):
        play()


@pytest.mark.slow
def test_subprocesses_give_the_same_steps():
    def play(**options):
        with covey.make("gym:CartPole-v1", 3, seed=1, **options) as env:
            return torch.cat(
                [env.reset()["agents"].obs, *(env.step(env.sample_actions())["agents"].obs for _ in range(40))]
            )

    assert torch.equal(play(processes=2), play())


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", r"(?s)Traceback.*in step.*ZeroDivisionError"),
        ("die", "died, with exit code 7"),
        ("hang", "no answer in 0.3 s"),
    ],
)
def test_a_worker_that_fails_gives_an_error_and_never_a_hang(how, message):
    env = covey.make(Fragile, how=how, processes=1)
    env.reset()
    (worker,) = env._batch._workers
    env._batch._timeout = 0.3 if how == "hang" else 60
    with pytest.raises(WorkerError, match=message):
        env.step(env.sample_actions())
    assert worker.process.poll() is not None
    with pytest.raises(ValueError, match="closed"):
        env.reset()


def test_an_async_env_without_shared_memory_does_not_play_its_dummy_step():
    vector = AsyncVectorEnv([Counter] * 2, shared_memory=False)
    assert covey.evaluate("random", vector, episodes=6).length_mean == 3
    vector.close()


def test_an_env_whose_mask_function_holds_the_original_is_not_copied():
    inner = Silent()
    masked = gymnasium.Wrapper(inner)
    masked.action_masks = lambda: inner.legal()
    with pytest.warns(UserWarning, match="one env at a time"):
        assert mapping_of(covey.train(masked, steps=20, verbose=False)).config.num_envs == 1


def test_an_envs_own_max_steps_and_other_shadowed_keywords_reach_it():
    given = []
    covey.make(
        lambda max_steps, timeout: (given.extend([max_steps, timeout]), Counter())[1],
        max_steps=7,
        env_kwargs={"timeout": 2},
    )
    assert given == [7, 2]


def test_evaluation_refuses_an_env_that_reads_its_masks_the_other_way_or_lost_an_option(tmp_path):
    policy = covey.train(Inverted, steps=20, env_args={"mask": "blocked", "invert_mask": True}, verbose=False)
    with pytest.raises(ValueError, match="only one has invert_mask"):
        covey.evaluate(policy, Inverted, env_args={"mask": "blocked", "invert_mask": False})
    lake = covey.train(
        "gym:FrozenLake-v1",
        steps=20,
        env_args={"desc": np.array([["S", "F"], ["F", "G"]])},
        out=tmp_path,
        verbose=False,
    )
    with pytest.raises(ValueError, match="desc could not be saved"):
        covey.evaluate(tmp_path)
    with pytest.raises(ValueError, match=r"within Discrete\(4\), got 4"):
        lake.act_single(4)


def test_fractions_in_an_integer_observation_are_refused():
    bandit = Bandit(gym.Discrete(2), None, gym.Box(0, 255, (1,), np.uint8))
    bandit.reset = lambda seed=None: (np.float32([0.5]), {})
    with pytest.raises(ValueError, match="uint8 cannot hold"):
        covey.make(bandit).reset()
