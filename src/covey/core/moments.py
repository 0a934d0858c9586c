"""Running mean and variance, for normalising observations and value targets."""

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from covey.core import host

_MIN_VARIANCE, _MOST_VARIANCE = 1e-8, torch.finfo(torch.float32).max


def mean_and_variance(samples: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Over the first axis. On a CPU, they do not depend on the number of threads."""
    if not samples.is_cpu:
        variance, mean = torch.var_mean(samples.float(), 0, correction=0)
        return host.array(mean), host.array(variance)
    values = host.array(samples).astype(np.float64)
    with np.errstate(invalid="ignore"):
        values -= (centre := np.einsum("i...->...", values) / len(values))
    return centre, np.einsum("i...,i...->...", values, values) / len(values)


class Moments(nn.Module):
    """The mean and variance of all samples seen so far, each of shape `shape`. It starts as the identity."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        # float64, so that a batch still moves the totals after a billion samples.
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    @property
    def std(self) -> Tensor:
        return (self.variance + _MIN_VARIANCE).sqrt().float()

    def update(self, samples: Tensor) -> None:
        """Take in ``[sample, *shape]``, by the pairwise formula of Chan, Golub and LeVeque."""
        if not len(samples):
            return
        new_mean, new_variance = mean_and_variance(samples)
        if not new_variance.sum() < _MOST_VARIANCE:
            raise FloatingPointError("a variance has overflowed. Check the env for huge observations and rewards")
        totals = self.count, self.mean, self.variance
        count, mean, variance = arrays = [*map(host.array, totals)]
        count += len(samples)
        share, shift = len(samples) / float(count), new_mean - mean
        mean += share * shift
        variance += share * (new_variance - variance + (1 - share) * shift * shift)
        for total, array in () if totals[0].is_cpu else zip(totals, arrays, strict=True):
            total.copy_(torch.from_numpy(array))

    def normalize(self, value: Tensor) -> Tensor:
        return (value.float() - self.mean.float().to(value.device)) / self.std.to(value.device)

    def denormalize(self, value: Tensor) -> Tensor:
        return value * self.std.to(value.device) + self.mean.float().to(value.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """An Apple GPU has no float64, so when the module is moved to one, the totals stay where they are."""
        if fn(torch.zeros(())).device.type != "mps":
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self
