"""What a variable of a kernel holds while it is interpreted.

A scalar is a numpy number if it is known, and otherwise a `Variable`. Vectors, structs and tuples are tuples.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import warp as wp

Kind: TypeAlias = Any
"""One of numpy's bool_, int32, int64, uint64 and float32."""

_TYPES = {
    np.bool_: ("bool", "B"),
    np.int32: ("int", "B"),
    np.int64: ("Long", "I"),
    np.uint64: ("Bits", "U"),
    np.float32: ("float", "F"),
}


@dataclass(eq=False, slots=True)
class Variable:
    """A number in the generated code."""

    serial: int
    kind: Kind
    varying: bool
    """Whether each lane has its own. If not, it is uniform, as a loop's counter is."""
    low: float = -math.inf
    """An int lies between `low` and `high`, in the lanes that run."""
    high: float = math.inf

    def __str__(self) -> str:
        return f"n{self.serial}"


Scalar: TypeAlias = Any


class Vec(tuple[Scalar, ...]):
    """One of Warp's vectors."""


def kind_of(x: Scalar) -> Kind:
    return x.kind if type(x) is Variable else type(x)


def is_known(x: Scalar) -> bool:
    return type(x) is not Variable


def is_varying(x: Scalar) -> bool:
    return type(x) is Variable and x.varying


def bounds(x: Scalar) -> tuple[float, float]:
    return (x.low, x.high) if type(x) is Variable else (int(x), int(x))


def type_name(kind: Kind, varying: bool) -> str:
    return _TYPES[kind][varying]


def text_of(x: Scalar, varying: bool) -> str:
    """As C++, broadcast to the lanes if `varying`."""
    kind = kind_of(x)
    if type(x) is Variable:
        text = str(x)
    elif kind is np.float32:
        text = f"({x:.9e}f)".replace("inff", "INFINITE").replace("nanf", "NOT_A_NUMBER")
    else:
        text = f"({int(x)}{({np.int64: 'LL', np.uint64: 'ULL'}).get(kind, '')})"
    if not varying or is_varying(x):
        return text
    return f"B(-(int){text})" if kind is np.bool_ else f"{type_name(kind, True)}({text})"


def same(a: Any, b: Any) -> bool:
    if isinstance(a, np.generic):
        return type(a) is type(b) and a.tobytes() == b.tobytes()
    return a is b or (type(a) is type(b) and bool(a == b))


def scalars(value: Any) -> Iterator[Any]:
    """An array counts as one."""
    if isinstance(value, tuple):
        for part in value:
            yield from scalars(part)
    else:
        yield value


def rebuilt(like: tuple[Any, ...], parts: Iterable[Any]) -> Any:
    return tuple.__new__(type(like), parts)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    return rebuilt(value, [mapped(function, part) for part in value]) if isinstance(value, tuple) else function(value)


@functools.cache
def record_of(struct: Any) -> Any:
    """The class that stands for one of Warp's structs."""
    return collections.namedtuple(struct.cls.__name__, struct.vars)


def kind_of_type(dtype: Any) -> Kind:
    """For one of Warp's scalar or vector types."""
    plain = {float: np.float32, int: np.int32, bool: np.bool_}
    return plain.get(dtype) or wp.dtype_to_numpy(getattr(dtype, "_wp_scalar_type_", dtype))
