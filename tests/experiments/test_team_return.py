"""A report goes by the team's return, for each task that has one."""

import json
from pathlib import Path

import pytest

import covey
from covey.training.run import Run
from tests.adapters import pymarl_envs
from tests.experiments.test_report import QUICK, Page, scored

TEAM = "info/team_return"


class Pair(pymarl_envs.Matrix):
    """The agents earn 1 and 4, whatever they do: 2.5 each, and 5 together."""

    def step(self, actions):
        return [1, 4], True, {}


@pytest.fixture
def runs(tmp_path):
    covey.train(Pair, out=tmp_path / "runs/pair", **QUICK)
    scored(tmp_path / "runs/simple", 7)
    return tmp_path / "runs"


def report(runs, **keywords):
    return covey.report(runs, code={"Pair": Pair}, videos=0, **keywords)


def test_each_task_has_its_own_metric_and_says_which(runs, tmp_path):
    found = report(runs, out=tmp_path / "out")
    assert [(row["metric"], row["iqm"]) for row in found.rows] == [(TEAM, 5), ("return_mean", 7)]
    assert [(task.rpartition(":")[2], float(score)) for task, score in found.tables[0].rows] == [
        ("Pair", 5),
        ("simple", 7),
    ]
    assert found.tables[0].title.startswith("Team return (return per agent on simple): ")
    plots = Page((tmp_path / "out/report.html").read_text(encoding="utf-8")).plots()
    assert [[word for word in each if word.startswith(("Team", "Return"))] for each in plots] == [
        [f"Team return{source}", f"Return per agent{source}"] for source in ("", " in training")
    ]
    curves = json.loads((tmp_path / "out/curves.json").read_text())
    assert {c["metric"]: c["iqm"][-1] for c in curves if "Pair" in c["env"]} == {TEAM: 5, "return_mean": 2.5}
    assert [*json.loads((tmp_path / "out/marl-eval.json").read_text())] == [f"covey, {TEAM}", "covey, return_mean"]
    assert not any("no curve" in note for note in report(runs, reference=tmp_path / "out/curves.json").notes)


def test_a_metric_that_is_given_holds_for_every_task(runs):
    assert [(row.get("metric"), row["iqm"]) for row in report(runs, metric="return_mean").rows] == [
        (None, 2.5),
        (None, 7),
    ]


def test_a_task_keeps_the_return_if_a_run_never_logged_the_teams(runs):
    covey.train(Pair, out=runs / "older", seed=1, **QUICK)
    rows = [{key: value for key, value in row.items() if key != TEAM} for row in Run(runs / "older").rows()]
    (runs / "older/metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    found = report(runs)
    assert [(row.get("metric"), row["seeds"], row["iqm"]) for row in found.rows] == [(None, 2, 2.5), (None, 1, 7)]
    assert found.tables[0].title.startswith("Return per agent: ")


def test_the_commands_show_it(covey_line):
    name = f"{__file__}:Pair"
    trained = covey_line(f"train {name} --steps 40 --num-envs 4 --episodes 4 --out run")
    assert "return 2.50  team return 5.00" in trained
    for shown in (trained, covey_line(f"eval run --env {name} --episodes 4")):
        assert ["team", "return", "5.00"] in [line.split()[:3] for line in shown.splitlines()]
    assert "Team return: the interquartile mean" in covey_line(f"report run --episodes 4 --videos 0 --code Pair={name}")
    covey_line("plot run --out plot.svg")
    assert ">Team return<" in Path("plot.svg").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_sweep_shows_it(covey_line, tmp_path):
    study = {"env": f"{__file__}:Pair", "steps": 40, "num_envs": 4, "grid": {"seed": [0]}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    shown = covey_line("sweep study.yaml --out runs")
    assert "return 2.5, team return 5" in shown
    assert "Team return: the interquartile mean" in shown
