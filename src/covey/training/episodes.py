"""Adding up episodes as they are played, for both training and evaluation."""

from collections.abc import Mapping

import torch
from torch import Tensor

from covey.core.nested import Tensors
from covey.core.step import Step


class Episodes:
    """Running totals for each env's current episode.

    A finished episode becomes a row of figures: ``length``, ``success`` if the env reports it, ``return``
    (the mean over the agents that took part), ``<group>/return`` and ``<group>/reward/<term>``.
    """

    def __init__(self, first: Step) -> None:
        self.totals: Tensors = {"length": torch.zeros_like(first.done, dtype=torch.float32)}
        """Each is ``[env]`` or ``[env, agent]``."""
        for name, frame in first.items():
            self.totals[f"{name}/took_part"] = frame.alive.float()

    def add(self, step: Step) -> Tensors | None:
        """Count one step. If any episodes finished, return their figures, each ``[episode]``, in env order."""
        self.totals["length"] += 1
        for name, frame in step.items():
            self._count(f"{name}/return", frame.reward)
            for term, value in frame.reward_terms.items():
                self._count(f"{name}/reward/{term}", value)
            self.totals[f"{name}/took_part"] += (step.final or step)[name].alive
        if not len(index := step.done.nonzero()[:, 0]):
            return None
        finished = {key: total[index] for key, total in self.totals.items()}
        for total in self.totals.values():
            total.index_fill_(0, index, 0.0)
        for name, frame in step.items():
            self.totals[f"{name}/took_part"] += frame.alive

        agents = {name: finished.pop(f"{name}/took_part").count_nonzero(1) for name in step}
        figures = {"length": finished.pop("length")}
        if "success" in step.info:
            figures["success"] = step.info["success"][index].float()
        sums = {key: total.sum(1) for key, total in finished.items()}
        everyone = torch.stack(list(agents.values())).sum(0).clamp_min(1)
        figures["return"] = torch.stack([sums[f"{name}/return"] for name in step]).sum(0) / everyone
        return figures | {key: total / agents[key.split("/")[0]].clamp_min(1) for key, total in sums.items()}

    def _count(self, key: str, value: Tensor) -> None:
        if key not in self.totals:
            self.totals[key] = torch.zeros_like(value, memory_format=torch.contiguous_format)
        self.totals[key] += value


def join(earlier: Mapping[str, Tensor], later: Mapping[str, Tensor], keep: int | None = None) -> Tensors:
    """The figures of both sets of episodes, or of the last `keep`."""
    start = 0 if keep is None else -keep
    return {
        key: torch.cat([earlier[key], rows])[start:] if key in earlier else rows[start:] for key, rows in later.items()
    }
