"""Action values over any space of choices."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from covey.core.heads import Head, Heads
from covey.nn.distribution import ActionDistribution
from covey.util.moments import Moments
from covey.util.nested import Nested


class ValueScale(nn.Module):
    """The return that a network's output of 1 stands for: the root mean square of the `returns` seen so far."""

    def __init__(self) -> None:
        super().__init__()
        self.returns = Moments()

    def forward(self) -> Tensor:
        return (self.returns.std.square() + self.returns.mean.float().square()).sqrt()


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

    def best(self, mask: Nested) -> list[Tensor]:
        """The legal action of the highest value."""
        return self.policy(mask).mode()

    def highest(self, mask: Nested) -> Tensor:
        """``[...]``: the value of the best legal action."""
        return self.of(self.best(mask))

    def policy(self, mask: Nested, temperature: float | None = None) -> ActionDistribution:
        """Its `mode` is the best legal action. With a `temperature`, it is instead the Boltzmann distribution."""
        return ActionDistribution(self._heads, self._scores(mask, temperature), mask)

    def expected(self, policy: ActionDistribution) -> tuple[Tensor, Tensor | None]:
        """The mean value over the choices of `policy`, exactly; and their entropy, if there are any."""
        assert self._base is not None
        if not self._tables:
            return self._base, None
        mean, entropy = policy.expect(self._tables)
        return self._base + mean, entropy

    def by_head(self, mask: Nested) -> list[Tensor | None]:
        """For each head, shaped like its mask: the value of the best legal action that makes each choice.

        It is minus infinity for an illegal choice, and None for a Box.
        """
        heads, total = list(self._heads), self._base
        # First, by how much each choice falls short of the best action; then the best action's value is added.
        tables: dict[int, Tensor] = {}
        for i, (head, score, legal) in enumerate(zip(heads, self._scores(mask), self._heads.masks(mask), strict=True)):
            if not head.n:
                continue
            score = score if legal is None else score.where(Head.fall_back(legal), -math.inf)
            best = score.amax(-1, keepdim=True)
            tables[i] = score - best
            if head.parent is None:
                best = best.sum(tuple(range(-1 - len(head.shape), 0)))
                total = best if total is None else total + best
            else:
                above = tables[head.parent]
                tables[i] = tables[i] + (above if heads[head.parent].parent is None else above.amax(-2))[..., None]
        assert total is not None
        spread = {i: t + total.reshape(*total.shape, *[1] * (t.ndim - total.ndim)) for i, t in tables.items()}
        return [spread.get(i) for i in range(len(heads))]

    def _scores(self, mask: Nested, temperature: float | None = None) -> list[Any]:
        """For each head but a Box, its table, in which a choice is also worth what it lets the next head choose."""
        tables = iter([table / temperature for table in self._tables] if temperature else self._tables)
        scores: list[Any] = [next(tables) if head.n else None for head in self._heads]
        for i, (head, legal) in reversed(list(enumerate(zip(self._heads, self._heads.masks(mask), strict=True)))):
            if head.parent is not None:
                rows = scores[i] if legal is None else scores[i].where(Head.fall_back(legal), -math.inf)
                best, parent = rows.logsumexp(-1) if temperature else rows.amax(-1), scores[head.parent]
                scores[head.parent] = parent + (best if parent.ndim == best.ndim else best[..., None, :])
        return scores
