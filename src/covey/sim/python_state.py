"""All the Python state that a scenario's hooks can reach, found without running them."""

import array
import collections
import contextvars
import functools
import gc
import os
import threading
import weakref
from argparse import Namespace
from collections.abc import Mapping
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

from covey.compiler.purity import is_cached, is_pure, is_transparent, is_watched
from covey.sim.scenario import Scenario
from covey.util.ownership import Owner, is_standard, owner_of_file
from covey.util.reachable import HOLDERS, LEAVES, cache_of, names_in, parts_of, walk

_ARRAYS = (np.ndarray, bytearray, array.array)
_NAMESPACES = (SimpleNamespace, Namespace, threading.local, collections.UserList, functools.partialmethod, nn.Module)


class PythonState:
    def __init__(self, scenario: object) -> None:
        self._scenario, self._package = scenario, type(scenario).__module__.partition(".")[0]
        self._variables: dict[Any, tuple[Mapping[str, Any], str]] = {}  # each global and attribute of a class
        self._searched: set[Any] = set()  # the code that has been searched for those, with its globals
        self._inert: dict[int, Any] = {}  # classes and functions with no state but what is among the variables

    def read(self) -> list[Any]:
        """Its items stay the same for as long as nothing changes."""
        state = [self._scenario, *[namespace.get(name) for namespace, name in self._variables.values()]]
        known = len(self._variables)

        def visit(thing: Any) -> list[Any]:
            if parts := self._parts(thing):
                state.extend((*parts, thing))
            return parts

        walk(state, visit, skip=self._inert)
        return state if len(self._variables) == known else self.read()

    def _parts(self, thing: Any) -> list[Any]:
        kind: type = type(thing)
        if kind in HOLDERS:
            return parts_of(thing)
        if kind is FunctionType:
            return self._follow_function(thing)
        if kind is ModuleType or kind in weakref.ProxyTypes:
            return []
        if isinstance(thing, type):
            self._follow_class(thing)
            return []
        if isinstance(thing, Tensor):
            return [nn.parameter.is_lazy(thing) or thing.is_inference() or thing._version]
        if isinstance(thing, _ARRAYS):
            return [np.asarray(thing).tobytes()]
        if _is_followed(kind) or isinstance(thing, _NAMESPACES):  # Among the referents are its class and its slots.
            return [getattr(thing, "__dict__", None), *gc.get_referents(thing), *parts_of(thing)]
        if is_cached(thing):
            return [thing.__wrapped__, *cache_of(thing)[1]]
        if kind is contextvars.ContextVar or kind is weakref.ref:
            return [thing() if callable(thing) else thing.get(None)]
        if isinstance(thing, Mapping) and is_standard(kind.__module__):
            return [*thing, *thing.values()]
        return parts_of(thing)

    def _follow_class(self, kind: type) -> None:
        self._inert[id(kind)] = kind
        for base in filter(_is_followed, kind.__mro__):
            for name, member in vars(base).items():
                held = self._follow_function(member) if type(member) is FunctionType else []
                if not name.startswith("__") or {*map(type, held)} - LEAVES:
                    self._variables[id(base), name] = vars(base), name

    def _follow_function(self, function: FunctionType) -> list[Any]:
        """What it holds. An installed library's code is followed only if the scenario is of that library."""
        code, namespace = function.__code__, function.__globals__
        installed = owner_of_file(code.co_filename) is Owner.LIBRARY
        if not is_watched(code) or (installed and namespace.get("__name__", "").partition(".")[0] != self._package):
            held = [function.__wrapped__] if hasattr(function, "__wrapped__") else []
        else:
            self._add_globals(code, namespace)
            cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
            defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
            held = [*(cell for name, cell in cells if name != "__class__"), *defaults, *vars(function).values()]
        if not held:
            self._inert[id(function)] = function
        return held

    def _add_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Those that it mentions, also in other modules."""
        if (code, id(namespace)) in self._searched:
            return
        self._searched.add((code, id(namespace)))
        names = names_in(code)

        def visit(scope: dict[str, Any]) -> list[Any]:
            modules = {name: value for name in names & scope.keys() if isinstance(value := scope[name], ModuleType)}
            self._variables |= {(id(scope), name): (scope, name) for name in (names & scope.keys()) - {*modules}}
            return [vars(module) for module in modules.values() if not is_pure(module)]

        walk([namespace], visit)
        if "getenv" in names:
            self._variables[id(vars(os)), "environ"] = vars(os), "environ"


@functools.lru_cache(maxsize=256)
def _is_followed(kind: type) -> bool:
    slotted = bool(vars(kind).get("__slots__")) and not is_standard(kind.__module__)
    return not is_pure(kind) and (is_transparent(kind) or slotted or issubclass(kind, Scenario))
