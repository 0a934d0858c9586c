"""Adding up episodes as they are played, for both training and evaluation."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from covey.core import host, nested
from covey.core.env import Env, episode_info
from covey.core.nested import Tensors
from covey.core.step import Step
from covey.parallel.process_group import ProcessGroup
from covey.policy.mapping import PolicyMapping

_RECENT_EPISODES = 100  # The logged means cover this many episodes, or one per env if that is more.


Totals: TypeAlias = dict[str, np.ndarray]
"""By name, ``[episode]`` or ``[episode, agent]``."""


class Episodes:
    """Running totals for each env's current episode."""

    def __init__(self, env: Env, first: Step, counted: Mapping[str, Tensor] | None = None) -> None:
        """`counted` is 1 for each ``[agent]`` of a group that is scored, and 0 for an opponent; by default all are."""
        self._env = env
        self._counted = {name: host.array(flags) for name, flags in (counted or {}).items()}
        self._totals: Totals = {"length": np.zeros(env.num_envs, np.float32)}
        for name, frame in first.items():
            self._totals[f"{name}/took_part"] = host.array(frame.alive).astype(np.float32)
        self._playing = _anyone_acts(first)

    def next_length(self) -> Tensor:
        """``[env]``: how long each episode will be, once the next step is counted."""
        return host.tensor(self._totals["length"] + self._playing, self._env.device)

    def add(self, step: Step, uncounted: Tensor | None = None) -> Totals | None:
        """Count one step. If any episodes finished, but for those of the `uncounted` envs, return theirs in order."""
        totals = self._totals
        totals["length"] += self._playing
        self._playing = _anyone_acts(step)
        for name, frame in step.frames.items():
            self._count(f"{name}/return", frame.reward)
            for term in frame.reward_terms:
                self._count(f"{name}/reward/{term}", frame.reward_terms[term])
            self._count(f"{name}/took_part", (frame if step.final is None else step.final.frames[name]).alive)
        if not len(done := host.array(step.done).nonzero()[0]):
            return None
        index = done if uncounted is None else done[~host.array(uncounted)[done]]
        finished = {key: total.take(index, 0) for key, total in totals.items()}
        for total in totals.values():
            total[done] = 0
        for name, frame in step.frames.items():
            self._count(f"{name}/took_part", frame.alive)
        if not len(index):
            return None
        if "success" in step.info:
            finished["success"] = host.array(step.info["success"])[index]
        numbers = episode_info(self._env, step, host.tensor(index, self._env.device))
        return finished | {f"info/{key}": rows.numpy() for key, rows in numbers.items()}

    def figures(self, finished: Sequence[Totals]) -> Tensors:
        """Of what `add` gave, each float64 ``[episode]`` on the CPU.

        They are ``length``, ``success`` if the env reports it, ``return`` (the mean over the scored agents that took
        part), ``<group>/return``, ``<group>/reward/<term>``, and ``info/<key>`` for each number in the last info.
        """
        totals = stacked(finished, "length")
        sums, numbers = {}, {key: rows for key, rows in totals.items() if rows.ndim == 1}
        for key in [key for key in totals if key not in numbers]:
            counted = self._counted.get(key.split("/")[0])
            rows = totals[key] if counted is None or not counted.any() else totals[key] * counted
            sums[key] = np.count_nonzero(rows, 1) if key.split("/", 1)[1] == "took_part" else rows.sum(1)
        agents = {name: sums.pop(f"{name}/took_part") for name in self._env.groups}
        scored = [name for name in agents if name not in self._counted or self._counted[name].any()]
        everyone = np.maximum(sum(agents[name] for name in scored), 1)
        figures: Totals = {key: numbers.pop(key) for key in ("length", "success") if key in numbers}
        figures["return"] = sum(sums[f"{name}/return"] for name in scored) / everyone
        figures |= {key: total / np.maximum(agents[key.split("/")[0]], 1) for key, total in sums.items()}
        return {key: torch.from_numpy(rows.astype(np.float64)) for key, rows in (figures | numbers).items()}

    def state(self) -> Tensors:
        totals = self._totals | {"playing": np.zeros_like(self._totals["length"]) + self._playing}
        return {key: torch.tensor(total) for key, total in totals.items()}

    def restore(self, saved: Tensors) -> None:
        self._totals = {key: host.array(total).copy() for key, total in saved.items()}
        self._playing = self._totals.pop("playing") > 0

    def _count(self, key: str, value: Tensor) -> None:
        if (total := self._totals.get(key)) is None:
            total = self._totals[key] = np.zeros(value.shape, np.float32)
        total += host.array(value)


class RecentEpisodes:
    """The figures of one worker's latest episodes. They are worked out in bulk, when they are asked for."""

    def __init__(self, env: Env, workers: int, figures_of: Callable[[Sequence[Totals]], Tensors]) -> None:
        self._env, self._figures_of = env, figures_of
        self._kept = max(-(-_RECENT_EPISODES // workers), env.num_envs)
        self.count = 0
        """Of all episodes so far."""
        self._figures: Tensors = {}
        self._pending: list[Totals] = []

    @property
    def figures(self) -> Tensors:
        if self._pending:
            self._figures, self._pending = join(self._figures, self._figures_of(self._pending), keep=self._kept), []
        return self._figures

    @figures.setter
    def figures(self, figures: Tensors) -> None:
        self._figures, self._pending = figures, []

    def add(self, finished: Totals | None) -> None:
        if finished is not None:
            self.count += len(finished["length"])
            self._pending.append(finished)

    def metrics(self, workers: ProcessGroup) -> dict[str, float | None]:
        """Over all the workers. The mean return and length are None before the first episode ends."""
        figures, counts, illegal = zip(
            *workers.gather((self.figures, self.count, self._env.illegal_actions)), strict=True
        )
        found = means(functools.reduce(join, filter(None, figures), dict[str, Tensor]()))
        headline = {"return_mean": found.pop("return", None), "length_mean": found.pop("length", None)}
        if "success" in found:
            headline["success_rate"] = found.pop("success")
        return {"episodes": sum(counts), "illegal_actions": sum(illegal), **headline, **found}


def join(earlier: Mapping[str, Tensor], later: Mapping[str, Tensor], keep: int | None = None) -> Tensors:
    """The figures of both sets of episodes, or of the last `keep`."""
    both = stacked([nested.apply(host.array, dict(each)) for each in (earlier, later) if each], "return")
    return {key: torch.from_numpy(both[key][0 if keep is None else -keep :]) for key in {**later, **earlier}}


def means(figures: Mapping[str, Tensor]) -> dict[str, float]:
    """A number from info is averaged over the episodes that have it, and left out if none has."""
    found = {key: (rows.nanmean() if key.startswith("info/") else rows.mean()).item() for key, rows in figures.items()}
    return {key: mean for key, mean in found.items() if not (key.startswith("info/") and math.isnan(mean))}


def learning_agents(mapping: PolicyMapping) -> dict[str, Tensor]:
    """`counted`, for the groups in which there are opponents."""
    flags = {name: [p in mapping.learning.values() for p in players] for name, players in mapping.players.items()}
    return {name: torch.tensor(each).float() for name, each in flags.items() if not all(each)}


def stacked(parts: Sequence[Totals], common: str) -> Totals:
    """The episodes of all `parts`, each of which has the key `common`."""
    examples = {key: rows for part in parts for key, rows in part.items()}

    def column(part: Totals, key: str) -> np.ndarray:
        missing = math.nan if key.startswith("info/") else 0  # Some envs report success only when it is true.
        like = examples[key]
        return part[key] if key in part else np.full((len(part[common]), *like.shape[1:]), missing, like.dtype)

    return {key: np.concatenate([column(part, key) for part in parts]) for key in examples}


def _anyone_acts(step: Step) -> np.ndarray | np.bool_:
    """``[env]``, or one flag for all."""
    flags = [host.array(frame.acting) for frame in step.frames.values()]
    if np.count_nonzero(flags[0]) == flags[0].size:
        return np.True_
    return np.concatenate(flags, 1).any(1)
