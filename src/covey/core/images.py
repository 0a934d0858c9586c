"""Which parts of an observation are images, or stacks of them, and which of their axes are the sides."""

import copy
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from covey.core import spaces
from covey.core.spaces import Leaf, Space
from covey.util.nested import label

ImageAxes: TypeAlias = Literal["channels_last", "channels_first", "flat"]

_SMALLEST_SIDE = 5  # pixels
_LAYOUT = "_covey_layout"  # the attribute in which a leaf keeps its `ImageLayout`, or None


@dataclass(frozen=True, kw_only=True)
class ImageConventions:
    image_sides: Literal["squarest", "longest"] = "squarest"
    """Which axes are taken for an image's sides. The longest are found anew after each connector."""
    image_stacks: Literal["cnn", "flat"] = "cnn"
    cnn_padding: Literal["end", "none"] = "end"


class ImageLayout(NamedTuple):
    """Every axis but the two sides counts as channels, a stack's frames too."""

    shape: tuple[int, ...]
    rows: int
    """The axis of the first side. The other follows it."""
    padded: bool = True
    """Whether a CNN pads its sides to fit the strides, which would otherwise skip the last rows and columns."""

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


def layout_of(leaf: Leaf) -> ImageLayout | None:
    """As it was marked by `with_layouts`. Without a mark, its longest axes are the sides."""
    if _LAYOUT in vars(leaf) or not _has_planes(leaf):
        return vars(leaf).get(_LAYOUT)
    rows = _guess_rows(leaf.shape or (), squarest=False)
    return None if rows is None else ImageLayout(leaf.shape or (), rows)


def with_layouts(space: Space, made_from: Space | None, axes: ImageAxes | None, conventions: ImageConventions) -> Space:
    """`space`, in which each part with three axes or more is marked with how to read them.

    A part keeps the squarest sides of an image that a connector has `made_from`, however many channels it has gained.
    """
    squarest = conventions.image_sides == "squarest"
    earlier = spaces.leaves(made_from) if squarest and made_from is not None else ()
    sources = [layout for _, leaf in earlier if (layout := layout_of(leaf))]

    def marked(leaf: Leaf) -> Leaf:
        if not _has_planes(leaf) or _LAYOUT in vars(leaf):
            return leaf
        shape, leaf = leaf.shape or (), copy.copy(leaf)
        kept = (
            each.rows
            for each in sources
            if len(each.shape) == len(shape) and ImageLayout(shape, each.rows).sides == each.sides
        )
        given = {"channels_last": len(shape) - 3, "channels_first": len(shape) - 2, "flat": None}
        rows = next(kept, given[axes] if axes else _guess_rows(shape, squarest=squarest))
        is_image = rows is not None and (conventions.image_stacks == "cnn" or len(shape) == 3)
        vars(leaf)[_LAYOUT] = ImageLayout(shape, rows or 0, conventions.cnn_padding == "end") if is_image else None
        return leaf

    return spaces.rebuild(space, [marked(leaf) for _, leaf in spaces.leaves(space)])


def readings(space: Space) -> list[str]:
    """In words, how each part with three axes or more is read."""
    found = []
    for path, leaf in spaces.leaves(space):
        if _has_planes(leaf):
            how = "flat, with no CNN"
            if layout := layout_of(leaf):
                order = "channels_first" if layout.channel_axis == -3 else "channels_last"
                how = f"{layout.sides[0]} rows x {layout.sides[1]} columns, {layout.channels} channels ({order})"
            found.append(f"{label('obs', path)} {list(leaf.shape or ())} is read as {how}")
    return found


def _has_planes(leaf: Leaf) -> bool:
    return isinstance(leaf, Box | MultiBinary) and len(leaf.shape) >= 3


def _guess_rows(shape: tuple[int, ...], *, squarest: bool) -> int | None:
    """An image has three axes, of which two neighbours are at least 5 long. A stack has more, before or after those."""
    if (rows := _rows(*shape[-3:], squarest=squarest)) is not None:
        return len(shape) - 3 + rows
    return 0 if _rows(*shape[:3], squarest=squarest) == 0 else None


def _rows(*axes: int, squarest: bool) -> int | None:
    """The channels are the odd axis out, or else the shorter end.

    With `squarest`, a board with more planes than rows, such as 5 x 9 x 26, is known by its sides being more alike.
    """
    first, middle, last = axes
    channels_last = first == middle or (middle != last and last <= first)
    could_be_a_side = first >= _SMALLEST_SIDE or (first == 4 and middle <= 2 * first)
    if squarest and could_be_a_side and max(first / middle, middle / first) < max(last / middle, middle / last):
        channels_last = True
    return int(not channels_last) if min(middle, first if channels_last else last) >= _SMALLEST_SIDE else None
