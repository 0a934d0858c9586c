"""A run is scored with the options that it was trained with, unless others are given."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest

import covey
from covey.policy.facade import mapping_of
from covey.scenarios import BUILT_IN
from tests.support.ways import Habit, untrained


@dataclasses.dataclass
class Paid(BUILT_IN["simple"]):
    bonus: float = 0.0
    table: object = None
    file: object = None

    def reward(self, world):
        extra = (0 if self.table is None else self.table.sum()) + float(Path(self.file).read_text() if self.file else 0)
        return world["agents"].pos[..., 0] * 0 + self.bonus + float(extra)


def score(*arguments, **keywords):
    result = covey.evaluate(*arguments, episodes=1, deterministic=True, **keywords)
    return result.return_mean, result.length_mean


def test_a_named_env_gets_the_runs_options_but_an_object_keeps_its_own(tmp_path):
    policy = untrained(Paid, env_args={"bonus": 1, "max_steps": 3}, out=tmp_path)
    for player in (policy, tmp_path):
        assert score(player, Paid) == (3, 3)
        assert score(player, Paid, env_args={"bonus": 2}) == score(player, Paid(bonus=2)) == (6, 3)
    assert score(policy, "simple")[1] == 100
    policy = untrained(env_args={"change": 3, "max_steps": 2})
    assert score(policy, Habit()) == score(policy, Habit) == (0, 2)


def test_what_a_partial_was_given_counts_as_an_option(tmp_path):
    untrained(functools.partial(Habit, noise=1), out=tmp_path)
    assert score(tmp_path, Habit) == score(tmp_path, Habit(noise=1)) != score(tmp_path, functools.partial(Habit))


def test_an_option_that_could_not_be_saved_is_remembered_or_asked_for(tmp_path):
    policy = untrained(Paid, env_args={"table": np.ones(2), "max_steps": 3}, out=tmp_path)
    assert score(policy, Paid) == score(tmp_path, Paid, env_args={"table": np.ones(2)}) == (6, 3)
    with pytest.raises(ValueError, match="table could not be saved"):
        score(tmp_path, Paid)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_runs_files_are_found_from_another_folder(kind, tmp_path, monkeypatch):
    for folder, pay in (("there", "1"), ("here", "9")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "pay.txt").write_text(pay)
    monkeypatch.chdir(tmp_path / "there")
    untrained(Paid, env_args={"file": kind("pay.txt"), "max_steps": 3}, out="run")
    monkeypatch.chdir(tmp_path / "here")
    assert score("../there/run", Paid) == (3, 3)


def test_a_built_in_scenario_has_one_length_for_every_preset_and_baseline():
    for keywords in ({"preset": "none"}, {"algo": covey.A2C(), "algo_args": None}, {"env": BUILT_IN["buzz_wire"]}):
        policy = untrained(**{"env": "buzz_wire"} | keywords)
        assert mapping_of(policy).config.env_args["max_steps"] == 200
    assert score("random", "passage")[1] == 300
    assert score("random", "passage", env_args={"max_steps": 3})[1] == 3
