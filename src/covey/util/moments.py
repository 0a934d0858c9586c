"""Running mean and variance, for normalising observations and value targets."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

_MIN_VARIANCE = 1e-8


def moments_of(samples: Tensor, where: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and variance of finite samples, in float64. They do not depend on the number of threads.

    `where` has the leading axes of `samples`, and is true for those that count. By default, that is the first axis.
    """
    lead = 1 if where is None else where.ndim
    shape, device = samples.shape[lead:], "cpu" if samples.is_mps else samples.device
    # Torch gives a sum along the last axis to one thread, if there are several to make.
    rows = torch.empty(1 + shape.numel(), samples.shape[:lead].numel(), dtype=torch.float64, device=device)
    weight, values = rows[0], rows[1:]
    weight.fill_(1) if where is None else weight.copy_(where.flatten().to(device))
    values.copy_(samples.reshape(len(weight), len(values)).T.to(device)).mul_(weight)
    sums = rows.sum(1)
    mean = sums[1:] / (count := sums[0].clamp_min(1))
    values.sub_(mean[:, None]).mul_(weight).square_()
    return sums[0], mean.view(shape), (rows.sum(1)[1:] / count).view(shape)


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

    def update(self, samples: Tensor, where: Tensor | None = None) -> None:
        """Take in samples as `moments_of` does, by the pairwise formula of Chan, Golub and LeVeque."""
        count, mean, variance = moments_of(samples, where)
        share, shift = count / self.count.add_(count).clamp_min(1), mean - self.mean
        self.mean.add_(share * shift)
        self.variance.add_(share * (variance - self.variance + (1 - share) * shift * shift))

    def normalize(self, value: Tensor) -> Tensor:
        return (value.float() - self.mean.float().to(value.device)) / self.std.to(value.device)

    def denormalize(self, value: Tensor) -> Tensor:
        return value * self.std.to(value.device) + self.mean.float().to(value.device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """An Apple GPU has no float64, so when the module is moved to one, the totals stay where they are."""
        if fn(torch.zeros(())).device.type != "mps":
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self
