"""Running mean and variance, for normalising observations and value targets."""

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
        self.count += len(samples)
        share = len(samples) / self.count
        shift = mean - self.mean
        self.mean += share * shift
        self.variance += share * (variance - self.variance + (1 - share) * shift.square())

    def normalize(self, value: Tensor) -> Tensor:
        return (value.float() - self.mean.float()) / self.std

    def denormalize(self, value: Tensor) -> Tensor:
        return value * self.std + self.mean.float()
