"""Checking a group's actions against its space and mask, and drawing random legal ones."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, MultiBinary
from torch import Tensor

from covey.core import spaces
from covey.core.heads import Head
from covey.core.ranges import Bounds
from covey.core.spaces import Leaf
from covey.core.step import Frame, Group, heads_of
from covey.util import nested
from covey.util.nested import Nested
from covey.util.tracing import avoids_reads, finds

_BEYOND_TORCH = "LQg"  # uint64 and longdouble, whose bounds may lie between or past those of tensors


class ActionRules:
    """The rules that one group's actions must follow."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group = group
        self._device = device
        self.heads = heads_of(group)
        self._pairs = [(head, None if head.box is None else Bounds(head.box, device)) for head in self.heads]
        self._name = f"group {group.name!r}: action"
        boxes = {head.path: bounds for head, bounds in self._pairs if bounds is not None}
        leaves = list(spaces.leaves(group.action_space))
        self._leaf_bounds = [boxes.get(path) for path, _ in leaves]
        self._narrow = [_narrower(leaf, boxes.get(path)) for path, leaf in leaves]

    def read(self, action: Nested, acting: Tensor | None, *, clamp: bool = True, detach: bool = True) -> list[Tensor]:
        """`action` as one fresh or unchanged tensor per head, with Box values clamped to their range.

        A fault raises a ValueError, or in compiled code a flag, unless the agent is not `acting`: then its value
        becomes harmless. With no `acting`, all are, and `action` must be `canonical`.
        """
        batch = nested.tensors(action)[0].shape[:2] if acting is None else acting.shape
        values, traced = self.heads.read(action, batch, self._device, self._name), avoids_reads()
        for i, (head, bounds) in enumerate(self._pairs):
            value = values[i]
            if bounds is None:
                if traced or (ends := torch.aminmax(value)).min.item() < 0 or ends.max.item() >= head.n:
                    bad = (value < 0) | (value >= head.n)
                    value = self._excuse(head, value, bad, acting, f"one of {head.n} choices")
            elif bounds.range.whole:
                value = self._excuse(head, value, value.isnan(), acting, "a number")
                value = bounds.clamp(value) if clamp else value
            else:
                value = value.detach() if detach and value.requires_grad else value
                value = bounds.clamp(value) if clamp else value
                if traced or not math.isfinite((value if detach else value.detach()).sum().item()):
                    value = self._excuse(head, value, ~value.isfinite(), acting, "a finite number")
            values[i] = value
        return values

    def checked(self, action: Nested, acting: Tensor | None = None, mask: Nested = None) -> Nested:
        """What `read` gives, nested like its space. An action that breaks the `mask` is a fault too."""
        values = self.read(action, acting)
        if mask is not None:
            self.count_illegal(values, acting, mask, refuse=True)
        return self.heads.join(values)

    def canonical(self, action: Nested, batch: Sequence[int]) -> Nested:
        """`action` in the usual dtypes, if it has the right form. Its numbers are not looked at."""
        return self.heads.join(self.heads.read(action, batch, self._device, self._name))

    def count_illegal(self, values: Sequence[Tensor], acting: Tensor | None, mask: Nested, *, refuse: bool) -> int:
        """How many acting agents break their mask. With `refuse`, the first of them raises a ValueError."""
        offenders = None
        for head, value, part in zip(self.heads, values, self.heads.masks(mask), strict=True):
            if (legal := head.legal(part, values)) is None:
                continue
            allowed = legal.gather(-1, value.unsqueeze(-1))
            if (not avoids_reads() and allowed.all()) or not finds(illegal := _among(~allowed.squeeze(-1), acting)):
                continue
            if refuse:
                self._require_choice(head, legal, acting)
                at = tuple(illegal.nonzero()[0].tolist())
                choices = legal[at].nonzero().flatten().tolist()
                raise ValueError(
                    f"{self._locate(head, at)} is choice {value[at].item()}, which is illegal. "
                    f"Its mask allows {choices[:20]}{' and more' if len(choices) > 20 else ''}"
                )
            agents = illegal.reshape(*illegal.shape[:2], -1).any(-1)
            offenders = agents if offenders is None else offenders | agents
        return 0 if offenders is None else int(offenders.sum())

    def require_choices(self, values: Sequence[Tensor], mask: Nested, acting: Tensor) -> None:
        """Refuse a mask that leaves an acting agent nothing to choose."""
        for head, part in zip(self.heads, self.heads.masks(mask), strict=True):
            if (legal := head.legal(part, values)) is not None:
                self._require_choice(head, legal, acting)

    def made_legal(self, action: Nested, frame: Frame) -> Nested:
        """`action`, with the first legal choice in place of each illegal one."""
        values = self.read(action, frame.acting)
        for i, (head, mask) in enumerate(zip(self.heads, self.heads.masks(frame.mask), strict=True)):
            if (legal := head.legal(mask, values)) is not None:
                allowed = legal.gather(-1, values[i][..., None]).squeeze(-1)
                values[i] = values[i].where(allowed, legal.byte().argmax(-1))
        return self.heads.join(values)

    def clamp(self, values: Sequence[Tensor]) -> list[Tensor]:
        return [v if bounds is None else bounds.clamp(v) for v, (_, bounds) in zip(values, self._pairs, strict=True)]

    def clamped(self, action: Nested) -> Nested:
        """Like `clamp`, for an action that is nested like its space."""
        pairs = zip(spaces.split(self.heads.space, action, self._name), self._leaf_bounds, strict=True)
        parts = [bounds.clamp(part) if bounds and isinstance(part, Tensor) else part for part, bounds in pairs]
        return spaces.nest(self.heads.space, parts)

    def narrowed(self, action: Nested) -> Nested:
        """`action` as it is handed out: in the space's own dtype, wherever `contains` would refuse a wider one."""
        if not any(self._narrow):
            return action
        pairs = zip(spaces.split(self.heads.space, action, self._name), self._narrow, strict=True)
        return spaces.nest(self.heads.space, [part if dtype is None else part.to(dtype) for part, dtype in pairs])

    def sample(self, frame: Frame, key: Sequence[int]) -> Nested:
        """`draw`, to be handed out."""
        return self.narrowed(self.draw(frame, key))

    def draw(self, frame: Frame, key: Sequence[int] | torch.Generator) -> Nested:
        """Uniformly random legal actions. With a `key` of numbers, an env's draws do not depend on the batch."""
        values: list[Tensor] = []
        masks = self.heads.masks(frame.mask)
        for i, ((head, bounds), mask) in enumerate(zip(self._pairs, masks, strict=True)):
            shape = (*frame.acting.shape, *head.shape, *([head.n] if head.n else []))
            if isinstance(key, torch.Generator):
                noise = torch.rand(shape, generator=key, device=self._device)
            else:
                noise = torch.from_numpy(np.random.default_rng([*key, i]).random(shape, np.float32)).to(self._device)
            if bounds is None:
                legal = head.legal(mask, values)
                values.append((noise if legal is None else noise.where(legal, -1.0)).argmax(-1))
            else:
                values.append(bounds.draw(noise))
        if not isinstance(key, torch.Generator):  # In training, the env checks them.
            self.require_choices(values, frame.mask, frame.acting)
        return self.heads.join(values)

    def _excuse(self, head: Head, value: Tensor, bad: Tensor, acting: Tensor | None, expected: str) -> Tensor:
        if finds(faults := _among(bad, acting)):
            at = tuple(faults.nonzero()[0].tolist())
            found = "NaN" if value[at].isnan() else value[at].item()
            counted = ", counted from 0" if head.n else ""
            raise ValueError(f"{self._locate(head, at)} must be {expected}{counted}, got {found}")
        return value.masked_fill(bad, 0)

    def _require_choice(self, head: Head, legal: Tensor, acting: Tensor | None) -> None:
        if finds(stuck := _among(~legal.any(-1), acting)):
            at = tuple(stuck.nonzero()[0].tolist())
            raise ValueError(
                f"{self._locate(head, at)} has no legal choice: its mask is all false. "
                "For another library's env, the option empty_mask='end' ends such an episode"
            )

    def _locate(self, head: Head, at: tuple[int, ...]) -> str:
        env, agent, *entry = at
        return f"env {env}, agent {self._group.name}_{agent}: {head.name}{entry or ''}"


def as_members(leaf: Leaf, values: np.ndarray) -> np.ndarray:
    """Checked actions ``[..., *leaf.shape]``, as a new array whose items that space contains."""
    members = values.astype(leaf.dtype)
    if members.dtype.char in _BEYOND_TORCH and isinstance(leaf, Box):
        members.clip(leaf.low, leaf.high, out=members)
    return members


def _narrower(leaf: Leaf, bounds: Bounds | None) -> torch.dtype | None:
    assert leaf.dtype is not None
    held = "int64" if bounds is None else str(bounds.range.dtype).removeprefix("torch.")
    return None if isinstance(leaf, MultiBinary) or np.can_cast(held, leaf.dtype) else getattr(torch, leaf.dtype.name)


def _among(flags: Tensor, acting: Tensor | None) -> Tensor:
    """`flags` ``[env, agent, ...]``, cleared for agents that are not `acting`."""
    return flags if acting is None else flags & acting.reshape(*acting.shape, *[1] * (flags.ndim - 2))
