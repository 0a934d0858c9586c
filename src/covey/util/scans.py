"""A recurrence over time, in few operators however long it is."""

import torch
from torch import Tensor


def discounted_sums(values: Tensor, discounts: Tensor) -> Tensor:
    """``sums[t] = values[t] + discounts[t] * sums[t + 1]``: a reverse scan, which doubles its reach at each pass."""
    sums, discounts, reach = values.clone(), discounts.clone(), 1
    while reach < len(sums):
        sums[:-reach] += discounts[:-reach] * sums[reach:]
        if 2 * reach < len(sums):
            discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums


def running_sums(start: Tensor, values: Tensor, keeps: Tensor) -> Tensor:
    """``sums[0] = start``, and ``sums[t + 1] = values[t] + keeps[t] * sums[t]``: the same scan, forwards."""
    discounts = torch.cat([keeps.flip(0), keeps.new_zeros(1, *keeps.shape[1:])]).to(values.dtype)
    return discounted_sums(torch.cat([values.flip(0), start[None]]), discounts).flip(0)
