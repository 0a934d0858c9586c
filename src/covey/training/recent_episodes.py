"""The means over recent episodes in a row of metrics, with no bias towards the episodes that end first.

Each env counts alike, however many episodes it has ended. That is unbiased once all have ended one (Glynn and
Heidelberger 1990). Until then the others stand for the longer episodes, by the estimator of Kaplan and Meier (1958).
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from covey.core.env import Env
from covey.parallel.process_group import ProcessGroup
from covey.training.episode_totals import Totals, figures_of, joined, stacked
from covey.util.nested import Tensors

_RECENT_EPISODES = 100  # The means cover about this many, and at least one of each env.
_NEGLIGIBLE = 0.05  # a share of episodes that are longer than any so far
_MOST_DOUBT = 0.15  # the share of episodes that may yet end early, for the rest to be extrapolated
_MOST_STRETCH = 10  # the time limit over the longest episode so far, likewise


class RecentEpisodes:
    """The figures of one worker's latest episodes. They are worked out in bulk, when they are asked for."""

    def __init__(self, env: Env, workers: int, counted: Mapping[str, Tensor]) -> None:
        self._env, self._counted, self._limit = env, counted, env.step_limit()
        self._kept = -(-_RECENT_EPISODES // (workers * env.num_envs))  # of each env
        self.count = 0
        """Of all episodes so far."""
        self._figures: Totals = {}
        self._pending: list[Totals] = []
        self._running: Totals = {}
        self._steps = 0  # since the figures were last worked out

    def state(self) -> Tensors:
        return {key: torch.from_numpy(rows) for key, rows in self._settled().items()}

    def restore(self, saved: Tensors) -> None:
        figures = {key: rows.numpy(force=True).astype(np.float64) for key, rows in saved.items()}
        rows = np.arange(len(figures.get("return", ())), dtype=np.float64)
        defaults = {"env": rows % self._env.num_envs, "logged_for": rows + math.inf}
        self._figures, self._pending, self._steps = figures and defaults | figures, [], 0

    def latest(self, totals: Tensors, ended: Tensor) -> tuple[Tensor, Tensors]:
        """For `add`, of a rollout ``[time, env]``: how many episodes have `ended`, and each env's last ones."""
        (steps, envs), ranks = ended.shape, (flat := ended.flatten()).cumsum(0)
        found = {key: total.flatten(0, 1) for key, total in totals.items()}
        if steps <= self._kept:  # No env has ended more than are kept.
            return ranks[-1], found | {"rank": ranks * flat}
        order = ended.T.contiguous().cumsum(1)
        wanted = order[:, -1:] + torch.arange(1 - self._kept, 1, device=order.device)
        index = (torch.searchsorted(order, wanted) * envs + torch.arange(envs, device=order.device)[:, None]).flatten()
        found = {key: total.index_select(0, index) for key, total in found.items()}
        return ranks[-1], found | {"index": index, "rank": ranks.index_select(0, index) * (wanted > 0).flatten()}

    def add(
        self, latest: tuple[np.ndarray, Totals], numbers: Sequence[tuple[int, Totals]], running: Totals, steps: int
    ) -> None:
        """After that many `steps`. `numbers` are further columns for all that ended, as a `Stepper` has them.

        `running` has the totals of the episodes under way.
        """
        count, totals = latest
        if count:
            rows = np.flatnonzero(ranks := totals.pop("rank"))
            parts = [{"length": np.zeros(n)} | columns for n, columns in numbers]
            found = {key: column[ranks[rows] - 1] for key, column in stacked(parts, "length").items()}
            found |= {key: column[rows] for key, column in totals.items()}
            time, found["env"] = np.divmod(found.pop("index", rows), self._env.num_envs)
            self._pending.append(found | {"logged_for": found.get("logged_for", math.inf) + time + 1 + self._steps})
        self.count, self._running, self._steps = self.count + int(count), running, self._steps + steps

    def metrics(self, workers: ProcessGroup) -> dict[str, float | None]:
        """Over all the workers. The mean return and length are None until they can be estimated."""
        samples, counts, illegal = zip(
            *workers.gather((self._sample(), self.count, self._env.illegal_actions)), strict=True
        )
        ended, unended = (joined(*each) for each in zip(*samples, strict=True))
        found = estimate(ended, unended, self._limit) if ended else {}
        headline = {"return_mean": found.pop("return", None), "length_mean": found.pop("length", None)}
        if "success" in found:
            headline["success_rate"] = found.pop("success")
        return {"episodes": sum(counts), "illegal_actions": sum(illegal), **headline, **found}

    def _settled(self) -> Totals:
        """The figures, oldest first, with the "env" of each, and for how many more steps it is "logged_for"."""
        if self._pending:
            both = joined(self._figures, figures_of(self._pending, self._env.groups, self._counted))
            order = np.argsort(env := both["env"], kind="stable")
            later = np.searchsorted(env[order], env[order], "right") - np.arange(len(env))  # itself included
            kept = np.sort(order[later <= self._kept])
            self._figures, self._pending = {key: rows[kept] for key, rows in both.items()}, []
        if self._figures:
            self._figures["logged_for"] = self._figures["logged_for"] - self._steps
        self._steps = 0
        return self._figures

    def _sample(self) -> tuple[Totals, Totals]:
        """The episodes that have ended, each with its "share" of its env; and the other envs' episodes so far."""
        ended = dict(self._settled())
        env, logged = ended.pop("env", np.zeros(0)).astype(np.int64), ended.pop("logged_for", np.zeros(0)) > 0
        counts = np.bincount(env[logged], minlength=self._env.num_envs)
        rest = {} if counts.all() else {k: rows[counts == 0] for k, rows in self._running.items() if k != "playing"}
        unended = figures_of([rest], self._env.groups, self._counted) if len(rest.get("length", ())) else {}
        return ended and ended | {"share": logged / np.maximum(counts[env], 1)}, unended


def estimate(ended: Totals, unended: Totals, limit: int | None) -> dict[str, float]:
    """The mean of each figure, from what `RecentEpisodes._sample` gives; or nothing, if it cannot be told yet."""
    weight = ended["share"]
    if unended:
        ages, (lengths, inverse) = np.sort(unended["length"]), np.unique(ended["length"], return_inverse=True)
        endings = np.bincount(inverse, weight)
        at_risk = endings[::-1].cumsum()[::-1] + len(ages) - np.searchsorted(ages, lengths)
        at_risk = at_risk.clip(min=1e-9)
        survival = np.cumprod(np.concatenate([[1], 1 - endings / at_risk]))
        weight = weight * (survival[:-1] / at_risk)[inverse]
        if survival[-1] > _NEGLIGIBLE:
            return {} if limit is None else _extrapolated(ended, weight, unended, limit)
    counts = weight > 0
    known = {key: ~np.isnan(rows) & counts for key, rows in ended.items() if key != "share"}  # Info may be NaN.
    return {key: _mean(ended[key][where], weight[where]) for key, where in known.items() if where.any()}


def _extrapolated(ended: Totals, weight: np.ndarray, unended: Totals, limit: int) -> dict[str, float]:
    """What the `weight`s lack of 1 belongs to episodes that will be longer than any so far.

    They are taken to end as often as those lately did, if that was steady, and alike. The others reach the time
    `limit`, earn at the rate of those under way, and fail. Nothing is known of their info, so that is left out. If
    episodes have ended early by failing, then to reach the limit may be the goal, and there is no estimate.
    """
    ages, length, share, rest = unended["length"], ended["length"], ended["share"], 1 - weight.sum()
    if limit > _MOST_STRETCH * (longest := ages.max()):
        return {}

    def yet_to_end(start: float, stop: float, more: int = 0) -> float:
        """At the rate between those lengths, with some `more` endings."""
        steps = share @ (length.clip(start, stop) - start) + (ages.clip(start, stop) - start).sum()
        endings = share @ ((length > start) & (length <= stop)) + more
        return float(rest * -math.expm1(-endings / steps * (limit - longest)))

    if yet_to_end(half := longest / 2, longest, more=1) > _MOST_DOUBT:
        return {}
    old, late = ages > half, length > half
    early = min(yet_to_end(half, 1.5 * half), yet_to_end(1.5 * half, longest))
    weight = weight * (1 + late * early / (weight @ late or 1))
    whole = {key: limit * (rows[old] / ages[old]).mean() for key, rows in unended.items()}
    if not (ended["success"].all() if "success" in ended else ended["return"].mean() > whole["return"]):
        return {}
    keys = (key for key in ended if key != "share" and not key.startswith("info/"))
    return {key: float(weight @ ended[key] + (rest - early) * whole.get(key, 0)) for key in keys}


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    """It is exact if they are all alike."""
    return float(values[0] + ((values - values[0]) * weights).sum() / weights.sum())
