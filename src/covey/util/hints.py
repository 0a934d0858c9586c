"""The types of any function's keywords, and giving what was written for them those types."""

import contextlib
import enum
import functools
import inspect
import math
import typing
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from covey.util import options, written

Hints = dict[str, Any]
"""By keyword: its annotation, or else its `Default`, or for a dict of further keywords, their `Hints`."""


class Default(NamedTuple):
    """Of a keyword that has no annotation."""

    value: Any


def of(function: Any) -> Hints:
    """For a class, with those that its bases take through ``**kwargs``."""
    if isinstance(function, functools.partial):
        return {name: Default(value) for name, value in function.keywords.items()} | of(function.func)
    if isinstance(function, type) and options.fields(function):
        return dict(options.hints_of(function))
    found: Hints = {}
    callables = [function]
    if isinstance(function, type):  # Each is bound, so that it has no `self`.
        inits = ((vars(base).get("__init__"), base) for base in function.__mro__[:-1])
        callables = [init.__get__(base) for init, base in inits if inspect.isfunction(init)]
    for each in callables:
        parameters = inspect.signature(each).parameters.values()
        names = getattr(inspect.unwrap(each), "__globals__", {})
        for p in parameters:
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
                hint = Any if p.annotation is p.empty else options.evaluated(p.annotation, names)
                hint = Default(p.default) if hint is Any else hint if p.default is not None else typing.Optional[hint]  # noqa: UP045
                found.setdefault(p.name, hint)
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return found


def settled(given: Mapping[str, Any], hints: Hints) -> dict[str, Any]:
    """`given`, with plain data of the right kind in place of all that is `Written`, so that a run can save it."""
    return {str(name): settle(name, value, hints.get(name, Any)) for name, value in given.items()}


def settle(name: str, value: Any, hint: Any) -> Any:
    if not written.is_in(value):
        return value
    guess = options.guess(value)
    if isinstance(hint, dict):
        return settled(value if isinstance(value, dict) else guess, hint) if isinstance(guess, dict) else guess
    if isinstance(hint, Default):
        return _like(hint.value, value) if isinstance(value, written.Written) else guess
    if isinstance(guess, float) and math.isinf(guess) and float in (hint, *typing.get_args(hint)):
        return guess  # Another library may take it. Covey's own options refuse it when they are built.
    return as_data(options.read(name, value, hint))


def as_data(value: Any) -> Any:
    """What `options.read` would read as `value`."""
    if isinstance(value, list | tuple):
        return [as_data(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_data, value), key=str)
    if isinstance(value, dict):
        return {as_data(key): as_data(each) for key, each in value.items()}
    return value.name if isinstance(value, enum.Enum) else str(value) if isinstance(value, PurePath) else value


def built(given: Mapping[str, Any], hints: Hints) -> dict[str, Any]:
    """With a path, a tuple or the like, where one is annotated and `given` has data for it. The rest is untouched."""
    found = dict(given)
    for name, value in given.items():
        if isinstance(value, str | list) and not isinstance(hint := hints.get(name, {}), dict | Default):
            with contextlib.suppress(ValueError):
                if (read := options.read(name, value, hint)) != value:
                    found[name] = read
    return found


def _like(default: Any, value: written.Written) -> Any:
    """Where the default is text, so is 3m. A plain 3 is text beside the default "7", but a number beside "auto"."""
    guess = options.guess(value)
    if isinstance(default, bool):
        with contextlib.suppress(ValueError):
            return options.read("", value, bool)
    if isinstance(default, str) and guess is not None:
        is_word = options.literal(default) is None
        return guess if is_word and options.literal(value.text) is not None else value.text
    return guess
