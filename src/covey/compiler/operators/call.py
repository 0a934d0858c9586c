"""What an entry of the table is given, and how it is entered."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from covey.compiler.graph import NARROW, Graph, Untraceable, Value, held_as

F = TypeVar("F", bound=Callable[..., Any])

OPERATORS: dict[str, Callable[..., Any]] = {}
"""By the name that torch's ATen library has for each."""
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass
class Call:
    """One call of an operator, during a trace with that many `rows`."""

    graph: Graph
    rows: int
    arguments: Sequence[Any]
    """As torch got them."""
    result: Any
    """As torch gave it."""
    counts_rows: bool = False
    """Whether a multiple of the rows among its numbers has become one that a kernel works out for its own."""

    def is_multiple_of_rows(self, number: Any) -> bool:
        return type(number) in (int, float) and 0 < abs(number) < 2**24 and number % self.rows == 0

    @property
    def dtype(self) -> torch.dtype:
        return held_as((self.result if isinstance(self.result, Tensor) else self.result[0]).dtype)

    def value(self, given: Any, dtype: torch.dtype | None = None) -> Value:
        """A tensor or a number, by default in the dtype of the result."""
        graph, dtype = self.graph, dtype or self.dtype
        if isinstance(given, Value):
            return graph.cast(given, dtype)
        if type(given) is int and any(_cannot_hold(each, given) for each in self.arguments[:2]):
            raise Untraceable("it combines narrow integers with a number that they cannot hold")
        if self.is_multiple_of_rows(given):  # As in a mean's gradient.
            self.counts_rows = True
            rows = graph.cast(graph.add("rows", torch.int64, (), (), None), dtype)
            return graph.map("mul", dtype, rows, graph.constant(given // self.rows, dtype))
        return graph.constant(given, dtype)

    def map(self, op: str, *given: Any, dtype: torch.dtype | None = None) -> Value:
        values = [self.value(each, dtype) for each in given]
        return self.graph.map(op, torch.bool if op in COMPARISONS else values[0].dtype, *values)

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
        return self.graph.table(np.arange(length).reshape(length, *[1] * (len(like.shape) - 1 - axis)))

    def size(self, length: int) -> Value:
        """Of a short axis: unlike a number that torch was given, it is never taken to count the rows."""
        return self.graph.constant(length, torch.int64)

    def refuse(self, flags: Value) -> None:
        """Torch would raise an error if any is true."""
        self.graph.flag(flags, 0)

    def require_within(self, index: Value, length: int) -> None:
        whole = functools.partial(self.map, dtype=torch.int64)
        self.refuse(self.map("bit_or", whole("lt", index, 0), whole("ge", index, self.size(length)), dtype=torch.bool))


def _cannot_hold(tensor: Any, number: int) -> bool:
    """Torch would wrap the number around first."""
    limits = torch.iinfo(tensor.dtype) if isinstance(tensor, Tensor) and tensor.dtype in NARROW else None
    return limits is not None and not limits.min <= number <= limits.max


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register
