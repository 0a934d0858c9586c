"""Adam with gradient clipping, over one flat vector."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from covey.parallel import process_group

_ADAM: dict[str, Any] = {
    "beta1": 0.9,
    "beta2": 0.999,
    "eps": 1e-5,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
}


class Optimizer(nn.Module):
    """Small networks spend their time on calls, not arithmetic, so the parameters become views of one vector.

    Its state is plain buffers, which a checkpoint stores like any others.
    """

    mean: Tensor
    square: Tensor
    steps: Tensor

    def __init__(self, parameters: Iterable[nn.Parameter], max_grad_norm: float | None) -> None:
        super().__init__()
        self._trained = [p for p in parameters if p.requires_grad and p.numel()]
        self._max_grad_norm = max_grad_norm
        self._flat = nn.utils.parameters_to_vector(self._trained).detach()
        nn.utils.vector_to_parameters(self._flat, self._trained)
        self.register_buffer("mean", torch.zeros_like(self._flat))
        self.register_buffer("square", torch.zeros_like(self._flat))
        self.register_buffer("steps", self._flat.new_zeros(()))

    def step(self, loss: Tensor, lr: float) -> float:
        """Descend the mean of every worker's `loss`, and return the gradient's norm before clipping."""
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        gradient = process_group.current().average(torch.cat([g.reshape(-1) for g in gradients]))
        norm = float(torch.linalg.vector_norm(gradient))
        if not math.isfinite(norm):
            raise FloatingPointError(
                f"the loss ({loss.item():g}) has no finite gradient. Check the env for NaN or huge "
                "observations and rewards, or lower lr"
            )
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            gradient *= self._max_grad_norm / norm
        self.steps += 1
        tensors: tuple[list[Tensor], ...] = [self._flat], [gradient], [self.mean], [self.square], [], [self.steps]
        torch._fused_adam_(*tensors, lr=lr, **_ADAM)  # torch.optim's wrappers take three times as long as this.
        return norm
