"""Summing what a scenario's `reward` returns."""

import functools
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import torch
from torch import Tensor

WeightedTerms: TypeAlias = dict[str, tuple[float, Tensor]]
"""Each tensor is contiguous, float32 or bool, and ``[env, agent]``, ``[env, 1]`` or ``[env]``."""
Reward: TypeAlias = tuple[Tensor, WeightedTerms, bool]
"""A group's total, ``[env, agent]``; the terms that have names; and whether all of it is the team's."""


class Terms(Mapping[str, Tensor]):
    """Named reward terms, ``[env, agent]``. Each is weighted and expanded only if it is asked for."""

    def __init__(self, terms: WeightedTerms, shape: tuple[int, int]) -> None:
        self._terms = terms
        self._shape = shape

    def __getitem__(self, name: str) -> Tensor:
        weight, term = self._terms[name]
        term = term.float() if weight == 1 else weight * term
        return term if term.shape == self._shape else term.reshape(-1, 1).expand(self._shape)

    def __iter__(self) -> Iterator[str]:
        return iter(self._terms)

    def __len__(self) -> int:
        return len(self._terms)

    def __repr__(self) -> str:
        return repr(dict(self))


def is_shared(term: Tensor) -> bool:
    """Whether it is the team's: ``[env]`` or ``[env, 1]``."""
    return term.shape[1:].numel() == 1


def earned(reward: Reward, acted: Tensor, joined: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The total and its terms, if some agents are absent. All are ``[env, agent]``.

    An agent earns its own terms if it `acted` in this step, and the team's if it has `joined` in this episode.
    """
    total, terms, all_shared = reward
    shared = [name for name, (_, term) in terms.items() if is_shared(term)]
    whole = Terms(terms, (len(total), total.shape[1]))
    parts = {name: term.where(joined if name in shared else acted, 0.0) for name, term in whole.items()}
    if all_shared or not shared:
        return total.where(joined if all_shared else acted, 0.0), parts
    return total.where(acted, functools.reduce(torch.add, (parts[name] for name in shared))), parts
