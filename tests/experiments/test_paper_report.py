"""What a paper takes from a report: bold scores, curves of evaluations, aggregates, and the file for marl-eval."""

import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import covey
from covey.api import plotting
from covey.experiments import figures, marl_eval
from covey.experiments.cells import Record
from covey.training.run import Run
from tests.experiments.test_report import Page, scored
from tests.support.studies import OURS, add_run, add_study


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return add_study(tmp_path_factory.mktemp("runs"))


@pytest.fixture(scope="module")
def report(study):
    return covey.report(study, videos=0)


def bold(report):
    return re.findall(r"\*\*(\S+)", str(report))


def steps_of(entries):
    return [entry["step_count"] for name, entry in entries.items() if name.startswith("step_")]


def test_the_best_is_bold_in_every_format_and_the_figures_are_saved(report, tmp_path):
    best = ["16.00", "26.00", "36.00"]
    report.save(tmp_path)
    assert bold(report) == best
    assert re.findall(r"boldmath\$(.*?)\$", (tmp_path / "table.tex").read_text(encoding="ascii")) == best
    assert re.findall(r'best">(\S+)', page := (tmp_path / "report.html").read_text(encoding="utf-8")) == best
    assert [OURS in words for words in Page(page).plots()] == [True] * 3
    assert "b" not in Page(page).tags
    for name in ("scores", "curves", "aggregate"):
        assert [(tmp_path / f"{name}.{form}").read_bytes()[1:4] for form in ("pdf", "png")] == [b"PDF", b"PNG"]


def test_the_lowest_is_the_best_if_the_metric_is_minimized(study, covey_line):
    found = covey.report(study, metric="return_mean", minimize=True)
    assert bold(found) == ["11.00", "21.00", "31.00"]
    assert found.tables[2].rows[0][:2] == ["Base", OURS]
    assert "minimize needs metric" in covey_line(f"report {study} --minimize", code=2)


def test_each_method_is_compared_with_the_best_one_only(tmp_path):
    for name, task, score in (("a", "x", 1), ("b", "x", 3), ("c", "x", 2), ("d", "x", 0), ("e", "y", 1), ("f", "y", 2)):
        add_run(tmp_path, name, task, 0, score)
    found = covey.report(tmp_path)
    assert sorted(row[:2] for row in found.tables[-1].rows) == [["b", "a"], ["b", "c"], ["b", "d"], ["f", "e"]]
    assert bold(found) == []  # With one seed, nothing can be told apart.


def test_curves_are_the_evaluations_at_their_own_steps(report):
    short, long, team = figures.learning_curves(report._conditions, [])
    assert [(each.title, each.y_label) for each in (long, team)] == [
        ("Long", "Return per agent"),
        ("Team", "Team return"),
    ]
    assert (short.series[0].x, short.series[0].y) == ([10, 20, 30, 40], [2.75, 5.5, 8.25, 11])
    assert long.series[1].x == [20, 40, 60, 80, 100]


def test_evaluations_are_not_drawn_beside_another_methods_training(tmp_path):
    add_run(tmp_path, "a", "x", 0, 8, evaluations=[20, 40])
    add_run(tmp_path, "b", "x", 0, 8)
    found = covey.report(tmp_path)
    (panel,) = figures.learning_curves(found._conditions, [])
    assert (panel.y_label, [each.y[-1] for each in panel.series]) == ("Return per agent in training", [7, 7])
    assert any("only some methods had evaluations" in note for note in found.notes)


def test_the_aggregates_follow_their_formulas_over_tasks_of_different_lengths(report):
    final, curves, profile = figures.aggregate(report._conditions)
    assert [each.y for each in final.series] == [[pytest.approx(1 / 7)], [pytest.approx(6 / 7)]]
    assert (curves.x_label, curves.series[0].x[0], curves.series[0].x[-1]) == ("Training steps (%)", 25, 100)
    worst, best = np.array([[10 / 4], [20 / 5], [30 / 4]]), np.array([[17], [27], [37]])  # [task, 1]
    for point, share in ((0, 0.25), (-1, 1)):
        values = (share * (np.array([[10], [20], [30]]) + np.arange(3)) - worst) / (best - worst)
        assert curves.series[0].y[point] == pytest.approx(np.sort(values, None)[2:-2].mean())
    for each, scores in zip(profile.series, ([0, 1, 2], [5, 6, 7]), strict=True):
        assert each.y == pytest.approx([np.mean(np.divide(scores, 7) > threshold) for threshold in each.x])


def test_marl_eval_gets_an_environment_for_each_axis(report):
    data = marl_eval.data_of(report._conditions)
    assert [[*tasks] for tasks in data.values()] == [["Short"], ["Long"], ["Team"]]
    short, long, team = (methods for tasks in data.values() for methods in tasks.values())
    assert [*short] == ["Base", OURS.replace(",", ";")]
    assert steps_of(long["Base"]["seed_1"]) == [20, 40, 60, 80, 100]
    assert team["Base"]["seed_2"] == {
        "start": {"return": [2.2]},
        **{f"step_{i}": {"step_count": 10 * i, "return": [8 * i]} for i in (1, 2, 3, 4)},
        "absolute_metrics": {"return": [32]},
    }


def test_marl_eval_gets_the_evaluations_that_all_methods_share_under_names_that_it_can_tell_apart(tmp_path):
    every = {"a": [10, 20, 30, 40, 50], "A": [20, 40, 50], "extra": [20, 41, 50]}
    for seed, (name, steps) in enumerate(every.items()):
        add_run(tmp_path, name, "x", seed, 50, steps=50, evaluations=steps)
    add_run(tmp_path, "a", "x", 9, 1, steps=50, evaluations=every["a"])
    found = covey.report(tmp_path)
    methods = marl_eval.data_of(found._conditions)["covey"]["x"]
    assert {name: {run: steps_of(each) for run, each in runs.items()} for name, runs in methods.items()} == {
        "a": {"run_0": [20, 40]},
        "A (2)": {"run_0": [20, 40]},
        "extra (2)": {"run_0": [20, 41]},
    }
    assert methods["extra (2)"]["run_0"]["step_2"]["return"] == [pytest.approx(41)]
    assert any("its file lacks 1 of the runs" in note for note in found.notes)


@settings(derandomize=True)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.integers(5, 50), st.integers(150, 400))
@example([62], 50, 200)
@example([39], 40, 200)
def test_marl_eval_gets_no_evaluation_twice_and_each_within_a_round_of_its_place(rounds, every, end):
    def evaluations(length):
        ends = np.append(np.arange(0, end, length), end)
        return ends[1:][(np.diff(ends // every) > 0) | (ends[1:] == end)]

    targets = marl_eval.shared_steps(logs := [*map(evaluations, rounds)], every)
    assert len(targets) >= end // (2 * max(every, *rounds))
    for steps in logs:
        distances = np.abs(steps[::-1, None] - targets)
        assert len({*distances.argmin(0)}) == len(targets)
        assert distances.min(0).max() <= max(rounds) + (every / 2 if max(rounds) > every else 0) + 0.01 * targets[0]


def test_a_dict_in_a_grid_is_named_by_its_entries(tmp_path):
    for size in (6, 8):
        scored(tmp_path / str(size), size, grid={"algo_args": {"net": {"size": size, "kinds": ["a", "b"]}}})
    assert [row["method"] for row in covey.report(tmp_path).rows] == ["size=6, kinds=[a, b]", "size=8, kinds=[a, b]"]


def test_a_plot_has_the_studys_names_and_the_team_return_if_every_run_has_it(study, covey_line):
    of_team = [str(path) for path in sorted(study.iterdir()) if Record.of(Run(path)).grid["task"] == "Team"]
    assert (plotting.usual_metric(of_team), plotting.usual_metric([study])) == ("info/team_return", "return_mean")
    assert [*plotting.experiments([study], "steps", "return_mean")][:2] == ["Short, Base", f"Short, {OURS}"]
    covey_line(f"plot {' '.join(of_team)} --out plot.svg")
    assert {"Team return", f"{OURS} (3 seeds)"} <= {*Page(Path("plot.svg").read_text(encoding="utf-8")).text}
