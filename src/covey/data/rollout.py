"""The steps since the last update, for an algorithm that learns from each only while it is fresh."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from covey.core import nested
from covey.data.batch import Batch

Batches: TypeAlias = Mapping[str, Batch]
"""By the name of a policy or an opponent. Their rows are the same moments."""


class Rollout:
    def __init__(self) -> None:
        self._steps: list[Batches] = []
        self._finals: dict[int, tuple[Batches, Tensor]] = {}

    def add(self, step: Batches, final: Batches | None) -> None:
        """`step` is ``[env, agent]``. If it truncated a life, `final` is what was seen before any env restarted."""
        if final is not None:
            cut = torch.cat([batch.truncated for batch in step.values()], 1).any(1)
            self._finals[len(self._steps)] = final, cut
        self._steps.append(step)

    def read(self, following: Batches) -> dict[str, Batch]:
        """All of it, ``[time, env, agent]``. `following` is what the agents see after the last step."""
        batches = {}
        for name in following:
            steps = [step[name] for step in self._steps]
            finals = {t: (final[name], cut) for t, (final, cut) in self._finals.items()}
            after = Batch(functools.partial(_stacked, [*steps[1:], following[name]], finals))
            batches[name] = batch = Batch(functools.partial(_stacked, steps, {}), next=after)
            batch.valid = batch.acting
        return batches


def _stacked(steps: Sequence[Batch], finals: Mapping[int, tuple[Batch, Tensor]], name: str) -> Any:
    columns = [getattr(step, name) for step in steps]
    for t, (final, cut) in finals.items():
        columns[t] = nested.apply(functools.partial(nested.select, cut), getattr(final, name), columns[t])
    return nested.apply(lambda *each: torch.stack(each), *columns)
