"""The weights of several networks as one set with a leading axis, mostly without a copy."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def stacked(members: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Each has tensors of the same shapes. The results may be views of them, and are not to be written to."""
    kinds = [*zip(*members, strict=True)]
    if torch._C._are_functorch_transforms_active() or not all(x.is_contiguous() for kind in kinds for x in kind):
        return [torch.stack(kind) for kind in kinds]
    together: Sequence[Tensor] = _Stack.apply(len(members), *(x for kind in kinds for x in kind))  # type: ignore[no-untyped-call]
    return together


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        kinds = [[x.detach() for x in tensors[at : at + count]] for at in range(0, len(tensors), count)]
        views = [view for kind in kinds if (view := _spanning(kind)) is not None]
        if len(views) == len(kinds):
            return tuple(views)
        parts = torch.cat([x.flatten() for x in tensors]).split([count * kind[0].numel() for kind in kinds])
        return tuple(part.view(count, *kind[0].shape) for part, kind in zip(parts, kinds, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(each for gradient in gradients for each in gradient.unbind())


def _spanning(tensors: Sequence[Tensor]) -> Tensor | None:
    """A view of them all, if they are evenly spaced in one storage, as in an optimiser's vector."""
    first, starts = tensors[0], [int(x.storage_offset()) for x in tensors]
    step = starts[1] - starts[0]
    if step < first.numel() or starts != [*range(starts[0], starts[-1] + 1, step)]:
        return None
    with torch._C.DisableTorchFunction():  # A recording would take this for reading their numbers.
        if len({x.untyped_storage()._cdata for x in tensors}) > 1:
            return None
    return first.as_strided((len(tensors), *first.shape), (step, *first.stride()))
