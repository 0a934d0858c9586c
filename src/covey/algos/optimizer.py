"""Adam with gradient clipping, over one flat vector."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from covey.compiler import updates
from covey.parallel import process_group

_BETAS, _EPSILON = (0.9, 0.999), 1e-5


class Optimizer(nn.Module):
    """Small networks spend their time on calls, not arithmetic, so the parameters become views of one vector.

    Its state is plain buffers, which a checkpoint stores like any others.
    """

    mean: Tensor
    square: Tensor
    steps: Tensor

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        max_grad_norm: float | None,
        *,
        shared: bool = False,
        compiled: bool = False,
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
        state = [self._flat, self.mean, self.square, self.steps]
        self._adam = (
            updates.Adam(state, _BETAS, _EPSILON) if compiled and updates.can_update(state) else self._eager_adam
        )

    def is_reached_by(self, term: Tensor) -> bool:
        """Whether `term` was computed from any of the parameters."""
        ours, seen, nodes = set(self._trained), set[Any](), list[Any]([term.grad_fn])
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
        return term in ours or any(getattr(node, "variable", None) in ours for node in seen)

    def gradient(self, terms: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
        """Of the weighted sum of `terms`, as one vector."""
        # Given the weights as the gradients of the terms, torch would import sympy, which takes a second.
        first, *rest = ((term * weight).sum() for term, weight in zip(terms, weights, strict=True))
        gradients = torch.autograd.grad(sum(rest, first), self._trained, materialize_grads=True)
        return torch.cat([g.reshape(-1) for g in gradients])

    def step(self, gradient: Tensor, lr: float) -> float:
        """Descend the `gradient`, averaged over the workers. Returns its norm; unless finite, nothing moves."""
        if self._shared:
            self._flat.copy_(nn.utils.parameters_to_vector(self._trained).detach())
        norm = self._adam(process_group.current().average(gradient), lr, self._max_grad_norm)
        if self._shared:
            for parameter, moved in zip(
                self._trained, self._flat.split([p.numel() for p in self._trained]), strict=True
            ):
                parameter.data.copy_(moved.view_as(parameter))
        return norm

    def _eager_adam(self, gradient: Tensor, lr: float, max_norm: float | None) -> float:
        if not math.isfinite(norm := float(torch.linalg.vector_norm(gradient))):
            return norm
        if max_norm is not None and norm > max_norm:
            gradient *= max_norm / norm
        self.steps += 1
        tensors: tuple[list[Tensor], ...] = [self._flat], [gradient], [self.mean], [self.square], [], [self.steps]
        options: dict[str, Any] = {"eps": _EPSILON, "weight_decay": 0.0, "amsgrad": False, "maximize": False}
        # torch.optim's wrappers take three times as long as this.
        torch._fused_adam_(*tensors, lr=lr, beta1=_BETAS[0], beta2=_BETAS[1], **options)
        return norm
