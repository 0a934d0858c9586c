"""Adam with clipping, and Polyak averaging, each as one native call. updates.h has their code."""

import ctypes
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from covey.compiler import native

_SOURCE = Path(__file__).with_suffix(".h").read_text()


class _AdamCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("weights", "mean", "square", "steps", "gradient", "size")),
        *((name, ctypes.c_double) for name in ("beta1", "beta2", "epsilon", "lr", "max_norm", "norm")),
    )


class _TrailingCall(ctypes.Structure):
    _fields_ = (("share", ctypes.c_double), ("count", ctypes.c_int64), ("pairs", ctypes.c_int64))


def can_update(tensors: Sequence[Tensor]) -> bool:
    return all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in tensors)


class Adam:
    """It changes the four tensors where they lie. All but `steps` are vectors of one length."""

    def __init__(self, state: Sequence[Tensor], betas: tuple[float, float], epsilon: float) -> None:
        self._kept, self._run = state, native.load(_SOURCE, "adam")
        self._call = _AdamCall(*(each.data_ptr() for each in state), 0, len(state[0]), *betas, epsilon)

    def __call__(self, gradient: Tensor, lr: float, max_norm: float | None) -> float:
        """Returns the gradient's norm. If that is not finite, nothing has changed."""
        call = self._call
        call.gradient, call.lr, call.max_norm = gradient.data_ptr(), lr, max_norm or math.inf
        self._run(ctypes.addressof(call))
        return float(call.norm)


class Polyak:
    def __init__(self, trailing: Sequence[Tensor], leading: Sequence[Tensor]) -> None:
        self._kept, self._run = [each.detach() for each in (*trailing, *leading)], native.load(_SOURCE, "follow")
        pairs = [(a.data_ptr(), b.data_ptr(), a.numel()) for a, b in zip(trailing, leading, strict=True)]
        self._pairs = torch.tensor(pairs, dtype=torch.int64)
        self._call = _TrailingCall(0, len(pairs), self._pairs.data_ptr())

    def __call__(self, share: float) -> None:
        """Move each trailing tensor that `share` of the way to its leader."""
        self._call.share = share
        self._run(ctypes.addressof(self._call))
