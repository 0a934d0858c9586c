"""Adam with gradient clipping, over one flat vector."""

import math
from collections.abc import Iterable, Sequence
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

    def __init__(
        self, parameters: Iterable[nn.Parameter], max_grad_norm: float | None, *, shared: bool = False
    ) -> None:
        """If some are `shared` with an earlier optimizer, they stay where they are, and are copied for each step."""
        super().__init__()
        self._trained = list(parameters)
        self._max_grad_norm, self._shared = max_grad_norm, shared
        self._flat = nn.utils.parameters_to_vector(self._trained).detach()
        if not shared:
            nn.utils.vector_to_parameters(self._flat, self._trained)
        self.register_buffer("mean", torch.zeros_like(self._flat))
        self.register_buffer("square", torch.zeros_like(self._flat))
        self.register_buffer("steps", self._flat.new_zeros(()))

    def is_reached_by(self, term: Tensor) -> bool:
        """Whether `term` was computed from any of the parameters."""
        ours, seen, nodes = set(self._trained), set[Any](), list[Any]([term.grad_fn])
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
        return term in ours or any(getattr(node, "variable", None) in ours for node in seen)

    def step(self, terms: Sequence[Tensor], weights: Sequence[Tensor], lr: float) -> float:
        """Descend the weighted sum of `terms`, averaged over the workers. Returns the gradient's unclipped norm."""
        gradients = torch.autograd.grad(terms, self._trained, weights, materialize_grads=True)
        gradient = process_group.current().average(torch.cat([g.reshape(-1) for g in gradients]))
        norm = float(torch.linalg.vector_norm(gradient))
        if not math.isfinite(norm):
            loss = sum((term * weight).sum().item() for term, weight in zip(terms, weights, strict=True))
            raise FloatingPointError(
                f"the loss ({loss:g}) has no finite gradient. Check the env for NaN or huge "
                "observations and rewards, or lower lr"
            )
        if self._max_grad_norm is not None and norm > self._max_grad_norm:
            gradient *= self._max_grad_norm / norm
        self.steps += 1
        if self._shared:
            self._flat = nn.utils.parameters_to_vector(self._trained).detach()
        tensors: tuple[list[Tensor], ...] = [self._flat], [gradient], [self.mean], [self.square], [], [self.steps]
        torch._fused_adam_(*tensors, lr=lr, **_ADAM)  # torch.optim's wrappers take three times as long as this.
        if self._shared:
            for parameter, moved in zip(
                self._trained, self._flat.split([p.numel() for p in self._trained]), strict=True
            ):
                parameter.data.copy_(moved.view_as(parameter))
        return norm
