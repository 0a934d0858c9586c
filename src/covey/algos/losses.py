"""Losses as pure functions. Each gives one number per sample, for the caller to weight and average."""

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


def td_loss(value: Tensor, reward: Tensor, discount: Tensor, following: Tensor, huber: float | None) -> Tensor:
    """Half the squared error against ``reward + discount * following``; beyond `huber` it grows only linearly."""
    target = torch.addcmul(reward, discount, following.detach().where(discount != 0, 0.0))
    if huber is None:
        return 0.5 * (value - target).square()
    return torch.nn.functional.huber_loss(value, target.expand_as(value), reduction="none", delta=huber)


def temperature_loss(log_temperature: Tensor, entropy: Tensor, target: Tensor | float) -> Tensor:
    """Descending it raises the temperature while the entropy is below its target (Haarnoja et al. 2018, eq. 18)."""
    return log_temperature * (entropy - target).detach()
