"""Elementwise operators, and new tensors. lanes.h has a function of each name that is mapped."""

import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from covey.compiler.graph import Untraceable, Value
from covey.compiler.operators.call import COMPARISONS, OPERATORS, Call, operator

_FLOAT32_ONLY = ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "atan2", "copysign")


def elementwise(name: str, call: Call, *given: Any) -> Value:
    if call.dtype == torch.bool or (name in _FLOAT32_ONLY and call.dtype != torch.float32):
        raise Untraceable(f"it takes {name} of {call.dtype}")
    return call.map(name, *given)


def _comparison(name: str, call: Call, a: Any, b: Any) -> Value:
    dtype = torch.result_type(*call.arguments[:2])
    return call.map(name, a, b, dtype=dtype if dtype.is_floating_point else torch.int64)


def _logical(name: str, call: Call, *given: Any) -> Value:
    return call.map(name, *given)


for _name in (*_FLOAT32_ONLY, "neg", "abs", "relu", "sqrt", "maximum", "minimum"):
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
    if rounding_mode == "floor":
        return _floor_divide(call, a, b)
    if not call.dtype.is_floating_point:
        call.refuse(call.map("eq", b, 0))
    return call.map("div", a, b) if rounding_mode is None else _rounded("trunc", call, call.map("div", a, b))


def _rounded(name: str, call: Call, x: Value) -> Value:
    return call.map(name, x) if call.dtype.is_floating_point else x


for _name, _function in {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "roundeven"}.items():
    OPERATORS[_name] = functools.partial(_rounded, _function)


@operator("fmod")
def _fmod(call: Call, a: Any, b: Any) -> Value:
    if call.dtype == torch.int64:
        call.refuse(call.map("eq", b, 0))
    elif call.dtype != torch.float32:
        raise Untraceable(f"it takes a remainder of {call.dtype}")
    return call.map("fmod", a, b)


def _signs_differ(call: Call, rest: Value, divisor: Any) -> Value:
    differ = call.map("bit_xor", call.map("lt", rest, 0), call.map("lt", divisor, 0), dtype=torch.bool)
    return call.map("bit_and", differ, call.map("ne", rest, 0), dtype=torch.bool)


@operator("remainder")
def _remainder(call: Call, a: Any, b: Any) -> Value:
    rest = _fmod(call, a, b)
    return call.where(_signs_differ(call, rest, b), add(call, rest, b), rest)


@operator("floor_divide")
def _floor_divide(call: Call, a: Any, b: Any) -> Value:
    rest = _fmod(call, a, b)
    quotient = sub(call, call.map("div", sub(call, a, rest), b), _signs_differ(call, rest, b))
    if not call.dtype.is_floating_point:
        return quotient
    return call.where(call.map("eq", b, 0), call.map("div", a, b), call.map("roundeven", quotient))


@operator("reciprocal")
def _reciprocal(call: Call, x: Value) -> Value:
    return call.map("div", 1, x)


@operator("rsqrt")
def _rsqrt(call: Call, x: Value) -> Value:
    return _reciprocal(call, call.map("sqrt", x))


@operator("pow")
def _pow(call: Call, x: Any, exponent: Any) -> Value:
    short = (-2, -1, -0.5, 0, 0.5, 1, 2, 3) if call.dtype == torch.float32 else (-0.5, 0.5, *range(-8, 9))
    if isinstance(exponent, Value) or exponent not in short:  # For those of float32, torch too takes a short cut.
        if call.dtype != torch.float32:
            raise Untraceable(f"it takes pow of {call.dtype}")
        return call.map("pow", x, exponent)
    factors = [call.map("sqrt", x)] if abs(exponent) == 0.5 else [call.value(x)] * int(abs(exponent))
    power = functools.reduce(functools.partial(call.map, "mul"), factors) if factors else full(call, 1)
    return _reciprocal(call, power) if exponent < 0 else power


@operator("sign", "sgn")
def _sign(call: Call, x: Value) -> Value:
    return call.map("sub", call.map("gt", x, 0), call.map("lt", x, 0))


@operator("atanh")
def _atanh(call: Call, x: Value) -> Value:
    return mul(call, sub(call, *(elementwise("log1p", call, y) for y in (x, call.map("neg", x)))), 0.5)


@operator("tan")
def _tan(call: Call, x: Value) -> Value:
    return div(call, elementwise("sin", call, x), elementwise("cos", call, x))


@operator("atan")
def _atan(call: Call, x: Value) -> Value:
    return elementwise("atan2", call, x, 1)


def _other_side(call: Call, x: Value) -> Value:
    """Of a right triangle whose hypotenuse is 1."""
    return call.map("sqrt", mul(call, sub(call, 1, x), add(call, 1, x)))


operator("asin")(lambda call, x: elementwise("atan2", call, x, _other_side(call, x)))
operator("acos")(lambda call, x: elementwise("atan2", call, _other_side(call, x), x))


@operator("hypot")
def _hypot(call: Call, a: Value, b: Value) -> Value:
    if call.dtype != torch.float32:
        raise Untraceable(f"it takes hypot of {call.dtype}")
    wide = functools.partial(call.map, dtype=torch.float64)
    infinite = call.map("bit_or", _isinf(call, call.value(a)), _isinf(call, call.value(b)), dtype=torch.bool)
    return call.where(infinite, math.inf, wide("sqrt", wide("add", wide("mul", a, a), wide("mul", b, b))))


@operator("lerp")
def _lerp(call: Call, start: Value, end: Value, weight: Any) -> Value:
    way, near = sub(call, end, start), call.map("lt", call.map("abs", weight), 0.5)
    return call.where(
        near, add(call, start, mul(call, way, weight)), sub(call, end, mul(call, way, sub(call, 1, weight)))
    )


@operator("nan_to_num")
def _nan_to_num(call: Call, x: Value, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Value:
    if not call.dtype.is_floating_point:
        return x
    most = torch.finfo(call.dtype).max
    result = call.where(call.map("eq", x, math.inf), most if posinf is None else posinf, x)
    result = call.where(call.map("eq", x, -math.inf), -most if neginf is None else neginf, result)
    return call.where(isnan(call, x), nan or 0, result)


@operator("isinf")
def _isinf(call: Call, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return full(call, 0)
    return call.map("eq", call.map("abs", x, dtype=x.dtype), math.inf, dtype=x.dtype)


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


@operator("_to_copy", "convert_element_type", "clone", "detach", "alias", "lift_fresh", "lift_fresh_copy")
def _to(call: Call, x: Value, *_: Any, **__: Any) -> Value:
    if call.result.device.type != call.graph.device.type:
        raise Untraceable(f"it moves a tensor to {call.result.device}")
    return call.value(x)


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
    if call.result.dtype == torch.int64 and call.result.equal(torch.arange(call.rows, device=call.result.device)):
        call.counts_rows = True
        return call.graph.add("row_number", torch.int64, (1,), (), 0)  # Only indexing can use it.
    if any(isinstance(each, Tensor) for each in call.arguments) or any(
        n and n % call.rows == 0 for n in call.result.shape
    ):
        raise Untraceable("it counts the rows")
    return call.graph.table(call.result.numpy(force=True))
