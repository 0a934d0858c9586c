"""Adam with gradient clipping, over one flat vector."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from covey.compiler import recording, updates
from covey.compiler.executable import slot
from covey.fused import launching
from covey.parallel import process_group
from covey.util import members

_BETAS, _EPSILON = (0.9, 0.999), 1e-5
_ADAM: dict[str, Any] = {"beta1": _BETAS[0], "beta2": _BETAS[1], "eps": _EPSILON}
_ADAM |= {"weight_decay": 0.0, "amsgrad": False, "maximize": False}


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
        local: bool = False,
        flags: Tensor | None = None,
    ) -> None:
        """If some are `shared` with an earlier optimizer, they stay where they are, and are copied for each step.

        If they are `local`, each worker has its own. With the `flags` of a CPU's kernels, its step is native code too.
        """
        super().__init__()
        self._trained = list(parameters)
        self._shared, self._local = shared, local
        self._flat = nn.utils.parameters_to_vector(self._trained).detach()
        if not shared:
            nn.utils.vector_to_parameters(self._flat, self._trained)
        self.register_buffer("mean", torch.zeros_like(self._flat))
        self.register_buffer("square", torch.zeros_like(self._flat))
        self.register_buffer("steps", self._flat.new_zeros(()))
        self.lr = self._flat.new_zeros(())
        self.latest = self._flat.new_zeros(2)
        """The norm of the last gradient, and its loss. Once a norm is not finite, they stay, and no weight moves."""
        self._latest, self._sound = self.latest.unbind(), self.latest[0].isfinite()
        # An operator takes twice as long with a Python number.
        self._constants = self._flat.new_tensor([0, 1, math.inf, math.inf]).unbind()
        limit, fill = math.inf if max_grad_norm is None else max_grad_norm, members.current().fill
        fill(self._constants[2], limit)
        self._state, self._call = [self._flat, self.mean, self.square, self.steps, self.latest], None
        if flags is not None and updates.can_update(self._state):
            self._settings = torch.tensor([*_BETAS, _EPSILON, math.inf], dtype=torch.float64)
            fill(self._settings[-1], limit)
            buffers = [*self._state, self.lr, self._settings, None, None]
            self._call = updates.call_of("adam", buffers, len(self._flat), flags)

    def is_reached_by(self, term: Tensor) -> bool:
        """Whether `term` was computed from any of the parameters."""
        ours, seen, nodes = set(self._trained), set[Any](), list[Any]([term.grad_fn])
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
        return term in ours or any(getattr(node, "variable", None) in ours for node in seen)

    def gradient(self, loss: Tensor) -> Tensor:
        """As one vector."""
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, self._trained, materialize_grads=True)])

    def step(self, gradient: Tensor, loss: Tensor) -> None:
        """Descend the `gradient`, averaged over the workers, at the rate in `lr`."""
        gradient = gradient if self._local else process_group.current().average(gradient)
        if self._shared:
            self._flat.copy_(nn.utils.parameters_to_vector(self._trained).detach())
        if self._call is not None:
            recording.launch(self._call, {slot(7): gradient, slot(8): loss.float()}, self._state)
        elif self._can_fuse(gradient, loss):
            self._triton_adam(gradient, loss)
        else:
            self._eager_adam(gradient, loss)
        if self._shared:
            parts = zip(self._flat.split([p.numel() for p in self._trained]), self._trained, strict=True)
            torch._foreach_copy_([p.detach() for p in self._trained], [moved.view_as(p) for moved, p in parts])

    def _can_fuse(self, gradient: Tensor, loss: Tensor) -> bool:
        if not launching.usable(self._flat, gradient, loss) or not loss.is_floating_point() or loss.ndim:
            return False
        if launching.layout(gradient) != launching.layout(self._flat):
            return False
        key = Optimizer, len(gradient), launching.is_aligned(loss)
        return launching.trusted(key, gradient.device, functools.partial(self._check_fused, launching.is_aligned(loss)))

    def _check_fused(self, aligned_loss: bool) -> None:
        """On twins of this, with a step that is clipped and one that is not."""
        generator = torch.Generator(device := self._flat.device).manual_seed(0)
        fused, plain = (Optimizer([nn.Parameter(torch.zeros_like(self._flat))], 1.0) for _ in range(2))
        fused.lr.fill_(0.1), plain.lr.fill_(0.1)
        for norm in (3.0, 0.5):
            gradient = torch.randn(self._flat.shape, generator=generator, device=device)
            gradient, loss = gradient * (norm / gradient.norm()), gradient.new_full((2,), norm)[int(not aligned_loss)]
            fused._triton_adam(gradient, loss)
            plain._eager_adam(gradient, loss)
        launching.require_close(fused._state, plain._state, 1e-3)

    def _triton_adam(self, gradient: Tensor, loss: Tensor) -> None:
        from covey.fused import adam_kernels

        adam_kernels.step([*self._state, self._sound], gradient, loss, self.lr, self._constants[2], _BETAS, _EPSILON)

    def _eager_adam(self, gradient: Tensor, loss: Tensor) -> None:
        flat, mean, square, steps, _ = self._state
        (norm, last_loss), sound, (zero, one, limit, infinity) = self._latest, self._sound, self._constants
        torch.where(sound, torch.linalg.vector_norm(gradient), norm, out=norm)
        torch.where(sound, loss.to(flat.dtype), last_loss, out=last_loss)
        lr = torch.where(torch.lt(norm, infinity, out=sound), self.lr, zero)
        scale = norm.reciprocal().mul_(limit).clamp_max_(1)  # 0 or NaN, if the norm is not finite
        gradient = (gradient * scale).nan_to_num_(0)
        # torch.optim's wrappers take three times as long as this.
        torch._fused_adam_([flat], [gradient], [mean], [square], [], [steps.add_(one)], lr=lr, **_ADAM)
