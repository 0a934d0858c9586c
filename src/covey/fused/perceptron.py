"""Linear layers and their activations: one launch forward and two backward, for any number of separate networks."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from covey.fused import launching
from covey.fused.operation import Operation
from covey.util.members import current

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": torch.relu, "tanh": torch.tanh, "none": lambda z: z}
_FUNCTIONS |= {"elu": functional.elu, "silu": functional.silu}
_AXES = 3  # of members: runs, agents and twins
# A program sums its weights' gradients in registers, which limits what one kernel takes. Sizes count their padding.
_WIDEST, _MOST_LAYERS, _MOST_WEIGHTS = 128, 4, 64 * 128 + 128 * 128 + 128 * 16
_MOST_HELD, _BYTES_PER_HELD = 64 * 64 + 64 * 64 + 64 * 16, 14  # for a program that keeps its weights in shared memory


class Layer(NamedTuple):
    weight: Tensor
    """``[*member, output, input]``"""
    bias: Tensor
    """``[*member, output]``"""
    activation: str = "none"


def is_worthwhile(weight: Tensor) -> bool:
    """Whether kernels may be tried beside that weight. Without tensor cores, Triton's products are slow."""
    return launching.usable(weight) and launching.precision(weight.device) != "ieee"


def is_narrow(weight: Tensor) -> bool:
    return max(weight.shape[-2:]) <= _WIDEST


def perceptron(x: Tensor, layers: Sequence[Layer], offset: Tensor | None = None) -> Tensor:
    """From ``[*member, row, input]`` to ``[*member, row, output]``. Wide layers are torch's own products.

    An `offset` is added to the first layer before its activation. Each of its rows serves as many of `x`'s in turn.
    """
    for stretch in _stretches(layers):
        inputs = [x, *(tensor for layer in stretch for tensor in layer[:2]), *([] if offset is None else [offset])]
        operation = Perceptron(tuple(layer.activation for layer in stretch))
        (x,), offset = operation(*inputs) if is_narrow(stretch[0].weight) else operation.plain(*inputs), None
    return x


def _stretches(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Each is one wide layer, or as many narrow ones as a kernel takes."""
    stretches: list[list[Layer]] = []
    for layer in layers:
        weights = [each.weight for each in (*(stretches[-1] if stretches else ()), layer)]
        if 1 < len(weights) <= _MOST_LAYERS and all(map(is_narrow, weights)) and _size(weights) <= _MOST_WEIGHTS:
            stretches[-1].append(layer)
        else:
            stretches.append([layer])
    return stretches


@dataclass(frozen=True)
class Perceptron(Operation):
    """Its inputs are `x`, the weight and the bias of each layer, and any `offset`, all as for `perceptron`."""

    activations: tuple[str, ...]
    reads_outputs, takes_runs = False, True

    def plain(self, *inputs: Tensor) -> list[Tensor]:
        x, weights, biases, offset = _parts(inputs)
        for weight, bias, activation in zip(weights, biases, self.activations, strict=True):
            z = functional.linear(x, weight, bias) if weight.ndim == 2 else _batched_linear(x, weight, bias)
            if offset is not None:
                z, offset = (z.unflatten(-2, (offset.shape[-2], -1)) + offset[..., None, :]).flatten(-3, -2), None
            x = _FUNCTIONS[activation](z)
        return [x]

    def is_trusted(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> bool:
        return inputs[0].ndim <= _AXES + 2 and super().is_trusted(inputs, needed)

    def specialisation(self, inputs: Sequence[Tensor]) -> Hashable:
        """A loss that is not recorded may have another number of rows each time."""
        x, weights, biases, offset = _parts(inputs)
        by_rows = [x] if offset is None else [x, offset]
        firsts = [launching.layout(tensor[..., :1, :]) for tensor in by_rows]
        return *firsts, x.shape[-2].bit_length(), _repeat(x, offset), *map(launching.layout, (*weights, *biases))

    def examples(self, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        x, *rest = super().examples(inputs, generator)
        return [x * x.shape[-1] ** 0.5, *rest]

    def forward(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> tuple[list[Tensor], list[Tensor]]:
        from covey.fused.perceptron_kernels import perceptron_forward

        launch = _Tiling(self.activations, inputs, backward=False)
        y = launch.new_rows(launch.widths[-1])
        launch(perceptron_forward, _strided(y), written=[y])
        return [y], []

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
    ) -> list[Tensor | None]:
        from covey.fused.perceptron_kernels import perceptron_backward

        (x, weights, _, offset), launch = _parts(inputs), _Tiling(self.activations, inputs, backward=True)
        members, learned = x.shape[:-2], inputs[1 : 1 + 2 * len(weights)]
        sizes = [tensor.numel() for tensor in learned]
        sums = x.new_empty(launch.programs, sum(sizes))  # Each program has its own, which are then added in order.
        parts = [_strided(part.unflatten(1, (*members, -1)).movedim(0, -2)) for part in sums.split(sizes, 1)]
        to_input = needed[0] or launch.ends_at_input
        d_x = launch.new_rows(launch.widths[0]) if to_input else sums
        d_offset = sums if offset is None else launch.new_rows(launch.widths[1])
        tensors = map(_strided, (_by_rows(gradients[0]), d_x, d_offset))
        launch(perceptron_backward, *tensors, parts[::2], parts[1::2], written=[sums, d_x, d_offset], D_X=to_input)
        found: list[Tensor | None] = [d_x if needed[0] else None, *[None] * len(learned)]
        if any(needed[1 : len(found)]):
            totals = (sums[0] if launch.programs == 1 else sums.sum(0)).split(sizes)
            for place, (total, like) in enumerate(zip(totals, learned, strict=True), 1):
                found[place] = total.view(like.mT.shape).mT if launch.by_input and place % 2 else total.view(like.shape)
        if offset is not None:
            found.append(d_offset if launch.repeat == 1 else d_offset.unflatten(-2, (-1, launch.repeat)).sum(-2))
        return found


class _Tiling:
    """What both kernels are given."""

    def __init__(self, activations: tuple[str, ...], inputs: Sequence[Tensor], *, backward: bool) -> None:
        x, weights, biases, offset = _parts(inputs)
        self._x, self._members, rows = x, math.prod(x.shape[:-2]), x.shape[-2]
        self.widths, self.repeat = (x.shape[-1], *(bias.shape[-1] for bias in biases)), _repeat(x, offset)
        self.by_input = not all(map(_is_dense, weights))
        """Whether the weights lie as ``[input, output]``."""
        matrices = [weight.mT if self.by_input else weight for weight in weights]
        self._tensors = [_strided(_by_rows(x)), _strided(_by_rows(x if offset is None else offset))]
        self._weights = [_strided(each if _is_dense(each) else each.contiguous()) for each in matrices]
        self._biases = [_strided(_by_rows(bias[..., None, :])) for bias in biases]
        self._sizes = *(1, 1, *x.shape[:-2])[-2:], rows, self.repeat
        precision, gpu = launching.precision(x.device), launching.gpu_of(x.device)
        assert gpu is not None
        fits = _size(weights) <= min(_MOST_HELD, gpu.shared_memory // _BYTES_PER_HELD) and max(self.widths) <= 64
        hold = fits and (precision == "tf32" or not backward)  # Three products for one take twice the room.
        tile = 64 if hold else 16 if backward else 32
        # Triton shares out a tile's rows among its warps, unless its last product is wider than it is long. Each warp
        # then takes all the weights into its registers, which overflow unless those are held.
        padded = [*map(_padded, self.widths)]
        last = 0 if backward else -1
        padded[last] = padded[last] if hold else max(padded[last], 2 * tile)
        self.ends_at_input = not hold
        """Whether the backward pass stores the input's gradient, needed or not. That is then its last product, and
        Triton 3.6 would hold the weights of a loop that stored nothing."""
        warps = 8 if not hold and (not backward or _size(weights) > _MOST_HELD) else 4
        at_once = gpu.processors * (8 // warps) * (1 if backward else 4)
        self.programs = min(-(-rows // tile), -(-at_once // (self._members * current().count)))
        """For each member."""
        self._constants: dict[str, Any] = {
            "LAYERS": len(weights),
            "WIDTHS": self.widths,
            "PADDED": tuple(padded),
            "ACTIVATIONS": activations,
            "BY_INPUT": self.by_input,
            "OFFSET": offset is not None,
            "HOLD": hold,
            "PRECISION": precision,
            "TILE": tile,
            "num_warps": warps,
            "num_stages": 1,
        }

    def new_rows(self, width: int) -> Tensor:
        """``[*member, row, width]``, which lies with its rows outermost, as a batch does."""
        *members, rows, _ = self._x.shape
        row, *others = [*itertools.accumulate([width, *members[::-1]], int.__mul__)][::-1]
        return self._x.new_empty_strided((*members, rows, width), (*others, row, 1))

    def __call__(self, kernel: Any, *tensors: Any, written: Sequence[Tensor], **constants: Any) -> None:
        arguments = *self._tensors, self._weights, self._biases, *tensors, *self._sizes
        launch = functools.partial(launching.launch, kernel, (self.programs, self._members), written=written)
        launch(*arguments, **self._constants, **constants)


def _parts(inputs: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor], Tensor | None]:
    return inputs[0], inputs[1:-1:2], inputs[2::2], None if len(inputs) % 2 else inputs[-1]


def _repeat(x: Tensor, offset: Tensor | None) -> int:
    return 1 if offset is None else x.shape[-2] // offset.shape[-2]


def _batched_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    z = torch.baddbmm(bias[..., None, :].flatten(0, -3), x.flatten(0, -3), weight.mT.flatten(0, -3))
    return z.view(*x.shape[:-1], -1)


def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


def _size(weights: Sequence[Tensor]) -> int:
    return sum(_padded(weight.shape[-2]) * _padded(weight.shape[-1]) for weight in weights)


def _is_dense(matrices: Tensor) -> bool:
    (rows, columns), (by_row, by_column) = matrices.shape[-2:], matrices.stride()[-2:]
    return (rows == 1 or by_row == columns) and (columns == 1 or by_column == 1)


def _by_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.shape[-1] == 1 or tensor.stride(-1) == 1 else tensor.contiguous()


def _strided(tensor: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """As the kernels take ``[*member, row, unit]``."""
    return tensor, (*[0] * _AXES, *tensor.stride()[:-1])[-_AXES - 1 :]
