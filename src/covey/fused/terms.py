"""The terms of losses that take torch many small launches: one forward and one backward for each."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.compiler.numbers import is_number
from covey.core.heads import Head
from covey.fused import launching
from covey.fused.operation import Operation

_BLOCK = 512  # numbers for a program
_MOST_CHOICES = 2048


def with_kernel(formula: str, function: Callable[..., Tensor], *tensors: Tensor, setting: Any) -> Tensor:
    """``function(*tensors, setting)``, which works on each number alone, and has that `formula` in `term_kernels`."""
    changes = is_number(setting) and len(tensors) < 3 and isinstance(setting, float)
    if launching.is_allowed() and (changes or type(setting) in (bool, float)) and launching.usable(*tensors):
        fits = all(x.is_floating_point() and _ends(tensors[0].shape, x.shape) for x in tensors)
        inputs = (*tensors, tensors[0].new_full((), setting)) if changes else tensors
        operation = Elementwise(formula, function, None if changes else setting)
        if fits and (outputs := operation.attempt(*inputs)) is not None:
            return outputs[0]
    return function(*tensors, setting)


def of_choice(logits: Tensor, mask: Tensor | None, chosen: Tensor | None) -> Tensor | None:
    """By a kernel, or else None: the log-probability of what is `chosen` among the legal, or without that, the entropy.

    A choice that does not exist gives NaN.
    """
    shape, given = logits.shape, [each for each in (mask, chosen) if each is not None]
    if len(shape) < 2 or shape[-1] > _MOST_CHOICES or not logits.is_floating_point():
        return None
    if mask is not None and (mask.shape, mask.dtype) != (shape, torch.bool):
        return None
    if chosen is not None and (chosen.shape, chosen.dtype) != (shape[:-1], torch.int64):
        return None
    outputs = Categorical(mask is not None, chosen is not None).attempt(logits, *given)
    return None if outputs is None else outputs[0]


def _ends(shape: Sequence[int], end: Sequence[int]) -> bool:
    return len(end) <= len(shape) and shape[len(shape) - len(end) :] == end


@dataclass(frozen=True)
class Elementwise(Operation):
    """The shapes of its later inputs are ends of that of the first."""

    formula: str
    function: Callable[..., Tensor]
    setting: float | None
    """If it is None, it is the third input."""
    reads_outputs = False

    def plain(self, *inputs: Tensor) -> list[Tensor]:
        return [self.function(*inputs) if self.setting is None else self.function(*inputs, self.setting)]

    def specialisation(self, inputs: Sequence[Tensor]) -> Hashable:
        """A loss that is not recorded may have another number of rows each time."""
        return *_periods(inputs), *map(launching.is_aligned, inputs), *(x.is_contiguous() for x in inputs)

    def examples(self, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        found = [0.5 * torch.randn(x.shape, generator=generator, device=x.device) for x in inputs]
        return [*found[:2], found[2].new_full((), 0.2)] if self.setting is None else found

    def forward(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> tuple[list[Tensor], list[Tensor]]:
        self._launch(inputs, None, [values := inputs[0].new_empty(inputs[0].shape)])
        return [values], []

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        self._launch(inputs, gradients[0], found := [torch.empty_like(gradients[0]) if n else None for n in needed])
        return [None if each is None else each.sum_to_size(x.shape) for each, x in zip(found, inputs, strict=True)]

    def _launch(self, inputs: Sequence[Tensor], gradient: Tensor | None, outputs: Sequence[Tensor | None]) -> None:
        from covey.fused.term_kernels import elementwise

        size, (period_b, period_c) = inputs[0].numel(), (*_periods(inputs), 0)[:2]
        tensors = *(*(x.contiguous() for x in inputs), None)[:3], gradient, *(*outputs, None, None)[:3]
        constants: dict[str, Any] = {"FORMULA": self.formula, "PERIOD_B": period_b, "PERIOD_C": period_c}
        grid, written = (math.ceil(size / _BLOCK),), [each for each in outputs if each is not None]
        arguments = *tensors, size, float(self.setting or 0)
        launching.launch(elementwise, grid, *arguments, written=written, BLOCK=_BLOCK, **constants)


def _periods(inputs: Sequence[Tensor]) -> list[int]:
    return [0 if x.shape == inputs[0].shape else x.numel() for x in inputs[1:]]


@dataclass(frozen=True)
class Categorical(Operation):
    """Its inputs are as for `of_choice`, less those that are None."""

    is_masked: bool
    has_chosen: bool
    reads_outputs = False

    def plain(self, logits: Tensor, *rest: Tensor) -> list[Tensor]:  # type: ignore[override]
        legal = Head.fall_back(rest[0]) if self.is_masked else torch.ones_like(logits, dtype=torch.bool)
        log_p = logits.where(legal, -math.inf).log_softmax(-1)
        if self.has_chosen:
            return [log_p.gather(-1, rest[-1][..., None])[..., 0]]
        return [-(log_p.exp() * log_p.where(legal, 0.0)).sum(-1)]

    def specialisation(self, inputs: Sequence[Tensor]) -> Hashable:
        return tuple(launching.layout(x[:1]) for x in inputs)

    def examples(self, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        logits, noise = torch.randn(2, *inputs[0].shape, generator=generator, device=inputs[0].device)
        mask = noise > 0
        chosen = noise.where(Head.fall_back(mask), -math.inf).argmax(-1)
        return [logits, *[mask] * self.is_masked, *[chosen] * self.has_chosen]

    def forward(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> tuple[list[Tensor], list[Tensor]]:
        return [self._launch(inputs, None)], []

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        return [self._launch(inputs, gradients[0]), *[None] * (len(inputs) - 1)]

    def _launch(self, inputs: Sequence[Tensor], gradient: Tensor | None) -> Tensor:
        from covey.fused.term_kernels import categorical

        shape, logits = inputs[0].shape, inputs[0].flatten(0, -2)
        logits = logits if logits.stride(1) == 1 else logits.contiguous()
        mask = inputs[1].contiguous() if self.is_masked else None
        chosen = inputs[-1].contiguous() if self.has_chosen else None
        out, padded = logits.new_empty(shape[:-1] if gradient is None else shape), 1 << (shape[-1] - 1).bit_length()
        grid = (math.ceil(len(logits) / (tile := max(1, _BLOCK // padded))),)
        arguments = logits, mask, chosen, gradient, out, len(logits), logits.stride(0)
        launching.launch(categorical, grid, *arguments, written=[out], N=shape[-1], PADDED=padded, TILE=tile)
        return out
