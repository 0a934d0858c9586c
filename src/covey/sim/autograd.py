"""Giving gradients to values that the fast kernels have computed.

A backward pass replays those kernels, from their saved inputs, as differentiable ones.
"""

import collections
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.sim.kernels.backward import BackwardPass
from covey.sim.model import PackedPlan
from covey.util.torch_mode import standard_mode


def carried(value: Tensor, formula: Tensor) -> Tensor:
    """`value`, with the gradient of a `formula` for it."""
    return value + (formula - formula.detach()) if formula.requires_grad else value


class Precomputed(torch.autograd.Function):
    """Values that a fast kernel has already computed. It keeps tensors only where a backward pass frees them."""

    @staticmethod
    def forward(
        ctx: Any, replay: Any, model: PackedPlan, values: Sequence[Tensor], names: Sequence[str], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.replay, ctx.model, ctx.names = replay, model, names
        ctx.save_for_backward(*inputs)
        return tuple(value.clone() for value in values)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @standard_mode()
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = {name: tensor.detach() for name, tensor in zip(ctx.names, ctx.saved_tensors, strict=True)}
        run = BackwardPass(saved, ctx.model.layouts, ctx.model.form)
        ctx.replay(run, saved, grads)
        return None, None, None, None, *run.backward()


def is_spent(start: Any, sound: set[Any]) -> bool:
    """Whether a backward pass from this node would reach one that has freed its tensors. `sound` ones do not."""
    seen = []
    for node in _history(start, sound):
        seen.append(node)
        try:
            for name in dir(node):
                if name.startswith("_saved_") or name == "saved_tensors":
                    getattr(node, name)
        except RuntimeError:
            return True
    sound.update(seen)
    return False


def follows_from_steps(start: Any) -> bool:
    """Whether a backward pass from this node would reach the simulation."""
    return any(hasattr(node, "replay") for node in _history(start))


def _history(start: Any, known: Container[Any] = ()) -> Iterator[Any]:
    """Each node that a backward pass from `start` would reach, the nearest first. It stops at `known` ones."""
    seen, waiting = {None}, collections.deque([start])
    while waiting:
        if (node := waiting.popleft()) not in seen and node not in known:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
