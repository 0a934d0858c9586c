import threading

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import Compose, InitTracker, RewardSum, StepCounter, TransformedEnv, check_env_specs

import covey
from covey.scenarios.navigation import Navigation
from tests.support.envs import Market, Silent


def rollout(env, steps):
    return env.rollout(steps, lambda td: td.update(env.full_action_spec.zero()), break_when_any_done=False)["next"]


class Telling(Navigation):
    def info(self, world):
        return {
            "steps": world.steps,
            "deep": {"pos": world["agents"].pos, "pair": (world.steps > 1, world.steps * 0.5)},
        }

    def success(self, world):
        return world.steps > 0


class Chatty(Silent):
    def legal(self):
        return np.full(4, 9)  # All are, and this is not taken for a mask.

    def step(self, action):
        *results, info = super().step(action)
        return *results, info | {"half": self.t / 2 if self.t > 1 else 0, "word": "hi", "pair": np.array([self.t, 7])}


class Gossip(Market):
    def step(self, actions):
        *results, _ = super().step(actions)
        return *results, {agent: {"t": self.t} for agent in results[0]}


def test_a_scenarios_info_reaches_each_agent():
    env = covey.to_torchrl(Telling, num_envs=2, max_steps=2)
    check_env_specs(env)
    assert list(env.observation_spec) == ["agents"]  # TorchRL hands a plain function one argument for each.
    data = rollout(env, 4)
    info = {name: value[0, :, 3, 0].tolist() for name, value in data["agents", "info"].exclude("deep/pos").items()}
    ends = [False, True] * 2
    assert info == {"steps": [1, 2, 1, 2], "success": ends, "deep/pair/0": ends, "deep/pair/1": [0.5, 1] * 2}
    assert torch.equal(data["agents", "info", "deep/pos"], data["agents", "observation"][..., :2])


def test_a_vmas_agents_info_is_in_its_group_and_finding_it_disturbs_nothing():
    own, env = (make("vmas:navigation", num_envs=2, seed=1) for make in (covey.make, covey.to_torchrl))
    own.reset()
    ((name, group),) = own.groups.items()
    action = own.sample_actions()[name]
    step, data = own.step(action), env.step(env.reset().set((name, "action"), action))["next", name]
    assert torch.equal(data["observation"], step[name].obs)
    assert torch.equal(data["info", "pos_rew"][..., 0], torch.stack([step.info[i]["pos_rew"] for i in group.ids], 1))
    check_env_specs(env)


def test_another_librarys_numbers_are_passed_on():
    env = covey.to_torchrl(Chatty, num_envs=2)
    check_env_specs(env)
    info = rollout(env, 4)["agents", "info"][1, :, 0]
    assert {name: value.tolist() for name, value in info.items()} == {
        "half": [[0], [1], [1.5], [0]],
        "pair": [[1, 7], [2, 7], [3, 7], [1, 7]],
    }


def test_info_that_could_not_be_foreseen_gets_a_warning():
    locked = Chatty()
    locked.lock = threading.Lock()
    with pytest.warns(UserWarning, match=r"info\['(half|pair)'\] is left out"):
        rollout(covey.to_torchrl(locked), 1)


def test_each_agent_has_its_own_endings_and_info_and_only_the_episodes_end_resets():
    env = covey.to_torchrl(Gossip, num_envs=2)
    check_env_specs(env)
    assert {("buyer", "done"), ("seller", "truncated"), "done"} <= set(env.done_keys)
    data = rollout(TransformedEnv(env, Compose(StepCounter(), InitTracker(), RewardSum())), 6)[0]
    buyers = {key: data["buyer", key][..., 0].T.tolist() for key in ("done", "terminated", "truncated")}
    assert buyers["terminated"] == [[1, 0, 0, 1, 1, 0], [0] * 6]
    assert buyers["truncated"] == [[0] * 6, [0, 0, 0, 1, 0, 0]]
    assert buyers["done"] == [[1, 0, 0, 1, 1, 0], [0, 0, 0, 1, 0, 0]]
    assert data["buyer", "info", "t"][..., 0].T.tolist() == [[1, 0, 0, 0, 1, 0], [0, 2, 3, 4, 0, 2]]
    assert data["step_count"].flatten().tolist() == data["state"].flatten().tolist() == [1, 2, 3, 4, 1, 2]


def test_a_reset_at_the_root_alone_restarts_some_envs():
    env = TransformedEnv(covey.to_torchrl(Chatty, num_envs=2), Compose(StepCounter(), RewardSum()))
    data = env.step_and_maybe_reset(env.rand_action(env.reset()))[1]
    where = torch.tensor([[True], [False]])
    assert env.reset(data.set("_reset", where))["agents", "observation"].flatten().tolist() == [0, 1]
    assert env.base_env.reset(TensorDict({"_reset": where}, 2))["agents", "observation"][0].item() == 0
