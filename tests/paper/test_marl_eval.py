"""A report beside real marl-eval and rliable. `make test-paper` installs them."""

import copy
import json

import numpy as np
import pytest

import covey
from covey.experiments import figures, ranking
from tests.support.studies import add_run, add_study

plotting = pytest.importorskip("marl_eval.plotting_tools.plotting")
processing = pytest.importorskip("marl_eval.utils.data_processing_utils")
diagnosis = pytest.importorskip("marl_eval.utils.diagnose_data_errors")
library = pytest.importorskip("rliable.library")
metrics = pytest.importorskip("rliable.metrics")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return add_study(tmp_path_factory.mktemp("runs"))


def loaded(runs, out):
    covey.report(runs, out=out, videos=0)
    raw = json.loads((out / "marl-eval.json").read_text())
    assert all(all(each.values()) for each in diagnosis.DiagnoseData(raw).check_data().values())
    return raw, processing.data_process_pipeline(raw, ["return"])


def drawn(data, env, task):
    """The points of each method, but for those at 0 steps."""
    processing.create_matrices_for_rliable(data := copy.deepcopy(data), env, ["return"])  # It chooses the axis.
    lines = plotting.plot_single_task(data, env, task, "return", []).get_lines()
    return [line.get_xydata()[1:].tolist() for line in lines]


def test_it_draws_each_evaluation_at_its_own_step(study, tmp_path):
    raw, data = loaded(study, tmp_path)
    expected = [("Short", 11, 40, 10), ("Long", 21, 100, 20), ("Team", 31, 40, 10)]
    for env, (task, score, end, every) in zip(raw, expected, strict=True):
        steps = np.arange(every, end + 1, every)
        points = [np.stack([steps, (score + lead) * steps / end], 1) for lead in (0, 5)]
        np.testing.assert_allclose(drawn(data, env, task), points)
    _, tensors = processing.create_matrices_for_rliable(data, [*raw][1], ["return"])
    axes, *_ = plotting.sample_efficiency_curves(tensors, "return", ["return"])
    assert axes.get_lines()[0].get_xdata().tolist() == [0, 20, 40, 60, 80, 100]


def test_it_loads_a_ragged_study(tmp_path):
    (runs := tmp_path / "runs").mkdir()
    for seed, (name, steps) in enumerate({"a, b": [10, 20, 30, 40], "A, B": [20, 40], "Extra": [20, 40]}.items()):
        add_run(runs, name, "x", seed, 4 * (seed + 1), evaluations=steps)
    add_run(runs, "Extra", "x", 7, 0, evaluations=[20, 40])
    add_run(runs, "Extra", "not evaluated", 0, 10)
    raw, data = loaded(runs, tmp_path / "out")
    evaluated, logged = raw
    assert drawn(data, evaluated, "x") == [[[20, 2 * n], [40, 4 * n]] for n in (1, 2, 3)]
    np.testing.assert_allclose(drawn(data, logged, "not evaluated"), [[[4 * n, n - 1] for n in range(1, 11)]])


def test_the_aggregates_are_rliables(study):
    conditions = covey.report(study)._conditions
    scores = {method: np.stack(tasks, 1) for method, tasks in ranking.on_every_task(conditions).items()}  # [run, task]
    final, _, profile = figures.aggregate(conditions)
    theirs, _ = library.create_performance_profile(scores, np.array(profile.series[0].x), reps=2)
    for method, interval, line in zip(scores, final.series, profile.series, strict=True):
        assert interval.y == [pytest.approx(metrics.aggregate_iqm(scores[method]))]
        np.testing.assert_allclose(line.y, theirs[method])
