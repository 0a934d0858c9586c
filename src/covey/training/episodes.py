"""Adding up episodes as they are played, for both training and evaluation."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from covey.core.env import Env, episode_info
from covey.core.nested import Tensors
from covey.core.step import Step
from covey.parallel.process_group import ProcessGroup
from covey.policy.mapping import PolicyMapping

_RECENT_EPISODES = 100  # The logged means cover this many episodes, or one per env if that is more.


class Episodes:
    """Running totals for each env's current episode.

    A finished episode becomes a row of figures: ``length``, ``success`` if the env reports it, ``return``
    (the mean over the scored agents that took part), ``<group>/return``, ``<group>/reward/<term>``, and ``info/<key>``
    for each number in its last info.
    """

    def __init__(self, env: Env, first: Step, counted: Mapping[str, Tensor] | None = None) -> None:
        """`counted` is 1 for each ``[agent]`` of a group that is scored, and 0 for an opponent; by default all are."""
        self._env, self._counted = env, counted or {}
        self.totals: Tensors = {"length": torch.zeros_like(first.done, dtype=torch.float32)}
        """Each is ``[env]`` or ``[env, agent]``."""
        for name, frame in first.items():
            self.totals[f"{name}/took_part"] = frame.alive.float()
        self.totals["playing"] = _anyone_acts(first)

    def next_length(self) -> Tensor:
        """``[env]``: how long each episode will be, once the next step is counted."""
        return self.totals["length"] + self.totals["playing"]

    def add(self, step: Step, uncounted: Tensor | None = None) -> Tensors | None:
        """Count one step. If any episodes finished, return their figures, but for those of the `uncounted` envs.

        Each is float64 ``[episode]``, on the CPU and in env order.
        """
        self.totals["length"] += self.totals["playing"]
        self.totals["playing"] = _anyone_acts(step)
        for name, frame in step.items():
            self._count(f"{name}/return", frame.reward)
            for term, value in frame.reward_terms.items():
                self._count(f"{name}/reward/{term}", value)
            self.totals[f"{name}/took_part"] += (step.final or step)[name].alive
        if not len(index := step.done.nonzero()[:, 0]):
            return None
        finished = {key: total[index] for key, total in self.totals.items() if key != "playing"}
        for key in finished:
            self.totals[key].index_fill_(0, index, 0.0)
            if (counted := self._counted.get(key.split("/")[0])) is not None and counted.any():
                finished[key] = finished[key] * counted.to(index.device)
        for name, frame in step.items():
            self.totals[f"{name}/took_part"] += frame.alive

        agents = {name: finished.pop(f"{name}/took_part").count_nonzero(1) for name in step}
        figures = {"length": finished.pop("length")}
        if "success" in step.info:
            figures["success"] = step.info["success"][index].float()
        sums = {key: total.sum(1) for key, total in finished.items()}
        scored = [name for name in step if name not in self._counted or self._counted[name].any()]
        everyone = torch.stack([agents[name] for name in scored]).sum(0).clamp_min(1)
        figures["return"] = torch.stack([sums[f"{name}/return"] for name in scored]).sum(0) / everyone
        figures |= {key: total / agents[key.split("/")[0]].clamp_min(1) for key, total in sums.items()}
        figures = {key: rows.cpu().double() for key, rows in figures.items()}
        figures |= {f"info/{key}": rows for key, rows in episode_info(self._env, step, index).items()}
        if uncounted is None:
            return figures
        counted = ~uncounted[index].cpu()
        return {key: rows[counted] for key, rows in figures.items()} if counted.any() else None

    def _count(self, key: str, value: Tensor) -> None:
        if key not in self.totals:
            self.totals[key] = torch.zeros_like(value, memory_format=torch.contiguous_format)
        self.totals[key] += value


class RecentEpisodes:
    """The figures of one worker's latest episodes."""

    def __init__(self, env: Env, workers: int) -> None:
        self._env, self._kept = env, max(-(-_RECENT_EPISODES // workers), env.num_envs)
        self.count = 0
        """Of all episodes so far."""
        self.figures: Tensors = {}

    def add(self, finished: Tensors | None) -> None:
        if finished is not None:
            self.count += len(finished["return"])
            self.figures = join(self.figures, finished, keep=self._kept)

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

    def column(figures: Mapping[str, Tensor], key: str) -> Tensor:
        if key in figures:
            return figures[key]
        missing = math.nan if key.startswith("info/") else 0.0  # Some envs report success only when it is true.
        return torch.full_like(figures.get("return", later["return"][:0]), missing)

    start = 0 if keep is None else -keep
    return {key: torch.cat([column(earlier, key), column(later, key)])[start:] for key in {**later, **earlier}}


def means(figures: Mapping[str, Tensor]) -> dict[str, float]:
    """A number from info is averaged over the episodes that have it, and left out if none has."""
    found = {key: (rows.nanmean() if key.startswith("info/") else rows.mean()).item() for key, rows in figures.items()}
    return {key: mean for key, mean in found.items() if not (key.startswith("info/") and math.isnan(mean))}


def learning_agents(mapping: PolicyMapping) -> dict[str, Tensor]:
    """`counted`, for the groups in which there are opponents."""
    flags = {name: [p in mapping.learning.values() for p in players] for name, players in mapping.players.items()}
    return {name: torch.tensor(each).float() for name, each in flags.items() if not all(each)}


def _anyone_acts(step: Step) -> Tensor:
    return sum((frame.acting.sum(1) for frame in step.values()), torch.zeros((), device=step.done.device)).sign()
