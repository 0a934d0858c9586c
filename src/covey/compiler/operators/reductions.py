"""Sums and extremes over axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from covey.compiler.graph import Untraceable, Value
from covey.compiler.operators.call import OPERATORS, Call, operator
from covey.compiler.operators.elementwise import isnan, mul, sub


def _axes(x: Value, dim: Any) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(len(x.shape))


@operator("sum")
def sum_of(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    counts_flags = x.dtype == torch.bool  # float32 is exact for that, and can be summed over the rows.
    x = call.value(x, torch.float32 if counts_flags else None)
    return call.value(call.graph.reduce("sum", x, _axes(x, dim), keepdim))


@operator("mean")
def _mean(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return call.map("div", sum_of(call, x, dim, keepdim), _averaged(call, x, dim))


def _averaged(call: Call, x: Value, dim: Any) -> int:
    return math.prod(call.arguments[0].shape[axis] for axis in _axes(x, dim) if x.shape)


@operator("var_mean")
def _var_mean(call: Call, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> list[Value]:
    offset = call.map("sub", x, _mean(call, x, dim, keepdim=True))
    count = call.map("sub", _averaged(call, x, dim), 1 if correction is None else correction)
    return [call.map("div", sum_of(call, mul(call, offset, offset), dim, keepdim), count), _mean(call, x, dim, keepdim)]


operator("var")(lambda call, *given, **keywords: _var_mean(call, *given, **keywords)[0])


@operator("cumsum")
def _cumsum(call: Call, x: Value, dim: int, dtype: Any = None) -> Value:
    runs = call.value(x).move(x.short_axis(dim), -1)
    return call.graph.add("cumsum", runs.dtype, runs.shape, [runs], runs.row).move(-1, dim)


@operator("linalg_vector_norm")
def _norm(call: Call, x: Value, order: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    if order == 2:
        return call.map("sqrt", sum_of(call, mul(call, x, x), dim, keepdim))
    if order not in (1, math.inf):
        raise Untraceable(f"it takes a norm of order {order}")
    return call.graph.reduce("sum" if order == 1 else "amax", call.map("abs", x), _axes(x, dim), keepdim)


@operator("_cdist_forward")
def _cdist(call: Call, a: Value, b: Value, order: float, _: Any) -> Value:
    return _norm(call, sub(call, a.unsqueeze(-2), b.unsqueeze(-3)), order, -1)


def extreme(op: str, call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return call.value(call.graph.reduce(op, call.value(x, as_number(x)), _axes(x, dim), keepdim))


def _place_of_extreme(op: str, call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first of equals, and like torch, the first NaN if there is one."""
    if dim is None:
        raise Untraceable("it seeks the place of an extreme over all axes")
    graph, x, dim = call.graph, call.value(x, as_number(x)), x.short_axis(dim)
    best = call.map("eq", x, graph.reduce(op, x, [dim], keep=True), dtype=x.dtype)
    found = call.map("bit_or", best, isnan(call, x), dtype=torch.bool)
    places = call.where(found, call.count(x.shape[dim], dim, x), x.shape[dim] - 1, torch.float32)
    return graph.cast(graph.reduce("amin", places, [dim], keepdim), torch.int64)


def _extreme_and_place(op: str, call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):
        return call.map({"amax": "maximum", "amin": "minimum"}[op], x, dim)
    best = extreme(op, call, x, dim, keepdim)
    return best if dim is None else [best, _place_of_extreme(op, call, x, dim, keepdim)]


def _any_or_all(op: str, call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return extreme(op, call, call.value(x, torch.bool), dim, keepdim)


def as_number(x: Value) -> torch.dtype:
    return torch.float32 if x.dtype == torch.bool else x.dtype


for _name, _logic in (("max", "any"), ("min", "all")):
    OPERATORS[f"a{_name}"] = functools.partial(extreme, f"a{_name}")
    OPERATORS[f"arg{_name}"] = functools.partial(_place_of_extreme, f"a{_name}")
    OPERATORS[_name] = functools.partial(_extreme_and_place, f"a{_name}")
    OPERATORS[_logic] = functools.partial(_any_or_all, f"a{_name}")
