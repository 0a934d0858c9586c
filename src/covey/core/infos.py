"""The numbers in what envs give as info."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

TEAM_RETURN = "team_return"
"""The key of a cooperative env's total for the episode so far, as papers give it."""


def entries(info: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The values in nested dicts, each named by its keys joined with slashes."""
    for key, value in info.items() if isinstance(info, Mapping) else ():
        if isinstance(value, Mapping):
            yield from entries(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def numbers_among(info: Any, num_envs: int, sizes: Collection[int] = ()) -> dict[str, Tensor]:
    """Its tensors ``[env]``, ``[env, 1]`` and ``[env, agent]``. `sizes` are the lengths that an agent axis may have."""
    shapes = {(num_envs,), *((num_envs, size) for size in (1, *sizes))}
    tensors = {name: value for name, value in entries(info) if isinstance(value, Tensor)}
    return {name: value for name, value in tensors.items() if value.shape in shapes and not value.is_complex()}


def batched_numbers(info: Any, index: Tensor, num_envs: int, sizes: Collection[int] = ()) -> dict[str, Tensor]:
    """The rows `index` of the `numbers_among` it, as float64 ``[row]`` on the CPU. An agent axis is averaged over."""
    numbers = {}
    for name, value in numbers_among(info, num_envs, sizes).items():
        rows = value.detach().index_select(0, index.to(value.device)).cpu().to(torch.float64)
        numbers[name] = rows if rows.ndim == 1 else rows.mean(1)
    return numbers
