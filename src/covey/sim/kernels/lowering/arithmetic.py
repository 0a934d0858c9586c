"""Operators on scalars. Each is worked out at once if it can be, and otherwise written down."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from covey.compiler.graph import Untraceable
from covey.sim.kernels.lowering.code import Code
from covey.sim.kernels.lowering.values import (
    Kind,
    Scalar,
    Variable,
    bounds,
    is_known,
    is_varying,
    kind_of,
    rebuilt,
    same,
    text_of,
    type_name,
)

TRUE, FALSE = np.True_, np.False_

_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a / b if type(a) is np.float32 else (a - np.fmod(a, b)) // b,  # As in C, towards zero.
    "%": np.fmod,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_FUNCTIONS: dict[str, tuple[Any, int]] = {  # of lanes.h: numpy's, and the cost
    "abs": (np.abs, 1),
    "floor": (np.floor, 1),
    "fmin": (np.fmin, 3),
    "fmax": (np.fmax, 3),
    "sqrt": (np.sqrt, 16),
    "exp": (np.exp, 25),
    "log": (np.log, 35),
    "sin": (np.sin, 50),
    "cos": (np.cos, 50),
}
_DIVISION_COST = 10


class Arithmetic:
    def __init__(self, code: Code) -> None:
        self._code = code

    def binary(self, symbol: str, a: Scalar, b: Scalar) -> Scalar:
        if is_known(a) and is_known(b):
            return _BINARY[symbol](a, b)
        kind, varying = kind_of(a), is_varying(a) or is_varying(b)
        if kind is not np.float32 and symbol in "/%" and not is_known(b):  # It could trap in a lane that does not run.
            raise Untraceable("a kernel divides by a whole number that varies")
        if kind is np.int32 and is_known(b) and b == {"+": 0, "-": 0, "*": 1}.get(symbol):
            return a
        text = f"{text_of(a, varying)} {symbol} {text_of(b, varying)}"
        result = self._code.define(kind, varying, text, varying * (_DIVISION_COST if symbol == "/" else 1))
        if kind is np.int32 and symbol in "+-*":
            ends = [_BINARY[symbol](x, y) for x in bounds(a) for y in bounds(b)]
            if not any(map(math.isnan, ends)):
                result.low, result.high = min(ends), max(ends)
        return result

    def negative(self, a: Scalar) -> Scalar:
        return -a if is_known(a) else self._code.define(a.kind, a.varying, f"-{a}")

    def compare(self, symbol: str, a: Scalar, b: Scalar) -> Scalar:
        name = _COMPARISONS[symbol]
        if is_known(a) and is_known(b):
            return getattr(operator, name)(a, b)
        if kind_of(a) is np.int32:
            (low, high), (least, most) = bounds(a), bounds(b)
            outcomes = {getattr(operator, name)(*pair) for pair in ((low, most), (high, least))}
            if len(outcomes) == 1 and (name not in ("eq", "ne") or high < least or most < low):
                return np.bool_(outcomes.pop())
        if is_varying(a) or is_varying(b):
            return self._code.define(np.bool_, True, f"{name}({text_of(a, True)}, {text_of(b, True)})")
        return self._code.define(np.bool_, False, f"{text_of(a, False)} {symbol} {text_of(b, False)}", 0)

    def invert(self, a: Scalar) -> Scalar:
        return ~a if is_known(a) else self._code.define(np.bool_, a.varying, f"{'~' if a.varying else '!'}{a}", 0)

    def both(self, a: Scalar, b: Scalar) -> Scalar:
        if a is TRUE or b is FALSE:
            return b
        return a if a is FALSE or b is TRUE or a is b else self.binary("&", a, b)

    def either(self, a: Scalar, b: Scalar) -> Scalar:
        if a is FALSE or b is TRUE:
            return b
        return a if a is TRUE or b is FALSE or a is b else self.binary("|", a, b)

    def select(self, condition: Scalar, yes: Any, no: Any) -> Any:
        """They may be vectors, structs or tuples."""
        if is_known(condition) or yes is no:
            return no if condition is FALSE else yes
        if isinstance(yes, tuple):
            return rebuilt(yes, [self.select(condition, a, b) for a, b in zip(yes, no, strict=True)])
        if same(yes, no):
            return yes
        if not isinstance(yes, Variable | np.generic):
            raise Untraceable("a kernel chooses between arrays")
        if yes is TRUE or no is FALSE:
            return self.either(condition, no) if yes is TRUE else self.both(condition, yes)
        if yes is FALSE or no is TRUE:
            opposite = self.invert(condition)
            return self.either(opposite, yes) if no is TRUE else self.both(opposite, no)
        varying = any(map(is_varying, (condition, yes, no)))
        a, b = text_of(yes, varying), text_of(no, varying)
        text = f"where({condition}, {a}, {b})" if condition.varying else f"{condition} ? {a} : {b}"
        result = self._code.define(kind_of(yes), varying, text, varying)
        if result.kind is np.int32:
            result.low, result.high = min(ends := [*bounds(yes), *bounds(no)]), max(ends)
        return result

    def extreme(self, symbol: str, a: Scalar, b: Scalar) -> Scalar:
        """The lesser, for "<"."""
        if kind_of(a) is np.float32:
            return self.function("fmin" if symbol == "<" else "fmax", a, b)
        result = self.select(self.compare(symbol, a, b), a, b)
        if not is_known(result) and result is not a and result is not b:
            result.low, result.high = map(min if symbol == "<" else max, bounds(a), bounds(b))
        return result

    def function(self, name: str, *given: Scalar) -> Scalar:
        """Of floats."""
        known, cost = _FUNCTIONS[name]
        if all(map(is_known, given)):
            return known(*given)
        return self._code.define(np.float32, True, f"{name}({', '.join(text_of(x, True) for x in given)})", cost)

    def cast(self, a: Scalar, kind: Kind) -> Scalar:
        if is_known(a):
            return a.astype(kind)
        if a.kind is kind:
            return a
        if kind is np.bool_:
            return self.compare("!=", a, a.kind(0))
        target = type_name(kind, a.varying)
        text = f"convert<{target}>({'-' * (a.kind is np.bool_)}{a})" if a.varying else f"({target}){a}"
        return self._code.define(kind, a.varying, text, a.varying)
