"""Opponents, scores by side, and tournaments."""

import math
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import covey
from covey.api import keyboard
from covey.cli.main import main
from covey.policy.facade import mapping_of
from covey.render.window import Keys
from covey.scenarios import BUILT_IN
from covey.training import ratings
from covey.training.rival_sides import is_contest
from covey.util import seeds
from tests.support.games import Nim, Tug, perfect, takes_one
from tests.support.runs import rows

QUICK = {"num_envs": 10, "verbose": False}


class Chase(BUILT_IN["simple_tag"]):
    def heuristic(self, world):
        towards = world.offset("adversaries", "agents", all_pairs=True).sign()  # [env, adversary, agent, 2]
        return {"adversaries": towards[:, :, 0], "agents": towards.mean(1)}


def pushing(force):
    return lambda frame: torch.full_like(frame.obs[..., :2], force)


def fixed(red, blue, **keywords):
    """A policy for `Tug`, whose teams push with those forces."""
    policy = covey.train(Tug, steps=10, **QUICK, **keywords)
    for module, force in zip(mapping_of(policy).modules.values(), (red, blue), strict=True):
        module.actor.action.first.linear.weight.data.zero_()
        module.actor.action.first.linear.bias.data.fill_(force)
    return policy


def test_a_groups_score_is_the_policys_own_when_it_plays_that_group():
    # The heuristic pushes with 0.5.
    result = covey.evaluate(fixed(0.9, 0.2), Tug, opponent="heuristic", episodes=10, deterministic=True)
    assert [each.return_mean for each in result.groups.values()] == pytest.approx([0.4, -0.3])
    assert (result.return_mean, result.groups["red"].return_std) == pytest.approx((0.05, 0), abs=1e-6)


def test_an_opponent_takes_whole_declared_sides():
    policy, seen = covey.train("simple_world_comm", steps=10, **QUICK), []
    env = covey.make("simple_world_comm", 1, max_steps=1)

    def opponent(frame):
        (name,) = [name for name, last in env._last.items() if last.obs.shape == frame.obs.shape]
        seen.append(name)
        return env.sample_actions()[name]

    covey.evaluate(policy, env, opponent=opponent, episodes=6, deterministic=True)
    assert seen == ["agents"] * 3 + ["leader", "adversaries"] * 3


def test_in_a_declared_contest_the_best_weights_do_best_against_a_fixed_opponent(tmp_path):
    keywords = {"env_args": {"max_steps": 25}, "eval_episodes": 40, "num_envs": 20, "verbose": False}
    policy = covey.train("simple_tag", steps=4000, eval_every=2000, out=tmp_path, **keywords)
    seed = seeds.derived(0, "validation")
    expected = covey.evaluate(policy, opponent="random", episodes=40, seed=seed).return_mean
    assert (
        rows(tmp_path)[-1]["eval/best_return"] == expected != covey.evaluate(policy, episodes=40, seed=seed).return_mean
    )


def test_each_side_in_turn_starts_from_where_it_left_off():
    first, still = fixed(0.9, 0.2), {"steps": 10, "algo_args": {"lr": 1e-9}, **QUICK}
    second = covey.train(Tug, policies={"blue": first}, init_from=first, **still)
    third = covey.train(Tug, policies={"red": second}, init_from=second, **still)
    assert [third.act(torch.zeros(1, 2, 2), group=g).mean() for g in ("red", "blue")] == pytest.approx(
        [0.9, 0.2], abs=1e-3
    )
    blue = covey.train(Tug, policies={"red": "random"}, init_from=first, **still)
    for name, weight in mapping_of(blue).critics().networks[0].critic.named_parameters():
        torch.testing.assert_close(weight, mapping_of(first).critics().networks[1].critic.get_parameter(name))

    tag = covey.train("simple_tag", **still)
    tag = covey.train("simple_tag", policies={"agents": tag}, init_from=tag, **still)
    assert covey.evaluate(tag, policies={"agents": tag}, episodes=2).episodes == 2  # Only its frozen part fits there.
    with pytest.warns(UserWarning, match="'tag' did not learn to play 'agents'"):
        covey.tournament({"tag": tag, "dice": "random"}, games=2)

    hero = covey.train(Tug, policies={"red": "hero", "blue": first}, init_from=first, **still)
    hero = covey.train(Tug, policies={"red": "random", "blue": "hero"}, init_from=hero, **still)
    assert hero.act(torch.zeros(1, 2, 2), group="blue").mean() == pytest.approx(0.9, abs=1e-3)


def test_a_heuristic_or_a_runs_path_is_an_opponent_and_a_likely_slip_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    covey.train(Tug, steps=10, policies={"blue": "heuristic"}, out="gen1", **QUICK)
    assert "heuristic/policy_loss" not in rows(tmp_path / "gen1")[-1]
    env = covey.make(Tug, 3)
    assert covey.load("gen1")(env.reset())["blue"].unique() == 0.5
    for path in ("./gen1", tmp_path / "gen1"):
        assert [*mapping_of(covey.train(Tug, steps=10, policies={"red": path}, **QUICK)).learning] == ["blue"]
    slips = [
        (Tug, "red", "gen1", "'./gen1'"),
        (Tug, "red", "Random", "'random'"),
        (Nim, "player_0", "heuristic", "scenario"),
    ]
    for env, agent, name, advice in slips:
        with pytest.raises(ValueError, match=f"'{name}' would be the name of a new policy.*{advice}"):
            covey.train(env, steps=10, policies={agent: name}, **QUICK)
    with pytest.raises(ValueError, match="there is no folder 'runs/gen2'"):
        covey.train(Tug, steps=10, policies={"red": "runs/gen2"}, **QUICK)


def test_repeated_games_come_with_a_warning():
    a, b = (covey.train(Nim, steps=10, seed=seed, **QUICK) for seed in (0, 1))
    repeating = [
        lambda: covey.evaluate(a, Nim, opponent=b, episodes=40, deterministic=True),
        lambda: covey.evaluate(a, Nim, policies={"player_1": takes_one}, episodes=40, deterministic=True),
        lambda: covey.evaluate(a, Nim, episodes=40, deterministic=True),
        lambda: covey.tournament({"a": a, "b": b}, Nim, games=40, deterministic=True),
    ]
    for call in repeating:
        with pytest.warns(UserWarning, match="the 40 episodes.* were only [12] different.*deterministic"):
            call()
    with warnings.catch_warnings(action="error"):
        covey.evaluate(a, Nim, opponent=b, episodes=40, deterministic=False)
        covey.evaluate(a, Nim, opponent=b, episodes=40)
        covey.evaluate(a, Nim, episodes=40)
        covey.evaluate(fixed(0, 0), Tug, opponent="heuristic", episodes=40)
        covey.train(Nim, steps=10, eval_every=10, eval_opponent=b, eval_episodes=40, **QUICK)


def test_elo_has_the_bradley_terry_odds_and_the_intervals_of_its_fisher_information():
    wins, none = np.array([[0, 29.5], [9.5, 0]]), np.zeros((2, 2))  # With the virtual draw, 3 to 1.
    assert ratings.elo(wins, none) == pytest.approx([200 * math.log10(3), -200 * math.log10(3)])
    assert ratings.elo(wins - 9.5 * (wins > 0), 19 * (1 - np.eye(2))) == pytest.approx(ratings.elo(wins, none))

    truth = np.array([-150, 0, 150])
    chance = 1 / (1 + 10 ** ((truth - truth[:, None]) / 400))
    information = -200 * chance * (1 - chance)
    information -= np.diag(information.sum(1))
    half = 1.96 * 400 / math.log(10) * np.sqrt(np.diag(np.linalg.pinv(information)))
    found = ratings.intervals(200 * chance * (1 - np.eye(3)), np.zeros((3, 3)), 0)
    np.testing.assert_allclose(found, np.stack([truth - half, truth + half], 1), atol=5)


def test_a_tournament_counts_games_from_both_seats():
    players = {"one": takes_one, "perfect": perfect, "again": perfect, "dice": "random"}
    standings = covey.tournament(players, Nim, games=41)
    assert standings.matches["perfect"]["again"] == (21, 0, 20)  # Whoever starts.
    assert standings.matches["perfect"]["one"] == standings.matches["one"]["perfect"][::-1] == (41, 0, 0)
    assert set([*standings.ratings][:2]) == {"perfect", "again"}
    assert sum(standings.ratings.values()) == pytest.approx(0, abs=1e-6)
    for name, (low, high) in standings.intervals.items():
        assert low < standings.ratings[name] < high
        assert standings.wins[name] + standings.draws[name] + standings.losses[name] == 123
    assert covey.tournament(players, Nim, games=41) == standings


def test_teams_draw_when_level_and_unlike_sides_are_compared_from_the_same_place(tmp_path):
    players = {"a": "heuristic", "b": pushing(0.5), "c": fixed(0.9, 0.9)}
    standings = covey.tournament(players, Tug, games=10, deterministic=True)
    assert standings.matches["a"] == {"b": (0, 10, 0), "c": (0, 0, 10)}

    # The adversaries never have the lower return, so by returns alone each player would win half of its games.
    standings = covey.tournament({"a": "heuristic", "b": "random", "c": "heuristic"}, Chase, games=20)
    assert standings.matches["a"]["b"][0] >= 18
    assert standings.matches["a"]["c"] == (0, 20, 0)


def test_a_place_that_always_earns_more_does_not_decide_the_games():
    class Uphill(Tug):
        def reward(self, world):
            return {team: lead + (10 if team == "red" else -10) for team, lead in super().reward(world).items()}

    assert covey.tournament({"a": pushing(1), "b": pushing(0.9)}, Uphill, games=20).matches["a"]["b"] == (20, 0, 0)


def test_what_cannot_be_a_tournament_is_refused():
    one_sided = covey.train("simple_tag", steps=10, policies={"agents": "random"}, **QUICK)
    for players, env, message in [
        ({"a": "random"}, Nim, "at least two"),
        ({"a": "random", "b": "randon"}, Nim, "no folder 'randon'"),
        ({"a": "random", "b": 3}, Nim, "'b' cannot"),
        ({"a": "random", "b": "heuristic"}, "simple_speaker_listener", "all on one"),
        ({"a": one_sided, "b": "random"}, None, "'a' cannot take every side"),
    ]:
        with pytest.raises(ValueError, match=message):
            covey.tournament(players, env)


def test_a_recording_has_the_opponent_on_the_other_side(tmp_path):
    env = covey.make(Tug, 1, max_steps=9)
    for side, forces in ((None, [0.9, 0.5]), ("blue_1", [0.5, 0.2])):
        covey.record(fixed(0.9, 0.2), env, out=tmp_path / "a.png", steps=1, opponent="heuristic", side=side)
        assert [env.world[team].force.mean() for team in ("red", "blue")] == pytest.approx(forces)
    covey.record(lambda step: {"red": torch.ones(1, 2, 2)}, env, out=tmp_path / "a.png", steps=1, opponent="random")
    words = ["render", f"{__name__}:Chase", "--policy", "heuristic", "--steps", "9", "--size", "64", "--out"]
    assert (
        main([*words, str(tmp_path / "b.png")]) == main([*words, str(tmp_path / "c.png"), "--opponent", "random"]) == 0
    )
    assert Image.open(tmp_path / "b.png").tobytes() != Image.open(tmp_path / "c.png").tobytes()


class Drawn(Nim):
    def render(self):
        return np.full((32, 32, 3), self.stones, np.uint8)


def test_a_game_of_turns_waits_for_the_persons_move(tmp_path, monkeypatch):
    """The opponent has learned to take one stone. A key that is held makes one move, and an illegal one none."""
    covey.imitate(Drawn, lambda step: takes_one(step["agents"]), steps=2000, out=tmp_path, verbose=False)
    digits, shown = iter([None, None, 1, 1, 1, 5, 2, None, None]), []

    def show(window, image, title):
        shown.append((int(image[0, 0, 0]), title))
        return Keys(digit=next(digits))

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(keyboard.Window, "show", show)
    assert main(["play", f"{__name__}:Drawn", "--opponent", str(tmp_path), "--steps", "9", "--size", "32"]) == 0
    assert [stones for stones, _ in shown] == [7, 7, 7, 5, 4, 4, 4, 1, 7]
    assert shown[-1][1].endswith("last episode -1.00. Your turn")


class Shares(covey.Scenario):
    """Two robots split a reward of 1 at random."""

    max_steps = 1

    def build(self, world):
        world.add_agents("agents", 2, covey.Disc(0.1), collide=False)

    def reset(self, world):
        world["agents"].pos = world.uniform(2, 2, low=0.1, high=1)

    def observe(self, world):
        return world["agents"].pos

    def reward(self, world):
        return world["agents"].pos[..., 0].softmax(-1)


class SharesAndSucceeds(Shares):
    def success(self, world):
        return world.steps > 0


@pytest.mark.parametrize(
    ("scenario", "sides", "expected"),
    [(Shares, None, True), (Shares, [["agents"]], False), (SharesAndSucceeds, None, False)],
)
def test_a_team_that_shares_out_a_fixed_reward_is_no_contest(scenario, sides, expected):
    policy = covey.train(scenario, sides=sides, steps=4, num_envs=4, verbose=False)
    assert is_contest(mapping_of(policy), covey.make(scenario, 20)) is expected
