"""Which runs a report ranks against each other, and how it has them act."""

import dataclasses
import functools
import json
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.classic_control import CartPoleEnv

import covey
from covey.experiments.cells import Record
from covey.experiments.scores import Scores
from covey.scenarios import BUILT_IN
from covey.training.run import Run
from tests.support.runs import in_this_process
from tests.support.ways import QUICK, Habit, untrained
from tests.training.test_trained_options import Paid

CODE = "from tests.support.ways import Habit\nclass Own(Habit):\n    scale = {}\n"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("covey.parallel.executors.processes", in_this_process)


def add(env, grid=None, trials=(0, 0), seed=None, **env_args):
    """One more run, whose score is 1 with greedy actions and 2 with sampled ones."""
    number = len([*Path().glob("runs/*")])
    untrained(env, env_args=env_args, seed=number if seed is None else seed, out=f"runs/{number}")
    greedy, sampled = (
        Scores(figures={"return_mean": n}, returns=[n] * 200, contest=False, deterministic=n == 1, trial_return=trial)
        for n, trial in zip((1, 2), trials, strict=True)
    )
    run = Run(f"runs/{number}")
    Record(grid=grid or {}, steps=run.saved_steps(), planned=run.config().steps, scores=greedy, sampled=sampled).write(
        run
    )


def tasks():
    """The number of runs on each."""
    found = {}
    for each in covey.report("runs")._conditions:
        found[each.task] = found.get(each.task, 0) + len(each.runs)
    return found


def test_a_built_in_task_is_its_name_options_length_and_version(monkeypatch):
    wheel = BUILT_IN["wheel"]
    add("wheel", n_agents=2)
    add(wheel, {"env_args": {"n_agents": 2, "compile": False}}, n_agents=2, compile=False, max_steps=100)
    add(wheel(n_agents=2), {"env_args.continuous_actions": False}, continuous_actions=False)
    assert tasks() == {"wheel": 3}
    add("wheel", n_agents=2, max_steps=7)
    add("wheel", n_agents=3)
    monkeypatch.setattr(wheel, "version", 2, raising=False)
    add("wheel", n_agents=3)
    assert tasks() == {
        "wheel, n_agents=2, max_steps=100": 3,
        "wheel, n_agents=2, max_steps=7": 1,
        "wheel, n_agents=3, max_steps=100, version=1": 1,
        "wheel, n_agents=3, max_steps=100, version=2": 1,
    }


def test_another_librarys_task_is_one_however_it_is_spelled(monkeypatch):
    add("gym:CartPole-v1")
    add("gym:gymnasium:CartPole-v1", sutton_barto_reward=False, mask=True)
    add(CartPoleEnv, max_steps=500)
    add(gymnasium.make("CartPole-v1"))
    with monkeypatch.context() as patch:  # As an older run, which has no description of its task.
        patch.setattr("covey.api.provenance.of_env", lambda *_: {})
        add("gym:CartPole-v1")
    add(Habit, change=2.0)
    add(Habit(2))
    add(functools.partial(Habit, 2), noise=0)
    assert [*tasks().values()] == [5, 3]
    add("gym:CartPole-v1", max_steps=9)
    add(gymnasium.wrappers.ClipReward(gymnasium.make("CartPole-v1"), 0, 0.5))
    add(Habit(3))
    assert sorted(tasks().values()) == [1, 1, 1, 3, 5]


def test_own_code_and_files_are_known_by_their_content():
    for name, scale in (("a.py", 1), ("b.py", "1  # moved"), ("a.py", 2)):
        Path(name).write_text(CODE.format(scale))
        add(f"{name}:Own")
    for name, pay in (("a.txt", "1"), (Path("b.txt").absolute(), "1"), ("a.txt", "2")):
        Path(name).write_text(pay)
        add(Paid, file=name)
    assert [*tasks().values()] == [2, 1, 2, 1]
    add("b.py:Own", change=2)
    assert next(iter(tasks())).startswith("Own, code=")
    assert [*tasks()][-1] == "Own, change=2"


def test_a_file_that_the_code_reads_is_part_of_the_task_and_one_that_it_writes_is_not():
    class Reads(Habit):
        def __init__(self):
            super().__init__(float(Path("pay.txt").read_text()))

        def close(self):
            with Path("log.txt").open("a") as file:
                print("closed", file=file)

    for pay in "112":
        Path("pay.txt").write_text(pay)
        add(Reads)
    assert [*tasks().values()] == [2, 1]


def test_a_run_that_is_scored_on_edited_code_says_so():
    Path("a.py").write_text(CODE.format(1))
    untrained("a.py:Own", out="run")
    assert not any("changed" in note for note in covey.report("run", code={"Own": "a.py:Own"}, episodes=1).notes)
    Path("a.py").write_text(CODE.format(2))
    assert (
        "the code of Own in the env has changed" in covey.report("run", code={"Own": "a.py:Own"}, episodes=1).notes[0]
    )


def test_the_way_is_chosen_once_for_all_seeds_by_their_trials_and_not_their_scores():
    for trials in ((9, 0), (0, 1), (0, 1)):
        add(Habit, trials=trials)
    for trials in ((1, 0), (1, 0), (0, 9)):
        add(Habit, trials=trials, change=2)
    report = covey.report("runs")
    assert [(row["deterministic"], row["iqm"]) for row in report.rows] == [(True, 1), (False, 2)]
    assert "greedy actions, but sampled ones for ppo on " in str(report)
    for way, score in ((True, 1), (False, 2)):
        assert [row["iqm"] for row in covey.report("runs", deterministic=way).rows] == [score] * 2


def test_a_sweep_stores_both_scores_and_an_older_cell_stays_greedy():
    covey.sweep(QUICK | {"env": Habit, "grid": {"seed": [0, 1]}}, out="runs", verbose=False)
    (row,) = covey.report("runs").rows
    assert (row["deterministic"], row["iqm"]) == (False, pytest.approx(2, abs=0.25))
    cell = json.loads((path := Path("runs/seed=1/cell.json")).read_text())
    del cell["sampled"], cell["scores"]["deterministic"], cell["scores"]["trial_return"]
    path.write_text(json.dumps(cell))
    report = covey.report("runs")
    assert [(row["deterministic"], row["iqm"], row["seeds"]) for row in report.rows] == [(True, 0, 2)]
    assert "An older sweep scored only greedy actions" in report.notes[0]
    assert covey.report("runs", deterministic=False, code={"Habit": Habit}).rows == [row]


@pytest.mark.parametrize("seed", [0, 1, 2**31 + 5])
def test_no_purpose_replays_the_seeds_of_another(seed):
    @dataclasses.dataclass
    class Logged(Habit):
        change, noise = 1, 0

        def reset(self, *, seed=None, options=None):
            seen.append(seed)
            return super().reset(seed=seed)

    def seeds_of(function, *arguments, **keywords):
        seen.clear()
        function(*arguments, **keywords)
        return {*seen} - {None, 0}  # An env is reset with 0 as it is made.

    seen, run = [], {"seed": seed, "algo_args": {"lr": 1e-9}}
    training = seeds_of(untrained, Logged, **run, out="run")
    others = [
        seeds_of(untrained, Logged, **run, eval_every=8, eval_episodes=4) - training,
        seeds_of(covey.evaluate, "run", Logged, episodes=4),
        seeds_of(covey.report, "run", code={"Logged": Logged}, episodes=4),
    ]
    assert [len(each) for each in others] == [8] * 3  # Four to choose the way, and four to score it.
    assert len(training.union(*others)) == len(training) + 24
    assert max(set().union(*others)) < 2**31
