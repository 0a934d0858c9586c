"""Digests of the user's own code, by which a later process can tell that it has been edited.

They are of the code as it is loaded, so a comment, another path, or an edit elsewhere in the script changes none.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from covey.util.ownership import Owner, owner_of_module
from covey.util.reachable import parts_of, walk

_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.generic)
_DEEPEST = 8  # levels of containers and objects within each other
_MOST_ITEMS = 4096  # that are read of one container
_FIRST_SEEN: dict[int, tuple[Any, str, list[Any]]] = {}  # What a program has put in a list since is not an edit.


def digests(thing: Any) -> dict[str, str]:
    """By name: of each class and function of the user's that `thing` leads to, with the constants that it reads.

    Installed libraries are left out. Only digests that one version of Python made can be compared.
    """
    found: dict[str, list[str]] = {}
    for code, parts in own_code(thing):
        found.setdefault(code.__qualname__.rpartition("<locals>.")[2], []).append(_hash(parts))
    return {name: _hash(sorted(each)) for name, each in found.items()}


def own_code(thing: Any) -> list[tuple[type | FunctionType, list[Any]]]:
    """Each class and function of the user's that `thing` leads to, with what describes it."""
    found, roots = [], list[Any]()

    def visit(code: type | FunctionType) -> list[Any]:
        pending: list[Any] = []
        if parts := list(_class(code, pending) if isinstance(code, type) else _function(code, pending)):
            found.append((code, parts))
        return pending

    _describe(thing, roots)
    walk(roots, visit)
    return found


def summary(thing: Any) -> str:
    """A digest of which class or function `thing` is, and of the plain values that it was made with."""
    return _hash(_describe(thing, []))


def _class(kind: type, pending: list[Any]) -> Iterator[Any]:
    pending += kind.__bases__
    if owner_of_module(kind.__module__) is Owner.USER:
        yield [base.__name__ for base in kind.__bases__]
        for name, member in sorted(vars(kind).items()):
            if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_")):
                yield name, _describe(member, pending)


def _function(function: FunctionType, pending: list[Any]) -> Iterator[Any]:
    _describe(vars(function).get("__wrapped__"), pending)
    scope = function.__globals__
    if owner_of_module(scope.get("__name__", ""), scope.get("__file__")) is not Owner.USER:
        return
    steps = list(_instructions(function.__code__))
    yield [(operation, _describe(argument, pending)) for operation, argument in steps]
    yield _describe((function.__defaults__, sorted((function.__kwdefaults__ or {}).items())), pending)
    values = {name: scope[name] for operation, name in steps if operation == "LOAD_GLOBAL" and name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    assigned = {name for operation, name in steps if operation in ("STORE_GLOBAL", "STORE_DEREF")}
    attributes = sorted({name for operation, name in steps if operation in ("LOAD_ATTR", "LOAD_METHOD")})
    reads = [(name, value) for name, value in values.items() if name not in assigned]
    modules = set()
    for name, value in reads:  # It grows, by what is read from the user's modules.
        if not isinstance(value, ModuleType):
            yield None if name.startswith("__") else (name, _describe(value, pending))
        elif value not in modules and owner_of_module(value.__name__) is Owner.USER:
            modules.add(value)
            reads.extend((each, vars(value)[each]) for each in attributes if each in vars(value))


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    for each in dis.get_instructions(code):
        if isinstance(each.argval, CodeType):
            yield from _instructions(each.argval)
        else:
            yield each.opname, each.argval


def _describe(value: Any, pending: list[Any], depth: int = 0) -> str:
    """Text that is the same in every process. The classes and functions within `value` are added to `pending`."""
    try:
        return _text(value, pending, depth)
    except Exception:  # A proxy or a sparse tensor may raise anything when it is looked at. That must stop no run.
        return type(value).__name__


def _text(value: Any, pending: list[Any], depth: int) -> str:
    def each(*values: Any) -> list[str]:
        return [_describe(part, pending, depth + 1) for part in values] if depth < _DEEPEST else []

    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, type | FunctionType):
        pending.append(value)
        return value.__name__
    if isinstance(value, tuple | frozenset):
        return str(each(*value) if isinstance(value, tuple) else sorted(each(*value)))
    if isinstance(value, functools.partial):
        return str(each(value.func, value.args, *sorted(value.keywords.items())))
    if isinstance(value, MethodType | staticmethod | classmethod | property):
        return str(each(*parts_of(value)))
    if isinstance(value, functools.cached_property):
        return str(each(value.func))
    if isinstance(value, list | dict | set | np.ndarray | Tensor):
        if id(value) not in _FIRST_SEEN:
            # Its id must not pass to another, so it is kept, unless it can say when it goes.
            plain, within = isinstance(value, list | dict), list[Any]()
            keeper = value if plain else weakref.finalize(value, _FIRST_SEEN.pop, id(value), None)
            _FIRST_SEEN[id(value)] = keeper, "", within  # It may hold itself.
            _FIRST_SEEN[id(value)] = keeper, _hash(_contents(value, within, depth)), within
        pending += _FIRST_SEEN[id(value)][2]
        return _FIRST_SEEN[id(value)][1]
    # Of any other object: its class, what it wraps, and the settings that it keeps under its constructor's names.
    own = getattr(value, "__dict__", {})
    pending += map(type, value.modules() if isinstance(value, nn.Module) else ())
    parameters = getattr(getattr(inspect.unwrap(type(value).__init__), "__code__", None), "co_varnames", ())
    kept = [
        (name, part)
        for name, part in sorted(own.items(), key=lambda item: str(item[0]))
        if name in ("env", "aec_env", "__wrapped__")
        or (str(name).lstrip("_") in parameters and isinstance(part, (*_SCALARS, tuple, type, FunctionType)))
    ]
    return str(each(type(value), *kept))


def _contents(container: Any, pending: list[Any], depth: int) -> Any:
    if isinstance(container, np.ndarray | Tensor):  # Of a large one, a sample.
        flat = container.reshape(-1)
        return list(container.shape), _describe(tuple(flat[:: len(flat) // _MOST_ITEMS + 1].tolist()), pending, depth)
    if isinstance(container, set):
        return _describe(frozenset(container), pending, depth)
    items = container.items() if isinstance(container, dict) else container
    return len(container), _describe(tuple(itertools.islice(items, _MOST_ITEMS)), pending, depth)


def _hash(parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]
