"""An action space as a flat list of heads: the one place that knows how masks mirror actions."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from covey.core import spaces
from covey.core.ranges import Range, Scale
from covey.util.nested import Nested, Path, label
from covey.util.tracing import is_tracing

_BITS = "0 (forced off), 1 (forced on) and 2 (free)"
_PAIRS = "[may be 0, may be 1]"
_MOST_FORCED_MASKS = 50  # If none of the first so many leaves a bit free, they are not in Gymnasium's form.


@dataclass(frozen=True)
class Head:
    """One decision within an action: a Box, a Discrete, a MultiBinary, or one entry of a MultiDiscrete."""

    path: Path
    """Where its mask lies within the group's mask."""
    shape: tuple[int, ...]
    """The axes of its value after ``[env, agent]``."""
    n: int = 0
    """The number of choices, which are counted from 0; none for a Box."""
    box: Box | None = None
    may_be_empty: bool = False
    """Whether a mask with no legal choice means "unused" (then 0 is legal) rather than a fault."""
    parent: int | None = None
    """The index of the earlier head whose choice picks the row of this head's mask."""
    scale: Scale | None = field(default=None, compare=False, repr=False)
    """For a Box."""

    @property
    def name(self) -> str:
        return label("action", self.path)

    @property
    def is_single_choice(self) -> bool:
        return self.n > 0 and not self.shape

    def row(self, table: Tensor, chosen: Sequence[Tensor]) -> Tensor:
        """For a conditional head, the row of ``[..., n_parent, n]`` that the values `chosen` so far pick."""
        if self.parent is None:
            return table
        index = chosen[self.parent][..., None, None].expand(*table.shape[:-2], 1, self.n)
        return table.gather(-2, index).squeeze(-2)

    def legal(self, mask: Tensor | None, chosen: Sequence[Tensor]) -> Tensor | None:
        """Which choices are legal, ``[..., *shape, n]``, given the values `chosen` for earlier heads."""
        if mask is None:
            return None
        return self.fall_back(self.row(mask, chosen)) if self.may_be_empty else self.row(mask, chosen)

    @staticmethod
    def fall_back(legal: Tensor) -> Tensor:
        """`legal`, but with choice 0 allowed wherever no other is."""
        return torch.cat([legal[..., :1] | ~legal.any(-1, keepdim=True), legal[..., 1:]], -1)


class Heads:
    """The heads of an action space, parents first, and conversion between nested values and one per head."""

    def __init__(self, space: spaces.Space, parents: Mapping[Path, Path], *, literal: bool = False) -> None:
        """`literal` is as for `Scale.of`."""
        self.space = space
        self._lone = not isinstance(space, Dict | Tuple)
        self._leaves = list(spaces.leaves(space))
        found = [head for path, leaf in self._leaves for head in _heads_of(path, leaf, literal)]
        choices = {head.path for head in found if head.is_single_choice}
        if odd := {*parents, *parents.values()} - choices:
            raise ValueError(
                f"{label('action', odd.pop())} is not a single discrete choice, so it cannot be in parents"
            )
        # Gymnasium sorts a Dict's keys, so a space's own order may put a head before its parent.
        self._order = sorted(range(len(found)), key=lambda i: _depth(found[i].path, parents))
        paths = [found[i].path for i in self._order]
        self._heads = [
            replace(head, parent=paths.index(parents[head.path])) if head.path in parents else head
            for head in (found[i] for i in self._order)
        ]
        self._unorder = sorted(range(len(found)), key=self._order.__getitem__)
        self._index = {head.path: i for i, head in enumerate(self._heads)}
        self._only_shape = self.mask_shape(found[0]) if len(found) == 1 and found[0].n else "none"
        starts = [getattr(leaf, "start", 0) for _, leaf in self._leaves]
        self._starts = [torch.tensor(np.array(start).astype(np.int64)) if np.any(start) else None for start in starts]
        self._dtypes = [Range(leaf).dtype if isinstance(leaf, Box) else None for _, leaf in self._leaves]
        self._below: dict[Path, list[int]] = {}  # the choices under each path, in the space's order
        for i in self._unorder:
            for depth in range(len(self._heads[i].path) + 1) if self._heads[i].n else ():
                self._below.setdefault(self._heads[i].path[:depth], []).append(i)
        self._in_gymnasium_form: set[int] = set()  # the MultiBinary heads whose masks are known to be
        self._forced_masks: Counter[int] = Counter()  # for each of the others, how many it has had

    def __iter__(self) -> Iterator[Head]:
        return iter(self._heads)

    def read(self, action: Nested, batch: Sequence[int], device: torch.device, name: str) -> list[Tensor]:
        """One tensor per head, ``[*batch, ...]``, or a ValueError that says what is wrong with `action`.

        A Box takes the dtype of its `Range`, but is not rounded. A choice becomes int64, counted from 0 whatever its
        space's `start`.
        """
        values: list[Tensor] = []
        parts = [action] if self._lone else spaces.split(self.space, action, name)
        for i, (path, leaf) in enumerate(self._leaves):
            where = label(name, path) if path else name
            part = spaces.as_tensor(parts[i], (*batch, *(leaf.shape or ())), device, where)
            if (dtype := self._dtypes[i]) is not None:
                keep = part.dtype == dtype or (dtype == torch.int64 and part.is_floating_point())
                values.append(part if keep else part.to(dtype))
                continue
            if part.is_floating_point():
                raise ValueError(f"{where} must be integers for {leaf}, got {part.dtype}")
            index = self._shift(part.long(), i, -1)
            if isinstance(leaf, MultiDiscrete):
                values.extend((index if leaf.nvec.ndim == 1 else index.reshape(*batch, leaf.nvec.size)).unbind(-1))
            else:
                values.append(index)
        return [values[i] for i in self._order]

    def join(self, values: Sequence[Tensor]) -> Nested:
        """The inverse of `read`."""
        rest, parts = map(values.__getitem__, self._unorder), []
        for i, (_, leaf) in enumerate(self._leaves):
            if isinstance(leaf, MultiDiscrete):
                part = torch.stack([next(rest) for _ in range(leaf.nvec.size)], -1)
                part = part if leaf.nvec.ndim == 1 else part.reshape((*part.shape[:-1], *leaf.shape))
            else:
                part = next(rest)
            parts.append(self._shift(part, i, +1))
        return parts[0] if self._lone else spaces.assemble(self.space, lambda *_: parts.pop(0))

    def mask_shape(self, head: Head) -> tuple[int, ...]:
        """The axes of a head's mask after ``[env, agent]``."""
        rows = () if head.parent is None else (self._heads[head.parent].n,)
        return (*rows, *head.shape, head.n)

    def masks(self, mask: Nested) -> list[Tensor | None]:
        """One mask, or None, per head, from a mask that is known to mirror the space."""
        return [part_at(mask, head.path) for head in self._heads]

    def join_masks(self, masks: Sequence[Any]) -> Nested:
        """The inverse of `masks`."""

        def make(path: Path, axes: tuple[int, ...]) -> Any:
            return tuple(make((*path, i), axes[1:]) for i in range(axes[0])) if axes else masks[self._index[path]]

        if all(mask is None for mask in masks):
            return None
        return spaces.assemble(self.space, lambda at, leaf: make(at, leaf.shape * isinstance(leaf, MultiDiscrete)))

    def read_masks(
        self, mask: Any, batch: tuple[int, ...], as_array: Callable[[Any], Any], name: str, *, inverted: bool = False
    ) -> list[Any]:
        """One array, or None, per head, or a ValueError that says how `mask` does not fit the space.

        At any level, the masks of all the heads below may be given flat, joined along one axis. A MultiBinary's
        may have its own shape, as Gymnasium's does, unless the caller takes the result to be `inverted`.
        """
        if not batch and getattr(mask, "shape", None) == self._only_shape:  # The commonest case, once per agent.
            return [as_array(mask)]
        found: list[Any] = [None] * len(self._heads)

        def visit(space: Any, part: Any, path: Path) -> None:
            if part is None:
                return
            if isinstance(space, Dict) and isinstance(part, Mapping):
                if not set(part) <= set(space):
                    raise ValueError(f"{label(name, path)} must have keys among {list(space)}, got {list(part)}")
                for key in part:
                    visit(space[key], part[key], (*path, key))
            elif isinstance(space, Tuple) and _is_list_of_masks(part, len(space)):
                for i, each in enumerate(part):
                    visit(space[i], each, (*path, i))
            else:
                visit_grid(space.shape if isinstance(space, MultiDiscrete) else (), part, path)

        def visit_grid(axes: tuple[int, ...], part: Any, path: Path) -> None:
            if axes and _is_list_of_masks(part, axes[0]):
                for i, each in enumerate(part):
                    visit_grid(axes[1:], each, (*path, i))
            elif part is not None:
                if path not in self._below:
                    raise ValueError(f"{label(name, path)} must be None, because a Box action cannot be masked")
                self._read_array(as_array(part), path, batch, axes, name, found, inverted)

        visit(self.space, mask, ())
        return found

    def conform_mask(self, mask: Nested, batch: tuple[int, ...], device: torch.device, name: str) -> Nested:
        """`mask` as bool tensors that mirror the action space. See `read_masks`."""
        if mask is None:
            return None
        masks = self.read_masks(mask, batch, lambda part: spaces.as_tensor(part, None, device, name), name)
        for part in masks:
            if part is not None and part.dtype != torch.bool:
                require_binary(part, name)
        return self.join_masks([None if part is None else part.bool() for part in masks])

    def _read_array(
        self,
        array: Any,
        path: Path,
        batch: tuple[int, ...],
        axes: tuple[int, ...],
        name: str,
        found: list[Any],
        inverted: bool,
    ) -> None:
        """`axes` are those of the MultiDiscrete entries at `path`, if that is what lies there."""
        below = self._below[path]
        shapes = [self.mask_shape(self._heads[i]) for i in below]
        if len(below) == 1 and array.shape == (*batch, *shapes[0]):
            found[below[0]] = array
            return
        if len(below) == 1 and (bits := self._heads[below[0]].shape) and array.shape == (*batch, *bits):
            if inverted:
                raise ValueError(f"with invert_mask, {label(name, path)} must have a pair for each bit")
            found[below[0]] = self._read_bits(below[0], array, label(name, path))
            return
        if axes and len(set(shapes)) == 1 and array.shape == (*batch, *axes, *shapes[0]):  # Heads of one size, stacked.
            array = array.reshape(*batch, len(below) * math.prod(shapes[0]))
        sizes = [math.prod(shape) for shape in shapes]
        if array.shape != (*batch, sum(sizes)):
            expected = [*batch, *shapes[0]] if len(below) == 1 else f"{[*batch, sum(sizes)]}, or one part per head"
            raise ValueError(f"{label(name, path)} must have shape {expected}, got {list(array.shape)}")
        start = 0
        for i, shape, size in zip(below, shapes, sizes, strict=True):
            found[i] = array[..., start : start + size].reshape(*batch, *shape)
            start += size

    def _read_bits(self, head: int, mask: Any, name: str) -> Any:
        """``[..., *shape, 2]``, from Gymnasium's form. Until a 2 is seen, a 1 might have meant "may be set"."""
        kind = str(mask.dtype).removeprefix("torch.")
        if not is_tracing():
            if (odd := (mask != 0) & (mask != 1) & (mask != 2)).any():
                raise ValueError(f"{name} must hold only {_BITS}, got {mask[odd].flatten()[0].item()}")
            if kind == "bool" or not (head in self._in_gymnasium_form or (mask == 2).any()):
                advice = f"If 1 means that a bit may be set, give 2 * mask, or a pair for each bit: {_PAIRS}"
                if kind != "int8":
                    raise ValueError(f"{name} is ambiguous: Gymnasium's mask is int8, with {_BITS}. {advice}")
                self._forced_masks[head] += math.prod(mask.shape) // math.prod(self._heads[head].shape)
                if self._forced_masks[head] > _MOST_FORCED_MASKS:
                    raise ValueError(f"{name} never leaves a bit free: as in Gymnasium, it holds {_BITS}. {advice}")
            else:
                self._in_gymnasium_form.add(head)
        stack: Any = torch.stack if isinstance(mask, Tensor) else np.stack
        return stack([mask != 1, mask != 0], -1)

    def _shift(self, value: Tensor, leaf: int, sign: int) -> Tensor:
        start = self._starts[leaf]
        return value if start is None else value + sign * start.to(value.device)


def part_at(mask: Any, path: Path) -> Any:
    for key in path:
        mask = None if mask is None else mask[key]
    return mask


def require_binary(mask: Any, name: str) -> None:
    """Refuse the likes of 0 and minus infinity, which would read as the opposite of what was meant."""
    if not is_tracing() and (odd := (mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name} must hold only 1 (legal) and 0 (illegal), got {mask[odd].flatten()[0].item()}")


def _is_list_of_masks(part: Any, count: int) -> bool:
    if isinstance(part, np.ndarray):  # Heads of one size, stacked.
        return part.ndim == 2 and len(part) == count
    return isinstance(part, tuple | list) and len(part) == count and not any(map(np.isscalar, part))


def _depth(path: Path, parents: Mapping[Path, Path]) -> int:
    for depth in range(len(parents) + 1):
        if path not in parents:
            return depth
        path = parents[path]
    raise ValueError(f"{label('action', path)} depends on itself, through parents")


def _heads_of(path: Path, leaf: spaces.Leaf, literal: bool) -> list[Head]:
    if isinstance(leaf, Discrete):
        return [Head(path, (), int(leaf.n))]
    if isinstance(leaf, MultiBinary):
        return [Head(path, leaf.shape, 2)]
    if isinstance(leaf, MultiDiscrete):
        return [Head((*path, *at), (), int(n), may_be_empty=True) for at, n in np.ndenumerate(leaf.nvec)]
    return [Head(path, leaf.shape, box=leaf, scale=Scale.of(leaf, literal=literal))]
