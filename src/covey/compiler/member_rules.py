"""Operators that `torch.vmap` would loop over, as a few launches for all the members of a batch of runs.

A rule gets the operator and its arguments, with ``[member, ...]`` for each tensor. It gives the result in a list, which
is empty if it has only written to its arguments; or None, if those are not of a form that it knows.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.util import nested


def _search(operator: Any, sequence: Tensor, values: Any, **keywords: Any) -> list[Tensor] | None:
    if not isinstance(values, Tensor) or values.ndim != sequence.ndim or keywords.keys() & {"sorter", "out"}:
        return None
    return [operator(sequence.contiguous(), values.contiguous(), **keywords)]


def _by_rows(operator: Any, table: Tensor, axis: int, index: Tensor, *rest: Any, **keywords: Any) -> list[Any] | None:
    """The members' tables as one."""
    if axis or table.ndim < 2 or index.ndim != 2 or "out" in keywords or not table.is_contiguous():
        return None
    if any(isinstance(each, Tensor) and each.ndim < 2 for each in rest):
        return None
    starts = torch.arange(len(table), device=index.device)[:, None] * table.shape[1]
    sources = (each.flatten(0, 1) if isinstance(each, Tensor) else each for each in rest)
    found = operator(table.flatten(0, 1), 0, (index + starts).flatten(), *sources, **keywords)
    return [] if rest else [found.view(*index.shape, *table.shape[2:])]


def _lerp_each(operator: Any, *arguments: Any) -> list[Any] | None:
    lists = [each for each in arguments if isinstance(each, list) and isinstance(each[0], Tensor)]
    if any(len({x.shape for x in group}) > 1 for group in zip(*lists, strict=True)):
        return None
    operator(*arguments)
    return []


def _adam(_: Any, *lists: Sequence[Tensor], lr: Any, beta1: float, beta2: float, eps: float, **rest: Any) -> Any:
    """Of vectors, as `Optimizer` has them. It is for a GPU without Triton."""
    weights, gradients, means, squares, _, counts = lists
    if any(isinstance(each, Tensor) or each for each in rest.values()) or {x.ndim for x in weights} != {2}:
        return None
    rate = lr[:, None] if isinstance(lr, Tensor) else lr
    for weight, gradient, mean, square, count in zip(weights, gradients, means, squares, counts, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient * gradient, 1 - beta2)
        first, second = ((1 - beta ** count.double()[:, None]).to(weight.dtype) for beta in (beta1, beta2))
        weight.addcdiv_(mean * (rate / first), (square / second).sqrt_().add_(eps), value=-1)
    return []


BY_ROWS = {"index_select", "index_copy_", "index_add_", "index_fill_"}
RULES: dict[str, Callable[..., Any]] = dict.fromkeys(BY_ROWS, _by_rows)
RULES |= {"searchsorted": _search, "_foreach_lerp_": _lerp_each, "_fused_adam_": _adam}


def by_rule(operator: Any, arguments: Any, keywords: Any, whole: Callable[[Tensor], Tensor]) -> list[Tensor] | None:
    rule = RULES[operator.overloadpacket.__name__]
    arguments, keywords = nested.apply(lambda x: whole(x) if isinstance(x, Tensor) else x, [[*arguments], keywords])
    found: list[Tensor] | None = rule(operator, *arguments, **keywords)
    return found
