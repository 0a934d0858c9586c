import gymnasium.spaces as gym
import numpy as np
import pytest
import torch

import covey
from covey import connectors
from covey.data.returns import n_step_return
from tests.support.envs import Bandit, Counter, Gift, Market
from tests.support.learners import TwoStep, replayed, trained
from tests.support.tasks import robots
from tests.support.worlds import scenario

IDLE = {"warmup_steps": 10**6, "normalize_obs": False, "gamma": 0.5, "minibatch_size": 2000}


def drawn(env, steps=120, num_envs=2, algo="dqn", **keywords):
    """The real transitions of a large batch, ``[transition, ...]``."""
    batch = replayed(trained(env, algo, steps, num_envs, IDLE | keywords.pop("algo_args", {}), **keywords)[2])
    return batch.map(lambda part: part[batch.valid])


def distinct(*columns):
    return {tuple(row) for row in torch.cat([c.reshape(len(c), -1).float() for c in columns], 1).tolist()}


def test_n_step_returns_stop_at_an_ending_and_discount_only_a_life_that_goes_on():
    reward = torch.tensor([[1.0] * 4, [2.0] * 4, [4.0] * 4])
    taken = torch.tensor([[1, 1, 1, 0], [1, 1, 0, 1], [1, 0, 1, 1]]).bool()
    alive_after = torch.tensor([[1, 1, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1]]).bool()
    total, discount, turns = n_step_return(reward, taken, alive_after, 0.5)
    assert (total.tolist(), discount.tolist(), turns.tolist()) == ([3, 2, 1, 0], [0.125, 0, 0.5, 1], [3, 2, 1, 0])


@pytest.mark.parametrize("size", [20, 1000])
@pytest.mark.parametrize("n_step", [1, 2])
def test_each_mask_stays_with_its_observation_and_a_time_limit_leads_to_the_real_last_one(n_step, size):
    batch = drawn(lambda: Counter(4), 400, algo_args={"n_step": n_step, "buffer_size": size})
    for seen in (batch, batch.next):
        assert torch.equal(seen.mask, (torch.arange(4) + seen.obs) % 2 == 0)
    start, end, action = batch.obs[:, 0], batch.next.obs[:, 0], batch.action[0]
    assert batch.mask.gather(1, action[:, None]).all()
    assert distinct(start, end) >= {(t, min(t + n_step, 4)) for t in range(4)}
    assert ((end > start) & (end <= start + n_step)).all()
    last = start == 3
    assert distinct(action[last], batch.reward[last], batch.discount[last]) <= {(1, 1, 0), (3, 3, 0.5)}
    assert size == 20 or len(distinct(action[last])) == 2


def test_a_turn_gets_all_that_its_agent_earned_until_its_next():
    batch = drawn(Gift, 400, algo_args={"n_step": 1}, env_args={"cost": 0.25})
    earned = {(gave, 2 * got - 0.25 * gave) for gave in (0, 1) for got in (0, 1)}
    assert distinct(batch.action[0], batch.reward) == earned
    assert set(batch.discount.tolist()) == {0, 0.5}


@pytest.mark.parametrize("algo", ["dqn", "qmix"])
def test_agents_that_leave_or_join_late_have_only_their_own_turns(algo):
    batch = drawn(Market, algo=algo, algo_args={"n_step": 1}, sides=[["buyer"], ["seller"]])
    assert distinct(batch.obs, batch.discount) == {(0, 0), (2, 0.5), (3, 0.5)}
    goes_on = (batch.discount > 0) | (algo == "dqn")  # The end of a side is credited with what a later joiner earns.
    assert torch.equal(batch.reward[goes_on], batch.action[0][goes_on].float())


def test_frames_are_stored_once_as_bytes_and_stacked_again_as_they_were_seen():
    pieces = [connectors.FrameStack(3)]
    batch = drawn(lambda: Counter(4), 400, connectors=pieces, algo_args={"n_step": 1, "buffer_size": 40})
    stacks = [(0, 0, 0), (0, 0, 1), (0, 1, 2), (1, 2, 3), (2, 3, 4)]
    assert distinct(batch.obs, batch.next.obs) == {(*stacks[t], *stacks[t + 1]) for t in range(4)}

    camera = Bandit(gym.Discrete(2), observation_space=gym.Box(0, 255, (20, 20, 3), np.uint8))
    assert 1200 < trained(camera, "dqn", 200, connectors=pieces)[2].collector.storage.replay.bytes_per_step < 1250


def test_old_steps_are_normalised_with_todays_statistics():
    *_, trainer = trained(Counter, "dqn", 300, algo_args=IDLE | {"normalize_obs": True})
    batch, moments = replayed(trainer), trainer.mapping.learning["agents"].pipeline.pieces[0].moments["0"]
    torch.testing.assert_close(batch.obs[batch.valid].unique(), moments.normalize(torch.arange(3.0)))


class Tally(covey.Connector):
    """Its memory has no end, so what it gives cannot be worked out again."""

    def observation_space(self, space, action_space):
        self.remember("sum", torch.zeros(1))
        return space

    def to_policy(self, flow):
        flow.obs = flow.memory["sum"] = flow.memory["sum"] + flow.obs
        flow.extras["bonus"] = 10 * flow.obs[..., 0]

    def to_learner(self, batch):
        batch.reward = batch.extras["bonus"]


def test_a_connector_with_its_own_memory_is_stored_as_it_ran_and_may_change_the_rewards():
    batch = drawn(lambda: Counter(4), connectors=[Tally(), connectors.FrameStack(2)], algo_args={"n_step": 1})
    assert distinct(batch.obs, batch.reward) == {(0, 0, 0), (0, 1, 10), (1, 3, 30), (3, 6, 60)}


def test_after_a_resume_that_loses_the_episodes_no_turn_leads_into_a_new_one(tmp_path):
    keywords = {"out": tmp_path, "algo_args": {"n_step": 1}}
    drawn(lambda: Counter(4), 12, **keywords)
    batch = drawn(lambda: Counter(4), 24, **keywords | {"algo_args": {"n_step": 1}})
    assert distinct(batch.obs, batch.next.obs) == {(t, t + 1) for t in range(4)}


@pytest.mark.parametrize(
    ("size", "message"), [(10**13, "buffer_size=10,000,000,000,000 would need"), (30, "at least 80")]
)
def test_a_buffer_of_an_impossible_size_is_refused(size, message):
    with pytest.raises(ValueError, match=message):
        trained(Counter, "dqn", 100, algo_args={"buffer_size": size})


@pytest.mark.slow_after(3)
@pytest.mark.parametrize("algo", ["dqn", "vdn", "qmix", "sac", "masac", "dreamer"])
def test_a_resumed_run_equals_an_uninterrupted_one(algo, tmp_path):
    def train(out, **keywords):
        settings = {"buffer_size": 300, "updates_per_step": 0.7, "rollout_steps": 4}
        options = {"env_args": {"max_steps": 7, "min_agents": 2}, "connectors": [connectors.FrameStack(2)]}
        return trained("navigation", algo, 700, algo_args=settings, out=tmp_path / out, **options, **keywords)[2]

    whole = (trainer := train("whole")).state() | trainer.weights()
    assert train("parts", callbacks=[lambda row, _: row["steps"] > 400]).steps < 500
    parts = (trainer := train("parts")).state() | trainer.weights()
    assert whole.keys() == parts.keys()
    assert [name for name in whole if not torch.equal(whole[name], parts[name])] == []


class Relay(TwoStep):
    """Each of two agents takes one step for a reward of 1. The second joins as the first leaves."""

    def reset(self, seed=None, options=None):
        self.agents = ["agent_0"]
        return {"agent_0": 0}, {}

    def step(self, actions):
        (runner,) = self.agents
        self.agents = ["agent_1"] if runner == "agent_0" else []
        return {runner: 2} | dict.fromkeys(self.agents, 1), {runner: 1.0}, {runner: True}, {}, {}


def test_a_teams_value_outlives_any_one_agent():
    for algo, discount in (("vdn", 0.5), ("dqn", 0)):
        batch = replayed(trained(Relay, algo, 120, 2, IDLE | {"n_step": 1})[2])
        assert set(batch.discount[batch.valid[:, 0], 0].tolist()) == {discount}
        assert set(batch.discount[batch.valid[:, 1], 1].tolist()) == {0}


def test_a_connector_that_needs_the_next_turn_gets_it_even_for_one_step_targets():
    pieces = [connectors.RewardApproach((0,), 10)]
    batch = drawn(lambda: Counter(4), connectors=pieces, algo_args={"n_step": 1})
    assert distinct(batch.obs, batch.reward - batch.action[0]) >= {(0, -10), (1, -10), (2, -10)}


@pytest.mark.parametrize("terminated", [True, False])
def test_a_nan_is_harmless_once_a_life_is_over_but_refused_at_a_time_limit(terminated):
    task = scenario(
        robots(2),
        observe=lambda w: torch.ones(w.num_envs, 2, 1).where(w.steps[:, None, None] < 3, torch.nan),
        reward=lambda w: torch.ones(w.num_envs),
        terminated=lambda w: (w.steps >= 3) & terminated,
    )
    if terminated:
        assert trained(task, "dqn", 300, env_args={"max_steps": 3})[2].metrics()["agents/grad_norm"] > 0
    else:
        with pytest.raises(ValueError, match="the last obs of a truncated life must be finite"):
            trained(task, "dqn", 300, env_args={"max_steps": 3})


def test_another_runs_weights_reach_the_target_but_its_temperature_does_not_replace_a_fixed_one(tmp_path):
    policy, nets, _ = trained(Counter, "dqn", 300)
    (target,) = trained(Counter, "dqn", 10, init_from=policy)[1].target_actors
    torch.testing.assert_close(target.network.state_dict(), nets.actor.state_dict())

    critic = trained(Counter, "sac", 300, out=tmp_path)[1].critic
    _, nets, _ = trained(Counter, "sac", 10, 10, {"temperature": 3, "learn_temperature": False}, init_from=tmp_path)
    torch.testing.assert_close(nets.target_critic.network.state_dict(), critic.state_dict())
    assert nets.log_temperatures.exp().item() == pytest.approx(3)
