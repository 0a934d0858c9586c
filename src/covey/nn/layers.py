"""Building blocks: initialised layers, and weights that a team shares or keeps apart."""

import math
from collections.abc import Callable
from typing import Any, Generic, Literal, TypeAlias, TypeVar, cast

import torch
from torch import Tensor, nn

from covey.fused.launching import is_allowed
from covey.nn.fusing import fused
from covey.util import nested
from covey.util.nested import Nested
from covey.util.resources import require_memory

M = TypeVar("M", bound=nn.Module)
Activation: TypeAlias = Literal["relu", "tanh", "elu", "silu"]
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": nn.ReLU, "tanh": nn.Tanh, "elu": nn.ELU, "silu": nn.SiLU}
_BIAS = 0.01  # With none, an input of zeros, as a constant observation is once normalised, gives a ReLU no gradient.


def make_orthogonal(weight: Tensor, gain: float) -> None:
    """Like `nn.init.orthogonal_`, whose rounding depends on the number of threads. In float64 that does not show."""
    normal = torch.empty(len(weight), weight.shape[1:].numel()).normal_().double()
    wide = normal.shape[0] < normal.shape[1]
    q, r = torch.linalg.qr(normal.T if wide else normal)
    q *= gain * r.diagonal().sign()
    weight.detach().copy_((q.T if wide else q).reshape(weight.shape))


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    # With the float64 copies that `make_orthogonal` works on.
    require_memory(24 * inputs * outputs, f"a layer from {inputs:,} to {outputs:,} units")
    layer = nn.Linear(inputs, outputs)
    make_orthogonal(layer.weight, gain)
    nn.init.constant_(layer.bias, _BIAS * gain)
    return layer


def after_linear(width: int, activation: Activation, *, layer_norm: bool) -> list[nn.Module]:
    """What follows the weights of a hidden layer."""
    if not layer_norm:
        return [ACTIVATIONS[activation]()]
    norm = nn.LayerNorm(width)
    nn.init.constant_(norm.bias, _BIAS)
    return [norm, ACTIVATIONS[activation]()]


class PerAgent(nn.Module, Generic[M]):
    """A network for a team: one that all share, or one for each agent. Inputs lead with ``[batch, agent]``.

    An output that has no batch axis, such as a parameter, gains only the agent axis, and only if not shared.
    """

    def __init__(self, make: Callable[[], M], copies: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(make() for _ in range(copies))
        self._only = list(self.members) if copies == 1 else []  # Indexing a ModuleList is slow.

    @property
    def first(self) -> M:
        return cast(M, self.members[0])

    def forward(self, inputs: Nested) -> Any:
        if is_allowed() and (together := fused([self.members], inputs)) is not None:
            return together
        if self._only:
            return self._only[0].forward(inputs)
        outputs = [member(nested.apply(lambda x, i=i: x[:, i], inputs)) for i, member in enumerate(self.members)]
        return nested.apply(lambda *each: torch.stack(each, min(each[0].ndim - 1, 1)), *outputs)
