"""Evaluating now and then during training: it keeps the best weights, and knows when a target is met."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from covey.core import nested
from covey.core.nested import Tensors
from covey.parallel import process_group
from covey.policy.mapping import PolicyMapping
from covey.policy.module import load_module
from covey.training.evaluation import Result


class Evaluator:
    def __init__(self, evaluate: Callable[[PolicyMapping], Result] | None, every: int, target: float | None) -> None:
        """Only the first worker can `evaluate`."""
        self.every = every
        self._evaluate = evaluate
        self._target = math.inf if target is None else target
        self._best_return = -math.inf
        self._best: dict[str, Tensors] = {}  # the policy and its critics at its best evaluation; the latest of equals

    @property
    def satisfied(self) -> bool:
        return self._best_return >= self._target

    def assess(self, mapping: PolicyMapping) -> dict[str, float]:
        result = self._score(mapping)
        if result.return_mean >= self._best_return:
            self._best_return = result.return_mean
            self._best = nested.apply(
                torch.clone, {"best": mapping.weights(), "best_training": mapping.critic_weights()}
            )
        figures = {
            "return_mean": result.return_mean,
            "best_return": self._best_return,
            "length_mean": result.length_mean,
            "success_rate": result.success_rate,
            "illegal_actions": result.illegal_actions,
            **{f"info/{name}": value for name, value in result.info.items()},
        }
        return {f"eval/{name}": value for name, value in figures.items() if value is not None}

    def reassess(self, mapping: PolicyMapping) -> None:
        """The test has changed, so later weights must beat what the best ones score in it now."""
        if self._best.get("best"):
            latest = nested.apply(torch.clone, mapping.weights())
            load_module(mapping.all_modules, self._best["best"])
            self._best_return = self._score(mapping).return_mean
            load_module(mapping.all_modules, latest)

    def state(self) -> Tensors:
        return nested.flatten({**self._best, "best_return": torch.tensor(self._best_return, dtype=torch.float64)})

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self._best = {name: nested.under(name, saved) for name in ("best", "best_training")}
        self._best_return = saved["best_return"].item()

    def _score(self, mapping: PolicyMapping) -> Result:
        result = process_group.current().lead(lambda: self._evaluate and self._evaluate(mapping))
        assert result is not None
        return result


def best_weights(checkpoint: Mapping[str, Tensor], *, best: bool = True) -> tuple[Tensors, Tensors]:
    """Those of the policy and of its critics: at the best evaluation if there was one, and otherwise the last."""
    names = ("best", "best_training") if best and nested.under("best", checkpoint) else ("policy", "training")
    return nested.under(names[0], checkpoint), nested.under(names[1], checkpoint)
