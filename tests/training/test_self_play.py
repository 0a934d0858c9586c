import json
from unittest import mock

import numpy as np
import pytest
import torch

import covey
from covey.cli.main import main
from covey.policy.facade import mapping_of
from covey.training.league import League
from covey.training.matches import Tally
from covey.training.storage import RolloutStorage
from tests.support.games import Nim, Tug, perfect
from tests.support.learners import SMALL
from tests.support.runs import assert_same_run, rows

POOL = {"self_play": "pool", "num_envs": 10, "verbose": False, "eval_episodes": 20}
PILES = {"piles": (5, 6, 7, 9, 10, 11)}  # The first player wins each with the best play.


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(("algo", "settings"), [("ppo", {"rollout_steps": 10}), ("dqn", SMALL | {"n_step": 1})])
def test_a_game_of_turns_is_solved_and_its_rating_rises(algo, settings, tmp_path):
    policy = covey.train(
        Nim, algo, steps=10_000, eval_every=2000, env_args=PILES, algo_args=settings, out=tmp_path, **POOL
    )
    result = covey.evaluate(policy, Nim, env_args=PILES, policies={"player_1": perfect}, episodes=50)
    assert result.return_mean == 1
    assert rows(tmp_path)[-1]["eval/best_rating"] > 200


def test_a_snapshot_plays_its_share_of_games_from_either_side_and_its_turns_are_not_learned_from():
    """The snapshot is made to push left, far beyond anything that the learner would draw."""
    real, batches = RolloutStorage.close, []

    def close(storage, steps, status):
        real(storage, steps, status)
        batches.append({name: each.replace(action=each.action) for name, each in storage.batches(steps).items()})

    def admit(league, mapping):
        league.snapshots[0] = {k: v - 50 * k.endswith("linear.bias") for k, v in mapping.weights().items()}
        return 0, 0, True

    with mock.patch.object(RolloutStorage, "close", close), mock.patch.object(League, "admit", admit):
        keywords = POOL | {"num_envs": 100, "pool_share": 0.3, "algo_args": {"rollout_steps": 20}}
        covey.train(Tug, steps=4000, eval_every=2000, **keywords)
    assert all(batch.valid.all() for batch in batches[0].values())
    theirs = {name: batch.action[0][..., 0] < -20 for name, batch in batches[1].items()}  # [time, env, agent]
    for name, batch in batches[1].items():
        assert torch.equal(batch.valid, ~theirs[name])
        assert torch.equal(theirs[name][..., 0], theirs[name][..., 1])
        assert theirs[name].float().mean() == pytest.approx(0.15, abs=0.03)
    assert not (theirs["red"] & theirs["blue"]).any()


class Scripted:
    """Stands for a policy whose strength is known. Against the snapshot of strength 2, it is always at a loss."""

    def __init__(self, strength):
        self.weights = lambda: {"strength": torch.tensor(strength)}

    @staticmethod
    def match(policy, weights, seed):
        theirs = 0.0 if weights is None else float(weights["strength"])
        wins = round(1000 / (1 + 10 ** ((theirs - float(policy.weights()["strength"])) / 4)))
        return Tally(wins, 0, 1000 - wins)


def test_ratings_are_the_known_strengths_the_best_is_kept_and_those_that_still_win_are_preferred():
    league, strengths = League(Scripted.match, 0), [1.0, 4.0, 2.0, 3.0]
    rating, best, is_best = zip(*(league.admit(Scripted(each)) for each in strengths), strict=True)
    np.testing.assert_allclose(rating, 100 * np.array(strengths), atol=3)
    np.testing.assert_allclose(best, [100, 400, 400, 400], atol=3)
    assert is_best == (True, True, False, False)
    chances = [1 / (1 + 10 ** ((3 - each) / 4)) for each in strengths]
    np.testing.assert_allclose([*league.priorities().values()], np.square(chances) + 0.01, atol=1e-3)

    for _ in range(40):
        league.admit(Scripted(3.0))
    assert len(league.snapshots) == 32
    assert sorted({float(weights["strength"]) for weights in league.snapshots.values()}) == [3, 4]


def test_the_highest_rated_weights_are_returned_whatever_they_score(tmp_path):
    with mock.patch.object(League, "admit", side_effect=[(0, 0, verdict) for verdict in (False, True, False, False)]):
        keywords = {"algo_args": {"rollout_steps": 10}, "keep_snapshots": True, "out": tmp_path}
        policy = covey.train(Tug, steps=400, eval_every=100, **keywords, **POOL)
    evaluated = [row for row in rows(tmp_path) if "eval/rating" in row]
    assert evaluated[-1]["eval/best_return"] == evaluated[1]["eval/return_mean"]  # So a target judges those weights.
    kept = sorted((tmp_path / "snapshots").iterdir())
    assert [folder.name[-3:] for folder in kept] == ["100", "200", "300", "400"]
    for each in (policy, covey.load(tmp_path)):
        torch.testing.assert_close(mapping_of(each).weights(), mapping_of(covey.load(kept[1])).weights())
    with pytest.raises(ValueError, match="cannot resume"):
        covey.train(Tug, steps=400, eval_every=100, **keywords | {"out": kept[1]}, **POOL)


@pytest.mark.slow_after(1)
@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("mappo", {"rollout_steps": 5, "memory": "gru"}),
        ("matd3", SMALL),
        ("qmix", SMALL),
        ("pqn", {"rollout_steps": 5}),
    ],
)
def test_teams_resume_bit_for_bit_with_their_pool(algo, settings, tmp_path):
    def train(out, **keywords):
        plan = POOL | {"steps": 600, "eval_every": 150, "eval_episodes": 4, "env_args": {"max_steps": 7}}
        covey.train("simple_tag", algo, algo_args=settings, out=tmp_path / out, **plan, **keywords)

    train("whole")
    train("parts", callbacks=[lambda row, _: row["steps"] > 380])
    train("parts")
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.slow
def test_the_command_shows_a_rating_on_workers_and_its_snapshots_enter_a_tournament(tmp_path, capsys):
    game, run = "tests.support.games:Nim", tmp_path / "run"
    words = ["train", game, "--self-play", "pool", "--steps", "800", "--num-envs", "4", "--rollout-steps", "20"]
    words += ["--eval-every", "400", "--eval-episodes", "8", "--episodes", "8", "--keep-snapshots", "--workers", "2"]
    assert main([*words, "--out", str(run)]) == 0
    assert "rating" in capsys.readouterr().out
    entered = [*map(str, (run / "snapshots").iterdir()), "dice=random", "--games", "10"]
    assert main(["tournament", *entered]) == 2
    assert f"--env {game}" in capsys.readouterr().err
    assert main(["tournament", *entered, "--env", game, "--json"]) == 0
    standings = json.loads(capsys.readouterr().out)
    assert standings["wins"]["dice"] + standings["losses"]["dice"] == 20
    assert main(["tournament", *entered, "--env", game]) == 0
    assert "95% interval" in capsys.readouterr().out


def test_self_play_needs_learners_on_several_sides():
    for env, keywords in [("navigation", {}), ("simple_speaker_listener", {}), (Tug, {"policies": {"red": "random"}})]:
        with pytest.raises(ValueError, match="self_play needs several sides"):
            covey.train(env, steps=10, **keywords, **POOL)
    with pytest.raises(ValueError, match="keep_snapshots needs out"):
        covey.train(Tug, steps=10, keep_snapshots=True, **POOL)


def test_a_board_game_gets_its_own_settings_but_keeps_the_networks_that_it_starts_from():
    game, plan = "pettingzoo:classic/connect_four-v3", POOL | {"steps": 10, "eval_episodes": 2}
    plain, pooled = covey.train(game, steps=10, verbose=False), covey.train(game, **plan)
    continued = [covey.train(game, init_from=start, **plan) for start in (plain, pooled)]
    settings = [mapping_of(policy).config.algo for policy in (plain, pooled, *continued)]
    assert [(each.gamma, each.hidden[0]) for each in settings] == [(0.99, 64), (0.8, 512), (0.8, 64), (0.8, 512)]
