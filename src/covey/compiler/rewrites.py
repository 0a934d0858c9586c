"""Some of torch's functions, written anew where torch's own way with the rows cannot be traced.

Each takes torch's own function and its arguments, and calls that for any form that it does not cover.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _mean_loss(original: Callable[..., Tensor], *given: Any, **options: Any) -> Tensor:
    unusual = any(options.get(name) is not None for name in ("weight", "size_average", "reduce"))
    if unusual or options.get("reduction") != "mean":
        return original(*given, **options)
    return original(*given, **options | {"reduction": "none"}).mean()


def _spread(original: Callable[..., Tensor], *given: Any, **options: Any) -> Tensor:
    """The variance or the standard deviation."""
    x, dim = given[0] if given else None, given[1] if len(given) == 2 else options.get("dim")
    known = (
        len(given) <= 2 and not isinstance(dim, bool) and options.keys() <= {"dim", "keepdim", "unbiased", "correction"}
    )
    if not known or x is None or not x.requires_grad:
        return original(*given, **options)
    keep, correction = options.get("keepdim", False), options.get("correction", options.get("unbiased"))
    offset = x - x.mean(dim, keepdim=True)
    count = (torch.ones_like(x).sum(dim, keepdim=keep) - float(1 if correction is None else correction)).clamp_min(0)
    if original.__name__ == "var":
        return offset.square().sum(dim, keepdim=keep) / count  # type: ignore[no-any-return]
    return torch.linalg.vector_norm(offset, dim=dim, keepdim=keep) / count.sqrt()  # type: ignore[no-any-return]


def _one_hot(original: Callable[..., Tensor], tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 1 or tensor.dtype != torch.int64:
        return original(tensor, num_classes)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter(-1, tensor[..., None], 1)


def _multi_head_attention(original: Callable[..., Any], *given: Any, **options: Any) -> Any:
    query, key, value, _, heads, weight, bias, bias_k, _, add_zero, dropout, out_weight, out_bias = given
    mask, padding, training = options["attn_mask"], options["key_padding_mask"], options["training"]
    unusual = any(each is not None for each in (bias_k, options["static_k"], options["static_v"]))
    if unusual or add_zero or (training and dropout) or options["is_causal"] or query.ndim != 3:
        return original(*given, **options)
    weights = [options[f"{part}_proj_weight"] for part in "qkv"] if weight is None else weight.chunk(3)
    q, k, v = (
        functional.linear(x.transpose(0, 1), w, b).unflatten(-1, (heads, -1)).transpose(1, 2)  # [row, head, place, ...]
        for x, w, b in zip((query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3), strict=True)
    )
    offset = q.new_zeros(1, 1)
    if mask is not None:
        offset = offset + _additive(mask if mask.ndim == 2 else mask.unflatten(0, (-1, heads)))
    if padding is not None:
        offset = offset + _additive(padding)[:, None, None]
    if options["need_weights"]:
        attention = (q @ k.mT / math.sqrt(q.shape[-1]) + offset).softmax(-1)
        mixed, shown = attention @ v, attention.mean(1) if options["average_attn_weights"] else attention
    else:
        mixed, shown = functional.scaled_dot_product_attention(q, k, v, offset), None
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias).transpose(0, 1).contiguous(), shown


def _contiguous(original: Callable[..., Tensor], tensor: Tensor, *given: Any, **options: Any) -> Tensor:
    """Always a new object. Whether it is `tensor` itself would depend on the number of rows."""
    result = original(tensor, *given, **options)
    return tensor[...] if result is tensor else result


def _additive(mask: Tensor) -> Tensor:
    return torch.where(mask, -math.inf, 0.0) if mask.dtype == torch.bool else mask


_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")
REWRITES: dict[Any, Callable[..., Any]] = {
    **{getattr(functional, name): _mean_loss for name in _LOSSES},
    **dict.fromkeys((torch.var, torch.std, Tensor.var, Tensor.std), _spread),
    Tensor.contiguous: _contiguous,
    functional.one_hot: _one_hot,
    functional.multi_head_attention_forward: _multi_head_attention,
}
