"""Checked options: one reader for values from Python, the command line and saved runs."""

import ast
import contextlib
import dataclasses
import difflib
import enum
import functools
import inspect
import itertools
import math
import numbers
import re
import sys
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePath
from typing import Any, Literal, TypeAlias, TypeVar

from covey.util import written
from covey.util.written import Typed as Typed
from covey.util.written import Written

T = TypeVar("T")

_NUMBER = re.compile(r"([+-]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?)([kmb]?)")
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NOTHING = ("none", "null", "~")
_POINT = re.compile(r"[(\[]([^()\[\],:]+),([^()\[\],:]+)[)\]]|([^\s()\[\],:]+):\s*([^\s()\[\],:]+)")
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}


def option(
    default: T, doc: str, *, above: float | None = None, least: float | None = None, most: float | None = None
) -> T:
    """A dataclass field with a line of help and, for numbers, a range that `validate` enforces."""
    limits = {"above": above, "least": least, "most": most}
    return dataclasses.field(default=default, metadata={"doc": doc, "limits": limits})


def inherit(parent: Any, name: str, default: T) -> T:
    """The option `name` of the dataclass `parent`, with another default."""
    return dataclasses.field(default=default, metadata=fields(parent)[name].metadata)


class Schedule(tuple[tuple[int, float], ...]):
    """``(env steps, value)`` points, joined by straight lines. Before the first and after the last, it is flat."""

    def at(self, steps: int) -> float:
        for (start, first), (end, last) in itertools.pairwise(self):
            if start <= steps < end:
                return first + (last - first) * (steps - start) / (end - start)
        return self[0][1] if steps < self[0][0] else self[-1][1]


if typing.TYPE_CHECKING:
    Scheduled: TypeAlias = Any  # Users may give a schedule, but an algorithm reads a number.
else:
    Scheduled = float | Schedule


def guess(value: Any) -> Any:
    """For an option whose type is unknown: what `Written` text looks like. Anything else passes unchanged."""
    if not isinstance(value, Written) or not isinstance(value.meaning, str):
        return written.meant(value)
    if (word := value.text.strip().lower()) == "none":
        return None
    with contextlib.suppress(ValueError):
        return read("", word, float if "." in word and not word.endswith(("k", "m", "b")) else int | float)
    return value.text if (found := literal(value.text)) is None else found


def literal(text: str) -> Any:
    """The truth, number, list or the like that `text` spells out in full, or None."""
    if (word := text.strip().lower()) in ("true", "false"):
        return word == "true"
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return None


class UnknownNameError(KeyError, ValueError):
    """Bad input, like any other ValueError; and a KeyError, so that a mapping may raise it."""

    __str__ = ValueError.__str__


class PairingError(ValueError):
    """An algorithm and an env, or two settings, that are each fine but cannot go together. A sweep skips those."""


def printable(text: str) -> str:
    """`text`, with its control characters spelled out, but for line breaks."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def unknown(kind: str, name: object, known: Iterable[str]) -> UnknownNameError:
    """The error for a name that is not among `known`, with the nearest valid ones first."""
    names = list(known)
    nearest = difflib.get_close_matches(str(name), names, n=3)
    hint = f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
    return UnknownNameError(f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(names) or '(none)'}")


def read(
    name: str,
    value: Any,
    hint: Any,
    *,
    above: float | None = None,
    least: float | None = None,
    most: float | None = None,
) -> Any:
    """`value` as the type `hint`, within the limits, or a ValueError that names the option.

    Text is parsed: ``500k``, ``5e5`` and ``500_000`` are one number, ``TRUE`` is true, ``64,64`` is a tuple.
    """
    try:
        result = _convert(value, hint)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be {_describe(hint)}, got {written.meant(value)!r}") from None
    scheduled = isinstance(result, Schedule)
    for number in dict(result).values() if scheduled else result if isinstance(result, tuple) else (result,):
        if number is None:
            continue
        if above is not None and (number < above if scheduled else number <= above):  # A rate may end at 0.
            raise ValueError(f"{name} must be above {above}, got {value}")
        if least is not None and number < least:
            raise ValueError(f"{name} must be at least {least}, got {value}")
        if most is not None and number > most:
            raise ValueError(f"{name} must be at most {most}, got {value}")
    return result


def read_seed(seed: Any) -> int:
    return int(read("seed", seed, int, least=0, most=2**63 - 1))


def fields(cls: Any) -> dict[str, dataclasses.Field[Any]]:
    """The options of a dataclass or its instance, by name."""
    return {f.name: f for f in dataclasses.fields(cls) if f.init} if dataclasses.is_dataclass(cls) else {}


def values(instance: Any) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in fields(instance)}


def validate(instance: Any) -> None:
    """Check every option of a dataclass against its annotation and range, converting it in place."""
    assign(instance, _read_all(type(instance), values(instance)))


def assign(instance: Any, attributes: Mapping[str, Any]) -> None:
    """Even to a frozen dataclass."""
    for name, value in attributes.items():
        object.__setattr__(instance, name, value)


class Checked:
    """A base for dataclasses whose options are validated when they are made."""

    def __post_init__(self) -> None:
        validate(self)


def build(cls: type[T], given: Mapping[str, Any]) -> T:
    """An instance of the dataclass `cls`, refusing unknown, missing and ill-typed options."""
    for name, field in fields(cls).items():
        if name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{cls.__name__} needs the option {name!r}, which has no default")
    return cls(**_read_all(cls, given))


def _read_all(cls: type, given: Mapping[str, Any]) -> dict[str, Any]:
    known, hints = fields(cls), hints_of(cls)
    for name in given:
        if name not in known:
            raise unknown(f"{cls.__name__} option", name, known)
    return {
        name: read(name, value, hints.get(name, Any), **known[name].metadata.get("limits", {}))
        for name, value in given.items()
    }


@functools.cache
def hints_of(cls: type) -> Mapping[str, Any]:
    """The type of each option of a dataclass."""
    return {
        name: evaluated(annotation, {**vars(base), **getattr(sys.modules.get(base.__module__), "__dict__", {})})
        for base in reversed(cls.__mro__)
        for name, annotation in inspect.get_annotations(base).items()
        if name in fields(cls)
    }


def evaluated(annotation: Any, names: dict[str, Any]) -> Any:
    """It is `Any` if it names something local, or imported only for type checkers."""
    holder = types.SimpleNamespace(__annotations__={"": annotation})
    try:
        return typing.get_type_hints(holder, names, {**vars(typing), **names})[""]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return Any


def _convert(value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    text = value.text if isinstance(value, Written) else value
    if isinstance(hint, typing.NewType):
        return _convert(value, hint.__supertype__)
    if origin in (typing.Union, types.UnionType):
        return _convert_union(value, arguments)
    if origin is Literal:
        return _choose(value, [(each, each) for each in arguments])
    if hint is Schedule:
        return _convert_schedule(text)
    if (origin is dict and arguments) or (origin is Mapping and arguments and written.is_in(value)):
        pairs = dict(guess(value) if isinstance(value, Written) else value).items()
        return {_convert(k, arguments[0]): _convert(v, arguments[1]) for k, v in pairs}
    if (origin in (tuple, list, set, frozenset) and arguments) or (
        origin is Sequence and arguments and written.is_in(value)
    ):
        items, repeated = _items(text), origin is not tuple or arguments[-1] is ...
        hints = [arguments[0]] * len(items) if repeated else arguments
        return (list if origin is Sequence else origin)(_convert(*pair) for pair in zip(items, hints, strict=True))
    if hint in (bool, int, float) and getattr(value, "ndim", None) == 0:
        value = text = value.item()
    if hint is bool:
        if str(text).strip().lower() not in _BOOLEANS:
            raise ValueError
        return _BOOLEANS[str(text).strip().lower()]
    if hint in (int, float):
        return _convert_number(value, hint)
    if hint is str and not isinstance(text, str):
        raise TypeError
    if isinstance(text, str) and isinstance(hint, type) and not isinstance(text, enum.Enum):
        if issubclass(hint, str | PurePath) and not issubclass(hint, enum.Enum):
            return hint(str(text))
        if issubclass(hint, enum.Enum):
            return _choose(value, [*hint.__members__.items(), *((each.value, each) for each in hint)])
    return guess(value)


def _items(value: Any) -> list[Any]:
    """Text may be as in Python, or as 64,64."""
    if not isinstance(value, str):
        return list(value)
    if re.search(r"""['"]|.[(\[]""", value.strip()) and isinstance(found := literal(value), list | tuple):
        return list(found)
    return [Typed(each) for each in value.strip("()[] ").replace(",", " ").split()]


def _choose(value: Any, choices: Sequence[tuple[Any, Any]]) -> Any:
    """Of ``(how it may be given, the choice)``."""
    for given in (value.text, guess(value)) if isinstance(value, Written) else (value,):
        for form, choice in choices:
            if form == given:
                return choice
    raise ValueError


def _convert_union(value: Any, choices: tuple[Any, ...]) -> Any:
    """The value's own type goes first, so in ``str | int``, 3 is a number and 3m is text."""
    is_none = value is None or (isinstance(value, str) and value.strip().lower() in _NOTHING)
    words = [word for choice in choices if typing.get_origin(choice) is Literal for word in typing.get_args(choice)]
    if is_none and types.NoneType in choices and value not in words and not (type(value) is str and str in choices):
        return None
    own = type(value)
    if isinstance(value, Written):
        own = type(value.meaning if isinstance(value, int | float) else literal(value.text))
    first = (own, *(int, float) * (own in (int, float)))
    others = [choice for choice in choices if choice is not types.NoneType]
    for choice in sorted(others, key=lambda choice: (choice is not own, choice not in first)):
        try:
            return _convert(value, choice)
        except (TypeError, ValueError):
            continue
    raise ValueError


def _convert_schedule(value: Any) -> Schedule:
    if isinstance(value, str):  # As in Python, or as 0:1e-3,100k:1e-4.
        if _POINT.sub("", value).strip("()[], "):
            raise ValueError
        value = [[part for part in found if part] for found in _POINT.findall(value)]
    points = _convert(value.items() if isinstance(value, Mapping) else value, tuple[tuple[int, float], ...])
    if not points or points[0][0] < 0 or any(a[0] >= b[0] for a, b in itertools.pairwise(points)):
        raise ValueError
    return Schedule(points)


def _convert_number(value: Any, kind: type[int] | type[float]) -> float:
    if isinstance(value, Written) and kind is int and _NUMBER.fullmatch(value.text.lower()):
        value = value.text
    if isinstance(value, str) and (match := _NUMBER.fullmatch(value.strip().lower())):
        value = Decimal(match[1]) * _SUFFIXES[match[2]]  # Decimal keeps 1.1k and 19-digit seeds exact.
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise TypeError
    if not math.isfinite(value) or (kind is int and value % 1):
        raise ValueError
    return kind(typing.cast(float, value))


def _describe(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return ", or ".join(map(_describe, arguments))
    if hint is Schedule:
        return "a schedule [(steps, value), ...] whose steps rise"
    if origin is Literal:
        return " or ".join(map(repr, arguments))
    if isinstance(hint, enum.EnumType):
        return " or ".join(hint.__members__)
    if origin in (tuple, list, Sequence) and arguments:
        count = "a list of" if origin is not tuple or arguments[-1] is ... else len(arguments)
        return f"{count} values, each {_describe(arguments[0])}"
    if origin is dict:
        return "a dict" if arguments[0] is str else f"a dict whose keys are {_describe(arguments[0])}"
    return "None" if hint is types.NoneType else _EXPECTED.get(hint, str(hint))
