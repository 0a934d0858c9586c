"""Changing a scenario's options as training goes."""

import json
import numbers
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from covey.core.env import Env
from covey.parallel import process_group
from covey.util import references, seeds

Stages: TypeAlias = Callable[[float, dict[str, Any]], Mapping[str, Any] | None]


class Curriculum:
    def __init__(self, stages: Stages, env: Env, seed: int) -> None:
        self._stages, self._env, self._seed = stages, env, seed
        self.options: dict[str, Any] = {}
        """All that it has set so far."""
        self.original: dict[str, Any] = {}
        """What those were at first."""

    def figures(self) -> dict[str, float]:
        """For a row of metrics."""
        return {f"curriculum/{k}": float(v) for k, v in self.options.items() if isinstance(v, numbers.Real)}

    def advance(self, progress: float, row: Mapping[str, Any]) -> None:
        """The first worker asks for the next stage, and all take it."""

        def ask() -> Any:
            with seeds.SeparateStreams(self._seed, f"curriculum {row['steps']}").in_use():
                given = self._stages(progress, dict(row))
            stage = references.to_data({} if given is None else given)
            if not isinstance(stage, dict) or not references.is_data(stage):
                raise ValueError(f"curriculum must give None, or a dict of plain values for options; got {given!r}")
            return stage

        self._apply(process_group.current().lead(ask))

    def state(self) -> Tensor:
        return torch.tensor(list(json.dumps(self.options).encode()), dtype=torch.uint8)

    def restore(self, saved: Tensor) -> None:
        self.close()
        self._apply(json.loads(bytes(saved.tolist())))

    def close(self) -> None:
        """Put the options back."""
        if self.original:
            self._env.set_options(self.original)
        self.options = {}

    def _apply(self, stage: dict[str, Any]) -> None:
        self.original = self._env.set_options(stage) | self.original
        self.options |= stage
