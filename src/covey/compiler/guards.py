"""Telling when a trace is stale: what Python state the user's code read, and whether it is still the same.

A tensor's numbers need no guard, since a kernel reads them where they lie. Code that touches anything that cannot be
compared later, such as a clock or numpy's generator, is not compiled at all.
"""

import collections
import contextlib
import cProfile
import dataclasses
import functools
import gc
import operator
import sys
import types
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.compiler import purity
from covey.compiler.graph import Untraceable
from covey.compiler.purity import is_plain, is_pure, is_users, same

_TABLES = ("hooks", "modules", "parameters", "buffers")  # how the names of an nn.Module's own tables end
_GLOBAL_HOOKS = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
_FIELD = type(collections.namedtuple("Tuple", "field").field)  # type: ignore[attr-defined]
_MISSING = object()


class Guard:
    def __init__(
        self, roots: Sequence[Any], live: Collection[str] = (), *, through: Sequence[Any] = (), suspect: bool = True
    ) -> None:
        """`roots` are the objects through which the function reaches the user's state, as are those it is `through`.

        Some attributes of the roots are `live`: the function is traced with tensors in their place, so they may change.
        Unless they are `suspect`, they are watched only if the function turns out to run the user's code.
        """
        self._roots, self._live = list(roots), live
        self._unvisited, self._suspect = [*roots, *through, *_GLOBAL_HOOKS], suspect
        self._importing: types.FrameType | None = None
        self._outermost: types.FrameType | None = None  # of the user's functions that are running
        self.runs_users_code = False
        self._names: set[str] = set()  # that the user's code mentions
        self._inner_names: set[str] = set()  # that the libraries' methods mention, when called on what is watched
        self._codes: set[tuple[types.CodeType, int]] = set()  # with their globals, since equal source is equal code
        self._objects: dict[int, Any] = {}  # whose attributes of those names are watched
        self._absent: dict[int, tuple[Any, set[str]]] = {}  # the keys of a namespace, and names that it lacks
        self._entries: set[tuple[int, str]] = set()  # a namespace and a name
        # These are checked at each call, so they lie as builtin functions can run through them.
        self._namespaces, self._keys, self._values = list[Any](), list[str](), list[Any]()
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._empty, self._filled = list[Any](), list[tuple[Any, list[Any]]]()
        self._others: dict[int, tuple[Any, Callable[[Any], Any], Any]] = {}  # a thing, how to read it, what that gave
        self._failure: Untraceable | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note what each of the user's functions can read, just before it first runs. Its side effects are undone."""
        if self._suspect:
            self._visit_roots()
        self._importing = self._outermost = None
        before, collecting = sys.getprofile(), gc.isenabled()
        gc.disable()  # Finalisers would run other people's code at random moments.
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            if isinstance(before, cProfile.Profile):  # It is no function, and so has to put itself back.
                before.enable()
            if collecting:
                gc.enable()
            self._empty = [container for container, contents in self._containers.values() if not contents]
            self._filled = [(container, contents) for container, contents in self._containers.values() if contents]
            if changed := self.change():
                self._failure = self._failure or Untraceable(f"it has a side effect on {changed}")
                self._undo()
        if self._failure is not None:
            raise self._failure

    @property
    def failed(self) -> bool:
        """Whether the function did anything that cannot be guarded."""
        return self._failure is not None

    def watches(self, tensor: Tensor) -> bool:
        return id(tensor) in self._others

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the tracer's own work."""
        before = sys.getprofile()
        sys.setprofile(None)
        try:
            yield
        finally:
            sys.setprofile(before)

    def change(self) -> str | None:
        """What is no longer as it was, if anything."""
        try:
            unchanged = all(map(operator.is_, map(operator.getitem, self._namespaces, self._keys), self._values))
        except KeyError:
            unchanged = False
        for namespace, name, value in () if unchanged else zip(self._namespaces, self._keys, self._values, strict=True):
            if not same(namespace.get(name, _MISSING), value):
                return repr(name)
        for keys, names in self._absent.values():
            if not keys.isdisjoint(names):
                return repr(min(keys & names))
        for filled in filter(None, self._empty):
            return f"a {type(filled).__name__}"
        for container, contents in self._filled:
            if not _holds(container, contents):
                return f"a {type(container).__name__}"
        for thing, read, value in self._others.values():
            if (now := read(thing)) is not value and not (now == value if read is _placement else same(now, value)):
                return f"a {type(thing).__name__}"
        return None

    def _undo(self) -> None:
        for namespace, name, value in zip(self._namespaces, self._keys, self._values, strict=True):
            if isinstance(namespace, dict):
                namespace[name] = value
        for container, contents in self._containers.values():
            _refill(container, contents)
        for thing, _, value in self._others.values():
            if isinstance(thing, Tensor) and thing.is_leaf:
                thing.requires_grad_(value[0])

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        try:
            if self._importing is not None:  # A library may import another when it is first used.
                self._importing = None if event == "return" and frame is self._importing else self._importing
            elif event == "call":
                self._on_call(frame, frame.f_code)
            elif event == "c_call" and self._outermost is not None:
                purity.check_native_call(function)
            elif event == "return" and frame is self._outermost:
                self._outermost = None
        except Untraceable as error:
            self._failure = error
            raise

    def _on_call(self, frame: types.FrameType, code: types.CodeType) -> None:
        is_new = (code, id(frame.f_globals)) not in self._codes
        if code.co_name == "_find_and_load":
            self._importing = frame
        elif code.co_name == "np_random":
            raise Untraceable("it draws random numbers from a space or an env")
        elif is_users(code) and not purity.is_generated(frame):
            self._outermost, self.runs_users_code = self._outermost or frame, True
            if is_new:
                self._visit_roots()
                self._read_code(code, frame.f_globals)
        elif is_new and code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if id(owner) in self._objects and (self._outermost is not None or isinstance(owner, nn.Module)):
                self._codes.add((code, id(frame.f_globals)))
                self._inner_names.update(*(each.co_names for each in purity.nested_codes(code)))
                self._watch_objects()

    def _visit_roots(self) -> None:
        while self._unvisited:
            self._visit(self._unvisited.pop(), "")

    def _read_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        names, global_names = purity.names_read_by(code, namespace)
        self._codes.update((each, id(namespace)) for each in purity.nested_codes(code))
        self._names |= names
        self._watch_objects()
        for name in global_names:
            self._watch(namespace, name)
        if set(code.co_freevars) - {"__class__"}:  # A frame does not tell which function it is of.
            for function in gc.get_referrers(code):
                self._visit(function if isinstance(function, types.FunctionType) else None, code.co_name)

    def _watch(self, namespace: Any, name: str) -> None:
        if name not in namespace:  # A builtin, which a global would hide.
            self._absent.setdefault(id(namespace), (namespace.keys(), set()))[1].add(name)
        elif (id(namespace), name) not in self._entries:
            self._entries.add((id(namespace), name))
            self._namespaces.append(namespace)
            self._keys.append(name)
            self._values.append(namespace[name])
            self._visit(namespace[name], name)

    def _watch_objects(self) -> None:
        for thing in list(self._objects.values()):
            self._watch_attributes(thing)

    def _watch_attributes(self, thing: Any) -> None:
        self._objects[id(thing)] = thing
        namespace, names = vars(thing), set(self._names)
        if isinstance(thing, types.ModuleType):  # Some have attributes that appear only when they are asked for.
            names = {name for name in names.intersection(dir(thing)) if _has_attribute(thing, name)}
        elif any(is_pure(kind) and kind.__module__ != "builtins" for kind in type(thing).__mro__):
            names |= self._inner_names
        if isinstance(thing, nn.Module):
            names |= {"training", *(name for name in namespace if name.startswith("_") and name.endswith(_TABLES))}
        if dataclasses.is_dataclass(thing) and not is_pure(thing):  # `asdict` and `==` read these.
            names |= {field.name for field in dataclasses.fields(thing) if is_plain(namespace.get(field.name))}
        if any(thing is root for root in self._roots):
            names = {*names, *(name for name, value in namespace.items() if is_plain(value))} - {*self._live}
        self._absent.setdefault(id(thing), (namespace.keys(), set()))[1].update(names - namespace.keys())
        for name in sorted(names & namespace.keys()):
            self._watch(namespace, name)

    def _visit(self, thing: Any, name: str) -> None:
        known = id(thing) in self._objects or id(thing) in self._containers or id(thing) in self._others
        if known or is_plain(thing):
            return
        parts: Sequence[Any] = ()
        if isinstance(thing, Tensor):
            self._others[id(thing)] = thing, _placement, _placement(thing)
        elif isinstance(thing, np.ndarray) and thing.dtype != object:
            self._containers[id(thing)] = _Array(thing), [thing.tobytes()]
        elif isinstance(thing, dict | list | set | collections.deque):
            self._containers[id(thing)] = thing, (parts := _contents(thing))
        elif isinstance(thing, tuple | frozenset):
            parts = list(thing)
        elif isinstance(thing, types.CellType):
            self._others[id(thing)] = thing, _cell_contents, _cell_contents(thing)
            parts = [_cell_contents(thing)]
        elif isinstance(thing, functools.partial):
            parts = [thing.func, thing.args, thing.keywords]
        elif isinstance(thing, types.MethodType | staticmethod | classmethod):
            parts = [thing.__func__, getattr(thing, "__self__", None)]
        elif isinstance(thing, property):
            parts = [thing.fget]
        elif isinstance(thing, _FIELD):
            return
        else:
            self._visit_object(thing, name)
            return
        if getattr(thing, "__dict__", None) or not is_pure(type(thing)):  # A subclass may add attributes of its own.
            self._visit_attributes(thing)
        for part in parts:
            self._visit(part, name)

    def _visit_object(self, thing: Any, name: str) -> None:
        """A function, class, module or other object."""
        function, pure = isinstance(thing, types.FunctionType), is_pure(thing)
        if pure and not function and (isinstance(thing, types.ModuleType | type) or not hasattr(thing, "__dict__")):
            return
        transparent = is_users(thing.__code__) if function else all(map(purity.is_transparent, _own_classes(thing)))
        if not pure and not (transparent and hasattr(thing, "__dict__")):
            self._failure = Untraceable(f"it uses {name or type(thing).__name__}, whose state cannot be watched")
            raise self._failure
        self._visit_attributes(thing)
        if function:  # A library's function may wrap one of the user's, as `torch.no_grad()` does.
            wrapped = [getattr(thing, "__wrapped__", None)]
            for part in wrapped if pure else [*(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__]:
                self._visit(part, name)

    def _visit_attributes(self, thing: Any) -> None:
        if hasattr(thing, "__dict__"):
            self._watch_attributes(thing)
        for kind in filter(purity.is_transparent, _own_classes(thing)):
            self._visit(kind, kind.__name__)


class _Array:
    """A numpy array, as a container of its bytes."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __iter__(self) -> Iterator[bytes]:
        yield self.array.tobytes()


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _holds(container: Any, contents: list[Any]) -> bool:
    now = _contents(container)
    return len(now) == len(contents) and (all(map(operator.is_, now, contents)) or all(map(same, now, contents)))


def _refill(container: Any, contents: list[Any]) -> None:
    if _holds(container, contents):
        return
    if isinstance(container, _Array):
        container.array[...] = np.frombuffer(contents[0], container.array.dtype).reshape(container.array.shape)
        return
    container.clear()
    if isinstance(container, MutableMapping):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _own_classes(thing: Any) -> list[type]:
    return [kind for kind in (thing if isinstance(thing, type) else type(thing)).__mro__ if not is_pure(kind)]


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():  # The tracer would take this for the function's own doing.
        hooks = tuple(tensor._backward_hooks or ())
        return tensor.requires_grad, tensor.data_ptr(), tensor.shape, tensor.stride(), hooks


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _has_attribute(module: types.ModuleType, name: str) -> bool:
    with contextlib.suppress(Exception):
        return hasattr(module, name)
    return False
