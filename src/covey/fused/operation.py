"""A function of tensors that has kernels, behind autograd."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from covey.fused import launching

# Of values and of gradients. Rounding takes a few of a ReLU's inputs across zero, which changes a gradient by more.
_TOLERANCES = {"ieee": (1e-4, 1e-2), "tf32x3": (1e-4, 1e-2), "tf32": (2e-2, 1e-1)}


class Operation:
    """A subclass is a frozen dataclass, whose fields are all that it depends on but its inputs."""

    reads_outputs: ClassVar[bool] = True
    """Whether `backward` does. If not, they are left out of its `results`, and the caller may change them."""
    takes_runs: ClassVar[bool] = False
    """Whether its kernels serve `torch.func`: all its tensors may have more leading axes, and `backward` needs no
    `results`, and takes gradients that lie in any way."""

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Its outputs, in plain torch."""
        raise NotImplementedError

    def forward(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """By kernels: its outputs, and any other new tensors that `backward` needs for the `needed` gradients."""
        raise NotImplementedError

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        """By kernels: each input's gradient if it is `needed`, from those of the outputs, which lie as those do.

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
        if not launching.usable(*inputs):
            return None
        if torch._C._are_functorch_transforms_active():
            return _Transformed.apply(self, *inputs) if self.takes_runs else None  # type: ignore[no-untyped-call]
        needed = tuple(torch.is_grad_enabled() and x.requires_grad for x in inputs)
        if not self.is_trusted(inputs, needed):
            return None
        outputs: Sequence[Tensor] = _Fused.apply(self, needed, *inputs)  # type: ignore[no-untyped-call]
        return outputs

    def is_trusted(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> bool:
        """Whether its kernels may run on those inputs. A subclass may rule some out."""
        check = functools.partial(self._check, inputs, needed)
        return launching.trusted((self, self.specialisation(inputs), needed), inputs[0].device, check)

    def _check(self, like: Sequence[Tensor], needed: Sequence[bool]) -> None:
        generator = torch.Generator(device := like[0].device).manual_seed(0)
        for_values, for_gradients = _TOLERANCES[launching.precision(device)]
        with torch.no_grad():
            inputs = [*map(_laid_like, self.examples(like, generator), like)]
            values = self.plain(*inputs)  # First, since a kernel would read beyond tensors of the wrong shape.
            outputs, others = self.forward(inputs, needed)
            launching.require_close(outputs, values, for_values)
            if any(needed):
                gradients = [torch.empty_like(y).normal_(generator=generator) for y in outputs]
                found = self.backward(inputs, [*(outputs if self.reads_outputs else ()), *others], gradients, needed)
                inputs = [x.requires_grad_(need) for x, need in zip(inputs, needed, strict=True)]
                expected = _plain_gradients(self, inputs, gradients, needed)
                launching.require_close(_chosen(found, needed), _chosen(expected, needed), for_gradients)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, needed: Sequence[bool], *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs, others = operation.forward(inputs, needed)
        ctx.operation, ctx.needed, ctx.strides = operation, needed, [y.stride() for y in outputs]
        ctx.save_for_backward(*inputs, *(outputs if operation.reads_outputs else ()), *others)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.needed)
        if torch.is_grad_enabled() or torch._C._are_functorch_transforms_active():  # as for a gradient's gradient
            return None, None, *_plain_gradients(ctx.operation, saved[:count], gradients, ctx.needed)
        laid = [*map(_with_strides, gradients, ctx.strides)]
        return None, None, *ctx.operation.backward(saved[:count], saved[count:], laid, ctx.needed)


class _Transformed(torch.autograd.Function):
    """Under `torch.func`, whose tensors no kernel can read. Torch unwraps them for `forward` and `vmap`."""

    @staticmethod
    def forward(operation: Operation, *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(operation(*inputs))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.operation = inputs[0]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needed = tuple(ctx.needs_input_grad[1:])
        found = iter(_Gradients(ctx.operation, needed)(*ctx.saved_tensors, *gradients))
        return None, *(next(found) if need else None for need in needed)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], operation: Operation, *inputs: Tensor) -> tuple[Any, int]:
        pairs = zip(inputs, axes[1:], strict=True)
        runs = (x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in pairs)
        return tuple(operation(*runs)), 0


@dataclass(frozen=True)
class _Gradients(Operation):
    """The backward pass of an operation: from its inputs and its outputs' gradients to the `needed` gradients."""

    operation: Operation
    needed: tuple[bool, ...]
    takes_runs = True

    def plain(self, *given: Tensor) -> Sequence[Tensor]:
        inputs, gradients = given[: len(self.needed)], given[len(self.needed) :]

        def outputs(*varied: Tensor) -> tuple[Tensor, ...]:
            rest = iter(varied)
            return tuple(
                self.operation.plain(*(next(rest) if n else x for x, n in zip(inputs, self.needed, strict=True)))
            )

        found: Sequence[Tensor] = torch.func.vjp(outputs, *_chosen(inputs, self.needed))[1](gradients)
        return found

    def is_trusted(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> bool:
        return False  # It has no backward pass of its own.

    def attempt(self, *given: Tensor) -> Sequence[Tensor] | None:
        if torch._C._are_functorch_transforms_active():
            return super().attempt(*given)
        operation, inputs, gradients = self.operation, given[: len(self.needed)], given[len(self.needed) :]
        goes_on = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        if goes_on or not launching.usable(*given) or not operation.is_trusted(inputs, self.needed):
            return None
        return _chosen(operation.backward(inputs, (), gradients, self.needed), self.needed)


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


def _with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    fits = all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))
    return (
        tensor
        if fits and launching.is_aligned(tensor)
        else tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    )


def _laid_like(values: Tensor, like: Tensor) -> Tensor:
    """A copy with the strides and the alignment of `like`."""
    offset = int(like.storage_offset()) % 16
    size = offset + 1 + sum((n - 1) * step for n, step in zip(like.shape, like.stride(), strict=True))
    memory, distinct = values.new_zeros(size), tuple(slice(None if step else 1) for step in like.stride())
    memory.as_strided(values[distinct].shape, like.stride(), offset).copy_(values[distinct])
    return memory.as_strided(like.shape, like.stride(), offset)
