"""The last layer of a network, and how its packed outputs become the parts of an `ActionDistribution`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from covey.core.heads import Head, Heads
from covey.nn.distribution import ActionDistribution, Gaussian, range_of
from covey.nn.layers import linear, make_orthogonal, require_room
from covey.util.nested import Nested

_LOG_STD = (-10.0, 2.0)


class ActionLayer(nn.Module):
    """From features to the `parts` of an `ActionDistribution`, packed along one axis.

    A Box is scaled to its range, and its log standard deviation is learned apart from the observation.
    """

    def __init__(self, heads: Heads, features: int, initial_std: float) -> None:
        super().__init__()
        require_room(features, outputs := sum(math.prod(shape) for shape in _shapes(heads)))
        self.linear = nn.Linear(features, outputs)
        make_orthogonal(self.linear.weight, 0.01)  # Start close to uniform.
        nn.init.zeros_(self.linear.bias)
        continuous = sum(math.prod(head.shape) for head in heads if head.box is not None)
        self.log_std = nn.Parameter(torch.full((continuous,), math.log(initial_std)))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.linear(features), self.log_std


class Unpacker:
    """Turns an `ActionLayer`'s outputs into an `ActionDistribution`."""

    def __init__(self, heads: Heads, device: torch.device) -> None:
        self._heads = heads
        self._shapes = _shapes(heads)
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._std_sizes = [0 if head.box is None else math.prod(head.shape) for head in heads]
        self._ranges = [None if head.box is None else _centre_and_half(head, device) for head in heads]

    def __call__(self, outputs: Tensor, log_std: Tensor, mask: Nested) -> ActionDistribution:
        parts: list[Tensor | Gaussian] = []
        pieces = zip(_split(outputs, self._sizes), _split(log_std, self._std_sizes), strict=True)
        for head, shape, scaling, (piece, spread) in zip(self._heads, self._shapes, self._ranges, pieces, strict=True):
            piece = _unflatten(piece, shape)
            if head.box is None:
                parts.append(piece)
            elif scaling is None:
                parts.append(Gaussian(piece, _unflatten(spread, shape)))
            else:
                centre, half = scaling
                parts.append(Gaussian(centre + half * piece, _unflatten(spread, shape) + half.log()))
        return ActionDistribution(self._heads, parts, mask)


class Tables:
    """Splits a network's outputs into a table for each head that is a choice, shaped like that head's mask."""

    def __init__(self, heads: Heads) -> None:
        self._shapes = [heads.mask_shape(head) for head in heads if head.n]
        self._sizes = [math.prod(shape) for shape in self._shapes]
        self._is_choice = [head.n > 0 for head in heads]
        self.size = sum(self._sizes)

    def __call__(self, outputs: Tensor) -> list[Tensor]:
        pieces = _split(outputs, self._sizes) if self._sizes else ()
        return [_unflatten(piece, shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    def pack(self, masks: Sequence[Tensor | None], batch: Sequence[int]) -> Tensor:
        """The inverse, for one mask or None per head, of which some is a mask: bool ``[*batch, size]``."""
        true = next(mask for mask in masks if mask is not None).new_ones(())
        choices = [mask for mask, is_choice in zip(masks, self._is_choice, strict=True) if is_choice]
        pairs = zip(choices, self._sizes, strict=True)
        return torch.cat([true.expand(*batch, n) if mask is None else mask.reshape(*batch, n) for mask, n in pairs], -1)


class SquashedLayer(nn.Module):
    """Like `ActionLayer`, but a Box gets a deviation that depends on the features. `distribution` squashes it."""

    def __init__(self, heads: Heads, features: int, device: torch.device) -> None:
        super().__init__()
        self._heads, self._tables = heads, Tables(heads)
        self._boxes = [head for head in heads if head.box is not None]
        self._sizes = [
            self._tables.size,
            *(math.prod(head.shape) for head in self._boxes for _ in ("mean", "deviation")),
        ]
        self.linear = linear(features, sum(self._sizes), gain=0.01)
        self._ranges = [range_of(head, device) for head in heads if head.box is not None]

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.linear(features)
        return outputs

    def distribution(self, outputs: Tensor, mask: Nested) -> ActionDistribution:
        choices, *numbers = outputs.split(self._sizes, -1)
        tables, gaussians = self._tables(choices), []
        for head, mean, spread, squash in zip(self._boxes, numbers[::2], numbers[1::2], self._ranges, strict=True):
            gaussians.append(
                Gaussian(_unflatten(mean, head.shape), _unflatten(spread.clamp(*_LOG_STD), head.shape), squash)
            )
        parts: list[Tensor | Gaussian] = [tables.pop(0) if head.n else gaussians.pop(0) for head in self._heads]
        return ActionDistribution(self._heads, parts, mask)


class DeterministicLayer:
    """Turns `size` outputs into an `ActionDistribution`: a Box's mean is their tanh, scaled to its range."""

    def __init__(self, heads: Heads, noise: float, device: torch.device) -> None:
        is_box = [
            head.n == 0 for head, shape in zip(heads, _shapes(heads), strict=True) for _ in range(math.prod(shape))
        ]
        self.size, self._unpack = len(is_box), Unpacker(heads, device)
        self._is_box = torch.tensor(is_box, device=device)
        self._log_std = torch.full((sum(is_box),), math.log(noise), device=device)

    def distribution(self, outputs: Tensor, mask: Nested) -> ActionDistribution:
        return self._unpack(outputs.tanh().where(self._is_box, outputs), self._log_std, mask)


def _shapes(heads: Heads) -> list[tuple[int, ...]]:
    return [head.shape if head.box is not None else heads.mask_shape(head) for head in heads]


def _split(packed: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
    return packed.split(list(sizes), -1) if len(sizes) > 1 else [packed]


def _unflatten(flat: Tensor, shape: tuple[int, ...]) -> Tensor:
    return flat if len(shape) == 1 else flat.reshape((*flat.shape[:-1], *shape))


def _centre_and_half(head: Head, device: torch.device) -> tuple[Tensor, Tensor] | None:
    """None if that would change nothing."""
    centre, half = range_of(head, device)
    return (centre, half) if centre.any() or (half != 1).any() else None
