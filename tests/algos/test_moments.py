"""What replay hands out when agents come, go and wait, against what the env wrote down."""

import itertools
import random
from dataclasses import dataclass
from unittest import mock

import gymnasium.spaces as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey import connectors
from covey.training.posthumous import PosthumousCredit
from tests.support.envs import Market, MultiAgentEnv
from tests.support.learners import TwoStep, replayed, trained

IDLE = {"warmup_steps": 10**6, "normalize_obs": False, "gamma": 0.5, "minibatch_size": 2000}
GROUPS = {"a": ["a_0", "a_1"], "b": ["b_0"]}


@dataclass
class Turn:
    step: int
    seen: int
    reward: float = 0.0
    following: "Turn | str | None" = None  # or terminated, truncated, or lost
    last_seen: int | None = None


@dataclass
class Moment:
    seen: int
    acting: list
    rewards: dict
    truncated: list
    done: bool


class Lives(MultiAgentEnv):
    """Agents join, leave, return and perhaps wait, at random. All observe a clock that never repeats itself."""

    observation_space, action_space = gym.Box(0, 10**6, (1,)), gym.Discrete(2)
    possible_agents = ("a_0", "a_1", "b_0")

    def __init__(self, seed=0, waiting=0.0):
        self.random, self.waiting, self.clock = random.Random(seed), waiting, 1000 * (seed % 1000)
        self.turns, self.moments, self.has_waited = {agent: [] for agent in self.possible_agents}, [], False

    def some(self, agents, chance):
        return [agent for agent in agents if self.random.random() < chance]

    def show(self, ended=()):
        self.clock += 1
        self.acting = self.some(self.present, 1 - self.waiting) or self.present[:1]
        self.present = [agent for agent in self.present if agent in self.acting or agent in self.latest]
        return {agent: np.float32([self.clock]) for agent in (*self.acting, *ended)}

    def reset(self, *, seed=None, options=None):
        self.present, self.latest = self.some(self.possible_agents, 0.7) or ["b_0"], {}
        return self.show(), {}

    def step(self, actions):
        self.has_waited |= len(self.acting) < len(self.present)
        for agent in self.acting:
            self.turns[agent].append(turn := Turn(len(self.moments), self.clock))
            self.latest.get(agent, Turn(0, 0)).following = self.latest[agent] = turn
        rewards = {agent: float(self.random.randint(1, 9)) for agent in self.present}
        for agent, reward in rewards.items():
            self.latest[agent].reward += reward
        ended = self.some(self.present, 1 if self.random.random() < 0.1 else 0.2)
        truncated, done = self.some(ended, 0.5), ended == self.present
        for agent in ended:
            turn = self.latest.pop(agent)
            cut = "lost" if self.has_waited and not done else "truncated"  # Among turns, it is not its turn then.
            turn.following, turn.last_seen = cut if agent in truncated else "terminated", self.clock + 1
        self.moments.append(Moment(self.clock, self.acting, rewards, truncated, done))
        joining = [] if done else self.some([a for a in self.possible_agents if a not in self.present], 0.3)
        self.present = [agent for agent in self.present if agent not in ended] + joining
        terminations = {agent: agent not in truncated for agent in ended}
        return self.show(ended), rewards, terminations, dict.fromkeys(truncated, True) | {"__all__": done}, {}

    def is_known(self, turn):
        """Whether the row after it has been written."""
        if self.has_waited:
            return turn.following not in (None, "lost")
        return turn.step < len(self.moments) - 1 or self.moments[-1].done

    def transition(self, turn, n):
        """What it saw, its return, the discount, and what it saw then."""
        start, total, discount, seen = turn.seen, 0.0, 1.0, None
        for _ in range(n):
            total, discount = total + discount * turn.reward, discount / 2
            if turn.following == "terminated":
                return start, total, 0, 0
            if turn.following == "truncated":
                return start, total, discount, turn.last_seen
            stops = self.moments[turn.step].truncated and not self.has_waited  # `next` is one moment for all.
            turn, seen = turn.following, turn.following.seen
            if stops or not self.is_known(turn):
                break
        return start, total, discount, seen

    def team_transition(self, t, n):
        """The clock, the team's return, the discount, and who is valued then."""
        start, total, discount = self.moments[t].seen, 0.0, 1.0
        for k, moment in enumerate(self.moments[t : t + n], t + 1):
            total, discount = total + discount * sum(moment.rewards.values()), discount / 2
            if moment.done:
                return start, total, discount * bool(moment.truncated), *self.flags(moment.truncated)
            if moment.truncated or not self.is_known(Turn(k, 0)):
                break
        return start, total, discount, *self.flags(self.moments[k].acting)

    def flags(self, agents):
        return [agent in agents for agent in self.possible_agents]


def rows(*columns):
    return set(map(tuple, torch.cat([c.reshape(len(c), -1).double() for c in columns], 1).tolist()))


def played(env, algo, n_step, size, **keywords):
    chosen = IDLE | {"n_step": n_step, "buffer_size": size}
    with mock.patch.object(PosthumousCredit, "review"):  # Each life stands alone here. See test_posthumous.py.
        return trained(env, algo, 40, 1, chosen, env_args={"groups": GROUPS}, **keywords)[2]


lives = {"seed": st.integers(0, 10**6), "n_step": st.integers(1, 4), "size": st.sampled_from([12, 100])}


@pytest.mark.slow
@settings(max_examples=80)
@given(**lives, waiting=st.sampled_from([0, 0.03, 0.5]))
def test_each_agents_transitions_equal_a_plain_reference(seed, n_step, size, waiting):
    trainer = played(env := Lives(seed, waiting), "dqn", n_step, size)
    for learner, agents in enumerate(GROUPS.values()):
        batch = replayed(trainer, learner)
        then = batch.next.obs[..., 0] * (batch.discount > 0)
        assert batch.next.alive[batch.valid & (batch.discount > 0)].all()
        for i, agent in enumerate(agents):
            found = rows(
                *(x[batch.valid[:, i], i, None] for x in (batch.obs[..., 0], batch.reward, batch.discount, then))
            )
            expected = [env.transition(turn, n_step) for turn in env.turns[agent] if env.is_known(turn)]
            assert found == set(expected) if size == 100 else found == set(expected[len(expected) - len(found) :])


@settings(max_examples=30)
@given(**lives)
def test_a_sides_transitions_equal_a_plain_reference(seed, n_step, size):
    batch = replayed(played(env := Lives(seed), "vdn", n_step, size, sides=[["a", "b"]]))
    clock = (torch.cat([part.obs[..., 0] for part in batch.parts], 1) * batch.alive).amax(1)
    assert (batch.discount == batch.discount[:, :1]).all()
    columns = clock, batch.reward.sum(1), batch.discount[:, 0], batch.next.alive
    found = rows(*(column[batch.valid.any(1)] for column in columns))
    expected = [env.team_transition(t, n_step) for t in range(40) if env.is_known(Turn(t, 0))]
    assert found == set(expected[0 if size == 100 else -len(found) :])


def is_one_moment(obs, present):
    """`obs` has each group's ``[..., agent, feature]``."""
    clock, present = torch.cat([each[..., 0] for each in obs], -1), torch.cat(present, -1)
    latest = clock.where(present, 0).amax(-1, keepdim=True)
    return bool((clock == latest)[present].all() and present.any())


@pytest.mark.slow_after(5)
@pytest.mark.parametrize("algo", [covey.DQN, covey.SAC, covey.VDN, covey.QMIX, covey.MASAC, covey.Dreamer])
@pytest.mark.parametrize("market", [True, False])
def test_a_row_is_one_moment_for_all_agents_and_groups_even_after_the_ring_wraps(algo, market):
    verdicts, seeds = {"connector": [], "loss": []}, itertools.count()

    class Watch(covey.Connector):
        def to_learner(self, batch):
            verdicts["connector"].append(is_one_moment([batch.obs], [batch.acting]))

    class Watched(algo):
        def loss(self, nets, batch):
            for each in [batch] if self.models else [batch, batch.next]:
                everyone = [*each.parts, *each.others.values()]
                assert len(everyone) == 2
                verdicts["loss"].append(is_one_moment([b.obs for b in everyone], [b.alive for b in everyone]))
            return super().loss(nets, batch)

    env, groups = (Market, {}) if market else (lambda: Lives(next(seeds)), {"groups": GROUPS})
    chosen = {"normalize_obs": False, "buffer_size": 60, "warmup_steps": 90, "lr": 1e-9}
    sides = [["buyer"], ["seller"]] if market else [["a", "b"]]
    trained(env, Watched, 150, 3, chosen, env_args=groups, connectors=[Watch()], sides=sides)
    assert {name: set(each) for name, each in verdicts.items()} == {"connector": {True}, "loss": {True}}


def test_a_connector_also_reviews_the_rewards_of_an_agent_that_joins_its_side_within_a_transition():
    class Wage(covey.Connector):
        def to_learner(self, batch):
            batch.reward = batch.acting.float()

    chosen = {"connectors": [Wage()], "sides": [["buyer", "seller"]]}
    batch = replayed(trained(Market, "vdn", 40, 1, IDLE | {"n_step": 3}, **chosen)[2])
    assert rows(batch.reward[batch.valid[:, 0]]) == {(1, 0.25, 1.75)}


class Dropout(TwoStep):
    """Each sees the step's number, and earns 1. The first is truncated after 2 steps, and the other ends after 4."""

    def observation_space(self, agent):
        return gym.Box(0, 9, (1,))

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return {agent: np.float32([0]) for agent in self.agents}, {}

    def step(self, actions):
        self.t += 1
        self.agents = [agent for agent in actions if self.t < {"agent_0": 2, "agent_1": 4}[agent]]
        obs, rewards = (dict.fromkeys(actions, value) for value in (np.float32([self.t]), 1.0))
        return obs, rewards, {"agent_1": self.t == 4}, {"agent_0": self.t == 2}, {}


class Total(covey.Connector):
    """Its memory has no end, so replay stores what it gives."""

    def observation_space(self, space, action_space):
        self.remember("sum", torch.zeros(1))
        return space

    def to_policy(self, flow):
        flow.obs = flow.memory["sum"] = flow.memory["sum"] + flow.obs


@pytest.mark.parametrize(("pieces", "last"), [([], [2]), ([connectors.FrameStack(3)], [0, 1, 2]), ([Total()], [3])])
@pytest.mark.parametrize(("algo", "valued"), [("dqn", True), ("vdn", False)])
def test_an_agent_truncated_alone_is_valued_by_its_last_observation_unless_its_side_goes_on(algo, valued, pieces, last):
    batch = replayed(trained(Dropout, algo, 40, 1, IDLE | {"n_step": 1}, connectors=pieces)[2])
    batch = batch.map(lambda x, own=batch.valid[:, 0] & (batch.obs[:, 0, -1] == 1): x[own, 0])
    assert rows(batch.next.obs, batch.next.alive, batch.discount) == {(*last, valued, 0.5)}


@pytest.mark.parametrize("algo", ["dqn", "vdn"])
@pytest.mark.parametrize("stop", [2, 3])
def test_no_turn_leads_into_a_new_episode_when_a_run_is_resumed_as_an_agent_leaves(algo, stop, tmp_path):
    for steps in (stop, 20):
        trainer = trained(Dropout, algo, steps, 1, IDLE | {"n_step": 1}, out=tmp_path)[2]
    batch = replayed(trainer)
    found = rows(*(x[batch.valid] for x in (batch.obs, batch.next.obs, batch.discount)))
    assert found == {(0, 1, 0.5), (1, 2, 0.5), (2, 3, 0.5), (3, 4, 0)}


def test_the_last_observation_of_an_agent_that_has_just_left_is_in_a_checkpoint():
    stores = [trained(Dropout, "dqn", steps, 1, IDLE)[2].collector.storage for steps in (2, 1)]
    stores[1].restore(stores[0].state(), same_episodes=True)
    assert [2, 2] in [tensor.flatten().tolist() for tensor in stores[1].state().values()]
    torch.testing.assert_close(stores[1].state(), stores[0].state())
