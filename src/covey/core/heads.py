"""An action space as a flat list of heads: the one place that knows how masks mirror actions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import Tensor

from covey.core import spaces
from covey.core.nested import Nested, Path, label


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

    @property
    def name(self) -> str:
        return label("action", self.path)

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
    """The heads of an action space, and conversion between nested actions and one tensor per head."""

    def __init__(self, space: spaces.Space, parents: Mapping[Path, Path]) -> None:
        self.space = space
        self._leaves = list(spaces.leaves(space))
        self._heads = [head for path, leaf in self._leaves for head in _heads_of(path, leaf)]
        self._lone = not isinstance(space, Dict | Tuple)
        starts = [getattr(leaf, "start", 0) for _, leaf in self._leaves]
        self._starts = [torch.as_tensor(start).long() if np.any(start) else None for start in starts]
        paths = [head.path for head in self._heads]
        choices = [head.path for head in self._heads if head.n and not head.shape]
        for child, parent in parents.items():
            if child not in choices or parent not in choices[: choices.index(child)]:
                raise ValueError(
                    f"{label('action', child)} cannot depend on {label('action', parent)}: "
                    "both must be single discrete choices, and the parent must come first"
                )
            at = paths.index(child)
            self._heads[at] = replace(self._heads[at], parent=paths.index(parent))

    def __iter__(self) -> Iterator[Head]:
        return iter(self._heads)

    def read(self, action: Nested, batch: Sequence[int], device: torch.device, name: str) -> list[Tensor]:
        """One tensor per head, ``[*batch, ...]``, or a ValueError that says what is wrong with `action`.

        A Box becomes float32. A choice becomes int64, counted from 0 whatever its space's `start`.
        """
        values: list[Tensor] = []
        parts = [action] if self._lone else spaces.split(self.space, action, name)
        for i, (path, leaf) in enumerate(self._leaves):
            where = label(name, path) if path else name
            part = spaces.as_tensor(parts[i], (*batch, *(leaf.shape or ())), device, where)
            if isinstance(leaf, Box):
                values.append(part.detach().float() if part.requires_grad or part.dtype != torch.float32 else part)
                continue
            if part.is_floating_point():
                raise ValueError(f"{where} must be integers for {leaf}, got {part.dtype}")
            index = self._shift(part.long(), i, -1)
            values.extend(index.unbind(-1) if isinstance(leaf, MultiDiscrete) else [index])
        return values

    def join(self, values: Sequence[Tensor]) -> Nested:
        """The inverse of `read`."""
        rest, parts = iter(values), []
        for i, (_, leaf) in enumerate(self._leaves):
            part = torch.stack([next(rest) for _ in leaf.nvec], -1) if type(leaf) is MultiDiscrete else next(rest)
            parts.append(self._shift(part, i, +1))
        return parts[0] if self._lone else spaces.assemble(self.space, lambda *_: parts.pop(0))

    def masks(self, mask: Nested) -> list[Tensor | None]:
        """One mask, or None, per head."""
        found = []
        for head in self._heads:
            part = mask
            for key in head.path:
                part = None if part is None else part[key]
            found.append(part)
        return found

    def mask_shape(self, head: Head) -> tuple[int, ...]:
        """The axes of a head's mask after ``[env, agent]``."""
        rows = () if head.parent is None else (self._heads[head.parent].n,)
        return (*rows, *head.shape, head.n)

    def conform_mask(self, mask: Nested, batch: tuple[int, ...], device: torch.device, name: str) -> Nested:
        """`mask` as bool tensors that mirror the action space, or a ValueError that says how it does not."""
        by_path = {head.path: head for head in self._heads}

        def conform(space: Any, part: Any, path: Path) -> Nested:
            if part is None:
                return None
            where = label(name, path)
            if head := by_path.get(path):
                if head.box is not None:
                    raise ValueError(f"{where} must be None, because a Box action cannot be masked")
                return spaces.as_tensor(part, (*batch, *self.mask_shape(head)), device, where).bool()
            if isinstance(space, Dict):
                if not isinstance(part, Mapping) or not set(part) <= set(space):
                    raise ValueError(f"{where} must be a dict with keys among {list(space)}")
                return {key: conform(space[key], part.get(key), (*path, key)) for key in space}
            if not isinstance(part, tuple | list) or len(part) != len(space):
                raise ValueError(f"{where} must be a tuple of {len(space)} masks, one for each head")
            inner = space.spaces if isinstance(space, Tuple) else [None] * len(space)
            return tuple(conform(inner[i], each, (*path, i)) for i, each in enumerate(part))

        return conform(self.space, mask, ())

    def _shift(self, value: Tensor, leaf: int, sign: int) -> Tensor:
        start = self._starts[leaf]
        return value if start is None else value + sign * start.to(value.device)


def _heads_of(path: Path, leaf: spaces.Leaf) -> list[Head]:
    if isinstance(leaf, Discrete):
        return [Head(path, (), int(leaf.n))]
    if isinstance(leaf, MultiBinary):
        return [Head(path, leaf.shape, 2)]
    if isinstance(leaf, MultiDiscrete) and leaf.nvec.ndim == 1:
        return [Head((*path, i), (), int(n), may_be_empty=True) for i, n in enumerate(leaf.nvec)]
    if isinstance(leaf, Box) and np.issubdtype(leaf.dtype, np.floating):
        return [Head(path, leaf.shape, box=leaf)]
    raise ValueError(
        f"{label('action', path)} is {leaf}, which is not supported. Use a float Box or a flat MultiDiscrete"
    )
