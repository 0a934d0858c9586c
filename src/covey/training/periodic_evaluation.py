"""Evaluating now and then during training: it keeps the best weights, and knows when a target is met."""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from covey.parallel import process_group
from covey.policy.mapping import PolicyMapping
from covey.policy.module import load_module
from covey.training.evaluation import Result
from covey.training.league import League
from covey.util import nested
from covey.util.nested import Tensors


class Evaluator:
    def __init__(
        self,
        evaluate: Callable[[PolicyMapping], Result],
        every: int,
        target: float | None,
        league: League | None = None,
        *,
        contest: bool = False,
    ) -> None:
        """Only the first worker can `evaluate`. With a `league`, the best is the highest rated.

        In a `contest`, it scores each side against a fixed opponent.
        """
        self.every = every
        self._evaluate, self._league, self._contest = evaluate, league, contest
        self._target = math.inf if target is None else target
        self._best_return = -math.inf
        self._best: dict[str, Tensors] = {}  # the policy and its critics at its best evaluation; the latest of equals

    @property
    def satisfied(self) -> bool:
        return self._best_return >= self._target

    def assess(self, mapping: PolicyMapping) -> dict[str, float]:
        result, rated = self._score(mapping), {}
        is_best = result.return_mean >= self._best_return
        if self._league is not None:
            rated["rating"], rated["best_rating"], is_best = self._league.admit(mapping)
        if is_best:
            self._best_return = result.return_mean
            self._best = nested.apply(
                torch.clone, {"best": mapping.weights(), "best_training": mapping.critic_weights()}
            )
        figures = {
            "return_mean": result.return_mean,
            "best_return": self._best_return,
            **rated,
            "length_mean": result.length_mean,
            "success_rate": result.success_rate,
            "illegal_actions": result.illegal_actions,
            "deterministic": int(bool(result.deterministic)),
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
        scores = {"best_return": torch.tensor(self._best_return, dtype=torch.float64), "either": torch.tensor(True)}
        scores |= {"contest": torch.tensor(True)} if self._contest else {}
        return nested.flatten({**self._best, **scores, "league": self._league and self._league.state()})

    def restore(self, saved: Mapping[str, Tensor]) -> bool:
        """Whether the saved score is by the same measure.

        The first release scored a contest by its mean return. Those before `either` way of acting was tried also
        played other episodes.
        """
        self._best = {name: nested.under(name, saved) for name in ("best", "best_training")}
        self._best_return = saved["best_return"].item()
        if self._league is not None:
            self._league.restore(nested.under("league", saved))
        return "either" in saved and ("contest" in saved) == self._contest

    def _score(self, mapping: PolicyMapping) -> Result:
        return process_group.current().lead(lambda: self._evaluate(mapping))


def best_weights(checkpoint: Mapping[str, Tensor], *, best: bool = True) -> tuple[Tensors, Tensors]:
    """Those of the policy and of its critics: at the best evaluation if there was one, and otherwise the last."""
    names = ("best", "best_training") if best and nested.under("best", checkpoint) else ("policy", "training")
    return nested.under(names[0], checkpoint), nested.under(names[1], checkpoint)
