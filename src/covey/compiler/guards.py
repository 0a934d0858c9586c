"""Telling when a trace is stale: what Python state the user's code read, and whether it is still the same.

A tensor's numbers need no guard, since a kernel reads them where they lie. Code that touches anything that cannot be
compared later, such as a clock or numpy's generator, is not compiled at all.
"""

import builtins
import collections
import contextlib
import dis
import enum
import functools
import gc
import operator
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterator, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import optree
import torch
from torch import Tensor, nn

from covey.compiler.graph import Untraceable

_PLAIN = (bool, int, float, complex, str, bytes, type(None), range, slice, np.generic, np.dtype, np.ufunc, enum.Enum)
_PLAIN_IN_TORCH = (torch.dtype, torch.device, torch.Size, torch.Generator, torch.memory_format)
_PURE_PACKAGES = {"covey", "torch", "math", "operator", "_operator", "functools", "_functools", "itertools", "typing"}
_PURE_PACKAGES |= {"dataclasses", "gymnasium", "optree", "collections"}
_IMPURE_BUILTINS = {"print", "open", "input", "next", "id", "hash", "eval", "exec", "vars", "globals", "locals", "dir"}
_IMPURE_BUILTINS |= {"getattr", "setattr", "delattr", "breakpoint", "__import__"}
_IMPURE_NAMES = {"__dict__", "__setattr__", "__getattribute__", "manual_seed", "set_state", "initial_seed"}
_IMPURE_OPCODES = {"STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME"}
_LIBRARIES = tuple(
    f"{Path(str(package.__file__)).parent}" for package in (sys.modules["covey"], torch, np, gymnasium, optree)
)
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
        self._unvisited, self._suspect = [*roots, *through], suspect
        self._importing: types.FrameType | None = None
        self._names: set[str] = set()  # that the user's code mentions
        self._codes: set[types.CodeType] = set()
        self._objects: dict[int, Any] = {}  # whose attributes of those names are watched
        self._entries: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # a namespace, a name and its value
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._others: dict[int, tuple[Any, Callable[[Any], Any], Any]] = {}  # a thing, how to read it, what that gave
        self._failure: Untraceable | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note what each of the user's functions can read, just before it first runs. Its side effects are undone."""
        if self._suspect:
            self._visit_roots()
        before, collecting = sys.getprofile(), gc.isenabled()
        gc.disable()  # Finalisers would run other people's code at random moments.
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            if collecting:
                gc.enable()
            if changed := self.change():
                self._failure = self._failure or Untraceable(f"it has a side effect on {changed}")
                for container, contents in self._containers.values():
                    _refill(container, contents)
        if self._failure is not None:
            raise self._failure

    @property
    def failed(self) -> bool:
        """Whether the function did anything that cannot be guarded."""
        return self._failure is not None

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
        for namespace, name, value in self._entries.values():
            if (now := namespace.get(name, _MISSING)) is not value and not same(now, value):
                return repr(name)
        for container, contents in self._containers.values():
            if contents or container:
                now = _contents(container)
                if len(now) != len(contents) or not (
                    all(map(operator.is_, now, contents)) or all(map(same, now, contents))
                ):
                    return f"a {type(container).__name__}"
        for thing, read, value in self._others.values():
            if (now := read(thing)) is not value and not same(now, value):
                return f"a {type(thing).__name__}"
        return None

    def _on_event(self, frame: types.FrameType, event: str, _: Any) -> None:
        code = frame.f_code
        if self._importing is not None:  # A library may import another when it is first used.
            self._importing = None if event == "return" and frame is self._importing else self._importing
        elif event == "call" and code.co_name == "_find_and_load":
            self._importing = frame
        elif event == "call" and code not in self._codes and _is_users(code.co_filename) and not _is_generated(frame):
            try:
                self._visit_roots()
                self._read_code(code, frame.f_globals)
            except Untraceable as error:
                self._failure = error
                raise

    def _visit_roots(self) -> None:
        while self._unvisited:
            self._visit(self._unvisited.pop(), "")

    def _read_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        codes = [code]
        for each in codes:
            codes += [constant for constant in each.co_consts if isinstance(constant, types.CodeType)]
        self._codes.update(codes)
        names = {name for each in codes for name in each.co_names}
        instructions = [instruction for each in codes for instruction in dis.get_instructions(each)]
        for instruction in instructions:
            nonlocal_ = instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
            if nonlocal_ or instruction.opname in _IMPURE_OPCODES:
                verb = "imports" if instruction.opname == "IMPORT_NAME" else "assigns to"
                raise Untraceable(f"{code.co_name} {verb} {instruction.argval}")
        global_names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
        for name in (names & _IMPURE_NAMES) | (global_names & _IMPURE_BUILTINS - namespace.keys()):
            raise Untraceable(f"{code.co_name} uses {name}")
        self._names |= names
        for thing in list(self._objects.values()):
            self._watch_attributes(thing)
        for name in global_names:
            self._watch(namespace, name)
        if set(code.co_freevars) - {"__class__"}:  # A frame does not tell which function it is of.
            for function in gc.get_referrers(code):
                self._visit(function if isinstance(function, types.FunctionType) else None, code.co_name)

    def _watch(self, namespace: Any, name: str) -> None:
        if (id(namespace), name) not in self._entries:
            self._entries[id(namespace), name] = namespace, name, (value := namespace.get(name, _MISSING))
            self._visit(None if value is _MISSING else value, name)

    def _watch_attributes(self, thing: Any) -> None:
        namespace, names = vars(thing), self._names
        if any(thing is root for root in self._roots):
            names = {*names, *(name for name, value in namespace.items() if isinstance(value, _PLAIN))} - {*self._live}
        if isinstance(thing, nn.Module):  # torch's own code reads these.
            own = [
                k
                for k, v in namespace.items()
                if k.startswith("_") and k.endswith(("hooks", "modules", "parameters", "buffers"))
            ]
            stock = not _is_users(getattr(sys.modules.get(type(thing).__module__), "__file__", ""))
            own += [k for k, v in namespace.items() if stock and isinstance(v, _PLAIN) and k not in self._live]
            names = {*names, *own}
        if isinstance(thing, types.ModuleType):  # Some have attributes that appear only when they are asked for.
            names = {name for name in names if _has_attribute(thing, name)}
        for name in names & namespace.keys():
            self._watch(namespace, name)
        if not isinstance(thing, types.ModuleType | type):  # An attribute of its own would hide its class's.
            for name in (name for name in self._names - namespace.keys() if hasattr(type(thing), name)):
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
        elif not _is_pure(thing):
            self._visit_users(thing, name)
        elif (
            hasattr(thing, "__dict__")
            and not isinstance(thing, types.ModuleType | type)
            and not isinstance(thing, types.FunctionType)
        ):
            self._objects[id(thing)] = thing
            self._watch_attributes(thing)
        for part in parts:
            self._visit(part, name)

    def _visit_users(self, thing: Any, name: str) -> None:
        """A function, class, module or object that is not one of a library that is known to be pure."""
        function = isinstance(thing, types.FunctionType)
        kinds = [kind for kind in (thing if isinstance(thing, type) else type(thing)).__mro__ if not _is_pure(kind)]
        module = isinstance(thing, types.ModuleType)
        transparent = _is_users(thing.__code__.co_filename) if function else module or all(map(_is_users_class, kinds))
        if not transparent or not hasattr(thing, "__dict__"):
            self._failure = Untraceable(f"it uses {name or type(thing).__name__}, whose state cannot be watched")
            raise self._failure
        self._objects[id(thing)] = thing
        self._watch_attributes(thing)
        parts = [*(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__] if function else kinds
        for part in () if module else parts:
            self._visit(part, name)


class _Array:
    """A numpy array, as a container of its bytes."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array

    def __iter__(self) -> Iterator[bytes]:
        yield self.array.tobytes()


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _refill(container: Any, contents: list[Any]) -> None:
    if len(now := _contents(container)) == len(contents) and all(map(same, now, contents)):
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


def is_plain(thing: Any) -> bool:
    """Whether it is a number, a name or the like, which cannot change."""
    return isinstance(thing, _PLAIN + _PLAIN_IN_TORCH)


def same(a: Any, b: Any) -> bool:
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    return a is b or (type(a) is type(b) and is_plain(a) and bool(a == b))


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():  # The tracer would take this for the function's own doing.
        return tensor.data_ptr(), tensor.shape, tensor.requires_grad


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _has_attribute(module: types.ModuleType, name: str) -> bool:
    with contextlib.suppress(Exception):
        return name in dir(module) and hasattr(module, name)
    return False


def _is_pure(thing: Any) -> bool:
    if isinstance(thing, types.BuiltinFunctionType) and not isinstance(thing.__self__, types.ModuleType | None):
        return False  # A method of some object, such as a generator of random numbers.
    owner = thing if isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType) else type(thing)
    module = thing.__name__ if isinstance(thing, types.ModuleType) else owner.__module__ or "torch"
    if module == builtins.__name__:
        return owner is thing and thing.__name__ not in _IMPURE_BUILTINS
    is_code = owner is thing or isinstance(thing, types.ModuleType)
    return module.partition(".")[0] in (_PURE_PACKAGES if is_code else {"covey", "torch", "gymnasium"})


def _is_generated(frame: types.FrameType) -> bool:
    """By Python, for a named tuple or a dataclass."""
    return "_tuple_new" in frame.f_globals or frame.f_code.co_qualname.startswith("__create_fn__")


def _is_users_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if kind.__module__ == "types":
        return kind is types.SimpleNamespace
    native = not kind.__flags__ & (1 << 9) or kind.__module__ in sys.stdlib_module_names  # Py_TPFLAGS_HEAPTYPE
    return not native and "__slots__" not in vars(kind) and _is_users(getattr(module, "__file__", None) or "")


@functools.cache
def _is_users(file: str) -> bool:
    """Any code but that of covey, of the libraries that it is built on, and of Python itself."""
    standard = file.startswith((sysconfig.get_path("stdlib"), "<frozen")) and "-packages" not in file
    return not standard and not any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)
