"""The forms in which other libraries hand out envs, unchanged."""

import warnings

import gymnasium
import numpy as np
import pytest
import torch
import vmas
from gymnasium import spaces as gym
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector as wrappers
from stable_baselines3.common import vec_env
from stable_baselines3.common.env_util import make_vec_env

import covey
from tests.adapters.test_single_agent import assert_plays_like_counter
from tests.support.envs import ByMethod, Counter
from tests.support.foreign import Pair, Plain

MASKS = [[0, 0, 1, 0], [0, 1, 0, 0]]
MASKED = gym.Dict(observation=gym.Box(0, 9, (1,)), action_mask=gym.MultiBinary(4))


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"pay": np.array([1, 3])},
        {"observation_space": list(Pair.observation_space), "action_space": list(Pair.action_space)},
    ],
)
def test_one_env_with_a_reward_for_each_agent_is_a_team(attributes):
    env = covey.make(Pair(**attributes), 2)
    assert env.reset()["agents"].obs.tolist() == [[[1], [2]]] * 2
    frame = env.step(env.sample_actions())["agents"]
    assert (frame.reward.tolist(), frame.terminated.all()) == ([[1, 3]] * 2, True)


def test_one_with_a_single_reward_and_no_count_of_agents_stays_a_single_agent():
    assert covey.make(Pair(pay=1.0)).groups["agents"].size == 1


@pytest.mark.parametrize("pay", [1.0, [1.0, 1.0]])
@pytest.mark.parametrize("attributes", [{"info": {"action_mask": MASKS}}, {"action_masks": lambda: np.array(MASKS)}])
def test_a_teams_masks_hold_from_the_very_first_step(attributes, pay):
    covey.train(env := Pair(pay=pay, **attributes), steps=10, num_envs=1, verbose=False)
    assert set(env.actions) == {(2, 1)}


def test_a_teams_masks_may_be_in_its_observations():
    obs = [{"observation": np.zeros(1), "action_mask": mask} for mask in MASKS]
    covey.train(env := Pair(observation_space=gym.Tuple([MASKED] * 2), obs=obs), steps=10, num_envs=1, verbose=False)
    assert set(env.actions) == {(2, 1)}


def test_a_team_may_have_unlike_members_that_end_apart():
    class Uneven(Pair):
        action_space = gym.Tuple([gym.Discrete(4), gym.Box(-1, 1, (2,))])

        def reset(self, *, seed=None, options=None):
            self.t = 0
            return self.obs

        def step(self, action):
            assert self.action_space.contains(action)
            self.t += 1
            return self.obs, self.pay, [True, self.t == 3], {}

    result = covey.evaluate("random", Uneven, episodes=2)
    assert ([group.return_mean for group in result.groups.values()], result.length_mean) == ([3, 9], 3)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("name", ["lbforaging:Foraging-5x5-2p-1f-v3", "rware:rware-tiny-2ag-v2"])
def test_lbforaging_and_rware_play_as_they_do_alone(name):
    theirs = gymnasium.make(name, disable_env_checker=True)
    with warnings.catch_warnings(action="error"):
        env = covey.make(f"gym:{name}", seed=3)
    step, (obs, _) = env.reset(), theirs.reset(seed=3)
    while not step.done.item():
        assert np.array_equal(step["agents"].obs[0], obs)
        action = env.sample_actions()["agents"]
        step, (obs, rewards, terminated, truncated, _) = env.step(action), theirs.step(action[0].tolist())
        assert step["agents"].reward[0].tolist() == pytest.approx(rewards)
        assert step.done.item() == (terminated or truncated)
    covey.train(gymnasium.make(name, disable_env_checker=True), "qmix", steps=1100, verbose=False)


@pytest.mark.parametrize("wrap", [lambda env: env, vec_env.VecMonitor])
def test_a_stable_baselines_vec_env_gives_the_same_steps(wrap):
    assert_plays_like_counter(covey.make(wrap(make_vec_env(Counter, 2))))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("subprocesses", [False, pytest.param(True, marks=pytest.mark.posix)])
def test_a_vec_envs_mask_method_holds_and_a_lost_last_mask_is_told(subprocesses):
    more = {"vec_env_cls": vec_env.SubprocVecEnv, "vec_env_kwargs": {"start_method": "fork"}} if subprocesses else {}
    env = vec_env.VecMonitor(make_vec_env(ByMethod, 2, **more))
    with pytest.warns(UserWarning, match="restarts an env before its last action_masks"):
        policy = covey.train(env, steps=2000, algo_args={"rollout_steps": 50}, verbose=False)
    with warnings.catch_warnings(action="ignore"):
        result = covey.evaluate(policy, env, episodes=4)
    assert (result.return_mean, result.length_mean) == (2 + 3 + 2, 3)
    env.close()


@pytest.mark.slow_after(10)
@pytest.mark.parametrize(
    ("wrap", "mode"),
    [
        *((wrappers.DictInfoToList, mode) for mode in AutoresetMode),
        *((wrappers.RecordEpisodeStatistics, mode) for mode in AutoresetMode),
        (lambda env: wrappers.TransformObservation(env, abs), AutoresetMode.NEXT_STEP),
        (wrappers.FlattenObservation, AutoresetMode.NEXT_STEP),
    ],
)
@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_wrapped_vector_env_plays_whole_episodes(wrap, mode, kind):
    env = wrap(gymnasium.make_vec("CartPole-v1", 2, kind, vector_kwargs={"autoreset_mode": mode}))
    result = covey.evaluate("random", env, episodes=6)
    env.close()
    assert result.return_mean == result.length_mean
    assert min(result.returns) >= 8  # No pole falls sooner.


@pytest.mark.parametrize("keywords", [{}, {"continuous_actions": False, "dict_spaces": True}, {"wrapper": "gym"}])
def test_an_env_from_vmas_make_env_keeps_its_options_and_is_left_alone(keywords):
    count = 1 if "wrapper" in keywords else 6
    theirs = vmas.make_env("navigation", count, max_steps=7, seed=0, n_agents=3, **keywords)
    world = getattr(theirs, "unwrapped", theirs).world
    before = world.agents[0].state.pos.clone()
    policy = covey.train(theirs, steps=30, eval_every=30, eval_episodes=2, verbose=False)
    group = policy.groups["agents"]
    assert (group.size, isinstance(group.action_space, gym.Box)) == (3, keywords.get("continuous_actions", True))
    assert covey.evaluate(policy, theirs, episodes=2).length_mean == 7
    assert torch.equal(world.agents[0].state.pos, before)
    with pytest.raises(ValueError, match="already made"):
        covey.make(theirs, 5)


@pytest.mark.parametrize(("name", "options"), [("discovery", {"n_agents": 3}), ("simple_tag", {"num_adversaries": 2})])
def test_it_plays_as_the_scenario_of_that_name_does(name, options):
    made, named = covey.make(vmas.make_env(name, 4, **options)), covey.make(f"vmas:{name}", 4, **options)
    assert made.sides == named.sides
    steps = [[env.reset(), *(env.step(env.sample_actions()) for _ in range(5))][-1] for env in (made, named)]
    assert all(torch.equal(steps[0][group].obs, steps[1][group].obs) for group in named.groups)


def test_multiwalker_trains_through_the_ends_of_its_episodes():
    pytest.importorskip("Box2D")
    name = "pettingzoo:sisl/multiwalker-v10"
    policy = covey.train(name, "mappo", steps=300, num_envs=1, verbose=False)
    assert 10 < covey.evaluate(policy, episodes=1).length_mean <= 500


class Repeated(gymnasium.Space):
    """As RLlib's is."""

    def __init__(self, child_space, max_len):
        super().__init__()
        self.child_space, self.max_len = child_space, max_len


POINT = gym.Box(0, 9, (2,))
GRAPH = gym.GraphInstance(np.float32([[1, 2], [3, 4]]), np.array([1]), np.array([[1, 0]]))


def as_set(items, width, count=3):
    return {"items": items + [[0] * width] * (count - len(items)), "present": [i < len(items) for i in range(count)]}


@pytest.mark.parametrize(
    ("space", "obs", "expected"),
    [
        (gym.Sequence(POINT), (np.float32([1, 2]),), as_set([[1, 2]], 2)),
        (gym.Sequence(POINT), (), as_set([], 2)),
        (gym.Sequence(POINT, stack=True), np.float32([[1, 2], [3, 4]]), as_set([[1, 2], [3, 4]], 2)),
        (gym.Sequence(gym.Dict(a=gym.Discrete(2)), stack=True), {"a": np.array([1, 0])}, as_set([[0, 1], [1, 0]], 2)),
        (gym.Dict(a=Repeated(gym.Discrete(2), 3)), {"a": [1]}, {"a": as_set([[0, 1]], 2)}),
        (Repeated(Repeated(gym.Box(0, 9, ()), 3), 3), [[5]], as_set([[5, 0, 0, 1, 0, 0]], 6)),
        (
            gym.Graph(POINT, gym.Discrete(2)),
            GRAPH,
            {"nodes": as_set([[1, 2], [3, 4]], 2), "edges": as_set([[3, 4, 1, 2, 0, 1]], 6)},
        ),
        (
            gym.Graph(POINT, None),
            gym.GraphInstance(GRAPH.nodes, None, None),
            {"nodes": as_set([[1, 2], [3, 4]], 2), "edges": as_set([], 4)},
        ),
    ],
)
def test_parts_of_varying_length_become_sets(space, obs, expected, tmp_path):
    def listed(value):
        return {key: listed(part) for key, part in value.items()} if isinstance(value, dict) else value[0, 0].tolist()

    env = Plain(observation_space=space, obs=obs)
    seen = covey.make(env, max_items=3).reset()["agents"].obs
    assert listed(seen) == expected
    for steps in (4, 8):
        covey.train(env, steps=steps, num_envs=2, env_args={"max_items": 3}, out=tmp_path, verbose=False)
    policy = covey.load(tmp_path)
    assert torch.equal(policy.inspect(obs).probs, policy.inspect(seen).probs[0, 0])


def test_too_many_items_are_refused_and_an_envs_own_max_items_still_reaches_it():
    with pytest.raises(ValueError, match="has 65 items, but is padded to 64: raise max_items"):
        covey.make(Plain(observation_space=gym.Sequence(gym.Discrete(2)), obs=(0,) * 65)).reset()
    env = covey.make(lambda **options: Plain(pay=options["max_items"]), max_items=0.5)
    env.reset()
    assert env.step([[0]])["agents"].reward == 0.5


def test_a_policy_learns_from_a_sequence():
    class Search(Plain):
        """It pays for telling whether a 2 is there."""

        observation_space, action_space = gym.Sequence(gym.Discrete(3)), gym.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.obs = tuple(self.np_random.integers(3, size=self.np_random.integers(5)))
            return self.obs, {}

        def step(self, action):
            return self.obs, float(action == (2 in self.obs)), True, False, {}

    # At the default lr, one run in ten ends in a dip, once nearly every advantage is 0.
    keywords = {"env_args": {"max_items": 4}, "algo_args": {"rollout_steps": 8, "lr": 1e-3}, "verbose": False}
    policy = covey.train(Search, steps=3000, **keywords)
    assert [policy.act_single(obs) for obs in ((), (0, 1), (2,), (1, 0, 0, 2))] == [0, 0, 1, 1]
