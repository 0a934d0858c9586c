"""Target networks."""

import copy
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from covey.compiler import recording, updates
from covey.compiler.executable import NativeCall, slot

M = TypeVar("M", bound=nn.Module)


class Target(nn.Module, Generic[M]):
    """A copy of `network` that is called like it, and trails it (Polyak averaging).

    The library moves it by `rate` for each gradient step, after each batch.
    """

    def __init__(self, network: M, rate: float) -> None:
        super().__init__()
        self.network: M = copy.deepcopy(network).requires_grad_(False)
        self._rate, self._leader = rate, [network]  # In a list, so that its weights are not saved again.
        self._tensors: list[list[Tensor]] = []
        self._native: list[NativeCall] = []

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def follow(self, steps: int | None = None, flags: Tensor | None = None) -> None:
        """Move as far as that many gradient steps would, or else all the way. `flags` are as for `Optimizer`."""
        if not self._tensors:  # Only now, since moving to a device replaces them.
            self._tensors += [
                [t.detach() for t in (*each.parameters(), *each.buffers()) if t.is_floating_point() and t.numel()]
                for each in (self.network, *self._leader)
            ]
        trailing, leading = self._tensors
        share = 1.0 if steps is None else 1 - (1 - self._rate) ** steps
        if flags is not None and share < 1 and trailing and (self._native or updates.can_update(trailing + leading)):
            pairs = zip(trailing, leading, strict=True)
            self._native = self._native or [updates.call_of("follow", [*x, None], x[0].numel(), flags) for x in pairs]
            shares = {slot(2): torch.tensor(share)}
            for call, tensor in zip(self._native, trailing, strict=True):
                recording.launch(call, shares, [tensor])
        elif trailing:
            torch._foreach_lerp_(trailing, leading, share)
