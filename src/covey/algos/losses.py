"""Losses as pure functions. Each gives one number per sample, for the caller to weight and average."""

import math

import torch
from torch import Tensor


def clipped_policy_loss(log_ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """Minus PPO's surrogate objective (Schulman et al. 2017, eq. 7)."""
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float | None) -> Tensor:
    """Half the squared error. With `clip`, moving further than that from `old_value` earns nothing."""
    error = (value - target).square()
    if clip is not None:
        clipped = old_value + (value - old_value).clamp(-clip, clip)
        error = torch.maximum(error, (clipped - target).square())
    return 0.5 * error


def td_loss(value: Tensor, target: Tensor, huber: float | None) -> Tensor:
    """Half the squared error. Beyond `huber` it grows only linearly."""
    return torch.nn.functional.huber_loss(value, target.expand_as(value), reduction="none", delta=huber or math.inf)


def temperature_loss(log_temperature: Tensor, entropy: Tensor, target: Tensor | float) -> Tensor:
    """Descending it raises the temperature while the entropy is below its target (Haarnoja et al. 2018, eq. 18)."""
    return log_temperature * (entropy - target).detach()
