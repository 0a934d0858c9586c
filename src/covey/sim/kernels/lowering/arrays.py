"""A kernel's arrays: tables that all envs share, and tensors with a row for each env, which lie in the lanes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.compiler.graph import Untraceable
from covey.sim.kernels.lowering.arithmetic import TRUE, Arithmetic
from covey.sim.kernels.lowering.code import Access, Code, CodeLine
from covey.sim.kernels.lowering.values import (
    Kind,
    Scalar,
    Vec,
    bounds,
    is_known,
    is_varying,
    kind_of,
    rebuilt,
    same,
    text_of,
    type_name,
)

_START = np.int32(0)
_STORED = {np.bool_: ("int", "B"), np.int32: ("Long", "I"), np.int64: ("Long", "I"), np.float32: ("float", "F")}

_SHARED = {np.int16: (np.int32, "short"), np.int32: (np.int32, "int"), np.float32: (np.float32, "float")}


class NeedsConstant(Exception):
    """An index must be known, so the loop that it counts has to be unrolled."""


@dataclass(frozen=True)
class SharedTable:
    items: tuple[Any, ...]
    axes: tuple[int, ...]
    """Those that are still to be indexed."""
    start: Scalar = _START


@dataclass(frozen=True)
class TensorArray:
    number: int | None
    """Among the routine's tensors. None for the scratch space of a crowd's grid."""
    kind: Kind
    width: int
    """How many numbers an element has."""
    axes: tuple[int, ...]
    size: int
    """How many elements it has: for each env, unless it is `shared`."""
    shared: bool = False
    """Whether it is a table for all envs, which is read where it lies."""
    by_env: bool = False
    """Whether its next index is the env, which is the lane."""
    start: Scalar = _START


def shape_of(array: SharedTable | TensorArray) -> tuple[Scalar, ...]:
    return (*[None] * getattr(array, "by_env", False), *map(np.int32, array.axes))


class Arrays:
    def __init__(self, code: Code, arithmetic: Arithmetic) -> None:
        self._code, self._arithmetic = code, arithmetic

    def narrowed(self, array: Any, index: Scalar) -> Any:
        """``array[index]``, as an array, even if it has no axes left."""
        if getattr(array, "by_env", False):
            return replace(array, by_env=False)
        of_structs = isinstance(array, SharedTable) and not is_known(index) and hasattr(array.items[0], "_fields")
        if of_structs and not self._code.compact:
            raise NeedsConstant(index)
        step = self._arithmetic.binary("*", index, np.int32(math.prod(array.axes[1:])))
        return replace(array, axes=array.axes[1:], start=self._arithmetic.binary("+", step, array.start))

    def load(self, array: Any) -> Any:
        """The one element that it has been narrowed to."""
        if isinstance(array, SharedTable):
            return self._look_up(array)
        if array.shared:
            return self._read_shared(array)
        (lane, lanes), (low, count, index) = _STORED[array.kind], self._reach(array)
        parts = []
        for first in range(low * array.width, (low + 1) * array.width):
            address = f"a{array.number} + {first} * sizeof({lanes})"
            if is_varying(array.start):
                text, cost = f"pick<{lane}>({address}, {count}, {array.width}, {index})", 2 * min(count, 16)
            else:
                text, cost = f"load<{lanes}>({address} + {index} * {array.width} * sizeof({lanes}))", 1
            access = Access(array.number, lanes, range(first, first + (count - 1) * array.width + 1), writes=False)
            text = f"convert<B>({text})" if array.kind is np.int32 else text
            parts.append(self._code.define(array.kind, True, text, cost, access))
        return Vec(parts) if array.width > 1 else parts[0]

    def store(self, array: TensorArray, value: Any, mask: Scalar) -> None:
        """In the lanes of `mask`."""
        (_, lanes), (low, count, index) = _STORED[array.kind], self._reach(array)
        for first, part in enumerate(value if array.width > 1 else [value], low * array.width):
            address, new, cost = f"a{array.number} + {first} * sizeof({lanes})", text_of(part, True), 2
            new = f"convert<I>({new})" if array.kind is np.int32 else new
            if is_varying(array.start):
                text = f"put({address}, {count}, {array.width}, {index}, {text_of(mask, True)}, {new});"
                cost = 2 * count
            else:
                address = f"{address} + {index} * {array.width} * sizeof({lanes})"
                new = f"where({mask}, {new}, load<{lanes}>({address}))" if is_varying(mask) else new
                text = f"{'' if mask is TRUE or is_varying(mask) else f'if ({mask}) '}store({address}, {new});"
            access = Access(array.number, lanes, range(first, first + (count - 1) * array.width + 1), writes=True)
            self._code.add(CodeLine(f"a{array.number}", text, cost, access))

    def _reach(self, array: TensorArray) -> tuple[int, int, str]:
        if array.number is None:
            raise Untraceable("it searches a crowd, which takes a grid")
        return _reach(array.start, array.size)

    def _read_shared(self, array: TensorArray) -> Any:
        kind, stored = _SHARED[array.kind]
        varying, lane, count, parts = is_varying(array.start), type_name(kind, False), array.size * array.width, []
        index = f"{text_of(array.start, False)} * {array.width}"
        for k in range(array.width):
            table = f"((const {stored}*)a{array.number} + {k})"
            text = f"look_up<{lane}>({table}, {count}, {index})" if varying else f"{table}[within({index}, {count})]"
            access = Access(array.number, stored, range(1), writes=False)
            parts.append(self._code.define(kind, varying, text, 16 if varying else 1, access))
        return Vec(parts) if array.width > 1 else parts[0]

    def _look_up(self, table: SharedTable) -> Any:
        if is_known(table.start):
            return table.items[table.start]
        low, count, index = _reach(table.start, len(table.items))
        varying = is_varying(table.start)

        def among(items: Sequence[Any]) -> Any:
            if isinstance(items[0], tuple):
                return rebuilt(items[0], [among(parts) for parts in zip(*items, strict=True)])
            if all(same(item, items[0]) for item in items):
                return items[0]
            kind = kind_of(items[0])
            name, lane = str(self._code.variable(kind, False)), type_name(kind, False)
            listed = ", ".join(text_of(number, False) for number in items)
            self._code.add(CodeLine(name, f"static const {lane} {name}[] = {{{listed}}};", 0))
            text = f"look_up<{lane}>({name}, {count}, {index})" if varying else f"{name}[{index}]"
            found = self._code.define(kind, varying, text, 32 if varying else 1)
            if kind is np.int32:
                found.low, found.high = int(min(items)), int(max(items))
            return found

        return among(table.items[low : low + count])


def _reach(index: Scalar, size: int) -> tuple[int, int, str]:
    """The first value that `index` can have, how many it can have, and C++ for which of those it has.

    Code also runs for lanes that would not, so an index is kept within the array unless it is known to be.
    """
    least, most = bounds(index)
    low, high = (int(min(max(end, 0), size - 1)) for end in (least, most))
    text = f"({text_of(index, False)} - {low})"
    safe = is_varying(index) or (low, high) == (least, most)
    return low, high - low + 1, text if safe else f"within({text}, {high - low + 1})"
