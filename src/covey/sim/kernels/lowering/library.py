"""Warp's built-in functions, as far as covey's kernels use them. Each does what Warp's own does, in the same order."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from covey.sim.kernels.lowering.arithmetic import Arithmetic
from covey.sim.kernels.lowering.arrays import SharedTable
from covey.sim.kernels.lowering.values import Scalar, Vec

_ZERO, _ONE = np.float32(0), np.float32(1)


def each(function: Callable[..., Scalar], *given: Any) -> Any:
    """`function` of scalars, or of each component of vectors."""
    if not (sizes := [len(x) for x in given if type(x) is Vec]):
        return function(*given)
    return Vec(function(*(x[i] if type(x) is Vec else x for x in given)) for i in range(sizes[0]))


class Library:
    """A method has the name of Warp's function."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self._arithmetic = arithmetic
        self._add, self._sub, self.cw_mul, self._div = (self._on_each(arithmetic.binary, symbol) for symbol in "+-*/")
        self.abs, self.floor, self.sqrt, self.exp, self.log, self.sin, self.cos = (
            self._on_each(arithmetic.function, name) for name in ("abs", "floor", "sqrt", "exp", "log", "sin", "cos")
        )
        self.min, self.max = (functools.partial(self._extreme, symbol) for symbol in "<>")
        self.where = arithmetic.select

    def tid(self) -> Scalar:
        """An array takes any number for the env."""
        return np.int32(0)

    def clamp(self, x: Scalar, low: Scalar, high: Scalar) -> Scalar:
        return self.min(self.max(low, x), high)

    def sign(self, x: Scalar) -> Scalar:
        return self.where(self._arithmetic.compare("<", x, _ZERO), -_ONE, _ONE)

    def dot(self, a: Vec, b: Vec) -> Scalar:
        return functools.reduce(self._add, self.cw_mul(a, b))

    def length_sq(self, a: Vec) -> Scalar:
        return self.dot(a, a)

    def length(self, a: Vec) -> Scalar:
        return self.sqrt(self.dot(a, a))

    def normalize(self, a: Vec) -> Any:
        length = self.length(a)
        return self.where(self._arithmetic.compare(">", length, _ZERO), self._div(a, length), Vec([_ZERO] * len(a)))

    def lerp(self, a: Any, b: Any, share: Scalar) -> Any:
        return self._add(self.cw_mul(a, self._sub(_ONE, share)), self.cw_mul(b, share))

    def isfinite(self, a: Vec) -> Scalar:
        finite = [self._arithmetic.compare("<", size, np.float32("inf")) for size in self.abs(a)]
        return functools.reduce(self._arithmetic.both, finite)

    def lower_bound(self, table: SharedTable, key: Scalar) -> Scalar:
        below = (self._arithmetic.compare("<", item, key) for item in table.items[:-1])
        return functools.reduce(self._add, (self._arithmetic.cast(flag, np.int32) for flag in below), np.int32(0))

    def _extreme(self, symbol: str, *given: Any) -> Any:
        extreme = functools.partial(self._arithmetic.extreme, symbol)
        return functools.reduce(extreme, given[0]) if len(given) == 1 else each(extreme, *given)

    @staticmethod
    def _on_each(function: Callable[..., Scalar], name: str) -> Callable[..., Any]:
        return functools.partial(each, functools.partial(function, name))
