"""Which code is watched, and which has no state of its own that a trace could depend on."""

import argparse
import collections
import dis
import enum
import functools
import inspect
import itertools
import operator
import types
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import optree
import torch

from covey.compiler.graph import Untraceable
from covey.util.ownership import Owner, file_of_module, is_standard, owner_of_file
from covey.util.reachable import CACHED_FUNCTION, names_in, nested_codes

_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, slice, np.generic, np.dtype, np.ufunc, enum.Enum)
_PLAIN_IN_TORCH = (torch.dtype, torch.device, torch.Size, torch.Generator, torch.memory_format)
_VISIBLE = (type, types.ModuleType, types.FunctionType)
_PURE_OBJECTS = {"covey", "torch", "gymnasium"}
_PURE_CODE = {"math", "operator", "_operator", "functools", "_functools", "itertools", "typing", "dataclasses", "abc"}
_PURE_CODE |= {"optree", "collections", "enum", "numpy", *_PURE_OBJECTS}
_IMPURE_MODULES = (
    "numpy.random",
    "torch.serialization",
    "torch.distributed",
    "torch.utils.tensorboard",
    "covey.scenarios",
)
_IMPURE_BUILTINS = {"print", "open", "input", "next", "id", "hash", "eval", "exec", "vars", "globals", "locals", "dir"}
_IMPURE_BUILTINS |= {"getattr", "hasattr", "setattr", "delattr", "breakpoint", "__import__"}
_IMPURE_NAMES = {"__dict__", "__setattr__", "__getattribute__", "attrgetter", "methodcaller", "distributed"}
_IMPURE_NAMES |= {"load", "loadtxt", "fromfile", "save", "savez", "savetxt"}
_IMPURE_OPCODES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"}
_DEPENDENCIES = [Path(package.__path__[0]) for package in (torch, np, gymnasium, optree)]
_SCENARIOS = Path(__file__).parents[1] / "scenarios"
TELLING = {"type()", "is True"}
"""By these, code could tell a stand-in from the number that it is for. They count among the names that it mentions."""
_HEAP_TYPE = 1 << 9  # The flag of a class that is made as the program runs.


class Unwatched:
    """The compiler's own bookkeeping, which a function may reach, but which has no bearing on what it does."""

    __slots__ = ()


def is_plain(thing: Any) -> bool:
    """Whether it is a number, a name or the like, which cannot change."""
    return issubclass(type(thing), _PLAIN + _PLAIN_IN_TORCH) and type(thing) is not np.void  # That may be a view.


def same(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    return all_same(a, b) if type(a) is tuple else is_plain(a) and bool(a == b)


def all_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))


def is_pure(thing: Any) -> bool:
    """Whether it is a library's, and what it does depends only on its arguments and attributes."""
    if isinstance(thing, types.BuiltinFunctionType) and not isinstance(thing.__self__, types.ModuleType | None):
        return False  # A method of some object, such as a generator of random numbers.
    if isinstance(thing, types.ModuleType):  # numpy has generators among its attributes.
        module, packages = thing.__name__, _PURE_CODE - {"numpy"}
    elif isinstance(thing, types.FunctionType):  # A wrapper takes the `__module__` of what it wraps.
        module, packages = "" if is_watched(thing.__code__) else thing.__globals__.get("__name__", ""), _PURE_CODE
    elif isinstance(thing, type | types.BuiltinFunctionType | type(np.prod)):
        module, packages = thing.__module__ or "torch", _PURE_CODE
        if module == "builtins":  # So is a class that `exec` has made.
            return thing.__name__ not in _IMPURE_BUILTINS and not getattr(thing, "__flags__", 0) & _HEAP_TYPE
    else:
        module, packages = type(thing).__module__, _PURE_OBJECTS
    module = str(module)  # Cython's metaclass has a descriptor there.
    return module.partition(".")[0] in packages and not module.startswith(_IMPURE_MODULES)


def is_cached(thing: Any) -> bool:
    """Whether it is behind `functools.cache` or `lru_cache`, and is no library's function."""
    return type(thing) is CACHED_FUNCTION and not (
        inspect.isfunction(inner := inspect.unwrap(thing)) and is_pure(inner)
    )


def is_transparent(kind: type) -> bool:
    """Whether all the state of a class, and of its objects, is in their attributes."""
    if kind in (types.SimpleNamespace, *argparse.Namespace.__mro__):
        return True
    standard = kind.__module__ != "builtins" and is_standard(kind.__module__)
    file = file_of_module(kind.__module__)
    native = not kind.__flags__ & _HEAP_TYPE or file.endswith((".so", ".pyd"))
    return not standard and not native and not vars(kind).get("__slots__") and _is_watched_file(file)


def hides_state(kind: type) -> bool:
    """Whether it is a library's class whose objects keep something outside their attributes, as an iterator does."""
    return kind is not object and kind.__module__ in ("builtins", "itertools") and not issubclass(kind, _VISIBLE)


def is_helper(kind: type) -> bool:
    """Whether it is a class of Python's or numpy's that only passes on what it holds, as a `ChainMap` does."""
    return kind.__module__ in ("functools", "collections", "numpy")


def is_watched(code: types.CodeType) -> bool:
    """Any code but that of Python, of covey and of the libraries that it is built on. Its scenarios are watched."""
    return _is_watched_file(code.co_filename)


def is_generated(frame: types.FrameType) -> bool:
    """By Python, for a named tuple or a dataclass."""
    return "_tuple_new" in frame.f_globals or frame.f_code.co_qualname.startswith("__create_fn__")


def names_read_by(
    code: types.CodeType, namespace: dict[str, Any], assignable: Collection[str]
) -> tuple[set[str], set[str]]:
    """All that it mentions, and the globals among them. It is refused if it may assign to, or read, anything else."""
    names = names_in(code)
    instructions = [instruction for each in nested_codes(code) for instruction in dis.get_instructions(each)]
    for instruction in instructions:
        nonlocal_ = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        allowed = instruction.opname == "STORE_ATTR" and instruction.argval in assignable
        if nonlocal_ or (instruction.opname in _IMPURE_OPCODES and not allowed):
            verb = "imports" if instruction.opname == "IMPORT_NAME" else "assigns to"
            raise Untraceable(f"{code.co_name} {verb} {instruction.argval}")
    opcodes = collections.Counter(each.opname for each in instructions)
    if opcodes["MATCH_CLASS"]:  # It reads attributes that it need not name.
        raise Untraceable(f"{code.co_name} has a class pattern")
    if opcodes["PUSH_EXC_INFO"] > opcodes["WITH_EXCEPT_START"]:  # Whether an operator raises may depend on values.
        raise Untraceable(f"{code.co_name} has a try statement")
    for constant, test in itertools.pairwise(instructions):
        names |= {"is True"} if test.opname == "IS_OP" and type(constant.argval) is bool else set()
    global_names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
    for name in sorted((names & _IMPURE_NAMES) | (global_names & _IMPURE_BUILTINS - namespace.keys())):
        raise Untraceable(f"{code.co_name} uses {name}")
    return names | ({"type()"} if "type" in global_names else set()), global_names


@functools.cache
def _is_watched_file(file: str) -> bool:
    path = Path(file)
    if owner_of_file(file) in (Owner.PYTHON, Owner.COVEY):
        return path.is_relative_to(_SCENARIOS)
    # typing_extensions replaces some of the functions of `typing`.
    return path.name != "typing_extensions.py" and not any(map(path.is_relative_to, _DEPENDENCIES))
