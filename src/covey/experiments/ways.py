"""Choosing between greedy and sampled actions, once for all the seeds of a method on a task."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from covey.experiments.gathering import Trained
from covey.experiments.grouping import Condition, conditions_of
from covey.training.evaluation import prefers_greedy, way_of


def chosen(runs: Sequence[Trained], notes: list[str]) -> list[Trained]:
    """Each with the scores of the way that earned more in the trials of its condition. Copies are left out."""
    found = dict[int, Trained]()
    for condition in conditions_of(runs, notes):
        trials = [[each.ways[way].trial_return for each in condition.runs if way in each.ways] for way in (True, False)]
        greedy, sampled = (
            [each or 0.0 for each in tried] if len(tried) == len(condition.runs) else [] for tried in trials
        )
        way = prefers_greedy(greedy, sampled)
        found |= {id(each): replace(each, scores=each.ways.get(way, each.scores)) for each in condition.runs}
    return [found[id(each)] for each in runs if id(each) in found]


def in_words(conditions: Sequence[Condition]) -> str:
    """How they acted. The fewer are named."""
    usual = 2 * sum(each.deterministic for each in conditions) >= len(conditions)
    others = [f"{each.method} on {each.task}" for each in conditions if each.deterministic != usual]
    return f"{way_of(usual)} actions" + f", but {way_of(not usual)} ones for {'; '.join(others)}" * bool(others)


def untried(conditions: Sequence[Condition]) -> Iterator[str]:
    """A note on those whose sweep scored only one way."""
    old = [each for each in conditions if any(run.scores.trial_return is None for run in each.runs)]
    if old:
        names = "; ".join(f"{each.method} on {each.task}" for each in old) if old != conditions else "every method"
        yield (
            f"An older sweep scored only greedy actions, for {names}. For sampled ones, which may earn more, "
            "pass deterministic=False, or --deterministic false"
        )
