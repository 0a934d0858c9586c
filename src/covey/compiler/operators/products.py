"""Matrix products."""

from typing import Any

from covey.compiler import products
from covey.compiler.graph import Value
from covey.compiler.operators.call import Call, operator
from covey.compiler.operators.elementwise import add, mul
from covey.compiler.operators.reductions import sum_of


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
    return sum_of(call, mul(call, a, b))


@operator("addmm", "baddbmm")
def _addmm(call: Call, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product = (_mm if len(a.shape) == 2 else _bmm)(call, a, b)
    product = product if alpha == 1 else mul(call, product, alpha)
    return add(call, product, bias, beta) if beta else product
