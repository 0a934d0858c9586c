"""Rows of metrics for a policy that does not learn, on tasks whose true means are known."""

import functools
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.training.recent_episodes import estimate

LIMIT = 60


@dataclass(kw_only=True)
class Lottery(covey.Scenario):
    """A share of the episodes succeed within `within` steps, for 1. The rest reach the limit. A step costs 0.01."""

    share: float = 0.2
    within: int = 5
    max_steps = LIMIT

    def build(self, world):
        world.add_agents("agents", 1, covey.Disc())
        world.remember("draws", 2)

    def reset(self, world):
        world.memory["draws"] = world.uniform(2, low=0, high=1)

    def observe(self, world):
        return world["agents"].pos * 0

    def terminated(self, world):
        lucky, when = world.memory["draws"].unbind(1)
        return (lucky < self.share) & (world.steps > when * self.within)

    success = terminated

    def reward(self, world):
        return self.terminated(world).float() - 0.01

    def info(self, world):
        return {"steps": world.steps}


def logged(env, steps, num_envs, **keywords):
    rows, still = [], covey.PG(lr=1e-9, rollout_steps=8, hidden=(1,))
    keywords |= {"callbacks": [lambda row, _: rows.append(row)], "verbose": False, "compile": False}
    covey.train(env, still, steps=steps * num_envs, num_envs=num_envs, **keywords)
    return rows


@pytest.mark.parametrize(("share", "within", "start"), [(0.02, 5, 16), (0.3, 5, 16), (0.8, 5, 16), (0.5, LIMIT, LIMIT)])
def test_every_row_is_near_the_truth_and_the_first_comes_early(share, within, start):
    rows = logged(Lottery, 3 * LIMIT, 2000, env_args={"share": share, "within": within})
    length = share * (within + 1) / 2 + (1 - share) * LIMIT
    shown = [row for row in rows if row["return_mean"] is not None]
    assert len(rows) - len(shown) < start / 8
    for row in shown:
        assert row["success_rate"] == pytest.approx(share, abs=0.04 if within < LIMIT else 0.1)
        assert row["return_mean"] == pytest.approx(share - 0.01 * length, abs=0.05 if within < LIMIT else 0.12)
        assert row["length_mean"] == pytest.approx(length, abs=4)
        assert row.get("info/steps", length) == pytest.approx(length, abs=4)
    assert "info/steps" in rows[-1]


class Survival(Lottery):
    """The early endings are crashes. To reach the limit is a success, which pays 1."""

    def success(self, world):
        return ~self.terminated(world)

    def reward(self, world):
        return (world.steps == LIMIT).float()


def test_where_the_limit_may_be_the_goal_no_row_takes_the_crashes_for_all():
    shown = [row for row in logged(Survival, 2 * LIMIT, 2000) if row["return_mean"] is not None]
    assert len(shown) == 8
    assert [row[key] for row in shown for key in ("success_rate", "return_mean")] == pytest.approx([0.8] * 16, abs=0.05)


class Uneven(gymnasium.Env):
    """It has no known limit. Episodes last 2 steps or 40, as often as not, and pay 1 a step."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length = self.np_random.choice([2, 40])
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, "f"), 1.0, not self.left, False, {"length": self.length}


def test_without_a_limit_rows_wait_for_the_long_episodes_and_info_stays_with_its_episode():
    rows = logged(Uneven, 120, 200)
    assert [row["return_mean"] for row in rows[:4]] == [None] * 4
    assert [row["return_mean"] for row in rows[4:]] == pytest.approx([21] * 11, abs=4)
    assert [row["info/length"] for row in rows[4:]] == pytest.approx([row["length_mean"] for row in rows[4:]])


def test_episodes_that_are_far_shorter_than_their_limit_are_not_taken_to_reach_it():
    rows = logged(functools.partial(gymnasium.make, "CartPole-v1"), 80, 64)
    assert rows[-1]["return_mean"] is not None
    assert all(17 < row["return_mean"] < 28 for row in rows if row["return_mean"] is not None)


@given(st.lists(st.integers(1, 9), max_size=8), st.lists(st.integers(0, 9), min_size=1, max_size=8))
def test_an_unended_episode_gives_its_weight_to_those_that_outlasted_it(lengths, unended):
    """Efron's (1967) form of the estimator."""
    weights = [[length, False, 1.0] for length in [*lengths, 10]] + [[length, True, 1.0] for length in unended]
    weights.sort()
    for i, each in enumerate(weights):
        for later in weights[i + 1 :] * each[1]:
            later[2] += each[2] / (len(weights) - i - 1)
    expected = sum(length * weight for length, is_cut, weight in weights if not is_cut) / len(weights)
    ended = {"length": np.array([*lengths, 10.0]), "share": np.ones(len(lengths) + 1)}
    found = estimate(ended, {"length": np.array(unended, float), "outlast": np.zeros(len(unended))}, None)
    assert found == {"length": pytest.approx(expected)}
