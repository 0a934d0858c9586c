import json
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import covey
from covey.experiments import config
from covey.experiments.grid import cells_of
from covey.experiments.sweeping import _share
from covey.training.run import Run, find_runs
from tests.support.runs import assert_same_run, in_this_process

ENVS = """
import os
import gymnasium
import numpy as np

class Pays(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, pay=1):
        self.pay = pay
        with open("pids", "a") as file:
            print(os.getpid(), file=file)

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}

    def step(self, action):
        if self.pay == "raises" and not os.path.exists("mended"):
            raise RuntimeError("the wheel came off")
        if self.pay == "dies":
            os._exit(3)
        return np.float32([0]), 7.0 if self.pay == "raises" else 1.0 * self.pay, True, False, {}
"""


@pytest.mark.slow
def test_a_sweep_goes_on_past_failures_skips_refusals_and_does_nothing_twice(covey_line):
    Path("envs.py").write_text(ENVS)
    study = (
        "env: envs.py:Pays\nsteps: 40\nnum_envs: 2\nalgo: happo\n"
        "grid: {env_args.pay: [2, raises, dies, 5], algo_args: {share_weights: [false, true]}}"
    )
    Path("study.yaml").write_text(study)
    shown = covey_line("sweep study.yaml --out runs --jobs 1", code=1)
    assert "Failed: share_weights=false,pay=raises: RuntimeError: the wheel came off" in shown
    assert "Failed: share_weights=false,pay=dies: its process ended with the code 3" in shown
    assert shown.count("Skipped: share_weights=true") == 4
    assert "[8/8]" in shown
    assert len(set(Path("pids").read_text().split())) == 2  # One more after the death.
    assert len([*Path("runs").iterdir()]) == 4
    assert "envs.py" in json.loads(Path("runs/share_weights=false,pay=raises/cell.json").read_text())["traceback"]

    found = json.loads(covey_line("report runs --json --videos 0"))  # It needs none of the user's code.
    assert found["rows"] == [
        {"algo_args.share_weights": False, "env_args.pay": pay, "deterministic": True, "seeds": 1}
        | {"iqm": pay, "low": pay, "high": pay, "method": "share_weights=false", "task": f"Pays, pay={pay}"}
        for pay in (2, 5)
    ]
    assert sum("is left out: it failed" in note for note in found["notes"]) == 2

    Path("mended").touch()
    Path("study.yaml").write_text(study.replace(" dies,", "").replace("false, true", "false"))
    before = {
        path: path.stat().st_mtime_ns for path in Path("runs").glob("*pay=[25]/**/*.*") if "cell" not in path.name
    }
    shown = covey_line("sweep study.yaml --out runs --jobs 1")
    assert (shown.count("done before"), shown.count("pay=raises: done, return 7")) == (2, 1)
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_edited_code_and_changed_settings_are_never_passed_off_as_done(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("covey.parallel.executors.processes", in_this_process)
    Path("envs.py").write_text(ENVS)
    study = {"env": "envs.py:Pays", "steps": 20, "num_envs": 2, "out": "runs", "grid": {"seed": [0, 1]}}
    study |= {"algo_args": {"clip": 0.1}, "connectors": [covey.connectors.RewardApproach([0])]}
    assert covey.sweep(study).runs == [Path("runs/seed=0"), Path("runs/seed=1")]
    for change in ({"algo_args.lr": 0.5}, {"algo_args": {}}, {"connectors": [covey.connectors.RewardApproach([0], 2)]}):
        with pytest.warns(UserWarning, match="1 of 1 runs failed"):
            assert "holds a different run" in covey.sweep(study | change, shard="0/2", verbose=False).failed["seed=0"]

    Path("envs.py").write_text(ENVS.replace("1.0 * self.pay", "3.0 * self.pay"))
    with pytest.warns(UserWarning, match=r"changed since .*seed=0 was saved: the code of Pays.step"):
        covey.sweep(study | {"grid": {"seed": [0, 2]}})
    assert [(row["seeds"], row["iqm"]) for row in covey.report("runs").rows] == [(2, 1), (1, 3)]
    with pytest.warns(UserWarning, match="changed since"):
        covey.sweep(study | {"steps": 40}, shard=(1, 2))
    assert [(row.get("steps", 20), row["iqm"]) for row in covey.report("runs").rows] == [(20, 1), (40, 3), (20, 3)]


@pytest.mark.slow
def test_a_sweep_that_is_killed_at_random_moments_ends_like_one_left_alone(tmp_path):
    study = tmp_path / "study.yaml"
    study.write_text(
        "env: navigation\nsteps: 4k\nnum_envs: 10\ncheckpoint_seconds: 0\nenv_args: {max_steps: 20, n_agents: 2}\n"
        "algo_args: {rollout_steps: 8}\ngrid: {algo: [ppo, a2c], seed: [0, 1]}"
    )
    whole = covey.sweep(study, out=tmp_path / "whole", jobs=1, verbose=False)
    out, chance, unfinished = tmp_path / "killed", random.Random(0), 0

    def progress():
        return sum(Run(out / run.name).saved_steps() or 0 for run in whole.runs)

    for with_workers in (True, False):
        command = [sys.executable, "-m", "covey", "sweep", study, "--out", out, "--jobs", "2"]
        goal, parent = progress() + chance.randrange(500, 5000), psutil.Popen(command, stdout=subprocess.DEVNULL)
        while parent.poll() is None and progress() < goal:
            time.sleep(chance.random() / 50)
        workers = parent.children()
        for process in [parent, *(workers if with_workers else ())]:
            process.kill()
        parent.wait()
        _, alive = psutil.wait_procs(workers, 10)
        assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
        unfinished += progress() < 16_000
    assert unfinished == 2
    covey.sweep(study, out=out, verbose=False)
    for run in whole.runs:
        assert_same_run(run, out / run.name)
    assert covey.report(out).rows == covey.report(tmp_path / "whole").rows


def test_classes_and_objects_from_a_script_or_notebook_can_be_swept(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Mine(covey.PPO):
        beta: float = 0.0

        def diagnostics(self, nets, batch):
            return {"beta": batch.log_prob * 0 + self.beta}

    study = {"env": "simple", "steps": 40, "num_envs": 4, "env_args": {"max_steps": 5}}
    result = covey.sweep(study | {"grid": {"algo": [Mine, "ppo"], "algo_args.beta": [2]}}, out=tmp_path, verbose=False)
    assert result.skipped == {"ppo,beta=2": "it has no option algo_args.beta"}
    (row,) = covey.report(tmp_path, metric="agents/beta").rows
    assert (row["algo"], row["iqm"]) == ("Mine", 2)
    objects = cells_of({"env": "simple", "grid": {"algo": [covey.PPO(), Mine(beta=3, lr=0.1)]}})
    assert [cell.values["algo"] for cell in objects] == ["PPO", "Mine(lr=0.1, beta=3.0)"]


@pytest.mark.parametrize(
    ("study", "flags", "message"),
    [
        ("grid: {seed: [0]}", "", "a study needs env"),
        ("env: simple\ngrid: {seed: 3}", "", "seed must be a list"),
        ("env: simple\ngrid: {seed: []}", "", "seed must be a list"),
        ("env: simple\ngrid: {sed: [0]}", "", "Did you mean 'seed'"),
        ("env: simple\ngrid: {algo_args.lr: [1e-3, 0.001]}", "", "two values called 0.001"),
        ("env: simple\ngrid: {algo: [ppo, dqn], algo_args.gama: [0.9]}", "", "Did you mean 'gamma'"),
        ("grid: {env: [simple, wheel]}\nenv_args: {n_agnts: 2}", "", "unknown simple option 'n_agnts'"),
        ("grid: {env: [simple, whel]}", "", "Did you mean 'wheel'"),
        ("env: simple\ngrid: {algo: [ppo, mapo]}", "", "Did you mean 'mappo'"),
        ("env: simple\npreset: bets", "", "preset must be 'default' or 'best' or 'none'"),
        ("env: simple", "--shard 3/2", "shard must be I/N"),
        ("env: simple", "--shard 0/0", "shard must be I/N"),
        ("env: simple", "--jobs 0", "jobs must be at least 1"),
    ],
)
def test_a_mistake_in_a_study_stops_it_before_anything_is_trained(study, flags, message, covey_line):
    Path("study.yaml").write_text(study)
    assert message in covey_line(f"sweep study.yaml --out runs {flags}", code=2)
    assert not Path("runs").exists()


@pytest.mark.parametrize("first", [0, 1])
def test_shards_cover_a_grid_once_whichever_way_they_count(first):
    assert sorted(cell for i in range(first, first + 3) for cell in range(8)[_share(f"{i}/3")]) == [*range(8)]


@given(
    st.lists(
        st.text(max_size=4) | st.sampled_from(["..", "../x", "A", "a", "a" * 300, "report"]), min_size=1, unique=True
    )
)
@example(["", "run"])
def test_every_value_gets_a_folder_of_its_own_inside_the_sweeps(values):
    names = [cell.name for cell in cells_of(config.load({"grid": {"env": values}}))]
    assert len({name.lower() for name in [*names, "report"]}) == len(values) + 1
    assert all(Path(name).name == name and name[0] not in ".-" and len(name) < 120 and name.isascii() for name in names)


@pytest.mark.posix
def test_runs_are_found_at_any_depth_but_not_within_runs(tmp_path):
    for folder in ("a/b/run", "a/b/run/snapshots/step", "top", ".hidden/run"):
        (tmp_path / folder / "checkpoints").mkdir(parents=True)
        (tmp_path / folder / "config.json").touch()
    (tmp_path / "a" / "config.json").touch()  # Another tool's.
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert [run.path.resolve() for run in find_runs([tmp_path, tmp_path / "top"])] == [
        tmp_path / "a/b/run",
        tmp_path / "top",
    ]
    (tmp_path / "empty").mkdir()
    with pytest.raises(ValueError, match="is not a run: it has no config"):
        find_runs([tmp_path / "empty"])
