"""Evaluating now and then during training: it keeps the best weights, and knows when a target is met."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from covey.core import nested
from covey.core.nested import Tensors
from covey.parallel import process_group
from covey.training.evaluation import Result
from covey.training.policy import Policy


class Judge:
    def __init__(self, evaluate: Callable[[Policy], Result] | None, every: int, target: float | None) -> None:
        """Only the first worker can `evaluate`."""
        self.every = every
        self._evaluate = evaluate
        self._target = math.inf if target is None else target
        self._best_return = -math.inf
        self.best: Tensors = {}
        """The policy's weights and statistics at its best evaluation; the latest of equals."""

    @property
    def satisfied(self) -> bool:
        return self._best_return >= self._target

    def assess(self, policy: Policy) -> dict[str, float]:
        result = process_group.current().lead(lambda: self._evaluate and self._evaluate(policy))
        assert result is not None
        if result.return_mean >= self._best_return:
            self._best_return = result.return_mean
            self.best = {name: tensor.clone() for name, tensor in policy._modules.state_dict().items()}
        figures = {
            "return_mean": result.return_mean,
            "best_return": self._best_return,
            "length_mean": result.length_mean,
            "success_rate": result.success_rate,
            "illegal_actions": result.illegal_actions,
        }
        return {f"eval/{name}": value for name, value in figures.items() if value is not None}

    def state(self) -> Tensors:
        return nested.flatten({"best": self.best, "best_return": torch.tensor(self._best_return, dtype=torch.float64)})

    def restore(self, saved: Mapping[str, Tensor]) -> None:
        self.best, self._best_return = nested.under("best", saved), saved["best_return"].item()
