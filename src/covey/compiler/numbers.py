"""Python numbers that change as a run goes, such as its progress, and yet need no new trace.

A trace is given a `Number` in the place of each. Python does all arithmetic among those, so it means what it does in
eager code, and does it again whenever they change. Only where one meets a tensor does a kernel read it, from a tensor.
In a batch of runs, its value may be `PerMember`.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn, ParamSpec, Self, TypeGuard, TypeVar

import numpy as np
import optree
import torch
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.purity import Unwatched, is_plain
from covey.util import members
from covey.util.members import mapped, value_for, values_in

P = ParamSpec("P")
T = TypeVar("T")

_HELD_AS = {bool: torch.bool, int: torch.int64, float: torch.float64, np.float64: torch.float64}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
# Torch's functions that do with a tensor of the right dtype what they do with a number. Each has its in-place form.
_ELEMENTWISE = {*_ARITHMETIC, *_COMPARISONS, "div", "floor_divide", "remainder", "fmod", "where", "lerp"}
_ELEMENTWISE |= {"subtract", "multiply", "divide", "true_divide", "greater", "less", "greater_equal", "less_equal"}
_ELEMENTWISE |= {"clamp", "clamp_min", "clamp_max", "clip", "broadcast_tensors"}
_ELEMENTWISE |= {f"{side}{name}" for side in "ri" for name in (*_ARITHMETIC, "div")}
_FILLS = ("fill", "masked_fill", "setitem")  # It is converted to the dtype of their first argument.
_FACTORIES = ("tensor", "as_tensor", "new_tensor", "full", "full_like", "new_full")
_NEEDED = "it needs a number that changes during the run as a Python value"


class Numbers:
    """Those of a run or an env, with all that its traces have worked out from them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._given: dict[str, Number] = {}
        self._derived: dict[tuple[Any, ...], Number] = {}  # by formula. Each comes after its operands.

    def __reduce__(self) -> tuple[Any, ...]:
        return Numbers, (self.device,)  # A copy has no traces.

    def stand_in(self, name: str, value: Any) -> "Number":
        if name not in self._given:
            self._given[name] = Number(self, value)
        return self._given[name]

    def derive(self, function: Callable[..., Any], operands: Sequence[Any]) -> "Number":
        if not all(is_number(each) or is_plain(each) for each in operands):
            raise Untraceable(_NEEDED)
        key = function, *(id(each) if is_number(each) else (type(each), repr(each)) for each in operands)
        if key not in self._derived:
            self._derived[key] = Number(self, mapped(function, *map(value_of, operands)), (function, *operands))
        return self._derived[key]

    def update(self, values: Mapping[str, Any]) -> bool:
        """If false, the code would now take another branch, compute in another type, or fail. Drop all traces then."""
        try:
            holds = all(number.become(values[name]) for name, number in self._given.items()) and all(
                number.become(mapped(*map(value_of, number.formula))) for number in self._derived.values()
            )
        except (ArithmeticError, ValueError):
            holds = False
        if not holds:
            self._given, self._derived = {}, {}
        return holds


class Number(Unwatched):
    """It has the operators of its `value`, and `isinstance` takes it for that. It refuses to reveal the value."""

    __slots__ = ("_decides", "_numbers", "_tensor", "formula", "value")

    def __init__(self, numbers: Numbers, value: Any, formula: tuple[Any, ...] = ()) -> None:
        self._numbers, self.value, self.formula = numbers, value, formula
        self._tensor: Tensor | None = None
        self._decides = False  # which way some branch goes

    def become(self, value: Any) -> bool:
        if any(type(x) is not self.__class__ or (self._decides and bool(x) != bool(self)) for x in values_in(value)):
            return False
        self.value = value
        if self._tensor is not None and _fits(value):
            members.current().fill(self._tensor, value)
        return self._tensor is None or _fits(value)

    def tensor(self) -> Tensor:
        """It always holds the value. No tracer may see it being made."""
        if not _fits(self.value):
            raise Untraceable(f"it gives torch a {self.__class__.__name__} that changes during the run")
        if self._tensor is None:
            with torch.inference_mode(False), (batch := members.current()).paused():
                room = torch.empty(batch.count, dtype=_HELD_AS[self.__class__], device=self._numbers.device)
                self._tensor = batch.fill(batch.stacked(room), self.value)
        return self._tensor

    def __bool__(self) -> bool:
        self._decides = True
        return members.agreed(map(bool, values_in(self.value)), "a branch that a setting decides")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(value_for(0, self.value))

    def __getattr__(self, name: str) -> NoReturn:
        raise Untraceable(_NEEDED) if hasattr(self.__class__, name) else AttributeError(name)

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **keywords: Any) -> "Number":
        if method != "__call__" or keywords:
            raise Untraceable(_NEEDED)
        return self._numbers.derive(function, operands)

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        """Having it makes torch accept one for a tensor, and ask the tracer, which comes before this."""
        raise Untraceable(_NEEDED)


def is_number(thing: Any) -> TypeGuard[Number]:
    return type(thing) is Number


def of_numbers(function: Callable[P, T]) -> Callable[P, T]:
    """For a pure function of numbers, given by position. It may then do anything with those that change."""

    @functools.wraps(function, updated=())
    def call(*operands: Any) -> Any:
        for each in operands:
            if type(each) is Number:
                return each._numbers.derive(function, operands)
        return function(*operands)  # type: ignore[call-arg]

    return call  # type: ignore[return-value]


def call_with_numbers(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    paused: Callable[[], AbstractContextManager[None]],
) -> Any:
    """One of torch's, with a tensor for each `Number`. They are made while the tracer is `paused`."""
    given: Any = [*arguments, *keywords.values()]
    with paused():
        name, count = getattr(function, "__name__", "").strip("_"), sum(map(is_number, optree.tree_leaves(given)))
        tensors = {id(each): each.tensor() for each in given if is_number(each)}
        if count > sum(map(is_number, given)) or name not in {*_ELEMENTWISE, *_FILLS, *_FACTORIES}:
            raise Untraceable(f"{_NEEDED}, for {name}")
        if name in _FACTORIES:
            model = function(*map(_example, arguments), **{k: _example(each) for k, each in keywords.items()})
        dtype = model.dtype if name in _FACTORIES else arguments[0].dtype if name in _FILLS else _promoted(given)
    if name in _FACTORIES:
        (filling,) = tensors.values()
        return filling.to(model.device, dtype).expand(model.shape).clone().requires_grad_(model.requires_grad)
    converted = [tensors[id(each)].to(dtype) if is_number(each) else each for each in given]
    if name in ("clamp", "clip"):  # Its limits are both numbers, or both tensors.
        converted = [given[0].new_tensor(x, dtype=dtype) if type(x) in _HELD_AS else x for x in converted]
    return function(*converted[: len(arguments)], **dict(zip(keywords, converted[len(arguments) :], strict=True)))


def _promoted(given: Sequence[Any]) -> torch.dtype:
    """The dtype in which torch combines those, when the numbers are Python's."""
    tensors = [each for each in given if isinstance(each, Tensor)] or [torch.tensor(False)]
    kinds = (torch.result_type(tensor, _example(each)) for tensor in tensors for each in given if is_number(each))
    return functools.reduce(torch.promote_types, kinds)


def _fits(value: Any) -> bool:
    return all(type(x) in _HELD_AS and (type(x) is not int or -(2**63) <= x < 2**63) for x in values_in(value))


def value_of(operand: Any) -> Any:
    return operand.value if is_number(operand) else operand


def _example(operand: Any) -> Any:
    return value_for(0, value_of(operand))


def _method(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        if any(isinstance(each, Tensor) for each in others):
            return NotImplemented
        return self._numbers.derive(function, (*others, self) if reflected else (self, *others))

    return method


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable(_NEEDED)


for _name in _ARITHMETIC:
    setattr(Number, f"__r{_name}__", _method(getattr(operator, f"__{_name}__"), reflected=True))
for _name in (*_ARITHMETIC, *_COMPARISONS, "neg", "pos", "abs", "invert"):
    setattr(Number, f"__{_name}__", _method(getattr(operator, f"__{_name}__")))
for _function in (round, math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _method(_function))
for _name in ("float", "int", "index", "complex", "hash", "repr", "format", "reduce_ex", "array", "divmod", "rdivmod"):
    setattr(Number, f"__{_name}__", _refuse)
