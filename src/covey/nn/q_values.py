"""Action values over any space of choices, and networks that mix a team's into one."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from covey.core.heads import Head, Heads
from covey.core.nested import Nested
from covey.nn.distribution import ActionDistribution
from covey.nn.layers import linear


class QValues:
    """An action's value is `base` plus an entry from each head's table, so the best is found head by head."""

    def __init__(self, heads: Heads, tables: Sequence[Tensor], base: Tensor | None = None) -> None:
        self._heads, self._tables, self._base = heads, tables, base

    def of(self, action: Sequence[Tensor]) -> Tensor:
        """``[...]``, for one value per head. Any Boxes among them have already gone into the tables."""
        total, choices = self._base, [(head, value) for head, value in zip(self._heads, action, strict=True) if head.n]
        for (head, value), table in zip(choices, self._tables, strict=True):
            row = head.row(table, action)
            term = row.gather(-1, value.expand(row.shape[:-1])[..., None]).squeeze(-1)
            term = term.sum(tuple(range(-len(head.shape), 0))) if head.shape else term
            total = term if total is None else total + term
        assert total is not None
        return total

    def policy(self, mask: Nested, temperature: float | None = None) -> ActionDistribution:
        """Its `mode` is the best legal action. With a `temperature`, it is instead the Boltzmann distribution."""
        scores = [table / temperature for table in self._tables] if temperature else list(self._tables)
        for i, (head, legal) in reversed(list(enumerate(zip(self._heads, self._heads.masks(mask), strict=True)))):
            if head.parent is not None:  # A choice is also worth what it lets the next head choose.
                rows = scores[i] if legal is None else scores[i].where(Head.fall_back(legal), -math.inf)
                best, parent = rows.logsumexp(-1) if temperature else rows.amax(-1), scores[head.parent]
                scores[head.parent] = parent + (best if parent.ndim == best.ndim else best[..., None, :])
        return ActionDistribution(self._heads, scores, mask)


class Sum(nn.Module):
    """Value decomposition (Sunehag et al. 2018): the team's value is the sum of its agents'."""

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)


class Monotonic(nn.Module):
    """QMIX (Rashid et al. 2018): a network of the agents' values, whose weights are positive functions of the state."""

    def __init__(self, agents: int, state_features: int, units: int) -> None:
        super().__init__()
        self._sizes = [agents * units, units, units, 1]
        self.hyper = nn.Sequential(
            linear(state_features, 4 * units), nn.ReLU(), linear(4 * units, sum(self._sizes), 0.1)
        )
        with torch.no_grad():  # It starts close to a sum.
            first, _, second, _ = self.hyper[2].bias.split(self._sizes)  # type: ignore[operator]
            first.fill_(units**-0.5)
            second.fill_(units**-0.5)

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        """``[batch, 1]``, from ``[batch, agent]`` and ``[batch, feature]``."""
        first, first_bias, second, second_bias = self.hyper(state).split(self._sizes, -1)
        mixed = (values[..., None] * first.abs().unflatten(1, (values.shape[1], -1))).sum(1) + first_bias
        total: Tensor = (nn.functional.elu(mixed) * second.abs()).sum(-1, keepdim=True) + second_bias
        return total
