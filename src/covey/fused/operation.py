"""A function of tensors that has kernels, behind autograd."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.fused import launching

# Of values and of gradients. Rounding takes a few of a ReLU's inputs across zero, which changes a gradient by more.
_TOLERANCES = {"ieee": (1e-4, 1e-2), "tf32x3": (1e-4, 1e-2), "tf32": (2e-2, 1e-1)}


class Operation:
    """A subclass is a frozen dataclass, whose fields are all that it depends on but its inputs."""

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Its outputs, in plain torch."""
        raise NotImplementedError

    def forward(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """By kernels: its outputs, and any other new tensors that `backward` needs for the `needed` gradients."""
        raise NotImplementedError

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """By kernels: each input's gradient if it is `needed`, from those of the outputs, which are contiguous.

        `results` are the outputs of `forward`, and then its other tensors.
        """
        raise NotImplementedError

    def examples(self, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        """Inputs on which to check it. Real ones may be all zeros, or have a NaN."""
        return [
            torch.randn(x.shape, generator=generator, device=x.device) / x.shape[-1:].numel() ** 0.5
            if x.is_floating_point()
            else x
            for x in inputs
        ]

    def specialisation(self, inputs: Sequence[Tensor]) -> Hashable:
        """It is checked once for each value of this."""
        return tuple(map(launching.layout, inputs))

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Its outputs: by kernels if those can be trusted, and else by plain torch."""
        outputs = self.attempt(*inputs)
        return self.plain(*inputs) if outputs is None else outputs

    def attempt(self, *inputs: Tensor) -> Sequence[Tensor] | None:
        """Its outputs by kernels, or None. Inputs must have shapes that `plain` accepts."""
        if not launching.usable(*inputs) or torch._C._are_functorch_transforms_active():
            return None
        needed = tuple(torch.is_grad_enabled() and x.requires_grad for x in inputs)
        check = functools.partial(self._check, inputs, needed)
        if not launching.trusted((self, self.specialisation(inputs), needed), inputs[0].device, check):
            return None
        outputs: Sequence[Tensor] = _Fused.apply(self, needed, *inputs)  # type: ignore[no-untyped-call]
        return outputs

    def _check(self, like: Sequence[Tensor], needed: Sequence[bool]) -> None:
        generator = torch.Generator(device := like[0].device).manual_seed(0)
        for_values, for_gradients = _TOLERANCES[launching.precision(device)]
        with torch.no_grad():
            inputs = [*map(_laid_like, self.examples(like, generator), like)]
            outputs, others = self.forward(inputs, needed)
            launching.require_close(outputs, self.plain(*inputs), for_values)
            if any(needed):
                gradients = [torch.randn(y.shape, generator=generator, device=device) for y in outputs]
                found = self.backward(inputs, [*outputs, *others], gradients, needed)
                inputs = [x.requires_grad_(need) for x, need in zip(inputs, needed, strict=True)]
                expected = _plain_gradients(self, inputs, gradients, needed)
                launching.require_close(_chosen(found, needed), _chosen(expected, needed), for_gradients)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, needed: Sequence[bool], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, others = operation.forward(inputs, needed)
        ctx.operation, ctx.needed = operation, needed
        ctx.save_for_backward(*inputs, *outputs, *others)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.needed)
        if torch.is_grad_enabled():  # The gradients may have gradients of their own.
            return None, None, *_plain_gradients(ctx.operation, saved[:count], gradients, ctx.needed)
        return None, None, *ctx.operation.backward(saved[:count], saved[count:], [*map(_dense, gradients)], ctx.needed)


def _plain_gradients(
    operation: Operation, inputs: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    again = torch.is_grad_enabled()
    with torch.enable_grad(), launching.allowed(False):
        inputs = [x.view_as(x) for x in inputs]  # One tensor may be given twice.
        outputs = operation.plain(*inputs)
        live = [y.requires_grad for y in outputs]
        wanted = _chosen(outputs, live), _chosen(inputs, needed), _chosen(gradients, live)
        found = iter(torch.autograd.grad(*wanted, create_graph=again, materialize_grads=True))
    return [next(found) if need else None for need in needed]


def _chosen(tensors: Sequence[Any], flags: Sequence[bool]) -> list[Tensor]:
    return [tensor for tensor, flag in zip(tensors, flags, strict=True) if flag]


def _dense(tensor: Tensor) -> Tensor:
    is_dense = tensor.is_contiguous() and launching.is_aligned(tensor)
    return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)


def _laid_like(values: Tensor, like: Tensor) -> Tensor:
    """A copy with the strides and the alignment of `like`."""
    offset = int(like.storage_offset()) % 16
    size = offset + 1 + sum((n - 1) * step for n, step in zip(like.shape, like.stride(), strict=True))
    memory, distinct = values.new_zeros(size), tuple(slice(None if step else 1) for step in like.stride())
    memory.as_strided(values[distinct].shape, like.stride(), offset).copy_(values[distinct])
    return memory.as_strided(like.shape, like.stride(), offset)
