import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import covey
from covey.api import code
from covey.api.env_resolution import name_of
from covey.api.presets import PRESETS
from covey.policy.facade import mapping_of
from covey.scenarios import BUILT_IN, Navigation

REACH = Path(__file__).parents[2] / "examples" / "reach.py"


def test_a_scenario_can_be_an_object_a_class_a_module_or_a_file(tmp_path, monkeypatch):
    folder = tmp_path / "C: my robots é"
    folder.mkdir()
    (folder / "my_task.py").write_bytes(b"\xef\xbb\xbf" + REACH.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [*sys.path])
    kind = code.load_reference(f"{REACH}:Reach")
    for source in (kind, kind(n_agents=7), "my_task:Reach", "my_task.py:Reach", f"{folder / 'my_task.py'}:Reach"):
        assert covey.make(source, n_agents=2).groups["agents"].size == 2
    assert covey.make(kind(n_agents=7)).groups["agents"].size == 7


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere.py:Reach", "there is no file nowhere.py"),
        ("no.such.module:Reach", "there is no module 'no.such.module'"),
        (f"{REACH}:Reech", "Did you mean 'Reach'"),
        (str(REACH), "expected 'my/file.py:Name'"),
        (42, "expected a scenario's name"),
    ],
)
def test_a_scenario_that_cannot_be_found_is_explained(source, message):
    with pytest.raises(ValueError, match=message):
        covey.make(source)


def test_a_built_in_scenario_gets_its_preset_however_it_is_given():
    assert PRESETS.keys() == BUILT_IN.keys()
    assert {name_of(env) for env in ("navigation", Navigation, Navigation(), covey.make("navigation"))} == {
        "navigation"
    }


def test_other_libraries_envs_have_defaults_of_their_own():
    def algo(env, algo="ppo"):
        return mapping_of(covey.train(env, algo, steps=2, num_envs=2, verbose=False)).config.algo

    choices, box = algo("gym:CartPole-v1"), algo("gym:Pendulum-v1")
    assert (choices.gamma, choices.entropy_coef.at(0), choices.entropy_coef.at(10**6)) == (0.99, 0.1, 0.01)
    assert (box.gamma, box.entropy_coef) == (0.99, None)
    assert algo(f"{REACH}:Reach") == algo("gym:CartPole-v1", covey.PPO()) == covey.PPO()


def test_a_name_takes_the_preset_and_settings_of_your_own_are_taken_as_they_are():
    def algo(*given, **keywords):
        return mapping_of(
            covey.train(covey.make("navigation", 2), *given, steps=2, verbose=False, **keywords)
        ).config.algo

    assert algo("mappo", algo_args={"lr": 0.1}) == replace(algo("mappo"), lr=0.1) != covey.MAPPO(lr=0.1)
    assert algo("a2c").gamma == PRESETS["navigation"].settings["gamma"]
    assert algo(covey.PPO(lr=0.1)) == covey.PPO(lr=0.1)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"algo": "pop"}, "unknown algorithm 'pop'. Did you mean 'ppo'"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"num_envs": 0}, "num_envs must be at least 1"),
        ({"algo_args": {"gama": 0.9}}, "Did you mean 'gamma'"),
        ({"algo_args": {"gamma": 1.5}}, "gamma must be at most 1"),
        ({"algo_args": {"rollout_steps": 10**9}, "steps": 10**12}, "GiB of memory"),
        ({"algo_args": {"hidden": (10**6, 10**6)}}, "GiB of memory"),
        ({"algo": covey.PPO(), "algo_args": {"lr": 1}}, r"put them in PPO\(...\)"),
        ({"env_args": {"seed": 1}}, "an option of its own"),
    ],
)
def test_bad_training_options_are_refused_before_anything_is_written(keywords, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        covey.train("navigation", out=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()


def test_every_public_name_loads():
    assert all(getattr(covey, name).__name__.endswith(name) for name in covey.__all__)
    assert {name for names in covey._MODULES.values() for name in names} == {*covey.__all__} - {
        "connectors",
        "dynamics",
        "nn",
    }


def test_importing_covey_and_asking_for_help_load_nothing_heavy():
    script = "import sys, covey.cli.main as m; m.main([]); print({'torch', 'warp', 'numpy', 'rich'} & set(sys.modules))"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "train" in output
    assert output.endswith("set()\n")
