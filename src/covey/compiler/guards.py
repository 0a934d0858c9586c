"""Telling when a trace is stale: what Python state the user's code read, and whether it is still the same.

A tensor's numbers need no guard, since a kernel reads them where they lie. Code that touches anything that cannot be
compared later, such as a clock or numpy's generator, is not compiled at all.
"""

import builtins
import collections
import contextlib
import cProfile
import dataclasses
import enum
import gc
import inspect
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from covey.compiler import purity
from covey.compiler.failures import own_work
from covey.compiler.graph import Untraceable
from covey.compiler.methods import check_native_call
from covey.compiler.purity import Unwatched, all_same, is_plain, is_pure, is_watched
from covey.compiler.reads import Reads, array_contents, placement
from covey.util.reachable import HOLDERS, cache_of, cell_contents, held_by, names_in, nested_codes, parts_of, walk

_TABLES = ("hooks", "modules", "parameters", "buffers")  # how the names of an nn.Module's own tables end
_RELOADED = ("__code__", "__defaults__", "__kwdefaults__")  # what reloading a module may set on its functions
_GLOBAL_HOOKS = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
_MACHINERY = (str(Path(__file__).parent), contextlib.__file__)  # None of their objects is the user's.
_UNINTERESTING: dict[int, types.CodeType] = {}  # the libraries' code that reads nothing to guard; by id, which is quick
_FIELD = type(collections.namedtuple("Tuple", "field").field)  # type: ignore[attr-defined]


class Guard:
    def __init__(
        self,
        roots: Sequence[Any],
        live: Collection[str] = (),
        *,
        through: Sequence[Any] = (),
        suspect: bool = True,
        names: Collection[str] = (),
        assignable: Collection[str] = (),
    ) -> None:
        """`roots` are the objects through which the function reaches the user's state, as are those it is `through`.

        Some attributes of the roots are `live`: the function is traced with a `Number` for each, so they may change.
        Unless they are `suspect`, they are watched only if the function turns out to run the user's code.
        `names` are the attributes by which covey finds that code. It may assign to those that are `assignable`, which
        some object of covey's turns into operators.
        """
        self.reads, self._assignable = Reads(), assignable
        self._roots, self._live = list(roots), live
        self._unvisited, self._suspect = [*roots, *through, *_GLOBAL_HOOKS], suspect
        self._at_start: dict[int, dict[str, Any]] = {}  # the attributes of each root
        self._importing: types.FrameType | None = None
        self._outermost: types.FrameType | None = None  # of the user's functions that are running
        self.runs_users_code = False
        self._names = set(names)  # that the user's code mentions
        self._inner_names: set[str] = set()  # that the libraries' methods mention, when called on what is watched
        self._codes: set[tuple[types.CodeType, int]] = set()  # with their globals, since equal source is equal code
        self._objects: dict[int, Any] = {}  # whose attributes of those names are watched
        self._caches: dict[Any, dict[Any, Any]] = {}  # the table of each cached function
        self._cached_codes: set[types.CodeType | None] = set()
        self._has_run = False
        self._reads_fields = False  # of a dataclass, without naming them
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note what each of the user's functions can read, just before it first runs. Its side effects are undone."""
        if self._suspect:
            with own_work():
                self._visit_roots()
        # The user's code may first run while covey has swapped one of them for a moment.
        self._at_start = {id(root): dict(getattr(root, "__dict__", {})) for root in self._roots}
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
            with own_work():
                self._note_fills()
                self.reads.seal()
                if changed := self.reads.change():
                    self._failure = self._failure or Untraceable(f"it has a side effect on {changed}")
                    self.reads.undo()
        if self._failure is not None:
            raise self._failure

    @property
    def failed(self) -> bool:
        """Whether the function did anything that cannot be guarded."""
        return self._failure is not None

    def watches(self, tensor: Tensor) -> bool:
        return id(tensor) in self.reads.others

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        try:
            if self._importing is not None:  # A library may import another when it is first used.
                self._importing = None if event == "return" and frame is self._importing else self._importing
            elif event == "call":
                if id(frame.f_code) not in _UNINTERESTING:
                    self._on_call(frame, frame.f_code)
            elif event == "c_call" and self._outermost is not None:
                check_native_call(argument)
            elif event == "return":
                if self._cached_codes and frame.f_code in self._cached_codes:  # What it returns is state from now on.
                    self._visit(argument, frame.f_code.co_name)
                self._outermost = None if frame is self._outermost else self._outermost
        except Exception as error:
            self._failure = error
            with own_work():
                raise

    def _on_call(self, frame: types.FrameType, code: types.CodeType) -> None:
        is_new = (code, id(frame.f_globals)) not in self._codes
        if code.co_name == "_find_and_load":
            self._importing = frame
        elif code.co_name == "np_random":
            raise Untraceable("it draws random numbers from a space or an env")
        elif purity.is_generated(frame) or code.co_filename == dataclasses.__file__:  # Such as `==` and `asdict`.
            if self._outermost is not None and not self._reads_fields:
                self._reads_fields = True
                self._watch_objects()
        elif is_watched(code):
            self._outermost, self.runs_users_code = self._outermost or frame, True
            if is_new:
                self._visit_roots()
                self._read_code(code, frame.f_globals)
        elif code.co_varnames[:1] != ("self",) or code.co_filename.startswith(_MACHINERY):
            _UNINTERESTING[id(code)] = code
        elif is_new:
            owner = frame.f_locals.get("self")
            if id(owner) in self._objects and (self._outermost is not None or isinstance(owner, nn.Module)):
                self._codes.add((code, id(frame.f_globals)))
                self._inner_names |= names_in(code)
                self._watch_objects()

    def _note_fills(self) -> None:
        """The first run may add to a cache. If a later one does too, eager code would not get what it got."""
        for function, table in [*self._caches.items()]:
            if not all_same(parts_of(table), self.reads.containers[id(table)][1]):
                with contextlib.suppress(Untraceable):  # It is kept as the failure.
                    self._watch_cache(function)
                if self._has_run:
                    self._failure = self._failure or Untraceable("it adds to a function's cache each time it is traced")
        self._has_run = True

    def _watch_cache(self, function: Any) -> None:
        table, results = cache_of(function)
        self._caches[function] = table
        self.reads.containers[id(table)] = table, parts_of(table)
        for result in results:
            self._visit(result, f"a cached {type(result).__name__}")

    def _visit_roots(self) -> None:
        while self._unvisited:
            self._visit(self._unvisited.pop(), "")

    def _read_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        names, global_names = purity.names_read_by(code, namespace, self._assignable)
        self._codes.update((each, id(namespace)) for each in nested_codes(code))
        self._names |= {*names, code.co_name}  # Torch or Python may have called it by that name, as `forward` is.
        if (live := self._names.intersection(self._live)) and (telling := self._names & purity.TELLING):
            raise Untraceable(f"it uses {min(telling)}, and so may look at the type of {min(live)}")
        self._watch_objects()
        for name in global_names:
            self._watch(namespace, namespace, name)
            if name not in namespace and not callable(vars(builtins).get(name, abs)):
                self._watch(builtins, vars(builtins), name)
        if set(code.co_freevars) - {"__class__"}:  # A frame does not tell which function it is of.
            for function in gc.get_referrers(code):
                self._visit(function if isinstance(function, types.FunctionType) else None, code.co_name)

    def _watch(self, owner: Any, namespace: Any, name: str) -> None:
        if name not in namespace:  # A builtin, which a global would hide.
            self.reads.lacks(owner, namespace, [name])
        elif (id(owner), name) not in self.reads.entries:
            value = self._at_start.get(id(owner), {}).get(name, namespace[name])
            self.reads.entries[id(owner), name] = owner, namespace, name, value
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
            names |= namespace.keys() if any(map(purity.is_helper, type(thing).__mro__)) else self._inner_names
        if isinstance(thing, type):  # Python calls these by another name than their code has.
            names |= {name for name, member in namespace.items() if name.startswith("__") and _is_alias(name, member)}
        if isinstance(thing, enum.Enum):
            names.add("_value_")
        if isinstance(thing, nn.Module):
            names |= {"training", *(name for name in namespace if name.startswith("_") and name.endswith(_TABLES))}
        if self._reads_fields and dataclasses.is_dataclass(thing) and not is_pure(thing):
            names |= {field.name for field in dataclasses.fields(thing)}
        if any(thing is root for root in self._roots):
            names = {*names, *(name for name, value in namespace.items() if is_plain(value))} - {*self._live}
        self.reads.lacks(thing, namespace, names - namespace.keys())
        for name in sorted(names & namespace.keys()):
            self._watch(thing, namespace, name)

    def _visit(self, root: Any, name: str) -> None:
        """Watch all that it leads to. A refusal calls that by the `name` under which the code found it."""
        walk([root], lambda thing: self._note(thing, name))

    def _note(self, thing: Any, name: str) -> Sequence[Any]:
        """Watch its own state, and return its parts."""
        known = id(thing) in self._objects or id(thing) in self.reads.containers or id(thing) in self.reads.others
        if type(thing) in weakref.ProxyTypes:
            self._refuse(thing, name)
        if known or isinstance(thing, Unwatched | _FIELD) or (is_plain(thing) and is_pure(type(thing))):
            return ()
        if any(vars(kind).get("__slots__") for kind in _own_classes(thing)):
            self._refuse(thing, name)
        parts = parts_of(thing)
        if purity.is_cached(thing):
            self._cached_codes.add(getattr(inspect.unwrap(thing), "__code__", None))
            if thing not in self._caches:
                self._watch_cache(thing)
            parts = [thing.__wrapped__]
        elif isinstance(thing, dict | list | set | collections.deque):
            self.reads.containers[id(thing)] = thing, parts
        elif read := _reader_of(thing):
            self.reads.others[id(thing)] = thing, read, read(thing)
        elif not isinstance(thing, HOLDERS) and not is_plain(thing):
            return self._note_object(thing, name)
        # A subclass may add attributes of its own, even to a number or a member of an enum.
        if getattr(thing, "__dict__", None) or not is_pure(type(thing)):
            self._visit_attributes(thing)
        return parts

    def _note_object(self, thing: Any, name: str) -> Sequence[Any]:
        """A function, class, module or other object."""
        function, pure = isinstance(thing, types.FunctionType), is_pure(thing)
        if pure and not function and (isinstance(thing, types.ModuleType | type) or not hasattr(thing, "__dict__")):
            return ()
        transparent = is_watched(thing.__code__) if function else all(map(purity.is_transparent, _own_classes(thing)))
        transparent = (
            transparent and hasattr(thing, "__dict__") and not any(map(purity.hides_state, type(thing).__mro__))
        )
        if isinstance(thing, torch.jit.ScriptModule) or not (pure or transparent):
            self._refuse(thing, name)
        self._visit_attributes(thing)
        if function and not pure:
            self.reads.attributes |= {(id(thing), slot): (thing, slot, getattr(thing, slot)) for slot in _RELOADED}
            return held_by(thing)
        # A library's function may wrap one of the user's, as `torch.no_grad()` does.
        return [getattr(thing, "__wrapped__", None)] if function else ()

    def _visit_attributes(self, thing: Any) -> None:
        if hasattr(thing, "__dict__"):
            self._watch_attributes(thing)
        for kind in filter(purity.is_transparent, _own_classes(thing)):
            self._visit(kind, kind.__name__)
        if _own_classes(kind := type(thing)) and purity.is_transparent(kind):
            self.reads.attributes[id(thing), "__class__"] = thing, "__class__", thing.__class__
            self._visit(kind, kind.__name__)  # Of a class, this is its metaclass.

    def _refuse(self, thing: Any, name: str) -> NoReturn:
        self._failure = Untraceable(f"it uses {name or type(thing).__name__}, whose state cannot be watched")
        raise self._failure


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For the tracer's own work."""
    before = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(before)


def _reader_of(thing: Any) -> Callable[[Any], Any] | None:
    if isinstance(thing, np.ndarray) and thing.dtype != object:
        return array_contents
    return placement if isinstance(thing, Tensor) else cell_contents if isinstance(thing, types.CellType) else None


def _own_classes(thing: Any) -> list[type]:
    return [kind for kind in (thing if isinstance(thing, type) else type(thing)).__mro__ if not is_pure(kind)]


def _is_alias(name: str, member: Any) -> bool:
    return inspect.isfunction(member) and member.__code__.co_name != name and is_watched(member.__code__)


def _has_attribute(module: types.ModuleType, name: str) -> bool:
    with contextlib.suppress(Exception):
        return hasattr(module, name)
    return False
