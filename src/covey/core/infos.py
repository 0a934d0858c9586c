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


def by_group(numbers: Mapping[str, Tensor], sizes: Mapping[str, int]) -> dict[str, dict[str, Tensor]]:
    """By group, its share of the `numbers_among` an info, each as float ``[env, agent]``. `sizes` are the groups'.

    A name that starts or ends with a group's is for that group, which gets it under the rest of the name. Any other
    number is for all the agents, or else for the group that has as many as it does. If several have, it is left out.
    """
    found: dict[str, dict[str, Tensor]] = {group: {} for group in sizes}
    for name, value in numbers.items():
        value = value.float().reshape(len(value), -1)
        width, (first, _, rest), (front, _, last) = value.shape[1], name.partition("/"), name.rpartition("/")
        keys = {group: key for group, key in ((first, rest), (last, front)) if key and group in sizes}
        if named := [group for group in keys if width in (1, sizes[group])]:
            found[named[0]][keys[named[0]]] = value.expand(-1, sizes[named[0]])
        elif width in (1, total := sum(sizes.values())):
            for group, share in zip(sizes, value.expand(-1, total).split([*sizes.values()], 1), strict=True):
                found[group].setdefault(name, share)
        elif len(fitting := [group for group, size in sizes.items() if size == width]) == 1:
            found[fitting[0]].setdefault(name, value)
    return found


def batched_numbers(info: Any, index: Tensor, num_envs: int, sizes: Collection[int] = ()) -> dict[str, Tensor]:
    """The rows `index` of the `numbers_among` it, as float64 ``[row]`` on the CPU. An agent axis is averaged over."""
    numbers = {}
    for name, value in numbers_among(info, num_envs, sizes).items():
        rows = value.detach().index_select(0, index.to(value.device)).cpu().to(torch.float64)
        numbers[name] = rows if rows.ndim == 1 else rows.mean(1)
    return numbers
