"""From a policy's action to the inputs of an agent's dynamics, and to the message that it sends."""

import math
from dataclasses import KW_ONLY, dataclass

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from covey.core.spaces import Space
from covey.util.nested import Nested
from covey.util.options import Checked, option

_MOST_COMBINATIONS = 1_000_000


@dataclass(frozen=True, kw_only=True)
class Controls(Checked):
    """How a team's actions are read. The first five options are one value for all inputs, or a value for each.

    A continuous action is the inputs themselves. A discrete one picks a level for each input: an odd
    number of levels puts 0 first, then the rest from ``-range`` to ``range``; an even number has no 0.
    The negative levels reach to `low`; or if that is 0, the levels rise from 0 to ``range``.
    """

    range: float | tuple[float, ...] | None = option(None, "actions go to +/- this; by default the model's", above=0)
    low: float | tuple[float, ...] | None = option(None, "the least action, if that is not -range", most=0)
    scale: float | tuple[float, ...] = option(1.0, "the input per unit of action")
    levels: int | tuple[int, ...] = option(3, "how many values a discrete input can take", least=2, most=1000)
    noise: float | tuple[float, ...] = option(0.0, "the deviation of Gaussian noise, in the input's unit", least=0)
    delay: int = option(0, "steps before an input takes effect; until then it is 0", least=0, most=1000)
    multidiscrete: bool = option(False, "a choice per input, rather than one among all combinations")


@dataclass(frozen=True)
class Radio(Checked):
    """Lets a team speak: each action includes a message, which `World.hear` delivers after the step."""

    channels: int = option(1, "the numbers in a message, or the words to choose from", least=1, most=10_000)
    _: KW_ONLY
    discrete: bool | None = option(None, "one word, sent one-hot, or numbers in [0, 1]; by default as the actions")
    range: float | None = option(None, "m between centres; by default any", above=0)
    noise: float = option(0.0, "the deviation of Gaussian noise on each number that a listener gets", least=0)
    loss: float = option(0.0, "the chance that a listener misses a message", least=0, most=1)
    blocked_by: str | tuple[str, ...] = option((), "the teams through whose bodies no message passes")


def per_input(controls: Controls, name: str, ranges: tuple[float, ...]) -> np.ndarray:
    """An option of `controls`, ``[input]``, for a model with these default `ranges`."""
    if name == "low" and controls.low is None:
        return -per_input(controls, "range", ranges)
    value = ranges if getattr(controls, name) is None else getattr(controls, name)
    if isinstance(value, tuple) and len(value) != len(ranges):
        raise ValueError(f"Controls {name} must be one value, or {len(ranges)} (one per input), got {value}")
    return np.broadcast_to(value, len(ranges)).copy()


class ActionDecoder:
    """The action space of some inputs and a message, and actions to those: ``[env, agent, input or channel]``.

    The message comes last in one Box, Discrete or MultiDiscrete. If only one of the two is continuous, the space
    is a Dict of `move` and `say`.
    """

    def __init__(
        self, controls: Controls, ranges: tuple[float, ...], radio: Radio | None, continuous: bool, device: torch.device
    ) -> None:
        least, limit, scale, levels = (per_input(controls, key, ranges) for key in ("low", "range", "scale", "levels"))
        self._inputs, self._channels = len(ranges), radio.channels if radio else 0
        self._scale = None if (scale == 1).all() else torch.tensor(scale, dtype=torch.float32, device=device)
        self._parts: tuple[ActionDecoder, ActionDecoder] | None = None
        self._levels: list[Tensor] = []  # [level] for each input
        self._table: Tensor | None = None  # [combination, input + channel]
        self.space: Space
        if radio and radio.discrete is not None and not ranges:
            continuous = not radio.discrete
        if radio and radio.discrete == continuous:
            move = ActionDecoder(controls, ranges, None, continuous, device)
            self._parts = move, ActionDecoder(Controls(), (), radio, not continuous, device)
            self.space = spaces.Dict(move=move.space, say=self._parts[1].space)
        elif continuous:
            low, high = np.r_[least, np.zeros(self._channels)], np.r_[limit, np.ones(self._channels)]
            self.space = spaces.Box(low.astype(np.float32), high.astype(np.float32))
        else:
            inputs = zip(levels, least / limit, limit * scale, strict=True)
            self._levels = [(_levels(n, low) * most).float().to(device) for n, low, most in inputs]
            sizes = [*levels.tolist(), *([self._channels] if radio else [])]
            self.space = spaces.MultiDiscrete(sizes) if controls.multidiscrete else self._tabulate(sizes, device)

    def __call__(self, action: Nested) -> tuple[Tensor, Tensor | None]:
        if self._parts:
            return self._parts[0](action["move"])[0], self._parts[1](action["say"])[1]
        if self._table is not None:
            values = torch.embedding(self._table, action)
        else:
            values = action if action.is_floating_point() else self._look_up(action)
        inputs, message = values.split([self._inputs, self._channels], -1) if self._channels else (values, None)
        return inputs * self._scale if self._scale is not None and values is action else inputs, message

    def _tabulate(self, sizes: list[int], device: torch.device) -> Space:
        if math.prod(sizes) * max(1, self._channels // 10) > _MOST_COMBINATIONS:
            raise ValueError(f"{math.prod(sizes):,} combinations are too many: use Controls(multidiscrete=True)")
        choices = torch.cartesian_prod(*(torch.arange(n, device=device) for n in sizes))
        self._table = self._look_up(choices.reshape(-1, len(sizes)))
        return spaces.Discrete(len(self._table))

    def _look_up(self, choices: Tensor) -> Tensor:
        columns = [levels[choices[..., i, None]] for i, levels in enumerate(self._levels)]
        if self._channels:
            columns.append(torch.nn.functional.one_hot(choices[..., -1], self._channels).float())
        return torch.cat(columns, -1)


def _levels(n: int, low: float) -> Tensor:
    """From `low` to 1."""
    values = torch.linspace(-1 if low else 0, 1, n, dtype=torch.float64)
    if not low:
        return values
    values = values.where(values >= 0, -low * values)
    return torch.cat([values.new_zeros(1), values[: n // 2], values[n // 2 + 1 :]]) if n % 2 else values
