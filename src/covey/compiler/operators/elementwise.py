"""Elementwise operators, and new tensors. runtime.h has a function of each name that is mapped."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from covey.compiler.graph import Untraceable, Value
from covey.compiler.operators.call import COMPARISONS, OPERATORS, Call, operator

_FLOAT32_ONLY = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf")


def elementwise(name: str, call: Call, *given: Any) -> Value:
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
    OPERATORS[_name] = functools.partial(elementwise, _name)
for _name in COMPARISONS:
    OPERATORS[_name] = functools.partial(_comparison, _name)
for _name, _kind in itertools.product(("and", "or", "xor", "not"), ("logical", "bitwise")):
    OPERATORS[f"{_kind}_{_name}"] = functools.partial(_logical, f"bit_{_name}")


@operator("add")
def add(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return call.map("bit_or" if call.dtype == torch.bool else "add", a, b if alpha == 1 else mul(call, b, alpha))


@operator("sub")
def sub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return call.map("sub", a, b if alpha == 1 else mul(call, b, alpha))


@operator("rsub")
def _rsub(call: Call, a: Any, b: Any, alpha: Any = 1) -> Value:
    return sub(call, b, a, alpha)


@operator("mul")
def mul(call: Call, a: Any, b: Any) -> Value:
    return call.map("bit_and" if call.dtype == torch.bool else "mul", a, b)


@operator("addcmul")
def _addcmul(call: Call, base: Value, a: Value, b: Value, value: Any = 1) -> Value:
    return add(call, base, mul(call, a, b), value)


@operator("div")
def div(call: Call, a: Any, b: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        raise Untraceable("it divides with rounding")
    return call.map("div", a, b)


@operator("remainder")
def _remainder(call: Call, x: Value, divisor: Any) -> Value:
    """Only as torch.distributions asks whether a choice is a whole number."""
    if call.dtype.is_floating_point or divisor != 1:
        raise Untraceable("it takes a remainder")
    return full(call, 0)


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
    power = functools.reduce(functools.partial(call.map, "mul"), factors) if factors else full(call, 1)
    return _reciprocal(call, power) if exponent < 0 else power


@operator("sign", "sgn")
def _sign(call: Call, x: Value) -> Value:
    return call.map("sub", call.map("gt", x, 0), call.map("lt", x, 0))


@operator("atanh")
def _atanh(call: Call, x: Value) -> Value:
    return mul(call, sub(call, *(elementwise("log1p", call, y) for y in (x, call.map("neg", x)))), 0.5)


@operator("isnan")
def isnan(call: Call, x: Value) -> Value:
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
    return full(call, source)


# New tensors.


def full(call: Call, filling: Any) -> Value:
    return call.expand(call.value(filling), call.result.shape)


for _name, _filling in {"zeros": 0, "ones": 1, "empty": 0}.items():
    operator(_name, f"{_name}_like", f"new_{_name}")(lambda call, *_, filling=_filling, **__: full(call, filling))
operator("zero")(OPERATORS["zeros"])
operator("full", "full_like", "new_full", "scalar_tensor")(lambda call, *given, **_: full(call, given[-1]))


@operator("arange", "linspace", "eye")
def _table(call: Call, *_: Any, **__: Any) -> Value:
    if any(isinstance(each, Tensor) for each in call.arguments) or any(n % call.rows == 0 for n in call.result.shape):
        raise Untraceable("it counts the rows")
    return call.graph.tensor(call.result)
