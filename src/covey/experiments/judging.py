"""Scoring, timing and pruning one trial of a search, over its seeds."""

import contextlib
import math
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covey.api.env_resolution import ResolvedEnv, resolve_env
from covey.experiments import scores
from covey.policy.facade import Policy, mapping_of
from covey.util import options

_CHECKS = (0.2, 0.4, 0.6, 0.8)  # shares of a trial, after which it is scored and may be pruned
_EPISODES_PER_CHECK = 50


@dataclass(frozen=True)
class SearchGoal(options.Checked):
    """The keywords of `tune` that say how a trial is judged."""

    metric: str | None
    minimize: bool
    seconds: float | None = options.option(None, "the most that a trial may train for", above=0)
    deterministic: bool | None = None
    seeds: int = options.option(1, "how many runs a trial has", least=1, most=1000)

    @property
    def sign(self) -> int:
        """Optuna always looks for the highest."""
        return -1 if self.minimize else 1


def metric_of(study: Any) -> Any:
    """None, if it was left to the env and nothing has been scored yet."""
    return study.user_attrs["asked"]["metric"]


class ScoringEnvs(contextlib.ExitStack):
    """Runs that could be one batch are scored in the same envs, since making one can take longer than the score."""

    def __init__(self) -> None:
        super().__init__()
        self._made = dict[int, ResolvedEnv]()  # by the number of episodes

    def like(self, env: ResolvedEnv, policy: Policy, episodes: int) -> ResolvedEnv:
        if episodes not in self._made:
            self._made[episodes] = resolve_env(self.enter_context(scores.opened(policy, env, episodes)))
        return self._made[episodes]


class TrialJudge:
    """A trial's runs are known by their places among its seeds. They may train as one batch, or one after another."""

    def __init__(self, trial: Any, goal: SearchGoal) -> None:
        self._trial, self._goal = trial, goal
        self._clocks = [_TrainingClock() for _ in range(goal.seeds)]
        self._checks = [dict[int, float]() for _ in _CHECKS]  # each run's score
        self._shares = [0.0] * goal.seeds  # of each run's steps
        self.stopped = False
        """Once it is, each run ends at its next row."""
        self.ways = set[bool]()
        """Whether the actions were greedy, in the final scores."""
        self.finals: list[float] = []
        self.envs: ScoringEnvs | None = None
        """Without them, each score makes its own."""

    @property
    def seconds(self) -> float:
        """Of training all its runs."""
        return sum(clock.seconds for clock in self._clocks)

    @property
    def share(self) -> float:
        """Of all its runs' steps, how much has been trained."""
        return statistics.fmean(self._shares)

    def watch(self, place: int, env: ResolvedEnv, row: dict[str, Any], policy: Policy) -> bool:
        """A run's callback. If its batch parts, a run starts again, and keeps the scores that it had."""
        if self.stopped:
            return True
        share = self._shares[place] = min(row["steps"] / mapping_of(policy).config.steps, 1)
        passed, clock = sum(share >= check for check in _CHECKS), self._clocks[place]
        is_check = passed > 0 and share < 1 and place not in self._checks[passed - 1]
        clock.read(row, is_check=is_check, is_last=share == 1)
        if is_check:
            start, found = time.perf_counter(), self._checks[passed - 1]
            found[place], _ = self._score(policy, env, _EPISODES_PER_CHECK)
            if len(found) == self._goal.seeds:
                self._trial.report(self._goal.sign * statistics.fmean(found.values()), passed)
                self.stopped = self._trial.should_prune()
            clock.scoring_seconds += time.perf_counter() - start
        self.stopped = self.stopped or self.seconds > (self._goal.seconds or math.inf)
        return self.stopped

    def finish(self, policy: Policy, env: ResolvedEnv) -> None:
        """One of its runs has trained to the end."""
        figure, way = self._score(policy, env, scores.EPISODES)
        self.finals.append(figure)
        self.ways.add(way)

    def _score(self, policy: Policy, env: ResolvedEnv, episodes: int) -> tuple[float, bool]:
        """The figure, and whether the actions were greedy. A search's first score settles its default metric."""
        env = env if self.envs is None else self.envs.like(env, policy, episodes)
        (found,) = scores.score(policy, env, episodes, "tuning", [self._goal.deterministic]).values()
        if (metric := metric_of(study := self._trial.study)) is None:
            metric = scores.TEAM_METRIC if scores.TEAM_METRIC in found.figures and not found.contest else "return_mean"
            study.set_user_attr("asked", study.user_attrs["asked"] | {"metric": metric})
        if metric not in found.figures:
            raise options.unknown("metric", metric, found.figures)
        return found.figures[metric], found.deterministic


class _TrainingClock:
    """A run's seconds without scoring or compiling: the steps before its first row count at the later rate."""

    def __init__(self) -> None:
        self.seconds, self.scoring_seconds = 0.0, 0.0
        self._first: Mapping[str, float] = {}
        self._steps, self._rate = math.inf, 0.0  # at the latest row; s for a step

    def read(self, row: Mapping[str, float], *, is_check: bool, is_last: bool) -> None:
        """At a check, the row's seconds may include the scoring of other runs of the batch, so they are not used."""
        if row["steps"] <= self._steps:  # It begins, or begins again.
            self._first, self._rate, self.scoring_seconds = row, row["seconds"] / row["steps"] * is_last, 0.0
        elif not is_check:
            spent = max(row["seconds"] - self._first["seconds"] - self.scoring_seconds, 0)
            self._rate = spent / (row["steps"] - self._first["steps"])
        self._steps, self.seconds = row["steps"], self._rate * row["steps"]
