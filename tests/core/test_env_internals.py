"""What a trainer can ask of any env, beyond its public methods."""

import copy
import gc
import math
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import TimeLimit

import covey
from covey.core import env as core
from covey.util import nested
from tests.adapters.vmas_support import Yard, yard
from tests.support.envs import Counter, Gift, Market
from tests.support.worlds import sandbox, scenario

TICTACTOE = "pettingzoo:classic/tictactoe-v3"


class Crowd(Gift):
    """Two of six possible players are present."""

    possible_agents, agents = tuple(f"p{i}" for i in range(1, 7)), ("p1", "p2")


class Fickle(Gift):
    """How many act first depends on the seed: one, for the seed 0."""

    def reset(self, *, seed=None, options=None):
        return dict.fromkeys(self.possible_agents[: 1 + bool(seed)], 0), {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [("simple_tag", 1), (Yard, 1), (Counter, 1), (Market, 1), (TICTACTOE, 2), (Gift, 2), (Crowd, 2), (Fickle, 2)],
)
def test_a_round_gives_every_agent_a_turn(source, expected):
    env = covey.make(source, 2, seed=5)
    env.reset()
    assert env.steps_per_round == expected


@pytest.mark.parametrize(
    ("source", "keywords", "expected"),
    [
        ("simple", {"max_steps": 7}, 7),
        (Yard, {}, 100),
        (Counter, {}, None),
        (Market, {"max_steps": 3}, 3),
        ("gym:CartPole-v1", {}, 500),
        ("gym:CartPole-v1", {"max_steps": 20}, 20),
        ("gym:CartPole-v1", {"max_steps": 900}, 500),
        ("gym:CartPole-v1", {"max_episode_steps": 900}, 900),
        ("gym:CartPole-v1", {"max_episode_steps": -1}, None),
        (lambda: gymnasium.Wrapper(TimeLimit(Counter(), 2)), {}, 2),
    ],
)
def test_the_step_limit_is_the_least_that_is_known(source, keywords, expected):
    assert covey.make(source, **keywords).step_limit() == expected


@pytest.mark.parametrize("mode", ["sync", "async", "vector_entry_point"])
def test_a_vector_env_has_the_step_limit_of_its_envs(mode):
    vector = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode=mode, max_episode_steps=30)
    assert covey.make(vector).step_limit() == 30
    vector.close()


def last_info(env):
    """`episode_info` of the first step that ends an episode, as lists with None for NaN."""
    step = env.reset()
    while not step.done.any():
        step = env.step(env.sample_actions())
    index = step.done.nonzero().flatten()
    found = env.episode_info(step.info, index)
    assert all(values.dtype == torch.float64 and values.shape == index.shape for values in found.values())
    return {name: [None if math.isnan(x) else x for x in values.tolist()] for name, values in found.items()}


def test_a_scenarios_info_is_read_for_the_envs_that_ended():
    def info(world):
        number = torch.arange(world.num_envs)
        return {
            "steps": world.steps,
            "deep": {"column": number[:, None] * 0.5, "odd": number % 2 == 1},
            "each": number[:, None] + torch.tensor([0, 1, 5]),
            "wide": torch.zeros(world.num_envs, 7),
            "pos": world["agents"].pos,
        }

    def ends(world):
        return (world.steps == 2) & (torch.arange(world.num_envs) > 1)

    env = sandbox(
        lambda world: world.add_agents("agents", 3, covey.Disc()), 4, info=info, terminated=ends, success=ends
    )
    assert last_info(env) == {"steps": [2, 2], "deep/column": [1, 1.5], "deep/odd": [0, 1], "each": [4, 5]}
    assert last_info(covey.make("simple", max_steps=1)) == {}


def test_the_bridges_info_is_the_mean_over_the_agents_that_give_it():
    def info(self, agent):
        number, first = torch.arange(2.0), agent.name == "robot_0"
        return {"both": number + 3 * first, "pos": agent.state.pos} | ({"one": {"x": number[:, None]}} if first else {})

    assert last_info(covey.make(yard(info=info), 2, max_steps=2)) == {"both": [1.5, 2.5], "one/x": [0, 1]}


class Shop(Counter):
    """It keeps one dict for its info, and clears that as it resets."""

    def __init__(self, more=None):
        super().__init__()
        self.info, self.more = {}, more or {}

    def show(self):
        obs, mask = super().show()
        self.info.clear()
        self.info |= mask | {"makespan": 55.0 * self.t / 3} | (self.more if self.t else {})
        return obs, self.info


def test_another_librarys_numbers_are_read_and_the_rest_ignored():
    numbers = {"flag": np.True_, "one": np.array([[4]]), "agent": {"deep": {"n": np.float32(2)}}, "yes": True}
    rest = {"text": "7", "chars": np.array(["7"]), "none": None, "long": np.ones(2), "list": [1, 2], "hash": 9**999}
    env = covey.make(SyncVectorEnv([lambda: Shop(numbers | rest), Shop]))
    own = {"flag": [1, None], "one": [4, None], "agent/deep/n": [2, None], "yes": [1, None]}
    assert last_info(env) == {"makespan": [55, 55], **own}


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", [AsyncVectorEnv, lambda *a, **k: VectorWrapper(SyncVectorEnv(*a, **k))])
def test_a_vector_envs_info_is_that_of_the_step_that_ended_the_episode(kind, mode):
    class Fresh(Shop):
        def show(self):
            obs, info = super().show()
            return obs, dict(info)

    vector = kind([lambda: Fresh({"a": {"b": 2}}), Fresh], autoreset_mode=mode)
    assert last_info(covey.make(vector)) == {"makespan": [55, 55], "a/b": [2, None]}
    vector.close()


def test_infos_by_agent_are_averaged():
    class Told(Gift):
        def step(self, actions):
            infos = {"p1": {"score": 1, "own": 5}, "p2": {"score": 4}, "__common__": {"turns": 4}, "loose": 9}
            return *super().step(actions)[:4], infos

    assert last_info(covey.make(Told)) == {"score": [2.5], "own": [5], "turns": [4], "loose": [9]}


def leavers():
    """Agent 0 leaves in step 2, and env 0 ends by itself then."""

    def leave(world):
        world["agents"].active[:, 0] = world.steps < 2

    return scenario(
        lambda world: world.add_agents("agents", 2, covey.Disc()),
        reset=lambda world: world.scatter("agents", within=(-1, 1)),
        after_step=leave,
        reward=lambda world: world["agents"].pos[..., 0],
        terminated=lambda world: (world.steps == 2) & (torch.arange(world.num_envs) == 0),
        state=lambda world: world["agents"].vel,
    )


def contents(step):
    fields = ("obs", "mask", "alive", "acting", "reward", "terminated", "truncated")
    frames = {name: {key: getattr(frame, key) for key in fields} for name, frame in step.items()}
    final = None if step.final is None else contents(step.final)
    return {"frames": frames, "done": step.done, "first": step.first, "state": step.state, "final": final}


def rows(step, index):
    return {name: value[index].tolist() for name, value in nested.flatten(contents(step)).items()}


@pytest.mark.slow_after(4)
@pytest.mark.parametrize(
    ("source", "keywords", "steps"),
    [
        (leavers(), {}, 2),
        ("simple_tag", {}, 3),
        (Yard, {}, 2),
        (Counter, {}, 2),
        (Counter, {"processes": 2}, 2),
        (Market, {}, 1),
        (Market, {}, 2),
        (Gift, {}, 3),
        (TICTACTOE, {}, 3),
    ],
)
def test_cutting_short_is_like_a_time_limit(source, keywords, steps):
    with covey.make(source, 3, max_steps=steps, **keywords) as limited, covey.make(source, 3, **keywords) as env:
        limited.reset(), env.reset()
        for _ in range(steps):
            expected, step = limited.step(limited.sample_actions()), env.step(env.sample_actions())
        before = rows(step, slice(None))
        cut = core.cut_short(env, step, ~step.done)
        assert rows(cut, slice(None)) == rows(expected, slice(None))
        assert cut.info is step.info
        assert rows(step, slice(None)) == before
        if env.has_snapshots:
            env.restore(env.snapshot())
        expected, step = limited.step(limited.sample_actions()), env.step(env.sample_actions())
        assert all(torch.equal(step[name].reward, (expected.final or expected)[name].reward) for name in step)


@pytest.mark.parametrize("source", ["simple_tag", Yard, Counter, TICTACTOE])
def test_cutting_one_env_short_leaves_the_others_alone(source):
    env, twin = covey.make(source, 2), covey.make(source, 2)
    env.reset(), twin.reset()
    step, _ = env.step(env.sample_actions()), twin.step(twin.sample_actions())
    assert core.cut_short(env, step, torch.tensor([False, False])) is step
    cut = core.cut_short(env, step, torch.tensor([True, False]))
    assert cut.done.tolist() == cut.first.tolist() == [True, False]
    assert all(frame.truncated.all(1).tolist() == [True, False] for frame in cut.values())
    assert rows(env.step(env.sample_actions()), 1) == rows(twin.step(twin.sample_actions()), 1)


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("kind", ["sync", "async", "unshared", "wrapped"])
def test_a_vector_env_is_cut_short_if_it_can_restart_its_envs_singly(kind, mode):
    if kind in ("async", "unshared"):
        vector = AsyncVectorEnv([Counter] * 2, autoreset_mode=mode, shared_memory=kind == "async")
    else:
        vector = SyncVectorEnv([Counter] * 2, autoreset_mode=mode)
    env = covey.make(VectorWrapper(vector) if kind == "wrapped" else vector)
    assert core.can_cut_short(env) == (kind in ("sync", "async") or mode is AutoresetMode.DISABLED)
    env.reset()
    step, where = env.step(env.sample_actions()), torch.tensor([True, False])
    if core.can_cut_short(env):
        steps = [core.cut_short(env, step, where), *(env.step(env.sample_actions()) for _ in range(2))]
        steps += [core.cut_short(env, steps[-1], where), env.step(env.sample_actions())]
        assert [each["agents"].obs.flatten().tolist() for each in steps] == [[0, 1], [1, 2], [2, 0], [0, 0], [1, 1]]
        assert steps[3].final["agents"].obs.flatten().tolist() == [2, 3]
    else:
        with pytest.raises(ValueError, match="restart its envs singly"):
            core.cut_short(env, step, where)
    vector.close()


def test_only_a_running_episode_of_the_latest_step_is_cut_short():
    env, where = covey.make("simple", max_steps=1), torch.tensor([True])
    first = env.reset()
    step = env.step(env.sample_actions())
    with pytest.raises(ValueError, match="latest step"):
        core.cut_short(env, first, where)
    with pytest.raises(ValueError, match="has ended"):
        core.cut_short(env, step, where)
    assert not core.can_cut_short(covey.make("simple", auto_reset=False))


def test_an_offset_env_plays_the_later_envs_of_a_larger_batch():
    env = covey.make("simple", 2)
    env.index_offset = 3
    assert torch.equal(env.reset(seed=1)["agents"].obs, covey.make("simple", 5).reset(seed=1)["agents"].obs[3:])


def test_illegal_actions_pass_only_for_a_while():
    class Lenient(Counter):
        def step(self, action):
            return super().step(self.t % 2)

    env = covey.make(Lenient)
    env.reset()
    assert env.mask_sources == {"agents": "info.action_mask"}
    with core.passing_illegal(env):
        env.step(torch.tensor([[1]]))
    assert env.illegal_actions == 1
    with pytest.raises(ValueError, match="mask"):
        env.step(torch.tensor([[0]]))


def test_a_heuristic_is_the_scenarios_own():
    env = sandbox(lambda world: world.add_agents("agents", 1, covey.Disc()), heuristic=lambda _: torch.ones(1, 1, 2))
    assert env.heuristic()()["agents"].tolist() == [[[1, 1]]]


def test_completion_offers_none_of_the_internals():
    env = covey.make(Market)
    offered = {name for name in dir(env) if not name.startswith("_")}
    assert {"step", "groups", "dt"} <= offered
    assert offered.isdisjoint({"step_limit", "mask_sources", "camera"})
    assert env.camera is not None


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.uint32, torch.float16, torch.bool])
def test_a_restart_replaces_only_its_own_envs_observations_in_any_dtype(dtype):
    source = scenario(
        lambda world: world.add_agents("agents", 1, covey.Disc()),
        observe=lambda world: world.steps[:, None, None].to(dtype),
    )
    env = covey.make(source, 2, max_steps=2, compile=False)
    env.reset(), env.step(env.sample_actions()), env.reset([True, False])
    step = env.step(env.sample_actions())
    assert step["agents"].obs.dtype == dtype
    assert step["agents"].obs.flatten().tolist() == [1, 0]


def test_a_step_leads_to_its_scenario_but_neither_keeps_it_alive_nor_pickles_it():
    env = covey.make("simple", 2)
    step = env.reset()
    other = copy.deepcopy(env)
    assert core.scenario_of(step, "this") is env
    assert core.scenario_of(other._last, "this") is other
    copies = [copy.copy(step), copy.deepcopy(step), pickle.loads(pickle.dumps(step))]
    for each in copies:
        with pytest.raises(ValueError, match="latest Step"):
            core.scenario_of(each, "this")
    del env
    gc.collect()
    with pytest.raises(ValueError, match="keep it in a variable"):
        core.scenario_of(step, "this")
