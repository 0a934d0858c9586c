"""Noticing a change in any Python state that a scenario's hooks can reach, without running them."""

import argparse
import array
import collections
import contextvars
import functools
import inspect
import os
import sys
import threading
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.compiler.purity import is_cached, is_pure, is_transparent, is_users, nested_codes
from covey.compiler.reads import FunctionCache, cell_contents
from covey.sim.scenario import Scenario

_PLAIN = {bool, int, float, str, type(None)}
_SEQUENCES = (list, tuple, set, frozenset, collections.deque, collections.UserList)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local, torch.nn.Module)


class Marker:
    def __init__(self, scenario: object) -> None:
        self._scenario, self._package = scenario, type(scenario).__module__.partition(".")[0]
        self._places: list[tuple[Any, str]] = []  # a namespace and a name, for each global and attribute of a class
        self._known: set[Any] = set()  # the places, and the code and the classes that have been searched for some
        self._seen: dict[int, Any] = {}
        self._inert: dict[int, Any] = {}  # classes and functions with no state but what is among the places

    def __call__(self) -> tuple[list[Any], object]:
        """Marks that compare equal while nothing changes; and what to keep with them, so that no id is used again."""
        self._seen = {}
        marks = [self._mark(self._scenario)]
        marks += [self._mark(namespace.get(name)) for namespace, name in self._places]  # It may find more of them.
        return marks, self._seen

    def _mark(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._inert or id(value) in self._seen or type(value) in weakref.ProxyTypes:
            return id(value)
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            return id(value), torch.nn.parameter.is_lazy(value) or value.is_inference() or value._version
        if isinstance(value, np.ndarray | bytearray | array.array):
            return np.asarray(value).tobytes()
        if isinstance(value, dict):
            return [(key, self._mark(item)) for key, item in value.items()]
        if isinstance(value, _SEQUENCES):
            return [*map(self._mark, value)]
        if parts := [*map(self._mark, self._parts(value))]:
            return id(value), parts
        if isinstance(value, type | types.FunctionType):
            self._inert[id(value)] = value
        return id(value)

    def _parts(self, value: Any) -> Iterable[Any]:
        kind: type = type(value)
        if kind is types.ModuleType:
            return ()
        if kind is types.FunctionType:
            return _held_by(value) if self._follow_code(value) else filter(None, [getattr(value, "__wrapped__", None)])
        if isinstance(value, type):
            self._follow_class(value)
            return ()
        if is_cached(value):
            return [value.__wrapped__, *FunctionCache(value).results()]
        if isinstance(value, functools.partial | functools.partialmethod):
            return value.func, value.args, value.keywords
        if isinstance(value, types.MethodType | staticmethod | classmethod | property):
            return [getattr(value, name, None) for name in ("__func__", "__self__", "fget")]
        if kind is contextvars.ContextVar or kind is weakref.ref:
            return [value() if callable(value) else value.get(None)]
        if isinstance(value, Mapping) and kind.__module__ in sys.stdlib_module_names:
            return [part for item in value.items() for part in item]
        if not isinstance(value, _NAMESPACES) and not _is_users(kind):
            return ()
        self._follow_class(kind)
        slots = [getattr(value, name, None) for name in getattr(kind, "__slots__", ())]
        return *getattr(value, "__dict__", {}).values(), *slots

    def _follow_class(self, kind: type) -> None:
        for each in filter(_is_users, kind.__mro__) if self._is_new(kind) else ():
            for name, member in vars(each).items():
                if (
                    inspect.isfunction(member)
                    and self._follow_code(member)
                    and not any(map(_may_change, _held_by(member)))
                ):
                    continue
                if inspect.isfunction(member) or not name.startswith("__"):
                    self._add(each, name)

    def _follow_code(self, function: types.FunctionType) -> bool:
        """Whether it is the user's own. The globals that it mentions are then marked, also those of other modules."""
        code, shared = function.__code__, function.__globals__
        installed = "-packages" in code.co_filename and shared.get("__name__", "").partition(".")[0] != self._package
        if installed or not is_users(code):
            return False
        if self._is_new((code, id(shared))):
            names = {name for each in nested_codes(code) for name in each.co_names}
            owners = [shared]
            for owner in owners:
                for name in sorted(names & owner.keys()):
                    if not inspect.ismodule(value := owner[name]):
                        self._add(owner, name)
                    elif not is_pure(value) and not any(vars(value) is each for each in owners):
                        owners.append(vars(value))
            if "getenv" in names:
                self._add(vars(os), "environ")
        return True

    def _add(self, owner: Any, name: str) -> None:
        if self._is_new((id(owner), name)):
            self._places.append((vars(owner) if isinstance(owner, type) else owner, name))

    def _is_new(self, key: Any) -> bool:
        new = key not in self._known
        self._known.add(key)
        return new


def _held_by(function: types.FunctionType) -> list[Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = [[cell_contents(cell)] for name, cell in cells if name != "__class__"]
    return [
        *closure,
        *(function.__defaults__ or ()),
        *(function.__kwdefaults__ or {}).values(),
        *vars(function).values(),
    ]


def _may_change(value: Any) -> bool:
    return type(value) not in _PLAIN


@functools.lru_cache(maxsize=256)
def _is_users(kind: type) -> bool:
    slotted = bool(vars(kind).get("__slots__")) and kind.__module__.partition(".")[0] not in sys.stdlib_module_names
    return not is_pure(kind) and (is_transparent(kind) or slotted or issubclass(kind, Scenario))
