"""Linear recurrences over time, in few launches however long they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.compiler import tracing
from covey.fused import launching
from covey.fused.operation import Operation


def running_sums(start: Tensor, values: Tensor, keeps: Tensor, *, reverse: bool = False) -> Tensor:
    """``sums[0] = start``, and ``sums[t + 1] = values[t] + keeps[t] * sums[t]``, of ``[time, ...]``, with no gradient.

    In `reverse`, ``sums[-1] = start``, and ``sums[t] = values[t] + keeps[t] * sums[t + 1]``.
    """
    operation, keeps = _RunningSums(reverse), keeps.to(values.dtype)
    if launching.usable(start, values, keeps) and start.shape == values.shape[1:]:
        return operation(*(each.detach().contiguous() for each in (start, values, keeps.expand_as(values))))[0]
    return operation.plain(start, values, keeps)[0]


def discounted_sums(values: Tensor, discounts: Tensor) -> Tensor:
    """``sums[t] = values[t] + discounts[t] * sums[t + 1]``, of ``[time, ...]``."""
    return running_sums(values[-1], values[:-1], discounts[:-1], reverse=True)


@dataclass(frozen=True)
class _RunningSums(Operation):
    reverse: bool

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        """It doubles its reach at each pass."""
        start, values, keeps = inputs
        values, keeps = (values, keeps) if self.reverse else (values.flip(0), keeps.flip(0))
        sums, reach = torch.cat([values, start[None]]), 1
        while reach < len(sums):
            sums[:-reach] += keeps * sums[reach:]
            if 2 * reach < len(sums):
                keeps = keeps[:-reach] * keeps[reach:]
            reach *= 2
        return [sums if self.reverse else sums.flip(0)]

    def forward(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        from covey.fused import scan_kernels

        start, values, keeps = inputs
        return [scan_kernels.running_sums(start, values, keeps, self.reverse)], []

    def examples(self, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        return [torch.rand(each.shape, generator=generator, device=each.device) for each in inputs]


def scan(values: Tensor, keeps: Tensor, time: int, start: Tensor | None = None, *, reverse: bool = False) -> Tensor:
    """``sums[t + 1] = values[t] + keeps[t] * sums[t]``, from the first time of `start`, or from 0; or in `reverse`.

    All are ``[time * sequence, ...]``, like `values` once they are broadcast. It is one step of a kernel, and has a
    gradient.
    """
    start = torch.zeros_like(values) if start is None else start
    sums: Tensor = _Scan.apply(values, keeps.to(values.dtype).expand_as(values), start, time, reverse)  # type: ignore[no-untyped-call]
    return sums


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, keeps: Tensor, start: Tensor, time: int, reverse: bool) -> Tensor:
        if (tracer := tracing.current()) is not None:
            routine = f"scan<{time}, {values.shape[1:].numel()}, {int(reverse)}>"
            (sums,) = tracer.across_rows(routine, [start, values, keeps], [], [values.shape[1:]])
        else:
            start, values, by_time = (each.unflatten(0, (time, -1)) for each in (start, values, keeps))
            first, used = (-1, slice(1, None)) if reverse else (0, slice(-1))
            sums = running_sums(start[first], values[used], by_time[used], reverse=reverse).flatten(0, 1)
        context.save_for_backward(keeps, sums)
        context.time, context.reverse, context.is_fused = time, reverse, launching.usable(sums)
        return sums

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        keeps, sums = context.saved_tensors
        with launching.allowed(context.is_fused):  # A GPU's backward pass has a thread of its own.
            later = scan(gradient, keeps, context.time, reverse=not context.reverse)
        of_start = None
        if context.needs_input_grad[2]:
            by_time = (gradient + keeps * later).unflatten(0, (context.time, -1))
            is_first = torch.arange(context.time, device=keeps.device) == (context.time - 1) * context.reverse
            of_start = (by_time.movedim(0, -1) * is_first).movedim(-1, 0).flatten(0, 1)
        return later, later * sums, of_start, None, None
