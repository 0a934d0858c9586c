"""From a policy's action to the force that an agent applies."""

from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from covey.core.options import Checked, option
from covey.core.spaces import Space

_INPUTS = 2  # force along x and along y


@dataclass(frozen=True, kw_only=True)
class Controls(Checked):
    """How a team's actions are read. Each option is one value for all inputs, or a value for each.

    A continuous action is the inputs themselves. A discrete one picks a level for each input: an odd
    number of levels puts 0 first, then the rest from ``-range`` to ``range``; an even number has no 0.
    """

    range: float | tuple[float, ...] = option(1.0, "continuous actions are clamped to +/- this", above=0)
    scale: float | tuple[float, ...] = option(1.0, "N per unit of action")
    levels: int | tuple[int, ...] = option(3, "how many values a discrete input can take", least=2, most=1000)
    multidiscrete: bool = option(False, "a choice per input, rather than one among all combinations")


class Decoder:
    """`Controls` at work: the action space, and actions to inputs ``[env, agent, input]``."""

    def __init__(self, controls: Controls, *, continuous: bool, device: torch.device) -> None:
        limit, scale, levels = (_per_input(controls, name) for name in ("range", "scale", "levels"))
        self._scale = None if (scale == 1).all() else torch.tensor(scale, dtype=torch.float32, device=device)
        self._table: Tensor | None = None  # [combination, input]
        self._radix: Tensor | None = None  # [input]
        self.space: Space
        if continuous:
            self.space = spaces.Box(-limit.astype(np.float32), limit.astype(np.float32))
            return
        values = [_levels(n) * most for n, most in zip(levels, limit * scale, strict=True)]
        self._table = torch.cartesian_prod(*values).reshape(-1, len(values)).float().to(device)
        self.space = spaces.Discrete(len(self._table))
        if controls.multidiscrete:
            self.space = spaces.MultiDiscrete(levels)
            self._radix = torch.tensor(len(self._table) // levels.cumprod(), device=device)

    def __call__(self, action: Tensor) -> Tensor:
        if self._table is None:
            return action if self._scale is None else action * self._scale
        return torch.embedding(self._table, action if self._radix is None else (action * self._radix).sum(-1))


def _per_input(controls: Controls, name: str) -> np.ndarray:
    value = getattr(controls, name)
    if isinstance(value, tuple) and len(value) != _INPUTS:
        raise ValueError(f"Controls {name} must be one value, or {_INPUTS} (one per input), got {value}")
    return np.broadcast_to(value, _INPUTS).copy()


def _levels(n: int) -> Tensor:
    values = torch.linspace(-1, 1, n, dtype=torch.float64)
    return torch.cat([values.new_zeros(1), values[: n // 2], values[n // 2 + 1 :]]) if n % 2 else values
