"""Adding up episodes as they are played, for both training and evaluation."""

from collections.abc import Mapping

import torch
from torch import Tensor

from covey.core.nested import Tensors
from covey.core.step import Step
from covey.training.policy import Policy


class Episodes:
    """Running totals for each env's current episode.

    A finished episode becomes a row of figures: ``length``, ``success`` if the env reports it, ``return``
    (the mean over the scored agents that took part), ``<group>/return`` and ``<group>/reward/<term>``.
    """

    def __init__(self, first: Step, counted: Mapping[str, Tensor] | None = None) -> None:
        """`counted` is 1 for each ``[agent]`` of a group that is scored, and 0 for an opponent; by default all are."""
        self._counted = counted or {}
        self.totals: Tensors = {"length": torch.zeros_like(first.done, dtype=torch.float32)}
        """Each is ``[env]`` or ``[env, agent]``."""
        for name, frame in first.items():
            self.totals[f"{name}/took_part"] = frame.alive.float()
        self.totals["playing"] = _anyone_acts(first)

    def add(self, step: Step) -> Tensors | None:
        """Count one step. If any episodes finished, return their figures, each ``[episode]``, in env order."""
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
        return figures | {key: total / agents[key.split("/")[0]].clamp_min(1) for key, total in sums.items()}

    def _count(self, key: str, value: Tensor) -> None:
        if key not in self.totals:
            self.totals[key] = torch.zeros_like(value, memory_format=torch.contiguous_format)
        self.totals[key] += value


def join(earlier: Mapping[str, Tensor], later: Mapping[str, Tensor], keep: int | None = None) -> Tensors:
    """The figures of both sets of episodes, or of the last `keep`."""

    def column(figures: Mapping[str, Tensor], key: str) -> Tensor:  # Some envs report success only when it is true.
        return figures[key] if key in figures else torch.zeros_like(figures.get("return", later["return"][:0]))

    start = 0 if keep is None else -keep
    return {key: torch.cat([column(earlier, key), column(later, key)])[start:] for key in {**later, **earlier}}


def learning_agents(policy: Policy) -> dict[str, Tensor]:
    """`counted`, for the groups in which `policy` has opponents."""
    learners = [pilot for pilot in policy._pilots.values() if pilot.role.learns]
    flags = {name: [player in learners for player in players] for name, players in policy._players.items()}
    return {name: torch.tensor(each).float() for name, each in flags.items() if not all(each)}


def _anyone_acts(step: Step) -> Tensor:
    return sum((frame.acting.sum(1) for frame in step.values()), torch.zeros((), device=step.done.device)).sign()
