"""`agent_ids`: each agent's networks see a one-hot of its place in its group, wherever and however it is played."""

from dataclasses import dataclass
from unittest import mock

import gymnasium.spaces as gym
import numpy as np
import onnxruntime
import pettingzoo
import pytest
import torch

import covey
from covey.algos import ALGORITHMS
from covey.connectors import FrameStack, NormalizeObs
from covey.policy.facade import mapping_of

IDS = {"agent_ids": True}
NAMES = ["agents_0", "agents_1", "agents_2"]


@dataclass(kw_only=True)
class Seats(covey.Scenario):
    """All see the same, and each earns 1 for calling its own number. Agents that act alike earn a third on average."""

    count: int = 3
    max_steps = 4

    def build(self, world):
        world.add_agents("agents", self.count, action_space=gym.Discrete(3))
        world.remember("calls", (self.count,), dtype=torch.long)

    def reset(self, world):
        world.memory["calls"] = torch.zeros_like(world.memory["calls"])

    def advance(self, world, actions):
        world.memory["calls"] = actions.clone()

    def observe(self, world):
        return torch.ones(world.num_envs, self.count, 2)

    def reward(self, world):
        return (world.memory["calls"] == torch.arange(self.count)).float()


def trained(algo="ppo", steps=2000, algo_args=IDS, env=Seats, **keywords):
    quick = {"rollout_steps": 4, "lr": 0.01} if algo in ("ppo", "mappo") else {}
    keywords = {"num_envs": 25, "verbose": False, "compile": False} | keywords
    return covey.train(env, algo, steps=steps, algo_args=quick | algo_args, **keywords)


def calls(policy, **options):
    return policy(covey.make(Seats, 1, **options).reset())["agents"][0].tolist()


@pytest.fixture(scope="module")
def solved():
    return trained()


def test_only_with_ids_do_agents_that_see_the_same_take_their_own_roles(solved):
    assert calls(solved) == [0, 1, 2]
    assert len(set(calls(trained(algo_args={})))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["mappo", "qmix"])
def test_it_is_learned_in_kernels_with_a_memory_and_from_replayed_stacks(algo):
    own = {"memory": "mingru"} if algo == "mappo" else {"warmup_steps": 200, "updates_per_step": 8}
    assert calls(trained(algo, algo_args=IDS | own, connectors=[FrameStack(2)], compile=True)) == [0, 1, 2]


@pytest.mark.slow_after(2)
@pytest.mark.parametrize("algo", dict.fromkeys(["dqn", "a2c", "dreamer", "masac", "happo", "ddpg"]))
def test_every_family_learns_from_exact_ids_of_the_seats_that_it_plays(algo):
    kind, seen = ALGORITHMS[algo], []
    real = kind.prepare

    def prepare(self, nets, batch):
        seen.append(batch.obs[..., -3:].flatten(0, -3))
        return real(self, nets, batch)

    own = {"warmup_steps": 80, "minibatch_size": 8} if kind.replays else {"rollout_steps": 4}
    own |= {"sequence_length": 4, "updates_per_step": 0.5} if kind.models else {}
    with mock.patch.object(kind, "prepare", prepare):
        trained(algo, 100, IDS | own, num_envs=5, policies={"agents_0": "random"}, connectors=[NormalizeObs()])
    assert seen
    assert (torch.cat(seen) == torch.eye(3)[1:]).all()


def test_one_agent_acts_and_is_inspected_by_its_name(solved):
    obs = np.ones(2, np.float32)
    assert [solved.act_single(obs, group=name) for name in NAMES] == [0, 1, 2]
    whole = solved.inspect(torch.ones(1, 3, 2))
    torch.testing.assert_close(torch.stack([solved.inspect(obs, group=name).value for name in NAMES]), whole.value[0])
    assert len(set(whole.value[0].tolist())) == 3
    with pytest.raises(ValueError, match="name it: group='agents_0'"):
        solved.act_single(obs)
    with pytest.raises(ValueError, match="has agent_ids for 3 agents, got 2"):
        calls(solved, count=2)


def test_with_separate_weights_one_agent_acts_by_its_name_too():
    apart = trained(algo_args={"share_weights": False}, policies={"agents_0": "random"})
    assert [apart.act_single(np.ones(2, np.float32), group=name) for name in NAMES[1:]] == [1, 2]


@pytest.mark.slow
def test_an_exported_file_has_its_agents_id(solved, tmp_path):
    with pytest.raises(ValueError, match="name the group or agent"):
        covey.export(solved, tmp_path / "all.onnx")
    covey.export(solved, path := tmp_path / "one.onnx", group="agents_2")
    assert onnxruntime.InferenceSession(path).run(["action"], {"obs": np.ones((2, 2), np.float32)})[0].tolist() == [
        2,
        2,
    ]


@pytest.mark.parametrize("listed", [False, True])
def test_a_frozen_policy_has_the_id_of_the_seat_that_it_is_given(solved, listed, tmp_path):
    players = {"agents_2": [solved, solved] if listed else solved, "agents_1": solved}
    trained(steps=100, algo_args={}, policies=players, out=tmp_path)
    loaded = covey.load(tmp_path)
    assert calls(loaded)[1:] == [1, 2]
    assert loaded.act_single(np.ones(2, np.float32), group="agents_2") == 2
    with pytest.raises(ValueError, match="agent_ids for 3 agents cannot play 4 or more"):
        trained(steps=100, env_args={"count": 4}, policies={"agents_3": solved})


def test_cross_play_keeps_each_seats_id(solved):
    table = covey.cross_play({"a": solved, "b": trained(seed=1)}, Seats, episodes=2, deterministic=True)
    assert set(table.scores.values()) == {Seats.max_steps}


def test_a_clone_and_a_run_that_starts_from_it_keep_the_roles(solved):
    clone = covey.imitate(Seats, solved, steps=1000, algo_args=IDS | {"lr": 0.02}, verbose=False)
    assert calls(clone) == [0, 1, 2]
    assert calls(trained(steps=100, algo_args=IDS | {"lr": 1e-6}, init_from=clone)) == [0, 1, 2]
    with pytest.raises(ValueError, match="init_from was trained with agent_ids=True"):
        trained(steps=100, algo_args={}, init_from=clone)


class Looking(pettingzoo.ParallelEnv):
    """As `Seats`, with an image and a set."""

    possible_agents = NAMES
    metadata = {}  # noqa: RUF012
    near = gym.Dict(items=gym.Box(-1, 1, (4, 2)), present=gym.MultiBinary(4))
    space = gym.Dict(image=gym.Box(0, 255, (6, 6, 1), np.uint8), near=near)

    def observation_space(self, agent):
        return self.space

    def action_space(self, agent):
        return gym.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(NAMES)
        return dict.fromkeys(NAMES, view(4)), {name: {} for name in NAMES}

    def step(self, actions):
        (obs, infos), self.agents = self.reset(), []
        rewards = {name: float(actions[name] == i) for i, name in enumerate(NAMES)}
        return obs, rewards, dict.fromkeys(NAMES, True), dict.fromkeys(NAMES, False), infos


def view(items):
    near = {"items": np.zeros((items, 2), np.float32), "present": np.ones(items, np.int8)}
    return {"image": np.zeros((6, 6, 1), np.uint8), "near": near}


def test_images_keep_their_cnn_and_sets_may_still_have_any_size():
    policy = trained(env=Looking, steps=800, num_envs=10, algo_args=IDS | {"lr": 0.005})
    assert [policy.act_single(view(7), group=name) for name in NAMES] == [0, 1, 2]
    assert any(isinstance(each, torch.nn.Conv2d) for each in mapping_of(policy).all_modules.modules())
