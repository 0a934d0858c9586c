"""A study's named methods and tasks."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.experiments import cells, config
from covey.experiments.grid import cells_of
from tests.support.runs import in_this_process
from tests.support.ways import Habit

OURS = "Ours (λ=0.1), a_b & 5% <b>"
BASE = {"env": Habit, "steps": 8, "num_envs": 2, "out": "runs"}
MINE = "import covey, dataclasses\n@dataclasses.dataclass(frozen=True, kw_only=True)\nclass Mine(covey.PPO):\n"
MINE += "    beta: float = 0.0\n"


@pytest.fixture(autouse=True)
def trained(tmp_path, monkeypatch):
    """It has an item for each run that has been scored, which it is after training."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("covey.parallel.executors.processes", in_this_process)
    found, score = [], cells.scores.score
    monkeypatch.setattr("covey.experiments.scores.score", lambda *given: found.append(1) or score(*given))
    return found


def sweep(**study):
    return covey.sweep(BASE | study, verbose=False)


def rows(*keys):
    return [tuple(row[key] for key in keys) for row in covey.report("runs").rows]


def lr_by_name():
    return {each.method: each.config.algo_spec.settings["lr"] for each in covey.report("runs")._conditions}


def test_names_label_the_folders_and_the_rows_and_a_method_may_have_options_of_its_own(covey_line):
    Path("mine.py").write_text(MINE)
    Path("study.yaml").write_text(
        "env: tests.support.ways:Habit\nsteps: 8\nnum_envs: 2\ngrid: {seed: [0]}\n"
        "tasks: {1.10: , Long: {steps: 16, env_args.change: 2}}\n"
        f"methods:\n  A2C: {{algo: a2c}}\n  {OURS}: {{algo: mine.py:Mine, algo_args.beta: 1e-1}}\n",
        encoding="utf-8",
    )
    result = covey.sweep("study.yaml", out="runs", verbose=False)
    assert [run.name[:-9] for run in result.runs] == [
        f"{task},{method},seed=0" for task in ("1.10", "Long") for method in ("A2C", "Ours_λ=0.1_a_b_5_b")
    ]
    expected = [(method, task) for task in ("1.10", "Long") for method in ("A2C", OURS)]
    found = json.loads(covey_line("report runs --json --videos 0"))["rows"]
    saved = csv.DictReader(Path("runs/report/table.csv").read_text(encoding="utf-8").splitlines())
    for each in (found, saved):
        assert [(row["method"], row["task"]) for row in each] == expected
    last = covey.report("runs")._conditions[-1].config
    assert (last.steps, last.env_args["change"], last.algo_spec.settings["beta"]) == (16, 2, 0.1)


def test_a_name_gains_only_what_tells_it_from_its_namesakes():
    tasks = {"Short": {}, "Long": {"steps": 16}}  # They are one env with the same options.
    sweep(methods={"A": {"algo": "a2c"}}, tasks=tasks, grid={"algo_args": [{"lr": 0.1}, {"lr": 0.2}], "num_envs": [2]})
    assert rows("method", "task") == [(f"A, lr={lr}", task) for task in tasks for lr in (0.1, 0.2)]


def test_a_method_that_changes_the_task_is_not_ranked_on_the_others():
    sweep(methods={"A": {}, "B": {"env_args.change": 2}}, tasks={"T": {}})
    assert rows("method", "task") == [("A", "T"), ("B", "T, change=2")]


def test_renamed_and_swapped_methods_keep_their_runs(trained):
    slow, fast = {"algo_args.lr": 0.1}, {"algo_args.lr": 0.2}
    sweep(grid={"algo_args.lr": [0.1, 0.2]})
    for first, second in (("a", "b"), ("b", "a"), ("a", OURS)):
        assert not sweep(methods={first: slow, second: fast}).failed
        assert lr_by_name() == {first: 0.1, second: 0.2}
        assert (len(trained), len([*Path("runs").glob("*/cell.json")])) == (2, 2)
    sweep(methods={"c": slow, OURS: fast}, tasks={"t": {"steps": 16}})
    assert rows("method", "task") == [("c", "t"), (OURS, "t")]
    assert [json.loads(line)["steps"] for line in Path("runs/t,c/metrics.jsonl").read_text().splitlines()] == [8, 16]


def test_other_settings_or_code_are_no_renaming():
    Path("mine.py").write_text(MINE)
    sweep(methods={"a": {"algo": "mine.py:Mine", "algo_args.lr": 0.1}})
    with pytest.warns(UserWarning, match="runs of the method 'a', whose settings or code are not those of 'b'"):
        sweep(methods={"b": {"algo": "mine.py:Mine", "algo_args.lr": 0.2}})
    with pytest.warns(UserWarning, match="1 of 1 runs failed"):  # The folder that it would move to is taken.
        assert "different run" in sweep(methods={"a": {"algo": "mine.py:Mine", "algo_args.lr": 0.2}}).failed["a"]
    Path("mine.py").write_text(MINE + "    def diagnostics(self, nets, batch):\n        return {}\n")
    with pytest.warns(UserWarning, match="not those of 'c'"):
        sweep(methods={"c": {"algo": "mine.py:Mine", "algo_args.lr": 0.2}})
    assert lr_by_name() == {"a": 0.1, "b": 0.2, "c": 0.2}


@pytest.mark.parametrize(
    ("study", "message"),
    [
        ("methods: {A: {algo: ppo}}\ngrid: {algo: [a2c]}", "algo is set both by the method 'A' and by the grid"),
        ("methods: {A: {algo_args.lr: 1}}\ngrid: {algo_args: [{lr: 2}]}", "algo_args.lr is set both by the method"),
        ("methods: {A: {steps: 1}}\ntasks: {T: {steps: 2}}", "by the method 'A' and by the task 'T'"),
        ("methods: {A: {env: wheel}}", "the method 'A' cannot set env: move that to tasks"),
        ("tasks: {T: {algo: ppo}}", "the task 'T' cannot set algo"),
        ("methods: {A: {grid: {seed: [0]}}}", "cannot set grid"),
        ("methods: {A: {lr: 1}}", "in the method 'A': lr is a setting of the algorithm"),
        ("methods: {A: ppo}", "the method 'A' must be a dict"),
        ("methods: [ppo]", "methods must give names with their keywords"),
        ("methods: {' ': {}}", "not blank"),
        ("methods: {1: {}, '1': {}}", "two methods are called '1'"),
        ("method: {A: {}}", "Did you mean 'methods'"),
        ("methods: {A: {algo: ppo}, Q: {algo: dqn}}\nalgo_args.clip: 1", "'Q' would have no runs, since it has no"),
        ("tasks: {S: {}, W: {env: wheel}}\nenv_args.n_agents: 2", "the task 'S' would have no runs"),
    ],
)
def test_a_clash_stops_a_study_before_anything_is_trained(study, message, covey_line):
    Path("study.yaml").write_text(f"env: simple\n{study}")
    assert message in covey_line("sweep study.yaml --out runs", code=2)
    assert not Path("runs").exists()


def test_a_study_is_not_one_run_and_each_task_needs_an_env(covey_line):
    Path("study.yaml").write_text("tasks: {S: {env: simple}, T: {}}")
    assert "a config with tasks is for covey sweep" in covey_line("train --config study.yaml", code=2)
    assert "the task 'T' has none" in covey_line("sweep study.yaml --out runs", code=2)


@settings(derandomize=True, max_examples=50)
@given(st.sets(st.text(min_size=1).filter(str.strip) | st.sampled_from(["..", "a", "A", "語" * 300]), min_size=1))
def test_every_name_gets_a_folder_of_its_own(names):
    found = cells_of(config.load({"env": "simple", "methods": dict.fromkeys(names)}))
    assert {cell.values["method"] for cell in found} == names
    assert len({cell.name.casefold() for cell in found}) == len(names)
    assert all(Path(c.name).name == c.name and c.name[0] not in ".-" and len(c.name.encode()) < 120 for c in found)
