"""Running mean and variance, for normalising observations and value targets."""

import math
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

_MIN_VARIANCE = 1e-8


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
        samples = samples.float()
        mean = samples.mean(0)
        variance = (samples - mean).square().mean(0)  # Several times faster than torch.var on this axis.
        if not math.isfinite(variance.sum()):
            raise FloatingPointError("a variance has overflowed. Check the env for huge observations and rewards")
        mean, variance = mean.to(self.mean.device), variance.to(self.mean.device)
        self.count += len(samples)
        share = len(samples) / self.count
        shift = mean - self.mean
        self.mean += share * shift
        self.variance += share * (variance - self.variance + (1 - share) * shift.square())

    def normalize(self, value: Tensor) -> Tensor:
        return (value.float() - self.mean.float().to(value.device)) / self.std.to(value.device)

    def denormalize(self, value: Tensor) -> Tensor:
        return value * self.std.to(value.device) + self.mean.float().to(value.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """An Apple GPU has no float64, so when the module is moved to one, the totals stay where they are."""
        if fn(torch.zeros(())).device.type != "mps":
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self
