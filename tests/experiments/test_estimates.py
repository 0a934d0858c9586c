"""The figures of rliable are from its release 1.2.0."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from covey.experiments.estimates import (
    among_the_best,
    interquartile_mean,
    performance_profile,
    probability_of_improvement,
)

OURS = np.array([[0.2, 3.1, 9.0], [0.9, 2.2, 7.5], [0.4, 4.0, 8.1], [0.7, 2.9, 9.9], [0.1, 3.3, 6.0], [1.4, 2.0, 8.8]])
THEIRS = np.array([[0.4, 2.0, 7.0], [0.3, 2.5, 9.0], [0.8, 1.1, 5.2], [0.0, 3.0, 6.6], [0.5, 2.4, 8.0]])
SCORES = {
    "normal": stats.norm(),
    "exponential": stats.expon(),
    "lognormal": stats.lognorm(1),
    "uniform": stats.uniform(),
    "near a ceiling": stats.beta(8, 1),
}
SAMPLES = st.lists(st.integers(-5, 5).map(float), min_size=1, max_size=9).map(np.array)


def test_the_values_are_rliables():
    assert interquartile_mean([*OURS.T]).value == pytest.approx(3.33, abs=1e-9)
    assert probability_of_improvement([*OURS.T], [*THEIRS.T]).value == pytest.approx(0.6944444444444445, abs=1e-9)


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize("offsets", [(0,), (0, 0, 0), (0, 1, 2)], ids=["one task", "like tasks", "unlike tasks"])
@pytest.mark.parametrize("kind", SCORES)
def test_the_interval_of_the_interquartile_mean_covers_the_truth(kind, offsets, seeds):
    scores, generator = SCORES[kind], np.random.default_rng(0)
    quantiles = scores.ppf((np.arange(10_000) + 0.5) / 10_000)
    truth = stats.trim_mean(np.concatenate([quantiles + each * scores.std() for each in offsets]), 0.25)
    sample = [scores.rvs((seeds, 10_000), generator) + each * scores.std() for each in offsets]  # 10,000 studies
    _, low, high = map(np.array, interquartile_mean(sample))
    assert 0.94 <= np.mean((low <= truth) & (truth <= high)) <= (0.985 if len(offsets) == 1 else 0.998)


@pytest.mark.parametrize("seeds", [2, 3, 5, 10])
@pytest.mark.parametrize(("tasks", "spread"), [(1, 1), (1, 4), (3, 1)])
def test_the_interval_of_the_probability_of_improvement_covers_the_truth(tasks, spread, seeds):
    """It depends on ranks alone, so this holds for any scores that a rising function makes normal."""
    generator = np.random.default_rng(0)
    for truth in (0.5, 0.75, 0.95):
        ours = generator.normal(stats.norm.ppf(truth) * np.hypot(1, spread), spread, (10_000, tasks, seeds))
        theirs = generator.normal(size=ours.shape)
        wins = (ours[..., None] > theirs[..., None, :]).sum((1, 2, 3))
        _, studies, counts = np.unique(wins, return_index=True, return_counts=True)  # One stands for all with its wins.
        found = map(probability_of_improvement, ours[studies], theirs[studies])
        assert np.average([low <= truth <= high for _, low, high in found], weights=counts) >= 0.945


def test_three_wins_of_three_are_no_certainty_but_ten_of_ten_are_evidence():
    for seeds in (3, 10):
        wilson = stats.binomtest(seeds, seeds).proportion_ci(1 - 0.05 * seeds / (seeds + 1), "wilson")
        found = probability_of_improvement([np.arange(seeds) + 100], [np.arange(seeds)])
        assert found == pytest.approx((1, *wilson))
        assert (found.low > 0.5) == (seeds == 10)


def test_three_seeds_have_students_interval_and_one_has_none():
    scores = np.array([0.7, 0.9, 1.0])
    student = stats.ttest_1samp(scores, 0).confidence_interval(1 - 0.05 * 2 / 3)
    assert interquartile_mean([scores])[1:] == pytest.approx(student)
    assert interquartile_mean([scores], "success_rate")[1:] == pytest.approx((student.low, 1))
    assert interquartile_mean([scores[:1]]) == (0.7, 0.7, 0.7)
    assert interquartile_mean([np.ones(5), np.ones(2)]) == (1, 1, 1)


def test_outliers_do_not_move_the_interquartile_mean_and_each_point_of_a_curve_has_its_own():
    assert interquartile_mean([np.array([-1e9, 1, 2, 1e6])]).value == 1.5
    assert interquartile_mean([OURS]).value == pytest.approx([0.55, 2.875, 8.35])


@given(SAMPLES, SAMPLES)
def test_the_probability_of_improvement_is_mann_and_whitneys(x, y):
    value, low, high = probability_of_improvement([x], [y])
    assert value == pytest.approx(stats.mannwhitneyu(x, y, method="asymptotic").statistic / (len(x) * len(y)))
    assert -1e-9 <= low <= value + 1e-9 <= high + 2e-9 <= 1 + 3e-9
    assert probability_of_improvement([x[::-1]], [y[::-1]]) == (value, low, high)


def test_a_profile_counts_each_task_alike_and_has_the_interval_of_a_share():
    found = performance_profile([np.array([0.0, 1.0]), np.array([0.5, 1, 1, 1])], np.array([-1, 0, 0.5, 1]))
    assert found.value == [1, 0.75, 0.625, 0]
    _, (low,), (high,) = performance_profile([np.ones(3)], np.zeros(1))
    assert (low, high) == pytest.approx(stats.binomtest(3, 3).proportion_ci(1 - 0.05 * 3 / 4, "wilson"))


@settings(derandomize=True)
@given(st.lists(SAMPLES.filter(lambda each: each.std() > 0), min_size=2, max_size=4))
def test_a_method_is_told_from_the_best_by_welchs_test(methods):
    best = max(methods, key=lambda each: stats.trim_mean(each, 0.25))
    tests = [stats.ttest_ind(best, each, equal_var=False, alternative="greater") for each in methods]
    assert among_the_best(methods) == [each.pvalue >= 0.05 / len(methods) for each in tests]


@pytest.mark.parametrize(("methods", "seeds"), [(2, 3), (4, 5), (10, 5)])
def test_a_method_that_is_as_good_as_any_is_seldom_told_from_the_best_and_a_poor_one_is(methods, seeds):
    studies = np.random.default_rng(0).normal(size=(200, methods, seeds))
    assert np.mean([among_the_best([*each]) for each in studies]) >= 0.95
    assert np.mean([among_the_best([first - 8, *rest])[0] for first, *rest in studies]) <= 0.05


def test_scores_that_never_vary_are_told_apart_only_if_they_differ_and_one_run_from_nothing():
    assert among_the_best([np.full(3, 0.1), np.full(7, 0.1), np.zeros(2), np.zeros(1)]) == [True, True, False, True]
