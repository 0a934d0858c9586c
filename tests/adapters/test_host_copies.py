import copy
import dataclasses
import pickle
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import optree
import pytest
import supersuit
import torch
from gymnasium.utils import EzPickle

import covey
from covey.scenarios.navigation import Navigation
from tests.support.envs import TAXI, ByMethod, Counter, Market

WAYS = [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))]
REACH = f"{Path(__file__).parents[2] / 'examples' / 'reach.py'}:Reach"
CALLS = []


def assert_alike(a, b):
    optree.tree_map(np.testing.assert_array_equal, a, b)


def play_single(env, t):
    obs, reward, *ended, _ = env.step(np.full(env.action_space.shape, np.sin(t), np.float32))
    return obs, reward, env.reset()[0] if any(ended) else None


def play_batch(env, t):
    return env.step(np.full((env.num_envs, 2), np.sin(t), np.float32))[:3]


def play_parallel(env, t):
    results = env.step({agent: np.full(2, np.sin(t), np.float32) for agent in env.agents})[:4]
    return results, None if env.agents else env.reset()[0]


def play_torchrl(env, t):
    return env.step_and_maybe_reset(env.full_action_spec.zero() + np.sin(t))[0]["next"].to_dict()


HOSTS = {
    "gymnasium": (covey.to_gymnasium, {}, play_single),
    "vector": (covey.to_gymnasium_vector, {"num_envs": 2}, play_batch),
    "next step": (covey.to_gymnasium_vector, {"num_envs": 2, "autoreset_mode": "NextStep"}, play_batch),
    "sb3": (covey.to_sb3, {"num_envs": 2}, play_batch),
    "pettingzoo": (covey.to_pettingzoo, {}, play_parallel),
    "torchrl": (covey.to_torchrl, {"num_envs": 2}, play_torchrl),
}


@pytest.mark.parametrize("name", ["navigation", "vmas:navigation"])
@pytest.mark.parametrize("host", HOSTS)
def test_a_copy_of_any_host_plays_alike_before_a_reset_and_in_mid_episode(host, name):
    make, keywords, play = HOSTS[host]
    env = make(name, seed=1, max_steps=3, **keywords)
    early = [way(env) for way in WAYS]
    env.reset()
    first = play(env, 1)
    clones = [way(env) for way in WAYS]
    rest = [play(env, t) for t in range(2, 7)]  # The original goes first, so anything shared would show.
    for clone in early:
        with pytest.warns(UserWarning, match="same episodes"):
            clone.reset()
        assert_alike(play(clone, 1), first)
    for clone in clones:
        assert_alike([play(clone, t) for t in range(2, 7)], rest)


def steps_of(env, count=6):
    steps = [env.step(env.sample_actions()) for _ in range(count)]
    return [[(frame.obs, frame.reward.detach(), frame.mask, step.done) for frame in step.values()] for step in steps]


@pytest.mark.parametrize(
    "name",
    ["warehouse", "joint_passage", "simple_world_comm", "flocking", REACH, "vmas:flocking", "vmas:joint_passage"],
)
def test_a_plain_env_is_copied_with_its_edits(name):
    env = covey.make(name, 2, max_steps=4)
    unused = copy.deepcopy(env)
    assert_alike(*([frame.obs for frame in each.reset().values()] for each in (env, unused)))
    steps_of(env, 2)
    if not name.startswith("vmas:"):
        env.world[next(iter(env.groups))].mass = 3.0
    picture = env.render(size=32)
    with torch.inference_mode():
        clones = [way(env) for way in WAYS]
    expected = steps_of(env)
    for clone in clones:
        assert_alike(clone.render(size=32), picture)
        assert_alike(steps_of(clone), expected)


@pytest.mark.parametrize("name", ["simple", "vmas:simple"])
def test_a_differentiable_copy_starts_a_history_of_its_own(name):
    env = covey.make(name, differentiable=True)
    env.reset()
    env.step(early := torch.ones(1, 1, 2, requires_grad=True))
    slopes = []
    for each in (copy.deepcopy(env), env):
        assert early.grad is None
        step = each.step(late := torch.full((1, 1, 2), 0.5, requires_grad=True))
        each.step(late)[next(iter(step))].reward.sum().backward()
        slopes.append(late.grad)
    assert slopes[0].any()
    assert_alike(*slopes)


@pytest.mark.parametrize("way", WAYS)
def test_a_users_class_keeps_its_module_and_is_not_built_again(way):
    @dataclasses.dataclass
    class Local(Navigation):
        def build(self, world):
            super().build(world)
            CALLS.append("build")
            self.whole = torch.zeros(2)
            self.part, self.read = self.whole[1:], lambda: self.whole.sum().item()

        def note(self):
            CALLS.append("note")

    CALLS.clear()
    clone = way(env := covey.make(Local))
    clone.scenario.part += 5
    clone.scenario.note()
    assert (type(clone.scenario), clone.scenario.read(), env.scenario.read(), CALLS) == (
        Local,
        5,
        0,
        ["build", "note"],
    )


@pytest.mark.slow
def test_a_pickle_of_a_users_file_plays_on_in_a_new_process():
    env = covey.to_gymnasium(REACH)
    env.reset()
    action = env.action_space.sample()
    code = "import pickle, sys; env, action = pickle.load(sys.stdin.buffer); print(env.step(action)[0].tolist())"
    done = subprocess.run([sys.executable, "-c", code], input=pickle.dumps((env, action)), capture_output=True)
    assert done.stdout.decode().strip() == str(env.step(action)[0].tolist()), done.stderr.decode()


class Forgetful(Counter, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)
        self.board = np.zeros(2, np.float32)
        self.cell = self.board[1:]

    def show(self):
        self.cell[:] = self.t
        return self.board[1:].copy(), super().show()[1]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", [Counter, ByMethod, Forgetful])
def test_a_copy_of_another_librarys_env_reads_its_own_masks(kind, way):
    env = covey.to_gymnasium(kind)
    env.reset()
    env.step(0)
    clone = way(env)
    obs, *_, info = clone.step(1)
    assert (obs, info["action_mask"].tolist(), env.action_masks().tolist()) == (2, [1, 0, 1, 0], [0, 1, 0, 1])
    assert env.step(3)[:2] == (2, 3)


@pytest.mark.parametrize("name", [f"gym:{TAXI}", "gym:CartPole-v1", "pettingzoo:classic/tictactoe-v3", Market])
def test_real_envs_play_alike_in_mid_episode(name):
    def play(env):
        results = []
        for _ in range(12):
            infos = results[-1][-1] if results and env.agents else None
            if infos is None:
                infos = first if not results else env.reset()[1]
            results.append(env.step({a: env.action_space(a).sample(infos[a].get("action_mask")) for a in env.agents}))
        return results

    env = covey.to_pettingzoo(name)
    infos = env.reset(seed=0)[1]
    for space in env.action_spaces.values():
        space.seed(0)
    first = env.step({a: env.action_space(a).sample(infos[a].get("action_mask")) for a in env.agents})[-1]
    clones, expected = [way(env) for way in WAYS], play(env)
    for clone in clones:
        assert_alike(play(clone), expected)


def test_an_env_that_can_only_be_made_anew_must_be_reset():
    pytest.importorskip("Box2D")
    env = covey.to_gymnasium("gym:LunarLander-v3")
    env.reset()
    clone = copy.deepcopy(copy.deepcopy(env))
    with pytest.raises(ValueError, match="LunarLander cannot be copied in mid-episode"):
        clone.step(0)
    assert_alike(clone.reset(seed=3), env.reset(seed=3))
    assert_alike(clone.step(1), env.step(1))


def test_what_cannot_be_copied_is_a_clear_error():
    locked = Counter()
    locked.lock = threading.Lock()
    with pytest.raises(ValueError, match=r"cannot be copied or pickled.*lock"):
        pickle.dumps(covey.to_gymnasium(locked))


@pytest.mark.slow_after(1)
@pytest.mark.parametrize("cpus", [0, 2])
def test_supersuits_copies_play_different_episodes(cpus):
    env = covey.to_pettingzoo("navigation", max_steps=2)
    env.reset()
    joined = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(env), 3, num_cpus=cpus)
    joined.graceful_shutdown_timeout = 0
    with warnings.catch_warnings(action="error", category=UserWarning):
        seen = [joined.reset()[0], *(joined.step(np.zeros((12, 2), np.float32))[0] for _ in "ab")]
    joined.close()
    assert len(np.unique(np.concatenate(seen[::2]).reshape(6, -1), axis=0)) == 6


@pytest.mark.posix
def test_forked_copies_differ_unless_their_seeds_are_alike():
    env = covey.to_gymnasium("navigation")
    forked = gymnasium.vector.AsyncVectorEnv([lambda: env] * 2, context="fork")
    assert not np.array_equal(*forked.reset()[0])
    assert_alike(forked.reset(seed=[4, 4])[0], np.stack([env.reset(seed=4)[0]] * 2))
    forked.close()


def test_a_copy_of_a_made_env_is_still_known_by_its_name():
    policy = covey.train(copy.deepcopy(covey.make("navigation", 2)), steps=4, eval_every=4, verbose=False)
    assert repr(policy) == "<covey.Policy: mappo on navigation>"
