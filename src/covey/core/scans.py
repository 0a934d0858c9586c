"""A recurrence over time, in few operators however long it is."""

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
