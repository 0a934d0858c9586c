"""`batch.info` and `batch.reward_terms`. The known answer is the reward, which the envs here also give as info."""

from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.adapters.env import AdaptedEnv
from covey.adapters.infos import numbers_by_agent
from covey.algos import ALGORITHMS
from covey.api.env_resolution import resolve_env
from covey.api.together import train_together
from covey.api.train_options import TrainOptions
from covey.api.training import train_with
from covey.core.infos import by_group
from tests.support.deaths import Decoy
from tests.support.envs import Counter
from tests.support.foreign import Pair
from tests.support.games import Nim
from tests.support.learners import SMALL_DREAMS, trained
from tests.support.runs import assert_same_run

REPLAY = {"hidden": (8,), "minibatch_size": 32, "warmup_steps": 80, "buffer_size": 400, "updates_per_step": 0.25}
ROLLOUT = {"hidden": (8,), "rollout_steps": 8, "minibatch_size": 32}


class Wages(covey.Scenario):
    """Each agent earns twice its action, and all earn a random amount, which the two groups call differently."""

    max_steps = 5

    def build(self, world):
        world.add_agents("red", 2, action_space=Discrete(4))
        world.add_agents("blue", 3, action_space=Discrete(4))
        world.remember("chosen", 5)
        world.remember("luck", 1)

    def reset(self, world):
        pass

    def advance(self, world, actions):
        world.memory["chosen"] = torch.cat([actions["red"], actions["blue"]], 1).float()
        world.memory["luck"] = world.uniform(1)

    def observe(self, world):
        return dict(zip(("red", "blue"), world.memory["chosen"][..., None].split([2, 3], 1), strict=True))

    def reward(self, world):
        (red, blue), luck = world.memory["chosen"].split([2, 3], 1), world.memory["luck"][:, 0]
        return {"red": {"wage": (2.0, red), "bonus": luck}, "blue": {"wage": (2.0, blue), "tip": luck}}

    def info(self, world):
        return {"chosen": world.memory["chosen"], "luck": world.memory["luck"][:, 0]}


class PaidTurns(Nim):
    """Each move pays both players, and says so."""

    def step(self, actions):
        obs, rewards, *flags, infos = super().step(actions)
        rewards = {agent: rewards.get(agent, 0) + self.stones + i for i, agent in enumerate(self.possible_agents)}
        return obs, rewards, *flags, {agent: infos.get(agent, {}) | {"paid": rewards[agent]} for agent in rewards}


class PaidLives(Decoy):
    """The decoy may leave early, and earns nothing after that."""

    def step(self, actions):
        obs, _, *flags, _ = super().step(actions)
        rewards = {agent: float(self.t + action) for agent, action in actions.items()}
        return obs, rewards, *flags, {agent: {"paid": reward} for agent, reward in rewards.items()}


class PaidLate(Counter):
    """It pays from its 13th step on, and names the payment only when there is one."""

    steps = 0

    def step(self, action):
        self.steps += 1
        obs, reward, *flags, info = super().step(action)
        reward *= self.steps > 12
        return obs, reward, *flags, info | ({"paid": reward} if reward else {})


def prepared(env, algo, read, steps=240, algo_args=None, **keywords):
    """For each batch that `prepare` got: its valid rewards, and what `read` made of it."""
    seen = []

    @dataclass(frozen=True, kw_only=True)
    class Reading(ALGORITHMS[algo]):
        def prepare(self, nets, batch):
            seen.append((batch.reward[batch.valid], (read(batch) + 0 * batch.reward)[batch.valid]))
            return super().prepare(nets, batch)

    small = SMALL_DREAMS if algo == "dreamer" else REPLAY if Reading.replays else ROLLOUT
    covey.train(env, Reading, steps=steps, num_envs=4, algo_args=small | (algo_args or {}), verbose=False, **keywords)
    return [torch.cat(each) for each in zip(*seen, strict=True)]


def assert_aligned(reward, found):
    assert len(reward.unique()) > 2
    torch.testing.assert_close(found, reward)


def from_info(batch):
    return 2 * batch.info["chosen"] + batch.info["luck"]


def from_terms(batch):
    assert list(batch.reward_terms) == ["bonus", "tip", "wage"]
    return sum(batch.reward_terms.values())


@pytest.mark.slow_after(3)
@pytest.mark.parametrize(
    ("algo", "algo_args", "keywords"),
    [
        ("ppo", {}, {}),
        ("dqn", {"n_step": 3}, {}),
        ("qmix", {"n_step": 2}, {"sides": [["red", "blue"]]}),
        ("ppo", {}, {"policies": {"red_0": "a", "red_1": "b", "blue": "c"}}),
        ("happo", {}, {"sides": [["red", "blue"]]}),
        ("dqn", {"td_lambda": 0.5, "sequence_length": 4}, {}),
        ("masac", {}, {"policies": {"blue": "random"}}),
        ("dreamer", {}, {}),
    ],
)
def test_the_numbers_of_a_scenario_add_up_to_its_reward(algo, algo_args, keywords):
    def read(batch):
        torch.testing.assert_close(from_terms(batch), from_info(batch))
        for other in batch.others.values():
            torch.testing.assert_close(from_info(other), other.reward)
        return from_info(batch)

    assert_aligned(*prepared(Wages, algo, read, 160, algo_args, **keywords))


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
@pytest.mark.parametrize("env", [PaidTurns, PaidLives, PaidLate])
def test_another_librarys_info_follows_its_reward_through_turns_deaths_and_steps_that_lack_it(env, algo):
    assert_aligned(*prepared(env, algo, lambda batch: batch.info.get("paid", 0.0)))


def test_a_team_in_one_env_has_an_entry_for_each_agent():
    env = Pair(info={"paid": np.float32([0, 2]), "shared": 1})
    reward, found = prepared(env, "ppo", lambda batch: batch.info["paid"] + batch.info["shared"], 32)
    assert found.tolist() == reward.tolist() == [1, 3] * 32


@pytest.mark.slow
def test_a_vmas_scenario_gives_each_agent_its_own():
    pytest.importorskip("vmas")

    def read(batch):
        return batch.info["pos_rew"] + batch.info["final_rew"] + batch.info["agent_collisions"]

    assert_aligned(*prepared("vmas:navigation", "ppo", read, 32, env_args={"shared_rew": False}))


def test_a_missing_key_is_named_beside_those_that_there_are():
    with pytest.raises(KeyError, match=r"batch.info 'lucky'. Did you mean 'luck'\? Choose from: chosen, luck\."):
        prepared(Wages, "ppo", lambda batch: batch.info["lucky"])
    with pytest.raises(KeyError, match=r"batch.reward_terms 'paid'. Choose from: \(none\)"):
        prepared(PaidLives, "dqn", lambda batch: batch.reward_terms["paid"])
    with pytest.raises(AttributeError, match="Only a batch that has a `reward`"):
        prepared(Wages, "dqn", lambda batch: batch.next.info["luck"])


def test_a_method_that_does_not_name_them_keeps_none():
    @dataclass(frozen=True, kw_only=True)
    class Own(covey.DQN):
        def loss(self, nets, batch):
            return super().loss(nets, batch) | {"size": nets.actor(batch).of(batch.action).square()}

    with mock.patch.object(AdaptedEnv, "step_numbers", side_effect=AssertionError):
        _, _, trainer = trained(PaidLives, Own, 150)
    assert not [name for name in trainer.state() if "numbers" in name]


def test_a_column_that_a_method_adds_under_that_name_is_its_own():
    @dataclass(frozen=True, kw_only=True)
    class Own(covey.PPO):
        def explore(self, nets, actor, batch):
            return super().explore(nets, actor, batch) | {"info": batch.alive * 7.0}

        def loss(self, nets, batch):
            seen.append(batch.info.unique().tolist())
            return super().loss(nets, batch)

    seen = []
    covey.train(Wages, Own, steps=32, num_envs=4, algo_args=ROLLOUT, verbose=False)
    assert seen[0] == [7]


def fitting(base):
    """A method that fits the reward as a linear function of the numbers."""

    @dataclass(frozen=True, kw_only=True)
    class Fitting(base):
        def build(self, nets):
            super().build(nets)
            nets.weights = torch.nn.Parameter(torch.tensor([2.0, 1.0, 1.0]))

        def loss(self, nets, batch):
            chosen, luck, wage = nets.weights
            fit = chosen * batch.info["chosen"] + luck * batch.info["luck"]
            error = fit - batch.reward + wage * batch.reward_terms["wage"] - 2 * batch.info["chosen"]
            return super().loss(nets, batch) | {"error": error.square()}

    return Fitting


@pytest.mark.slow
@pytest.mark.parametrize(("base", "small"), [(covey.PPO, ROLLOUT), (covey.QMIX, REPLAY)])
def test_a_compiled_loss_reads_them_alone_resumed_and_in_a_batch_of_runs(base, small, tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_COMPILE", "1")
    env, seen = resolve_env(Wages), []
    common = {"steps": 512, "num_envs": 8, "compile": True, "verbose": False, "sides": [["red", "blue"]]}
    common |= {"algo": fitting(base), "algo_args": small | {"lr": 1e-4}}
    runs = [TrainOptions(seed=seed, out=tmp_path / str(seed), **common) for seed in (0, 1)]
    assert [ending.together for ending in train_together(env, runs, 2)] == [2, 2]

    alone = replace(runs[1], out=tmp_path / "alone")
    train_with(env, replace(alone, callbacks=[lambda row, _: row["steps"] >= 200]))
    train_with(env, replace(alone, callbacks=[lambda row, _: seen.append(row)]))
    assert_same_run(runs[1].out, alone.out)
    assert max(seen[-1]["red/error"], seen[-1]["blue/error"]) < 1e-3  # With one step's offset, it is about 10.


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_each_group_gets_its_share(counts):
    sizes = {f"g{i}": count for i, count in enumerate(counts)}
    everyone, last = torch.arange(2.0 * sum(counts)).view(2, -1), f"g{len(counts) - 1}"
    numbers = {"all": everyone, "env": torch.tensor([True, False]), f"own/{last}": everyone[:, -counts[-1] :]}
    found = by_group(numbers | {"g0/first": everyone[:, 0], "sized": everyone[:, : counts[0]]}, sizes)
    assert torch.equal(torch.cat([found[group]["all"] for group in sizes], 1), everyone)
    assert all(found[group]["env"].tolist() == [[1] * size, [0] * size] for group, size in sizes.items())
    assert [group for group in sizes if "own" in found[group]] == [last]
    assert torch.equal(found[last]["own"], found[last]["all"])
    assert torch.equal(found["g0"]["first"], everyone[:, :1].expand(2, counts[0]))
    clear = ["g0"] if counts.count(counts[0]) == 1 else []
    assert [group for group in sizes if "sized" in found[group]] == (list(sizes) if counts[0] == 1 else clear)


def test_an_info_may_name_its_agents_at_any_level():
    infos = [
        {"b": {"cost": 1, "in": {"depth": np.float32([2])}, "text": "x"}, "__common__": {"time": 3}},
        {"cost": {"a": 4.5, "b": True}, "time": 1e300, "list": [1, 2]},
        None,
    ]
    assert {key: table.tolist() for key, table in numbers_by_agent(infos, ["a", "b"]).items()} == {
        "cost": [[0, 1], [4.5, 1], [0, 0]],
        "in/depth": [[0, 2], [0, 0], [0, 0]],
        "time": [[3, 3], [np.inf, np.inf], [0, 0]],
    }
    assert numbers_by_agent([{"cost": [5, 6]}, {"cost": [{"x": 1}, 7]}], [1, 0])["cost"].tolist() == [[6, 5], [7, 0]]
