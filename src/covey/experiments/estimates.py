"""The statistics of Agarwal et al. (2021), "Deep reinforcement learning at the edge of the statistical precipice".

The intervals are not their bootstrap's, which with three seeds is their range, and misses one time in four.
A sample is a list with an array ``[run, ...]`` for each task. Tasks may have different numbers of runs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

_SHARES = ("success_rate", "eval/success_rate")  # metrics from 0 to 1


class Estimate(NamedTuple):
    """With its 95% interval. Each is a number, or an array like one run's score."""

    value: Any
    low: Any
    high: Any


def interquartile_mean(sample: Sequence[np.ndarray], metric: str = "") -> Estimate:
    """The mean of the middle half of all the scores. If a task has one run, `low` and `high` are the value itself.

    The interval spans two t intervals: the trimmed mean's (Tukey and McLaughlin 1963), and the plain mean's, since
    the first does not see the one seed in five that failed. It stays within what the `metric` can be.
    """
    pooled = np.sort(np.concatenate(sample), 0).astype(float)
    middle = pooled[len(pooled) // 4 : len(pooled) - len(pooled) // 4]
    low = high = value = middle.mean(0)
    if min(map(len, sample)) > 1:
        trimmed = _margin([np.clip(scores, middle[0], middle[-1]) for scores in sample]) / len(middle)
        mean, plain = pooled.mean(0), _margin(sample) / len(pooled)
        low, high = np.minimum(value - trimmed, mean - plain), np.maximum(value + trimmed, mean + plain)
    if metric in _SHARES:
        low, high = np.maximum(low, 0), np.minimum(high, 1)
    return Estimate(value.tolist(), low.tolist(), high.tolist())


def probability_of_improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """That a run of ours scores higher than one of theirs, on a task drawn at random. A tie counts as a half.

    Whatever the scores' distributions, it varies no more than the share of wins in as many duels as the side with
    fewer runs has (Birnbaum and Klose 1957).
    """
    tasks = list(zip(ours, theirs, strict=True))
    value = np.mean([((np.sign(x[:, None] - y) + 1) / 2).mean() for x, y in tasks])
    return _share(np.asarray(value), [min(len(x), len(y)) for x, y in tasks])


def performance_profile(sample: Sequence[np.ndarray], thresholds: np.ndarray) -> Estimate:
    """For each threshold, the chance that a run scores above it, on a task drawn at random."""
    shares = np.mean([(scores[:, None] > thresholds).mean(0) for scores in sample], 0)
    found = _share(shares, [*map(len, sample)])
    return found if min(map(len, sample)) > 1 else Estimate(found.value, found.value, found.value)


def among_the_best(methods: Sequence[np.ndarray]) -> list[bool]:
    """For each method's scores ``[run]`` on one task, whether it is the best or cannot be told from it.

    The best has the highest interquartile mean. Another is told from it by a one-sided Welch's t test, at 5% divided
    by the number of methods, since any of them might have come first by luck. One run can be told from nothing.
    """
    best = max(methods, key=lambda scores: interquartile_mean([scores]).value)

    def is_worse(scores: np.ndarray) -> bool:
        if min(len(best), len(scores)) < 2:
            return False
        means = [each / len(each) for each in (best, scores)]  # Each adds up to its mean.
        return bool(means[0].sum() - means[1].sum() > _margin(means, 0.05 / len(methods)) + 1e-12 * abs(best.mean()))

    return [not is_worse(scores) for scores in methods]


def _share(value: np.ndarray, counts: Sequence[int]) -> Estimate:
    """For the mean over tasks of a share of so many trials on each. The interval spans Wilson's and Jeffreys's."""
    trials = len(counts) ** 2 / sum(1 / count for count in counts)
    wins, losses = value[..., None] * trials, (1 - value[..., None]) * trials
    z = special.ndtri(tails := np.array([_tail(trials + 1), 1 - _tail(trials + 1)]))
    wilson = (wins + z**2 / 2 + z * np.sqrt(wins * losses / trials + z**2 / 4)) / (trials + z**2)
    ends = np.concatenate([value[..., None], wilson, special.betaincinv(wins + 0.5, losses + 0.5, tails)], -1).clip(
        0, 1
    )
    return Estimate(value.tolist(), ends.min(-1).tolist(), ends.max(-1).tolist())


def _margin(sample: Sequence[np.ndarray], tail: float | None = None) -> np.ndarray:
    """Half the width of Welch's t interval for the sum of all the scores, with that `tail` on each side."""
    variances = np.array([len(scores) * np.sort(scores, 0).var(0, float, ddof=1) for scores in sample])  # [task, ...]
    total, runs = variances.sum(0), sum(map(len, sample))
    shares = np.divide(variances, total, out=np.ones_like(variances), where=total > 0)
    freedom = 1 / sum(share**2 / (len(scores) - 1) for share, scores in zip(shares, sample, strict=True))
    return np.asarray(special.stdtrit(freedom, 1 - (tail or _tail(runs))) * np.sqrt(total))


def _tail(count: float) -> float:
    """On each side. At 2.5%, the intervals would miss 8% of the time with two or three skewed or bounded scores."""
    return 0.025 * (count - 1) / count
