"""A linear recurrence over rows that are sequences, time first. It is one step of a kernel, and has a gradient."""

from typing import Any

import torch
from torch import Tensor

from covey.compiler import tracing
from covey.util.scans import running_sums


def scan(values: Tensor, keeps: Tensor, time: int, start: Tensor | None = None, *, reverse: bool = False) -> Tensor:
    """``sums[t + 1] = values[t] + keeps[t] * sums[t]``, from the first time of `start`, or from 0; or in `reverse`.

    All are ``[time * sequence, ...]``, like `values` once they are broadcast.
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
            columns = (each.unflatten(0, (time, -1)) for each in (start, values, keeps))
            start, values, by_time = (each.flip(0) if reverse else each for each in columns)
            sums = running_sums(start[0], values[:-1], by_time[:-1])
            sums = (sums.flip(0) if reverse else sums).flatten(0, 1)
        context.save_for_backward(keeps, sums)
        context.time, context.reverse = time, reverse
        return sums

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        keeps, sums = context.saved_tensors
        later = scan(gradient, keeps, context.time, reverse=not context.reverse)
        of_start = None
        if context.needs_input_grad[2]:
            by_time = (gradient + keeps * later).unflatten(0, (context.time, -1))
            is_first = torch.arange(context.time, device=keeps.device) == (context.time - 1) * context.reverse
            of_start = (by_time.movedim(0, -1) * is_first).movedim(-1, 0).flatten(0, 1)
        return later, later * sums, of_start, None, None
