"""With no `deterministic` given, a policy is scored in the way that suits it."""

import json
import statistics

import pytest
import torch

import covey
from covey.cli.main import main
from covey.training import evaluation_episodes
from tests.support.games import Tug
from tests.support.runs import rows
from tests.support.ways import Habit, Restless, untrained

ENV = "tests.support.ways:Habit"


@pytest.mark.parametrize(("change", "greedy"), [(1, False), (-1, True), (0, True)])
def test_evaluate_and_record_take_the_better_way_and_say_which(change, greedy, tmp_path):
    policy = untrained(env_args={"change": change})
    result = covey.evaluate(policy, episodes=60)
    assert result == covey.evaluate(policy, episodes=60, deterministic=greedy)
    assert (result.deterministic, result.return_mean) == (greedy, pytest.approx(max(2 * change, 0), abs=0.4))
    assert covey.evaluate(policy, episodes=2, deterministic=not greedy).deterministic is not greedy
    assert covey.record(policy, out=tmp_path / "a.png", steps=2).deterministic is greedy
    assert covey.evaluate("random", Habit, episodes=2).deterministic is None


@pytest.mark.parametrize(("change", "greedy"), [(-0.01, False), (-1, True)])
def test_success_settles_a_near_tie_and_no_more(change, greedy, tmp_path):
    study = {"env": "tests.support.ways:Restless", "env_args": {"change": change}, "steps": 8, "num_envs": 2}
    covey.sweep(study | {"algo_args": {"lr": 1e-9}, "grid": {"seed": [0]}}, out=tmp_path, jobs=1, verbose=False)
    result = covey.evaluate(untrained(Restless, env_args={"change": change}), episodes=60)
    assert (result.deterministic, result.success_rate) == (greedy, pytest.approx(0 if greedy else 15 / 16, abs=0.1))
    assert covey.report(tmp_path).rows[0]["deterministic"] is greedy


def test_the_choice_does_not_flatter_the_score():
    """The ways earn 0 alike, and the larger of two such returns would average 0.8."""

    class Fickle(Habit):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward * (1 if len({*self.actions}) == 1 else -1), *rest

    policy = untrained(Fickle, env_args={"change": 0, "noise": 1})
    found = [covey.evaluate(policy, episodes=1, seed=seed) for seed in range(10, 70)]
    assert {each.deterministic for each in found} == {True, False}
    assert abs(statistics.fmean(each.return_mean for each in found)) < 0.35


def test_a_way_whose_episodes_never_end_is_not_chosen(monkeypatch):
    class Door(Habit):
        def step(self, action):
            obs, reward, _, *rest = super().step(action)
            return obs, -1.0, reward > 0, *rest

    monkeypatch.setattr(evaluation_episodes, "_MOST_STEPS", 60)
    policy = untrained(Door)
    assert covey.evaluate(policy, episodes=2).deterministic is False
    with pytest.raises(ValueError, match="has not ended"):
        covey.evaluate(policy, episodes=2, deterministic=True)


@pytest.mark.slow
@pytest.mark.parametrize("change", [1, -1])
def test_eval_every_keeps_the_better_way_and_the_commands_say_so(change, tmp_path, capsys):
    untrained(env_args={"change": change}, eval_every=8, eval_episodes=40, out=(run := tmp_path / "run"))
    last = rows(run)[-1]
    assert last["eval/deterministic"] == (change < 0)
    assert last["eval/best_return"] == pytest.approx(max(2 * change, 0), abs=0.5)

    def shown(*words):
        assert main([*map(str, words)]) == 0
        return capsys.readouterr().out

    assert ("greedy" if change < 0 else "sampled") in shown("eval", run, "--env", ENV, "--episodes", 8)
    assert json.loads(shown("eval", run, "--env", ENV, "--episodes", 8, "--json"))["deterministic"] is (change < 0)
    export = ["export", run, "--out", tmp_path / "a.onnx"]
    assert ("much worse" in shown(*export, "--env", ENV)) is (change > 0)
    assert change < 0 or f"add --env {ENV}" in shown(*export)


def test_a_tournament_of_players_who_share_a_reward_is_refused():
    class Together(Tug):
        """Only a full push pays, so random play shows nothing."""

        def reward(self, world):
            paid = (world["red"].force > 0.999).all(-1).all(-1) * world["red"].pos[:, 0, 0]
            return {"red": paid, "blue": paid}

    players = {"a": lambda frame: torch.ones_like(frame.obs[..., :2]), "b": "random"}
    for env, env_args in ((Together, {}), ("navigation", {"n_agents": 2, "shared_rew": True, "max_steps": 5})):
        with pytest.raises(ValueError, match="share one reward"):
            covey.tournament(players, env, env_args=env_args, games=100)
