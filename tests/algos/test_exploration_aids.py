"""`negative_advantages` and `novelty_coef`."""

import collections

import gymnasium
import pytest
import torch

import covey
from covey.algos import ALGORITHMS
from covey.policy.facade import mapping_of
from tests.support.conventions import Meeting
from tests.support.runs import assert_same_run, rows
from tests.training.test_round import SMOOTH, assert_same, train


def trained(algo, steps=160, env=Meeting, **keywords):
    own = {key: keywords.pop(key) for key in list(keywords) if hasattr(covey.PPO, key)}
    keywords = {"env_args": {"tip": 0.3, "ending": 0.2}, "num_envs": 10, "verbose": False, "compile": False} | keywords
    return covey.train(env, algo, steps=steps, algo_args={"rollout_steps": 8, "normalize_obs": False} | own, **keywords)


def prepared(algo, **keywords):
    """For each rollout: the learner's networks, the batch that `prepare` was given, and the one that it made."""
    kind, found = ALGORITHMS[algo], []

    class Watched(kind):
        def prepare(self, nets, batch):
            found.append((nets, batch, super().prepare(nets, batch)))
            return found[-1][2]

    trained(Watched, **keywords)
    return found


def standardized(values):
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize("algo", ["pg", "ppo"])
@pytest.mark.parametrize("factor", [0.0, 0.25])
def test_negative_advantages_shrink_before_standardising_and_leave_the_critic_alone(algo, factor):
    _, given, made = prepared(algo, steps=80, negative_advantages=factor, gamma=0, env_args={"tip": -0.3})[0]
    if algo == "pg":
        raw = given.reward - given.reward.mean((1, 2), keepdim=True)
    else:
        plain = prepared(algo, steps=80, gamma=0, env_args={"tip": -0.3}, normalize_values=False)[0][2]
        raw = given.reward - plain.value
        torch.testing.assert_close(standardized(made.target), standardized(given.reward))
    assert raw.min() < 0 < raw.max()
    torch.testing.assert_close(made.advantage, standardized(torch.where(raw < 0, factor * raw, raw)))


class Climbing(Meeting):
    """The climbing game of Claus and Boutilier (1998)."""

    def terminated(self, world):
        return world.steps > 0

    def build(self, world):
        world.add_agents("agents", 2, action_space=gymnasium.spaces.Discrete(3))
        world.remember("places", (2,), dtype=torch.long)

    def reward(self, world):
        payoffs = torch.tensor([[11.0, -30, 0], [-30, 7, 6], [0, 0, 5]])
        first, second = world.memory["places"].unbind(1)
        return payoffs[first, second]


def test_optimists_find_the_best_joint_action_that_others_shy_away_from():
    def score(factor):
        keywords = {"env_args": {}, "num_envs": 50, "rollout_steps": 4, "entropy_coef": 0}
        policy = trained("ppo", 4000, Climbing, negative_advantages=factor, share_weights=False, **keywords)
        return covey.evaluate(policy, Climbing, episodes=1).return_mean

    assert 5 <= score(1.0) <= 7 < score(0.0) == 11


@pytest.mark.parametrize("algo", ["pg", "ppo"])
def test_the_bonus_is_that_of_counting_by_hand(algo):
    counts, schedule = collections.Counter(), ((0, 0.0), (80, 0.5), (1000, 0.5))
    found = prepared(algo, steps=240, novelty_coef=schedule)
    for (nets, given, made), coefficient in zip(found, (0, 0.5, 0.5), strict=True):
        table, counted = nets.visits[0], ~given.terminated
        cells = [tuple((obs @ table.normals > table.offsets).tolist()) for obs in given.next.obs[counted]]
        counts.update(cells)
        bonus = torch.tensor([counts[cell] ** -0.5 for cell in cells])
        torch.testing.assert_close((made.reward - given.reward)[counted], coefficient * (bonus - bonus.mean()))
        assert torch.equal(made.reward[~counted], given.reward[~counted])
    assert len(counts) > 4
    assert given.terminated.any()


def test_the_bonus_is_not_logged_and_resumes_exactly(tmp_path):
    trained("ppo", 240, novelty_coef=100, out=tmp_path / "whole", callbacks=[lambda *_: None])
    for stop in (lambda row, _: row["steps"] >= 80, lambda *_: None):
        trained("ppo", 240, novelty_coef=100, out=tmp_path / "parts", callbacks=[stop])
    assert_same_run(tmp_path / "whole", tmp_path / "parts")
    trained("ppo", 240, out=tmp_path / "plain", callbacks=[lambda *_: None])
    ours, plain = rows(tmp_path / "whole"), rows(tmp_path / "plain")
    assert ours[0]["return_mean"] == plain[0]["return_mean"] > 0
    assert ours[-1]["return_mean"] != plain[-1]["return_mean"]


def test_a_run_that_gains_the_bonus_keeps_the_critic_that_it_starts_from():
    split = {"policies": {"agents_0": "first"}}  # One learner then has two tables.
    plain = trained("happo", **split)
    curious = trained("happo", novelty_coef=1, lr=1e-9, init_from=plain, **split)
    ours, theirs = (mapping_of(each).critic_weights() for each in (curious, plain))
    assert [ours[f"learners.0.visits.{i}.counts"].sum() > 100 for i in range(2)] == [True, True]
    torch.testing.assert_close(*({k: v for k, v in each.items() if ".critic." in k} for each in (ours, theirs)))
    assert any(".critic." in name for name in theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("replayed", "run"), [("graphs", "eager"), ("kernels", "unlinked")])
def test_with_the_aids_and_ids_a_replayed_run_equals_one_in_python(replayed, run, tmp_path):
    aids = {"novelty_coef": ((0, 2.0), (400, 1.0)), "negative_advantages": 0.5, "agent_ids": True}
    for how in (run, replayed):
        compilation = train(how, "navigation", "ppo", env_args=SMOOTH, algo_args=aids, out=tmp_path / how).compilation
    assert_same(tmp_path / run, tmp_path / replayed)
    assert compilation.uncaptured.reasons == {}
    assert compilation.graphs["agents/update"]
