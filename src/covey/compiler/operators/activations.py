"""Activations and losses. torch could decompose these, but would first import its own compiler, which is slow."""

from typing import Any

from covey.compiler.graph import Value
from covey.compiler.operators.call import Call, operator
from covey.compiler.operators.elementwise import add, div, elementwise, mul, sub
from covey.compiler.operators.reductions import extreme, sum_of


@operator("threshold_backward")
def _relu_backward(call: Call, gradient: Value, x: Value, threshold: Any) -> Value:
    return call.where(call.map("le", x, threshold), 0, gradient)


@operator("tanh_backward")
def _tanh_backward(call: Call, gradient: Value, y: Value) -> Value:
    return mul(call, gradient, sub(call, 1, mul(call, y, y)))


@operator("elu")
def _elu(call: Call, x: Value, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Value:
    below = mul(call, elementwise("expm1", call, mul(call, x, input_scale)), alpha * scale)
    return call.where(call.map("gt", x, 0), mul(call, x, scale), below)


@operator("elu_backward")
def _elu_backward(
    call: Call, gradient: Value, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Value
) -> Value:
    if is_result:  # It was applied in place.
        below = add(call, x, alpha * scale)
    else:
        below = mul(call, elementwise("exp", call, mul(call, x, input_scale)), alpha * scale)
    return mul(call, gradient, call.where(call.map("gt", x, 0), scale, mul(call, below, input_scale)))


@operator("softplus")
def _softplus(call: Call, x: Value, beta: Any = 1, threshold: Any = 20) -> Value:
    scaled = mul(call, x, beta)
    smooth = div(call, elementwise("log1p", call, elementwise("exp", call, scaled)), beta)
    return call.where(call.map("gt", scaled, threshold), x, smooth)


@operator("softplus_backward")
def _softplus_backward(call: Call, gradient: Value, x: Value, beta: Any, threshold: Any) -> Value:
    scaled = mul(call, x, beta)
    smooth = mul(call, gradient, elementwise("sigmoid", call, scaled))
    return call.where(call.map("gt", scaled, threshold), gradient, smooth)


@operator("_log_softmax")
def _log_softmax(call: Call, x: Value, dim: int, _: bool) -> Value:
    shifted = sub(call, x, extreme("amax", call, x, dim, keepdim=True))
    total = sum_of(call, elementwise("exp", call, shifted), dim, keepdim=True)
    return sub(call, shifted, elementwise("log", call, total))


@operator("_log_softmax_backward_data")
def _log_softmax_backward(call: Call, gradient: Value, y: Value, dim: int, _: Any) -> Value:
    return sub(call, gradient, mul(call, elementwise("exp", call, y), sum_of(call, gradient, dim, keepdim=True)))
