"""Writing down what the user gave us: code by its name, and values as JSON."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from covey.util import options

FILE_MODULE_PREFIX = "_covey_"
"""Starts the name of a module that was loaded from a user's file."""

_NOT_DATA = "not_data"


def named(thing: Any) -> Any:
    """The class or function that stands for `thing`."""
    while isinstance(thing, functools.partial):
        thing = thing.func
    return thing if hasattr(thing, "__name__") else type(thing)


def reference_to(thing: Any) -> str:
    """How `thing` would be named on the command line. It is shown, never imported."""
    thing = named(thing)
    module = thing.__module__
    if module == "__main__" or module.startswith(FILE_MODULE_PREFIX):
        try:
            module = inspect.getfile(thing)
        except (TypeError, OSError):
            module = "your_file.py"
    return f"{module}:{thing.__name__}"


def to_data(value: Any) -> Any:
    """`value` as JSON. What is not plain data becomes a description, which is the same in every process."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [to_data(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_data(item) for key, item in value.items()}
    if getattr(value, "ndim", None) == 0:
        return value.item()
    if hasattr(value, "tolist"):
        return {_NOT_DATA: value.tolist()}
    if options.fields(value) and not isinstance(value, type):
        return {_NOT_DATA: [type(value).__name__, to_data(options.values(value))]}
    text = str(sorted(value, key=str) if isinstance(value, set | frozenset) else value)
    return {_NOT_DATA: named(value).__name__ if " at 0x" in text or callable(value) else text}


def description(saved: Any) -> Any:
    """What `to_data` wrote in place of a value that is not plain data. Of a path, that is its text."""
    return saved.get(_NOT_DATA) if isinstance(saved, dict) else None


def is_data(saved: Any) -> bool:
    """Whether what `to_data` wrote is the value itself."""
    if isinstance(saved, dict):
        return _NOT_DATA not in saved and all(map(is_data, saved.values()))
    return not isinstance(saved, list) or all(map(is_data, saved))
