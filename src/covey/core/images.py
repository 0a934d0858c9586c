"""Which parts of an observation are images, or stacks of them, and which of their axes are the sides."""

import math
from typing import NamedTuple

import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from covey.core.spaces import Leaf

_SMALLEST_SIDE = 5  # pixels


class Layout(NamedTuple):
    """Every axis but the two sides counts as channels, a stack's frames too."""

    shape: tuple[int, ...]
    rows: int
    """The axis of the first side. The other follows it."""

    @property
    def sides(self) -> tuple[int, ...]:
        return self.shape[self.rows : self.rows + 2]

    @property
    def channels(self) -> int:
        return math.prod(self.shape) // math.prod(self.sides)

    @property
    def channel_axis(self) -> int:
        return -3 if self.rows == len(self.shape) - 2 else -1

    def to_planes(self, image: Tensor) -> Tensor:
        """From ``[batch, *shape]`` to ``[batch, channel, row, column]``."""
        last = len(self.shape)
        return image.movedim((self.rows + 1, self.rows + 2), (last - 1, last)).flatten(1, -3)

    def from_planes(self, planes: Tensor) -> Tensor:
        last, others = len(self.shape), (*self.shape[: self.rows], *self.shape[self.rows + 2 :])
        return torch.unflatten(planes, 1, others).movedim((last - 1, last), (self.rows + 1, self.rows + 2))


def layout_of(leaf: Leaf, *, stacks: bool = True) -> Layout | None:
    """An image has three axes, of which two neighbours are at least 5 long. A stack has more, before or after those."""
    if not isinstance(leaf, Box | MultiBinary) or len(leaf.shape) < 3 or (len(leaf.shape) > 3 and not stacks):
        return None
    if (rows := _rows(*leaf.shape[-3:])) is not None:
        return Layout(leaf.shape, len(leaf.shape) - 3 + rows)
    return Layout(leaf.shape, 0) if _rows(*leaf.shape[:3]) == 0 else None


def _rows(first: int, middle: int, last: int) -> int | None:
    channels_last = first == middle or (middle != last and last <= first)
    return int(not channels_last) if min(middle, first if channels_last else last) >= _SMALLEST_SIDE else None
