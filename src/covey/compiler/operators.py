"""The table of operators: how each of torch's becomes nodes. Any other is first decomposed into these by torch.

An entry takes the `Call`, and then the operator's own arguments with a `Value` for each tensor.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from covey.compiler import products
from covey.compiler.graph import Graph, Untraceable, Value

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
"""By the name that torch's ATen library has for each."""


@dataclass
class Call:
    """One call of an operator, during a trace with that many `rows`."""

    graph: Graph
    rows: int
    arguments: Sequence[Any]
    """As torch got them."""
    result: Any
    """As torch gave it."""
    checks: list[Value]
    """Flags for what torch would refuse, such as an index that is out of range."""

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = (self.result if isinstance(self.result, Tensor) else self.result[0]).dtype
        return dtype

    def value(self, given: Any, dtype: torch.dtype | None = None) -> Value:
        """A tensor or a number, by default in the dtype of the result."""
        graph, dtype = self.graph, dtype or self.dtype
        if isinstance(given, Value):
            return graph.cast(given, dtype)
        if given and math.isfinite(given) and abs(given) < 2**24 and given % self.rows == 0:  # As in a mean's gradient.
            rows = graph.cast(graph.add("rows", torch.int64, (), (), None), dtype)
            return graph.map("mul", dtype, rows, graph.constant(given // self.rows, dtype))
        return graph.constant(given, dtype)

    def map(self, op: str, *given: Any, dtype: torch.dtype | None = None) -> Value:
        values = [self.value(each, dtype) for each in given]
        return self.graph.map(op, torch.bool if op in _COMPARISONS else values[0].dtype, *values)

    def where(self, condition: Value, yes: Any, no: Any, dtype: torch.dtype | None = None) -> Value:
        yes, no = self.value(yes, dtype), self.value(no, dtype)
        return self.graph.map("where", yes.dtype, self.graph.cast(condition, torch.bool), yes, no)

    def expand(self, value: Value, shape: Sequence[int]) -> Value:
        """`shape` is torch's. An axis that grows to a multiple of the rows becomes theirs."""
        own = (1,) * (len(shape) - len(value.shape)) + value.shape
        row = None if value.row is None else value.row + len(shape) - len(value.shape)
        long = [i for i, n in enumerate(shape) if i == row or (n and n != own[i] and n % self.rows == 0)]
        if len(long) > 1:
            raise Untraceable("it combines each row with every other")
        short = [n // self.rows if i in long else n for i, n in enumerate(shape)]
        return Value(value.node, np.broadcast_to(value.index, short), long[0] if long else None)

    def count(self, length: int, axis: int, like: Value) -> Value:
        """0, 1, 2 and so on along `axis`, to broadcast with `like`."""
        places = self.graph.tensor(torch.arange(length))
        return Value(places.node, places.index.reshape(length, *[1] * (len(like.shape) - 1 - axis)))

    def require_within(self, index: Value, length: int) -> None:
        whole = functools.partial(self.map, dtype=torch.int64)
        self.checks.append(self.map("bit_or", whole("lt", index, 0), whole("gt", index, length - 1), dtype=torch.bool))


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


# Elementwise. runtime.h has a function of each name that is mapped.

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_FLOAT32_ONLY = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf")


def _elementwise(name: str, call: Call, *given: Any) -> Value:
    if call.dtype == torch.bool or (name in _FLOAT32_ONLY and call.dtype != torch.float32):
        raise Untraceable(f"it takes {name} of {call.dtype}")
    return call.map(name, *given)


def _comparison(name: str, call: Call, a: Any, b: Any) -> Value:
    dtype = torch.result_type(*call.arguments[:2])
    return call.map(name, a, b, dtype=dtype if dtype.is_floating_point else torch.int64)


def _logical(name: str, call: Call, *given: Any) -> Value:
    if call.dtype != torch.bool:
        raise Untraceable("it works on the bits of integers")
    return call.map(name, *given)


for _name in (*_FLOAT32_ONLY, "neg", "abs", "sqrt", "maximum", "minimum"):
    OPERATORS[_name] = functools.partial(_elementwise, _name)
for _name in _COMPARISONS:
    OPERATORS[_name] = functools.partial(_comparison, _name)
for _name, _kind in itertools.product(("and", "or", "xor", "not"), ("logical", "bitwise")):
    OPERATORS[f"{_kind}_{_name}"] = functools.partial(_logical, f"bit_{_name}")


@operator("add")
def _add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return call.map("bit_or" if call.dtype == torch.bool else "add", a, b if alpha == 1 else _mul(call, b, alpha))


@operator("sub")
def _sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return call.map("sub", a, b if alpha == 1 else _mul(call, b, alpha))


@operator("rsub")
def _rsub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return _sub(call, b, a, alpha)


@operator("mul")
def _mul(call: Call, a: Any, b: Any) -> Value:
    return call.map("bit_and" if call.dtype == torch.bool else "mul", a, b)


@operator("addcmul")
def _addcmul(call: Call, base: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return _add(call, base, _mul(call, a, b), value)


@operator("div")
def _div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Untraceable("it divides with rounding")
    return call.map("div", a, b)


@operator("reciprocal")
def _reciprocal(call: Call, x: Value) -> Value:
    return call.map("div", 1, x)


@operator("rsqrt")
def _rsqrt(call: Call, x: Value) -> Value:
    return _reciprocal(call, call.map("sqrt", x))


@operator("pow")
def _pow(call: Call, x: Any, exponent: Any) -> Value:
    if isinstance(exponent, Value) or exponent not in (0.5, -0.5, *range(-8, 9)):
        raise Untraceable("it raises to a power other than a half or a small whole number")
    factors = [call.map("sqrt", x)] if abs(exponent) == 0.5 else [call.value(x)] * int(abs(exponent))
    power = functools.reduce(functools.partial(call.map, "mul"), factors) if factors else _full(call, 1)
    return _reciprocal(call, power) if exponent < 0 else power


@operator("sign", "sgn")
def _sign(call: Call, x: Value) -> Value:
    return call.map("sub", call.map("gt", x, 0), call.map("lt", x, 0))


@operator("atanh")
def _atanh(call: Call, x: Value) -> Value:
    return _mul(call, _sub(call, *(_elementwise("log1p", call, y) for y in (x, call.map("neg", x)))), 0.5)


@operator("isnan")
def _isnan(call: Call, x: Value) -> Value:
    return call.map("ne", x, x, dtype=x.dtype if x.dtype.is_floating_point else torch.int64)


@operator("where")
def _where(call: Call, condition: Value, yes: Any, no: Any) -> Value:
    return call.where(condition, yes, no)


@operator("masked_fill")
def _masked_fill(call: Call, x: Value, mask: Value, filling: Any) -> Value:
    return call.where(mask, filling, x)


@operator("clamp", "clamp_min")
def _clamp(call: Call, x: Value, low: Any = None, high: Any = None) -> Value:
    x = call.value(x) if low is None else call.map("maximum", x, low)
    return x if high is None else call.map("minimum", x, high)


@operator("clamp_max")
def _clamp_max(call: Call, x: Value, high: Any) -> Value:
    return _clamp(call, x, None, high)


@operator("relu")
def _relu(call: Call, x: Value) -> Value:
    return call.where(call.map("lt", x, 0), 0, x)


@operator("_to_copy", "convert_element_type", "clone", "detach", "alias", "lift_fresh", "lift_fresh_copy")
def _to(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    if call.result.device.type != "cpu":
        raise Untraceable(f"it moves a tensor to {call.result.device}")
    return x if call.dtype == call.arguments[0].dtype else call.value(x)


@operator("copy", "fill")
def _copy(call: Call, _: Value, source: Any, *__: Any) -> Value:
    return _full(call, source)


# New tensors.


def _full(call: Call, filling: Any) -> Value:
    return call.expand(call.value(filling), call.result.shape)


for _name, _filling in {"zeros": 0, "ones": 1, "empty": 0}.items():
    operator(_name, f"{_name}_like", f"new_{_name}")(lambda call, *_, filling=_filling, **__: _full(call, filling))
operator("zero")(OPERATORS["zeros"])
operator("full", "full_like", "new_full", "scalar_tensor")(lambda call, *given, **_: _full(call, given[-1]))


@operator("arange", "linspace", "eye")
def _table(call: Call, *_: Any, **__: Any) -> Value:
    if any(isinstance(each, Tensor) for each in call.arguments) or any(n % call.rows == 0 for n in call.result.shape):
        raise Untraceable("it counts the rows")
    return call.graph.tensor(call.result)


# Views.


@operator("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze")
def _view(call: Call, x: Value, *given: Any) -> Value:
    shape = list(call.result.shape)
    if call.dtype != call.arguments[0].dtype:
        raise Untraceable("it views a tensor as another dtype")
    if x.row is None:
        return Value(x.node, x.index.reshape(shape))
    for axis, length in enumerate(shape):
        if length % call.rows == 0 and math.prod(shape[:axis]) == math.prod(x.shape[: x.row]):
            shape[axis] //= call.rows
            return Value(x.node, x.index.reshape(shape), axis)
    raise Untraceable("it reshapes the axis of rows")


@operator("expand")
def _expand(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    return call.expand(x, call.result.shape)


@operator("permute")
def _permute(call: Call, x: Value, order: Sequence[int]) -> Value:
    return x.permute(order)


@operator("transpose", "t")
def _transpose(call: Call, x: Value, first: int = 0, second: int = -1) -> Value:
    if order := list(range(len(x.shape))):
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


@operator("select")
def _select(call: Call, x: Value, axis: int, place: int) -> Value:
    return x.take(axis, place)


@operator("slice")
def _slice(
    call: Call, x: Value, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    whole = call.result.shape == call.arguments[0].shape
    if whole and axis % len(x.shape) == x.row and (end or 2**62) < 2**62 and end != call.result.shape[axis]:
        raise Untraceable("it picks or reorders rows")
    return x if whole else x.take(axis, slice(start, end, step))


@operator("split", "split_with_sizes", "unsafe_split")
def _split(call: Call, x: Value, _: Any, dim: int = 0) -> list[Value]:
    edges = itertools.accumulate((part.shape[dim] for part in call.result), initial=0)
    return [x.take(dim, slice(start, end)) for start, end in itertools.pairwise(edges)]


@operator("unbind")
def _unbind(call: Call, x: Value, dim: int = 0) -> list[Value]:
    return [x.take(dim, place) for place in range(len(call.result))]


@operator("flip")
def _flip(call: Call, x: Value, axes: Sequence[int]) -> Value:
    return functools.reduce(lambda value, axis: value.take(axis, slice(None, None, -1)), axes, x)


@operator("cat")
def _cat(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    parts = [call.value(part) for part in parts if part.shape != (0,)]
    row = next((part.row for part in parts if part.row is not None), None)
    shape, dim = list(call.result.shape), dim % call.result.ndim
    if any(part.row != row for part in parts) or dim == row:
        raise Untraceable("it joins tensors along their rows")
    shape = [n // call.rows if axis == row else n for axis, n in enumerate(shape)]
    edges = list(itertools.accumulate(part.shape[dim] for part in parts))
    places = np.split(np.arange(math.prod(shape)).reshape(shape), edges[:-1], dim)
    return call.graph.assemble(shape, row, list(zip(places, parts, strict=False)))


@operator("stack")
def _stack(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return _cat(call, [part.unsqueeze(dim) for part in parts], dim)


def _overwritten(call: Call, x: Value, part: Value, axis: int, which: Any) -> Value:
    places = np.arange(x.index.size).reshape(x.shape)
    chosen = np.asarray(places[(slice(None),) * x.short_axis(axis) + (which,)])
    return call.graph.assemble(x.shape, x.row, [(places, x), (chosen, call.value(part))])


@operator("slice_backward")
def _slice_backward(call: Call, gradient: Value, _: Any, axis: int, start: int, end: int, step: int) -> Value:
    whole = call.result.shape == call.arguments[0].shape
    return gradient if whole else _overwritten(call, _full(call, 0), gradient, axis, slice(start, end, step))


@operator("select_backward")
def _select_backward(call: Call, gradient: Value, _: Any, axis: int, place: int) -> Value:
    return _overwritten(call, _full(call, 0), gradient, axis, place)


# Reductions.


def _axes(x: Value, dim: Any) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(len(x.shape))


@operator("sum")
def _sum(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    counts_flags = x.dtype == torch.bool  # float32 is exact for that, and can be summed over the rows.
    x = call.value(x, torch.float32 if counts_flags else None)
    return call.value(call.graph.reduce("sum", x, _axes(x, dim), keepdim))


@operator("mean")
def _mean(call: Call, x: Value, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return call.map("div", _sum(call, x, dim, keepdim), _averaged(call, x, dim))


def _averaged(call: Call, x: Value, dim: Any) -> int:
    return math.prod(call.arguments[0].shape[axis] for axis in _axes(x, dim))


@operator("var_mean")
def _var_mean(call: Call, x: Value, dim: Any = None, correction: Any = None, keepdim: bool = False) -> list[Value]:
    offset = call.map("sub", x, _mean(call, x, dim, keepdim=True))
    count = call.map("sub", _averaged(call, x, dim), 1 if correction is None else correction)
    return [call.map("div", _sum(call, _mul(call, offset, offset), dim, keepdim), count), _mean(call, x, dim, keepdim)]


operator("var")(lambda call, *given, **keywords: _var_mean(call, *given, **keywords)[0])


def _extreme(op: str, call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return call.value(call.graph.reduce(op, call.value(x, _as_number(x)), _axes(x, dim), keepdim))


def _place_of_extreme(op: str, call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    """The first of equals, and like torch, the first NaN if there is one."""
    if dim is None:
        raise Untraceable("it seeks the place of an extreme over all axes")
    graph, x, dim = call.graph, call.value(x, _as_number(x)), x.short_axis(dim)
    best = call.map("eq", x, graph.reduce(op, x, [dim], keep=True), dtype=x.dtype)
    found = call.map("bit_or", best, _isnan(call, x), dtype=torch.bool)
    places = call.where(found, call.count(x.shape[dim], dim, x), x.shape[dim] - 1, torch.float32)
    return graph.cast(graph.reduce("amin", places, [dim], keepdim), torch.int64)


def _extreme_and_place(op: str, call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Value):
        return call.map({"amax": "maximum", "amin": "minimum"}[op], x, dim)
    best = _extreme(op, call, x, dim, keepdim)
    return best if dim is None else [best, _place_of_extreme(op, call, x, dim, keepdim)]


def _any_or_all(op: str, call: Call, x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return _extreme(op, call, call.value(x, torch.bool), dim, keepdim)


def _as_number(x: Value) -> torch.dtype:
    return torch.float32 if x.dtype == torch.bool else x.dtype


for _name, _logic in (("max", "any"), ("min", "all")):
    OPERATORS[f"a{_name}"] = functools.partial(_extreme, f"a{_name}")
    OPERATORS[f"arg{_name}"] = functools.partial(_place_of_extreme, f"a{_name}")
    OPERATORS[_name] = functools.partial(_extreme_and_place, f"a{_name}")
    OPERATORS[_logic] = functools.partial(_any_or_all, f"a{_name}")


# Activations and losses. torch could decompose these, but would first import its own compiler, which takes seconds.


@operator("threshold_backward")
def _relu_backward(call: Call, gradient: Value, x: Value, threshold: Any) -> Value:
    return call.where(call.map("le", x, threshold), 0, gradient)


@operator("tanh_backward")
def _tanh_backward(call: Call, gradient: Value, y: Value) -> Value:
    return _mul(call, gradient, _sub(call, 1, _mul(call, y, y)))


@operator("elu")
def _elu(call: Call, x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    below = _mul(call, _elementwise("expm1", call, _mul(call, x, input_scale)), alpha * scale)
    return call.where(call.map("gt", x, 0), _mul(call, x, scale), below)


@operator("elu_backward")
def _elu_backward(
    call: Call, gradient: Value, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Value
) -> Value:
    if is_result:  # It was applied in place.
        below = _add(call, x, alpha * scale)
    else:
        below = _mul(call, _elementwise("exp", call, _mul(call, x, input_scale)), alpha * scale)
    return _mul(call, gradient, call.where(call.map("gt", x, 0), scale, _mul(call, below, input_scale)))


@operator("softplus")
def _softplus(call: Call, x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    scaled = _mul(call, x, beta)
    smooth = _div(call, _elementwise("log1p", call, _elementwise("exp", call, scaled)), beta)
    return call.where(call.map("gt", scaled, threshold), x, smooth)


@operator("softplus_backward")
def _softplus_backward(call: Call, gradient: Value, x: Value, beta: Any, threshold: Any) -> Value:
    scaled = _mul(call, x, beta)
    smooth = _mul(call, gradient, _elementwise("sigmoid", call, scaled))
    return call.where(call.map("gt", scaled, threshold), gradient, smooth)


@operator("_log_softmax")
def _log_softmax(call: Call, x: Value, dim: int, _: bool) -> Value:
    shifted = _sub(call, x, _extreme("amax", call, x, dim, keepdim=True))
    total = _sum(call, _elementwise("exp", call, shifted), dim, keepdim=True)
    return _sub(call, shifted, _elementwise("log", call, total))


@operator("_log_softmax_backward_data")
def _log_softmax_backward(call: Call, gradient: Value, y: Value, dim: int, _: Any) -> Value:
    return _sub(call, gradient, _mul(call, _elementwise("exp", call, y), _sum(call, gradient, dim, keepdim=True)))


# Indexing by tensors. Along a short axis, comparing with every place is quicker than moving single lanes.


def _one_hot(call: Call, x: Value, dim: int, index: Value) -> Value:
    """``[..., index's dim, x's dim, ...]``"""
    if any(a != b for axis, (a, b) in enumerate(zip(x.shape, index.shape, strict=True)) if axis != dim):
        raise Untraceable("it indexes a tensor with one that is smaller along another axis")
    call.require_within(index, x.shape[dim])
    index = index.unsqueeze(index.short_axis(dim) + 1)
    return call.map("eq", index, call.count(x.shape[dim], dim + 1, index), dtype=torch.float32)


@operator("gather")
def _gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    dim = x.short_axis(dim)
    picked = call.where(_one_hot(call, x, dim, index), x.unsqueeze(dim), 0, _as_number(x))
    return call.value(call.graph.reduce("sum", picked, [dim + 1]))


@operator("scatter_add")
def _scatter_add(call: Call, x: Value, dim: int, index: Value, source: Value) -> Value:
    dim = x.short_axis(dim)
    if source.shape != index.shape:
        raise Untraceable("it scatters only part of a tensor")
    placed = call.where(_one_hot(call, x, dim, index), source.unsqueeze(dim + 1), 0)
    return _add(call, x, call.graph.reduce("sum", placed, [dim]))


@operator("scatter")
def _scatter(call: Call, x: Value, dim: int, index: Value, source: Any) -> Value:
    dim = x.short_axis(dim)
    hot = _one_hot(call, x, dim, index)
    for k in range(index.shape[dim]):
        filling = source.take(dim, slice(k, k + 1)) if isinstance(source, Value) else source
        x = call.where(hot.take(dim, k), filling, x)
    return x


@operator("embedding")
def _embedding(
    call: Call, table: Value, index: Value, padding: int = -1, scaled: bool = False, sparse: bool = False
) -> Value:
    call.require_within(index, table.shape[0])
    return products.lookup(call.graph, table, index)


@operator("embedding_dense_backward")
def _embedding_backward(call: Call, gradient: Value, index: Value, length: int, padding: int, scaled: bool) -> Value:
    if padding >= 0 or scaled:
        raise Untraceable("it has an embedding with a padding index or scaled gradients")
    return products.scatter_rows(call.graph, gradient, index, length)


# Matrix products.


@operator("bmm")
def _bmm(call: Call, a: Value, b: Value) -> Value:
    return products.batched(call.graph, a, b)


@operator("mm")
def _mm(call: Call, a: Value, b: Value) -> Value:
    return _bmm(call, a.unsqueeze(0), b.unsqueeze(0)).take(0, 0)


@operator("mv")
def _mv(call: Call, a: Value, b: Value) -> Value:
    return _mm(call, a, b.unsqueeze(1)).take(1, 0)


@operator("dot")
def _dot(call: Call, a: Value, b: Value) -> Value:
    return _sum(call, _mul(call, a, b))


@operator("addmm", "baddbmm")
def _addmm(call: Call, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product = (_mm if len(a.shape) == 2 else _bmm)(call, a, b)
    product = product if alpha == 1 else _mul(call, product, alpha)
    return _add(call, product, bias, beta) if beta else product
