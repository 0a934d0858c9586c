"""Adam with gradient clipping, over one flat vector."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim.adam import adam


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
        """Descend `loss`, and return the gradient's norm before clipping."""
        gradients = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        gradient = torch.cat([g.reshape(-1) for g in gradients])
        norm = float(torch.linalg.vector_norm(gradient))
        if not math.isfinite(norm):
            raise FloatingPointError(
                f"the loss ({loss.item():g}) has no finite gradient. Check the env for NaN or huge "
                "observations and rewards, or lower lr"
            )
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            gradient *= self._max_grad_norm / norm
        adam(
            [self._flat],
            [gradient],
            [self.mean],
            [self.square],
            [],
            [self.steps],
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=lr,
            weight_decay=0.0,
            eps=1e-5,
            maximize=False,
        )
        return norm
