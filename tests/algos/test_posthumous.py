"""What an agent earns after its death reaches the reward of its last turn."""

import functools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.data.sequences import running_sums
from tests.support.deaths import FALL, SACRIFICE, STAY, Decoy
from tests.support.foreign import Turns
from tests.support.learners import replayed, trained
from tests.support.tasks import robots
from tests.support.worlds import scenario

GAMMA = 0.9
IDLE = {"normalize_obs": False, "gamma": GAMMA, "minibatch_size": 8000, "n_step": 1}
TEAM = {"sides": [["decoy", "runner"]]}


def stored(env, algo, steps, num_envs=2, algo_args=None, **keywords):
    """A large batch from the first learner's replay buffer, after random play."""
    settings = IDLE | {"warmup_steps": steps - 1, "updates_per_step": 0.1} | (algo_args or {})
    return replayed(trained(env, algo, steps, num_envs, settings, compile=False, **keywords)[2])


def rollouts(env, steps, rollout_steps, **keywords):
    """Every batch that an on-policy method of the user's own gets. It does not change its policy."""
    seen = []

    @dataclass(frozen=True, kw_only=True)
    class Watching(covey.PG):
        def prepare(self, nets, batch):
            if nets.names[0] != "runner":
                seen.append(batch)
            return super().prepare(nets, batch)

    algo = Watching(lr=1e-9, gamma=GAMMA, rollout_steps=rollout_steps, normalize_obs=False)
    covey.train(env, algo, steps=steps, verbose=False, compile=False, **keywords)
    return seen


def first_rewards(batches):
    """For each of the decoy's first choices, the rewards of those turns."""
    columns = [(b.action[0][first := b.valid & (b.obs[..., 0] == 1)], b.reward[first]) for b in batches]
    action, reward = map(torch.cat, zip(*columns, strict=True))
    return [reward[action == choice] for choice in (STAY, SACRIFICE, FALL)]


@given(st.integers(-9, 9), st.lists(st.tuples(st.integers(-9, 9), st.booleans()), max_size=20))
def test_the_forward_scan_equals_a_loop(start, steps):
    expected = [start]
    for value, keeps in steps:
        expected.append(value + keeps * expected[-1])
    values, keeps = torch.tensor(steps).view(-1, 2).T
    assert running_sums(torch.tensor(start).float(), values.float(), keeps.bool()).tolist() == expected


def test_within_a_rollout_the_reward_of_a_death_is_its_discounted_return():
    rewards = first_rewards(rollouts(functools.partial(Decoy, 4), 320, 8, num_envs=10, **TEAM))
    for reward, expected in zip(rewards, (0, 10 * GAMMA**3, 0), strict=True):
        assert [reward.min(), reward.max()] == pytest.approx([expected] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "expected"),
    [({"length": 13}, 10 * GAMMA**12), ({"length": 5, "wage": -0.1}, -1 / (1 - GAMMA))],
    ids=["a rollout's end", "a time limit"],
)
def test_what_lies_beyond_is_estimated_for_each_way_to_die(game, expected):
    batches = rollouts(functools.partial(Decoy, **game), 12_000, 4, num_envs=20, **TEAM)
    _, useful, vain = first_rewards(batches[-30:])
    assert [useful.mean() / expected, vain.mean() / expected] == pytest.approx([1, 0], abs=0.15)


@pytest.mark.parametrize("algo", ["dqn", "masac"])
@pytest.mark.parametrize("rollout_steps", [1, 4])
def test_a_replayed_death_gets_its_exact_return_many_rounds_later(algo, rollout_steps):
    batch = stored(functools.partial(Decoy, 12), algo, 12 * 14, 1, {"rollout_steps": rollout_steps}, **TEAM)
    for reward, expected in zip(first_rewards([batch]), (0, 10 * GAMMA**11, 0), strict=True):
        assert [reward.min(), reward.max()] == pytest.approx([expected] * 2, abs=1e-4)


def test_an_agent_that_leaves_by_truncation_is_credited_in_place_of_being_bootstrapped():
    batch = stored(functools.partial(Decoy, 4, truncates=True), "dqn", 80, 1, **TEAM)
    assert first_rewards([batch])[SACRIFICE].tolist()[0] == pytest.approx(10 * GAMMA**3)
    assert not batch.discount[batch.valid & (batch.obs[..., 0] == 1) & (batch.action[0] == SACRIFICE)].any()


def test_a_row_that_has_been_overwritten_gets_nothing():
    batch = stored(functools.partial(Decoy, 12), "dqn", 20 * 12, 20, {"buffer_size": 20 * 6}, **TEAM)
    assert batch.valid.any()
    assert set(batch.reward.flatten().tolist()) == {0, 1, 10}


def test_a_sides_one_value_counts_it_once():
    batch = stored(functools.partial(Decoy, 4), "vdn", 160, **TEAM)
    assert {tuple(row) for row in batch.reward[batch.valid.any(1)].tolist()} == {(0, 0), (1, 1), (10, 10)}


def test_a_side_that_has_one_value_is_paid_after_the_last_of_it_has_died():
    batch = stored(functools.partial(Decoy, 4), "vdn", 160, sides=[["decoy"], ["runner"]])
    assert first_rewards([batch])[SACRIFICE].unique().tolist() == pytest.approx([10 * GAMMA**3])


def away(world):
    """The first robot dies in the second step, and is back from the fourth."""
    world["agents"].active[:, 0] = (world.steps < 2) | (world.steps >= 3)


RETURNING = scenario(
    robots(2),
    after_step=away,
    observe=lambda w: w.steps[:, None, None].expand(-1, 2, 1).float(),
    reward=lambda w: torch.ones(w.num_envs, 2),
    terminated=lambda w: w.steps >= 5,
)


def test_what_it_earns_in_a_later_life_counts_too():
    batch = stored(RETURNING, "dqn", 80, env_args={"max_steps": 9}, algo_args={"rollout_steps": 20})
    first = batch.map(lambda column: column[batch.valid[:, 0], 0])
    found = {
        (obs, round(reward, 4)) for obs, reward in zip(first.obs[:, 0].tolist(), first.reward.tolist(), strict=True)
    }
    assert found == {(0, 1), (1, round(1 + GAMMA**2 + GAMMA**3, 4)), (3, 1), (4, 1)}


class Table(Turns):
    """Two take turns. The second's first move knocks the first out, who is paid 1 four moves later."""

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self.agents.remove(self.agent_selection)
        else:
            self.t += 1
            self.rewards["p_0"] = float(self.t == 6)
            self.terminations = {"p_0": self.t >= 2, "p_1": self.t == 6}
        out = "p_0" in self.agents and self.t >= 2
        self.agent_selection = "p_0" if out else "p_1"


def test_in_turns_it_goes_to_the_agents_own_last_turn_and_is_discounted_by_the_round():
    batch = stored(Table, "dqn", 48, 1)
    reward = batch.reward[batch.valid[:, 0], 0]
    assert [reward.min(), reward.max()] == pytest.approx([GAMMA**2] * 2, abs=1e-4)
    assert not batch.reward[batch.valid[:, 1], 1].any()


class Bet(Table):
    """The first player moves once, and waits for 20 steps. Then it is paid its action."""

    def step(self, action):
        if self.terminations[self.agent_selection]:
            self.agents.remove(self.agent_selection)
        else:
            self.bet, self.t = action if self.t == 0 else self.bet, self.t + 1
            self.rewards["p_0"] = float(self.bet) * (self.t == 21)
            self.terminations = dict.fromkeys(self.agents, self.t == 21)
        self.agent_selection = (self.agents or ["p_0"])[-1]


@pytest.mark.slow
def test_a_turn_whose_outcome_comes_rollouts_later_is_learned_from():
    batches = rollouts(Bet, 10_000, 4, num_envs=20)[-20:]
    bets = [(b, b.acting[..., 0]) for b in (b.with_advantages(lambda x: x.alive * 0.0, GAMMA, 1) for b in batches)]
    assert all(torch.equal(batch.valid[..., 0], acted) for batch, acted in bets)
    action, worth = (
        torch.cat(x) for x in zip(*((b.action[0][..., 0][at], b.advantage[..., 0][at]) for b, at in bets), strict=True)
    )
    assert worth[action == 0].mean() == pytest.approx(0, abs=0.1)
    assert GAMMA**10 < worth[action == 1].mean() < 1


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("algo", "compiled"), [("ppo", False), ("dqn", False), ("dqn", True)])
def test_a_resumed_run_equals_an_uninterrupted_one(algo, compiled, tmp_path, monkeypatch):
    monkeypatch.delenv("COVEY_COMPILE") if compiled else None
    monkeypatch.setattr("tests.support.learners.SMALL", {})

    def train(out, **keywords):
        settings = {"rollout_steps": 2, "hidden": (16,)} | ({"warmup_steps": 50} if algo == "dqn" else {"epochs": 1})
        keywords |= {"env_args": {"max_steps": 9}, "out": tmp_path / out, "compile": compiled}
        trainer = trained(RETURNING, algo, 400, algo_args=settings, **keywords)[2]
        assert bool(trainer.compilation.graphs["crediting"]) == compiled
        return trainer.state() | trainer.weights()

    whole = train("whole")
    train("parts", callbacks=[lambda row, _: row["steps"] > 250])
    parts = train("parts")
    assert any(name.startswith("posthumous/critics") for name in whole)
    assert whole.keys() == parts.keys()
    assert [name for name in whole if not torch.equal(whole[name], parts[name])] == []


@pytest.mark.slow
def test_mappo_gives_up_an_agent_for_a_reward_that_comes_two_rollouts_later():
    game, settings = functools.partial(Decoy, 10), {"rollout_steps": 4, "minibatch_size": 64}
    policy = covey.train(game, "mappo", steps=6000, num_envs=16, algo_args=settings, verbose=False, **TEAM)
    assert policy.act(torch.tensor([[[1.0, 0.0]]]), group="decoy").item() == SACRIFICE
