"""The last layer of a network, and how its packed outputs become the parts of an `ActionDistribution`."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.core.heads import Head, Heads
from covey.nn.distribution import ActionDistribution, Gaussian, range_of
from covey.nn.layers import linear
from covey.util.nested import Nested


class ActionLayer(nn.Module):
    """From features to the `parts` of an `ActionDistribution`, packed along one axis.

    A Box is scaled to its range, and its log standard deviation is learned apart from the observation.
    """

    def __init__(self, heads: Heads, features: int, initial_std: float) -> None:
        super().__init__()
        self.linear = linear(features, sum(map(math.prod, _shapes(heads))), gain=0.01)  # Start close to uniform.
        nn.init.zeros_(self.linear.bias)
        continuous = sum(math.prod(head.shape) for head in heads if head.box is not None)
        self.log_std = nn.Parameter(torch.full((continuous,), math.log(initial_std)))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.linear(features), self.log_std


class Splitter:
    """Splits the last axis of a network's `size` outputs into parts of these shapes."""

    def __init__(self, shapes: Iterable[tuple[int, ...]]) -> None:
        self._shapes = list(shapes)
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self.size = sum(self._sizes)

    def __call__(self, outputs: Tensor) -> list[Tensor]:
        if len(self._shapes) == 1 == len(self._shapes[0]):  # The commonest case, at every step.
            return [outputs]
        flat = outputs.split(self._sizes, -1) if len(self._sizes) > 1 else [outputs] * len(self._sizes)
        pairs = zip(flat, self._shapes, strict=True)
        return [part if len(shape) == 1 else part.reshape((*part.shape[:-1], *shape)) for part, shape in pairs]


class Unpacker:
    """Turns an `ActionLayer`'s outputs into an `ActionDistribution`."""

    def __init__(self, heads: Heads, device: torch.device) -> None:
        self._heads, self._outputs = heads, Splitter(_shapes(heads))
        self._ranges = {i: _centre_and_half(head, device) for i, head in enumerate(heads) if not head.n}
        self.is_box = [not h.n for h, shape in zip(heads, _shapes(heads), strict=True) for _ in range(math.prod(shape))]
        """For each output."""
        self._log_stds = Splitter(head.shape for head in heads if not head.n)

    def __call__(self, outputs: Tensor, log_std: Tensor, mask: Nested) -> ActionDistribution:
        parts: list[Any] = self._outputs(outputs)
        for (i, scale), spread in zip(self._ranges.items(), self._log_stds(log_std), strict=True):
            if scale is None:
                parts[i] = Gaussian(parts[i], spread)
            else:
                centre, half = scale
                parts[i] = Gaussian(centre + half * parts[i], spread + half.log())
        return ActionDistribution(self._heads, parts, mask)


class Tables(Splitter):
    """Splits a network's outputs into a table for each head that is a choice, shaped like that head's mask."""

    def __init__(self, heads: Heads) -> None:
        super().__init__(heads.mask_shape(head) for head in heads if head.n)
        self._is_choice = [head.n > 0 for head in heads]

    def pack(self, masks: Sequence[Tensor | None], batch: Sequence[int]) -> Tensor:
        """The inverse, for one mask or None per head, of which some is a mask: bool ``[*batch, size]``."""
        true = next(mask for mask in masks if mask is not None).new_ones(())
        choices = [mask for mask, is_choice in zip(masks, self._is_choice, strict=True) if is_choice]
        pairs = zip(choices, self._sizes, strict=True)
        return torch.cat([true.expand(*batch, n) if mask is None else mask.reshape(*batch, n) for mask, n in pairs], -1)


class TablesAndPairs(Splitter):
    """For each head: a choice's table, or a pair for a Box's mean and deviation. The tables' outputs come first."""

    def __init__(self, heads: Heads) -> None:
        tables = [heads.mask_shape(head) for head in heads if head.n]
        super().__init__([*tables, *(head.shape for head in heads if not head.n for _ in range(2))])
        self._heads, self._tables = heads, len(tables)

    def __call__(self, outputs: Tensor) -> list[Any]:
        parts = super().__call__(outputs)
        tables, numbers = iter(parts), iter(parts[self._tables :])
        return [next(tables) if head.n else (next(numbers), next(numbers)) for head in self._heads]


def _shapes(heads: Heads) -> list[tuple[int, ...]]:
    return [head.shape if head.box is not None else heads.mask_shape(head) for head in heads]


def _centre_and_half(head: Head, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """None if that would change nothing."""
    centre, half = range_of(head, device)
    return (centre, half) if centre.any() or (half != 1).any() else None
