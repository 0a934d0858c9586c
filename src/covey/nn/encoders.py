"""From an observation, nested like its space, to a vector of features."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from covey.core import sets, spaces
from covey.core.images import ImageLayout, layout_of
from covey.nn.fusing import Front
from covey.nn.layers import Activation, after_linear, linear, make_orthogonal
from covey.nn.task import MakeModule
from covey.util import nested
from covey.util.nested import Nested
from covey.util.resources import require_memory

_BYTES_PER_WEIGHT = 40  # in an actor and a critic, with gradients and Adam's moments
_SET_WIDTH = 32  # units in each layer that an item goes through
_SMALL_IMAGE = 36  # pixels a side


class Encoder(nn.Module):
    """The user's own module if there is one, or else a default for each part of the space; then `hidden` layers."""

    def __init__(
        self,
        space: spaces.Space,
        hidden: Sequence[int],
        activation: Activation,
        own: MakeModule | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self._space = space
        self._leaf_axes = len(next(spaces.leaves(space))[1].shape or ())
        self._is_vector = own is None and isinstance(space, Box) and len(space.shape) == 1
        self.front: nn.Module
        if own is not None:
            self.front = own(space)
            widths = [_output_width(self.front, space), *hidden]
        elif isinstance(space, Discrete) and hidden:
            self.front = Lookup(space, hidden[0], activation, layer_norm=layer_norm)
            widths = list(hidden)
        else:
            self.front = Parts(space)
            widths = [self.front.features, *hidden]
        weights = sum(a * b for a, b in itertools.pairwise(widths))
        require_memory(_BYTES_PER_WEIGHT * weights, f"networks with layers of {widths} units")
        self.features = widths[-1]
        self.layers = nn.Sequential()
        for inputs, outputs in itertools.pairwise(widths):
            self.layers.extend([linear(inputs, outputs), *after_linear(outputs, activation, layer_norm=layer_norm)])

    def forward(self, obs: Nested) -> Tensor:
        """``[..., features]``. The modules within see the leading axes as one."""
        if self._is_vector:  # The commonest case, in which calls cost more than arithmetic.
            values: Tensor = obs.float().flatten(0, -2)
            for layer in self.layers:
                values = layer.forward(values)
            return values.view(*obs.shape[:-1], self.features)
        return self._from_front(obs, self.layers)

    def steps(self) -> Sequence[object]:
        """For `fused`."""
        return [Front(Tensor.float if self._is_vector else self._from_front), self.layers]

    def _from_front(self, obs: Nested, then: nn.Module | None = None) -> Tensor:
        first = spaces.split(self._space, obs, "obs")[0]
        batch = first.shape[: first.ndim - self._leaf_axes]
        features: Tensor = self.front(nested.apply(lambda part: part.flatten(0, len(batch) - 1), obs))
        features = features if then is None else then(features)
        return features.reshape(*batch, features.shape[-1])


class Parts(nn.Module):
    """A CNN for each image and a `SetPooling` for each set. The other parts stay as they are, choices one-hot."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self._space = space
        self._leaves = leaves = [leaf for _, leaf in spaces.leaves(space)]
        self._sets = sets.leaf_pairs(space)
        images = {str(i): Image(at, pixel_scale(leaf)) for i, leaf in enumerate(leaves) if (at := layout_of(leaf))}
        self.images = nn.ModuleDict(images)
        self.pools = nn.ModuleDict({str(i): SetPooling((leaves[i].shape or (1,))[-1]) for i in self._sets})
        taken = {*map(int, images), *self._sets, *self._sets.values()}
        self._plain = [i for i in range(len(leaves)) if i not in taken]
        self.features = sum(spaces.feature_count(leaves[i]) for i in self._plain)
        self.features += sum(image.features for image in images.values()) + SetPooling.features * len(self._sets)

    def forward(self, obs: Nested) -> Tensor:
        if len(self._plain) == len(self._leaves):
            return spaces.features(self._space, obs)
        parts = spaces.split(self._space, obs, "obs")
        columns = [spaces.features(self._leaves[i], parts[i]) for i in self._plain]
        columns += [image(parts[int(i)]) for i, image in self.images.items()]
        columns += [self.pools[str(i)](parts[i], parts[present]) for i, present in self._sets.items()]
        return torch.cat(columns, -1)


class SetPooling(nn.Module):
    """Each item goes through the same layers, and then the maximum and the mean are taken (Zaheer et al. 2017).

    So neither the items' order nor their number matters to the weights. An empty set gives zeros.
    """

    features = 2 * _SET_WIDTH

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(linear(inputs, _SET_WIDTH), nn.ReLU(), linear(_SET_WIDTH, _SET_WIDTH), nn.ReLU())

    def forward(self, items: Tensor, present: Tensor) -> Tensor:
        """``[batch, item, feature]`` and ``[batch, item]``."""
        present = present[..., None] != 0
        each = self.layers(items.float().where(present, 0.0)) * present
        return torch.cat([each.amax(1), each.sum(1) / present.sum(1).clamp_min(1)], -1)


class Image(nn.Module):
    """The CNN of Mnih et al. (2015) for a large image, and a two-layer one for a small grid."""

    def __init__(self, layout: ImageLayout, scale: float) -> None:
        super().__init__()
        self._layout, self._scale = layout, scale
        channels, sides = layout.channels, list(layout.sides)
        large = min(sides) >= _SMALL_IMAGE
        plan = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if large else [(16, 3, 1), (32, 3, 2)]  # channels, kernel, stride
        reach, pitch = (36, 8) if large else (5, 2)  # The strides fit a side of `reach` plus a multiple of `pitch`.
        rows, columns = (max(reach - side, (reach - side) % pitch) if layout.padded else 0 for side in sides)
        self._padding, sides = (0, columns, 0, rows), [sides[0] + rows, sides[1] + columns]
        self.layers = nn.Sequential()
        for outputs, kernel, stride in plan:
            convolution = nn.Conv2d(channels, outputs, kernel, stride)
            make_orthogonal(convolution.weight, math.sqrt(2))
            self.layers.extend([convolution, nn.ReLU()])
            channels, sides = outputs, [(side - kernel) // stride + 1 for side in sides]
        self.features = channels * math.prod(sides)

    def extra_repr(self) -> str:
        padding = f", padded by {self._padding[3]} x {self._padding[1]}" * any(self._padding)
        return f"{' x '.join(map(str, self._layout.sides))} pixels from axis {self._layout.rows}{padding}"

    def forward(self, image: Tensor) -> Tensor:
        image = self._layout.to_planes(image)
        image = image.float() if self._scale == 1 else image * self._scale
        maps: Tensor = self.layers(nn.functional.pad(image, self._padding) if any(self._padding) else image)
        return maps.flatten(1)


def pixel_scale(space: spaces.Leaf) -> float:
    """What brings an image of integers down to between 0 and 1."""
    if not isinstance(space, Box) or np.issubdtype(space.dtype, np.floating):
        return 1.0
    return 1 / min(max(float(space.high.max()), 1.0), 255.0)


class Lookup(nn.Module):
    """A layer over a one-hot choice is a table, which is far quicker to read than to multiply."""

    def __init__(
        self, space: "Discrete[np.int64]", width: int, activation: Activation, *, layer_norm: bool = False
    ) -> None:
        super().__init__()
        require_memory(_BYTES_PER_WEIGHT * int(space.n) * width, f"networks over {space}")
        self._start = int(space.start)
        self.table = nn.Embedding(int(space.n), width)
        self.activation = nn.Sequential(*after_linear(width, activation, layer_norm=layer_norm))
        nn.init.normal_(self.table.weight, std=1 / math.sqrt(width))

    def forward(self, choice: Tensor) -> Tensor:
        features: Tensor = self.activation(self.table(choice.long() - self._start))
        return features


@torch.no_grad()
def _output_width(module: nn.Module, space: spaces.Space) -> int:
    if not isinstance(module, nn.Module):
        raise ValueError(f"an encoder must be a torch.nn.Module, or make one from a space; got {module!r}")
    output = module.eval()(spaces.example(space, 2))
    module.train()
    if not isinstance(output, Tensor) or output.ndim != 2 or len(output) != 2:
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise ValueError(
            f"the encoder {type(module).__name__} must give [batch, feature]; for a batch of 2 it gave {found}"
        )
    return output.shape[1]
