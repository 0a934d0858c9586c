"""Running mean and variance, for normalising observations and value targets."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor, nn

from covey.core.crew import Crew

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


@contextlib.contextmanager
def pooling(all_moments: Sequence[Moments], crew: Crew) -> Iterator[None]:
    """The workers' moments are alike before. Afterwards, each has taken in all the samples that any did meanwhile."""
    if crew.size == 1 or not all_moments:
        yield
        return
    centres = [each.mean.clone() for each in all_moments]
    before = [_sums(each, centre) for each, centre in zip(all_moments, centres, strict=True)]
    yield
    added = [_sums(each, centre) - old for each, centre, old in zip(all_moments, centres, before, strict=True)]
    totals = crew.add(torch.cat([part.flatten() for part in added])).split([part.numel() for part in added])
    for each, centre, old, total in zip(all_moments, centres, before, totals, strict=True):
        count, first, second = old + total.view_as(old)
        if count.any():
            each.count.copy_(count.max())
            each.mean.copy_(centre + first / count)
            each.variance.copy_((second / count - (first / count).square()).clamp_min(0))


def _sums(moments: Moments, centre: Tensor) -> Tensor:
    """``[3, *shape]``: of the powers 0, 1 and 2 of the samples' offsets from `centre`."""
    offset = moments.mean - centre
    return moments.count * torch.stack([torch.ones_like(offset), offset, moments.variance + offset.square()])
