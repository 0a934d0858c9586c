"""`cross_play`, on a game of conventions whose matrix is known."""

import io
import json
import math
import shlex
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import colormaps
from PIL import Image

import covey
from covey.cli.main import main
from covey.render.heat_maps import heat_map
from tests.support.conventions import Meeting, Walk, erratic, keeping, naming, untrained
from tests.support.games import Nim, Tug

GAME = "tests/support/conventions.py:Meeting"
SCRIPTS = {"one": naming(1), "two": naming(2)}


@dataclass(kw_only=True)
class Digits(covey.Scenario):
    """One step. The reward has a decimal digit for the action of each agent, so it shows who played which."""

    sizes: tuple[int, ...] = (2,)
    rivals: bool = False
    """The last group then loses what the others earn."""
    declared: bool = True
    max_steps = 1

    def build(self, world):
        for name, size in zip("abc", self.sizes, strict=False):
            world.add_agents(name, size, action_space=gymnasium.spaces.Discrete(4))
        world.remember("number")
        if self.rivals and self.declared:
            world.set_sides([*"abc"[: len(self.sizes) - 1]], ["abc"[len(self.sizes) - 1]])

    def reset(self, world):
        world.memory["number"] = torch.zeros(world.num_envs)

    def advance(self, world, actions):
        digits = torch.cat([*actions.values()], 1) if isinstance(actions, dict) else actions
        world.memory["number"] = (digits * 10.0 ** torch.arange(sum(self.sizes)).flip(0)).sum(1)

    def observe(self, world):
        return {name: torch.zeros(world.num_envs, size, 1) for name, size in zip("abc", self.sizes, strict=False)}

    def reward(self, world):
        signs = [1] * (len(self.sizes) - 1) + [-1 if self.rivals else 1]
        return {name: sign * world.memory["number"] for name, sign in zip("abc", signs, strict=False)}

    def info(self, world):
        return {"team_return": 2 * world.memory["number"]}


def test_runs_of_one_convention_score_together_and_those_of_two_do_not():

    result = covey.cross_play({"a": keeping(0), "b": keeping(0, seed=1), "c": keeping(1)}, episodes=10)
    assert result.scores == {(x, y): 4.0 * ((x == "c") == (y == "c")) for x in "abc" for y in "abc"}
    assert result.intervals == {pair: (score, score) for pair, score in result.scores.items()}
    assert (result.self_play, result.cross_play, result.team) == (4, pytest.approx(4 / 3), None)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=4), st.integers(2, 9), st.integers(1, 5))
def test_the_row_takes_the_first_seat(places, episodes, num_envs):
    players = {str(i): naming(place) for i, place in enumerate(places)}
    result = covey.cross_play(players, Meeting, env_args={"tip": 0.5}, episodes=episodes, num_envs=num_envs)
    expected = np.array([[4 * (a == b) + 2 * a for b in places] for a in places])
    assert [*result.scores.values()] == expected.flatten().tolist()
    assert result.self_play == pytest.approx(expected.diagonal().mean())
    assert result.cross_play == pytest.approx(expected[~np.eye(len(places), dtype=bool)].mean())


def test_each_player_keeps_its_own_connectors_and_memory_and_starts_each_episode_afresh():
    walks = {"up": (0, 1), "down": (0, 3), "odd": (1, 2)}
    players = {name: untrained(connectors=[Walk(*walk)]) for name, walk in walks.items()} | {"gru": erratic(0)}
    result = covey.cross_play(players, episodes=12, num_envs=3)
    places = {name: (start + stride * np.arange(4)) % 4 for name, (start, stride) in walks.items()}
    assert all(result.scores[a, b] == (places[a] == places[b]).sum() for a in walks for b in walks)
    for name, player in players.items():
        alone = covey.evaluate(player, episodes=2, deterministic=False, policies={"agents_1": players["gru"]})
        assert result.scores[name, "gru"] == alone.return_mean


@pytest.mark.parametrize(
    ("env_args", "keywords", "expected", "seats"),
    [
        ({"sizes": (3,)}, {}, 122, ["a_0"]),
        ({"sizes": (4,)}, {}, 1122, ["a_0", "a_1"]),
        ({"sizes": (3,)}, {"seats": ["a_1"]}, 212, ["a_1"]),
        ({"sizes": (2, 1, 1)}, {}, 1122, ["a_0", "a_1"]),
        ({"sizes": (1, 2, 1)}, {"seats": ["c", "b_0"]}, 2121, ["b_0", "c_0"]),
        ({"sizes": (2, 2), "rivals": True}, {"opponent": naming(3)}, 1233, ["a_0"]),
        ({"sizes": (2, 2), "rivals": True, "declared": False}, {"opponent": naming(3)}, 1233, ["a_0"]),
        ({"sizes": (1, 2), "rivals": True}, {"opponent": naming(3)}, -312, ["b_0"]),
        ({"sizes": (2, 2), "rivals": True}, {"opponent": naming(3), "seats": "b_1"}, -3321, ["b_1"]),
        ({"sizes": (3,)}, {"opponent": naming(3), "sides": [["a_0", "a_2"], ["a_1"]]}, 132, ["a_0"]),
    ],
)
def test_who_plays_which_agent(env_args, keywords, expected, seats):
    result = covey.cross_play(SCRIPTS, Digits, env_args=env_args, episodes=64, **keywords)
    assert result.scores["one", "two"] == expected
    assert (result.team and result.team.scores["one", "two"]) == (None if "opponent" in keywords else 2 * expected)
    assert list(result.seats) == seats


def test_in_a_contest_the_other_side_is_random_by_default():
    """Red pushes by the mean of its two players, and blue by 0 on average."""
    pushes = {str(x): lambda frame, x=x: torch.full_like(frame.obs, x) for x in (0.2, 1.0)}
    result = covey.cross_play(pushes, Tug, episodes=2000)
    assert result.scores == pytest.approx({(a, b): (float(a) + float(b)) / 2 for a in pushes for b in pushes}, abs=0.03)


def test_the_intervals_are_those_of_the_episodes():
    """With a random teammate, the return is binomial: four steps, each with a chance of a quarter."""
    players, env = {"fixed": naming(1), "chance": "random"}, covey.make(Meeting, 100)
    results = [covey.cross_play(players, env, episodes=100, seed=seed) for seed in range(40)]
    bounds = np.array([each.intervals["fixed", "chance"] for each in results])
    assert np.diff(bounds).mean() / 2 == pytest.approx(1.984 * math.sqrt(0.75 / 100), rel=0.04)
    assert ((bounds[:, 0] < 1) & (bounds[:, 1] > 1)).sum() >= 35
    assert sum(each.cross_play_interval[0] < 1 < each.cross_play_interval[1] for each in results) >= 35
    assert sum(each.self_play_interval[0] < 2.5 < each.self_play_interval[1] for each in results) >= 35
    assert results[0] == covey.cross_play(players, env, episodes=100, seed=0) != results[1]


@pytest.mark.parametrize(
    ("env", "keywords", "error"),
    [
        (Nim, {}, "needs teammates.*tournament"),
        ("gym:CartPole-v1", {}, "needs teammates"),
        (Meeting, {"seats": ["agents"]}, "leave it a teammate"),
        (Meeting, {"seats": []}, "leave it a teammate"),
        (Meeting, {"seats": ["agents_2"]}, "unknown group or agent"),
        (Tug, {"seats": ["red_0", "blue_0"]}, "of one side"),
        (Meeting, {"opponent": "random"}, "needs a contest"),
        (Meeting, {"episodes": 1}, "episodes"),
        (Meeting, {"out": "matrix.png"}, "must be a folder"),
        (None, {}, "without env"),
    ],
)
def test_what_cannot_be_scored_is_refused(env, keywords, error):
    with pytest.raises(ValueError, match=error):
        covey.cross_play({"a": "random", "b": "random"}, env, **keywords)


def test_runs_of_different_envs_need_one_named_and_must_fit_it():
    players = {"a": keeping(0), "b": untrained(Digits)}
    with pytest.raises(ValueError, match="'a' on Meeting and 'b' on Digits"):
        covey.cross_play(players)
    with pytest.raises(ValueError, match="'b' cannot take every seat"):
        covey.cross_play(players, Meeting)


def test_the_command_prints_the_matrix_and_writes_it_with_names_as_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    untrained(GAME, out=tmp_path / "run", policies={"agents_1": "random"})
    line = ["cross-play", f"$\\x_[b]|={tmp_path / 'run'}", "heuristic", "--env", GAME, "--env-args", "tip=1"]
    assert main([*line, "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert (data["scores"]["heuristic"]["heuristic"], data["teammates"]) == (16, ["agents_1"])
    assert data["scores"]["heuristic"]["$\\x_[b]|"] >= 12 > data["scores"]["$\\x_[b]|"]["heuristic"]
    assert main([*line, "--out", str(out := tmp_path / "out"), *shlex.split("--episodes 4 --seats agents_1")]) == 0
    shown = capsys.readouterr().out
    assert all(each in shown for each in ("$\\x_[b]|", "16.0 ±0.0", "Rows play agents_1"))
    assert "16.0 [16.0, 16.0]" in (out / "cross-play.md").read_text()
    assert r"\$\\x\_\[b\]\|" in (out / "cross-play.md").read_text()
    assert r"\${\textbackslash}x" in (out / "cross-play.tex").read_text()
    assert (out / "cross-play.pdf").read_bytes().startswith(b"%PDF")
    assert Image.open(out / "cross-play.png").width > 500


def test_the_heat_map_has_the_first_row_at_the_top():
    values, labels = np.array([[0.5, 1], [0, 0.5]]), {"rows": "", "columns": "", "unit": "", "title": ""}
    pixels = np.array(Image.open(io.BytesIO(heat_map(values, ["a", "b"], decimals=1, form="png", **labels))))
    (top, right), (bottom, left) = (
        np.argwhere((abs(pixels - np.array(colormaps["viridis"](x, bytes=True), int)) < 2).all(-1)).mean(0)
        for x in (1.0, 0.0)
    )
    assert top + 100 < bottom
    assert left + 100 < right
