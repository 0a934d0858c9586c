"""What is written for an option gets the type that it is annotated with, by whichever way it comes."""

import enum
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Optional, TypedDict

import gymnasium
import numpy as np
import pytest

import covey
from covey.cli.common import key_values
from covey.experiments import config
from covey.experiments.grid import cells_of
from covey.training.run import Run
from covey.util import hints, options, yaml_files

TEXTS = ["3m", "off", "no", "True", "1e3", "010", "1.10", "null", "none", "0x10", "2026-01-02", ".inf", "1_000"]
QUICK = {"steps": 4, "num_envs": 2, "algo_args": {"rollout_steps": 2, "epochs": 1}, "verbose": False}
seen = []


class Level(enum.Enum):
    EASY, HARD = 1, 2


class Base(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, name: "str" = "a", speed: float = 1.0, size: int = 1, file: Path | None = None):
        seen.append({"name": name, "speed": speed, "size": size, "file": file})

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        return np.float32([0]), 0.0, True, False, {}


class Battle(Base):
    def __init__(self, other: "NotImported" = None, **keywords):  # noqa: F821
        super().__init__(**keywords)


class Settings(TypedDict):
    name: str


def configured(config: Settings):
    return Base(**config)


def unannotated(name="8m"):
    return Base(name)


@dataclass
class Named(covey.Scenario):
    name: str = "a"
    level: Level = Level.EASY

    def build(self, world):
        world.add_agents("agents", 1, covey.Disc())

    def reset(self, world):
        pass

    def observe(self, world):
        return world["agents"].pos

    def reward(self, world):
        return world["agents"].pos[..., 0]


@pytest.fixture(autouse=True)
def registered(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec("Battle-v0", Battle)
    monkeypatch.setitem(gymnasium.registry, "Battle-v0", spec)
    seen.clear()


def from_a_file(text):
    Path("run.yaml").write_text(text)
    return config.load("run.yaml")


def both_ways(key, text):
    return from_a_file(f"env_args:\n  {key}: {text}")["env_args"], key_values([f"{key}={text}"])


@pytest.mark.parametrize("env", ["gym:Battle-v0", Battle, functools.partial(Battle, size=2), configured, Named])
def test_text_stays_as_it_was_typed(env):
    for text in TEXTS:
        for arguments in both_ways("name", text):
            if env is Named:
                found = options.build(Named, arguments).name
            else:
                covey.make(env, **arguments).close()
                found = seen.pop()["name"]
            assert (type(found), found) == (str, text)


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (int, "1e3", 1000),
        (int, "010", 10),
        (int, "3m", 3_000_000),
        (int, "9007199254740993", 2**53 + 1),
        (float, "2", 2.0),
        (float, "1.10", 1.1),
        (bool, "off", False),
        (bool, "1", True),
        (Optional[str], "null", None),  # noqa: UP045
        (str | None, "off", "off"),
        (str | int, "3", 3),
        (str | float, "3", 3.0),
        (str | int, "3m", "3m"),
        (Literal["on", "off"], "off", "off"),
        (Literal["none", "sum"] | None, "none", "none"),
        (Literal[1, 2], "2", 2),
        (list[str], "[3m, 010, no]", ["3m", "010", "no"]),
        (list[str], "['a b', 'c']", ["a b", "c"]),
        (Sequence[float], "[1, 2k]", [1.0, 2000.0]),
        (tuple[tuple[int, int], ...], "[[1, 2], [3, 4]]", ((1, 2), (3, 4))),
        (dict[str, float], "{'a': 1}", {"a": 1.0}),
        (Path, "010", Path("010")),
        (Level, "HARD", Level.HARD),
        (Level, "2", Level.HARD),
        (hints.Default("8m"), "3m", "3m"),
        (set[str], "[3m]", {"3m"}),
        (hints.Default("7"), "3", "3"),
        (hints.Default("auto"), "3", 3),
        (hints.Default("human"), "none", None),
        (hints.Default(True), "off", False),
        (hints.Default(1), "0.5", 0.5),
        (hints.Default(None), "3k", 3000),
    ],
)
def test_a_value_gets_its_type_and_keeps_it_when_it_is_saved(hint, text, value):
    for arguments in both_ways("x", text):
        saved = json.loads(json.dumps(hints.settled(arguments, {"x": hint})))
        assert repr(hints.built(saved, {"x": hint})["x"]) == repr(value)


def test_what_cannot_have_the_type_is_refused_and_pythons_values_are_left_alone():
    with pytest.raises(ValueError, match=r"size must be a whole number, got '1\.5'"):
        covey.make(Battle, **key_values(["size=1.5"]))
    covey.make(Battle, speed=(log := []), name="none", size=1.5).close()
    assert seen[-1] == {"name": "none", "speed": [], "size": 1.5, "file": None}
    assert seen[-1]["speed"] is log
    assert options.read("x", "none", str | None) == "none"


def test_a_default_stands_in_for_an_annotation_and_env_kwargs_are_typed_too():
    covey.make(unannotated, **key_values(["name=3m"])).close()
    covey.make(Battle, **from_a_file("env_args: {env_kwargs: {name: 1.10, speed: 2}}")["env_args"]).close()
    assert repr([seen[0]["name"], seen[-1]["name"], seen[-1]["speed"]]) == "['3m', '1.10', 2.0]"


def test_a_run_saves_what_its_env_got_and_is_evaluated_with_it():
    from_a_file("env: gym:Battle-v0\nout: 007\nenv_args: {name: 010, speed: 2, size: 1k, file: 1.10}")
    keywords = covey.read_config("run.yaml")
    assert repr(keywords["env_args"]) == "{'name': '010', 'speed': 2.0, 'size': 1000, 'file': '1.10'}"
    covey.train(**keywords | QUICK | {"env_args": keywords["env_args"] | {"speed": 2}})  # as older runs saved it
    covey.train(**keywords | QUICK)
    seen.clear()
    covey.evaluate(covey.load("007"), episodes=1)
    assert seen[-1] == {"name": "010", "speed": 2, "size": 1000, "file": Path("1.10")}
    covey.train(Named, env_args=key_values(["level=HARD", "max_steps=2"]), out="own", **QUICK)
    assert Run("own").config().env_args["level"] == "HARD"


def test_a_grid_names_its_cells_by_what_each_env_gets():
    study = from_a_file("grid:\n  env: [gym:Battle-v0]\n  env_args.name: [3m, 1.1, 1.10, no]\n  env_args.speed: [1k]")
    cells, names = cells_of(study), ["3m", "1.1", "1.10", "no"]
    assert [cell.values["env_args.name"] for cell in cells] == names
    assert all(f"name={name},speed=1000" in cell.name for name, cell in zip(names, cells, strict=True))
    assert [config.with_code(cell.keywords)["env_args"] for cell in cells] == [{"name": n, "speed": 1e3} for n in names]
    with pytest.raises(ValueError, match=r"two values called 1\.1"):
        cells_of(from_a_file("env: gym:Battle-v0\ngrid: {env_args.speed: [1.1, 1.10]}"))


def test_a_search_draws_each_option_in_its_own_type():
    space = "{env_args.name: [3m, 1.10], env_args.speed: {low: 0, high: 1}, env_args.size: {low: 1e1, high: 1e2}}"
    search = from_a_file(f"env: gym:Battle-v0\nenv_args.file: off\nspace: {space}")
    covey.tune(**search | QUICK, trials=4, out="search")
    tried = [each for each in seen if each["name"] != "a"]
    assert {each["name"] for each in tried} <= {"3m", "1.10"}
    assert all(0 < each["speed"] < 1 and type(each["size"]) is int and 10 <= each["size"] <= 100 for each in tried)
    assert tried
    assert yaml_files.read(Path("search/best.yaml"))["env_args"]["file"] == "off"
