"""Keeping the workers' running moments alike."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from covey.parallel.process_group import ProcessGroup
from covey.util.moments import Moments


@contextlib.contextmanager
def pooling(all_moments: Sequence[Moments], group: ProcessGroup) -> Iterator[None]:
    """The workers' moments are alike before. Afterwards, each has taken in all the samples that any did meanwhile."""
    if group.size == 1 or not all_moments:
        yield
        return
    centres = [each.mean.clone() for each in all_moments]
    before = [_sums(each, centre) for each, centre in zip(all_moments, centres, strict=True)]
    yield
    added = [_sums(each, centre) - old for each, centre, old in zip(all_moments, centres, before, strict=True)]
    totals = group.add(torch.cat([part.flatten() for part in added])).split([part.numel() for part in added])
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
