"""Python state as some code read it, to compare with later."""

import gc
import operator
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.compiler.purity import same

_MISSING = object()


class Reads:
    """An owner is an object, a class, a module, or a function's globals. All the tables are keyed by identity."""

    def __init__(self, parts: Iterable["Reads"] = ()) -> None:
        self.entries: dict[tuple[int, str], tuple[Any, Any, str, Any]] = {}
        """An owner, its namespace, a name there, and its value."""
        self.absent: dict[int, tuple[Any, Any, set[str]]] = {}
        """An owner, its namespace, and names that it lacks."""
        self.attributes: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        """A thing, the name of an attribute that is in no namespace, and its value."""
        self.containers: dict[int, tuple[Any, list[Any]]] = {}
        self.others: dict[int, tuple[Any, Callable[[Any], Any], Any]] = {}
        """A thing, how to read it, and what that gave."""
        for part in parts:
            self.entries |= part.entries
            self.attributes |= part.attributes
            self.containers |= part.containers
            self.others |= part.others
            for owner, namespace, names in part.absent.values():
                self.lacks(owner, namespace, names)
        self.seal()

    def lacks(self, owner: Any, namespace: Any, names: Iterable[str]) -> None:
        self.absent.setdefault(id(owner), (owner, namespace, set()))[2].update(names)

    def seal(self) -> None:
        """Call it after adding to the tables. `change` runs at each call, so builtin functions do its loops."""
        _, self._namespaces, self._names, self._values = (
            zip(*self.entries.values(), strict=True) if self.entries else [()] * 4
        )
        self._things, self._parts, self._contents = [*zip(*self.attributes.values(), strict=True)] or [()] * 3
        self._still_lacks = [namespace.keys().isdisjoint for _, namespace, _ in self.absent.values()]
        self._lacked = [names for _, _, names in self.absent.values()]
        self._empty = [container for container, contents in self.containers.values() if not contents]
        self._filled = [(container, contents) for container, contents in self.containers.values() if contents]

    def change(self) -> str | None:
        """What is no longer as it was, if anything."""
        try:
            unchanged = all(map(operator.is_, map(operator.getitem, self._namespaces, self._names), self._values))
        except KeyError:
            unchanged = False
        for _, namespace, name, value in () if unchanged else self.entries.values():
            if not same(namespace.get(name, _MISSING), value):
                return repr(name)
        if not all(map(operator.call, self._still_lacks, self._lacked)):
            return repr(min(name for _, namespace, names in self.absent.values() for name in names & namespace.keys()))
        if not all(map(operator.is_, map(getattr, self._things, self._parts), self._contents)):
            return "a function or an object's class"
        for filled in filter(None, self._empty):
            return f"a {type(filled).__name__}"
        for container, contents in self._filled:
            if not holds(container, contents):
                return f"a {type(container).__name__}"
        for thing, read, value in self.others.values():
            if (now := read(thing)) is not value and not (now == value if read is placement else same(now, value)):
                return f"a {type(thing).__name__}"
        return None

    def undo(self) -> None:
        for owner, namespace, name, value in self.entries.values():
            if isinstance(namespace, dict):
                namespace[name] = value
            elif namespace.get(name, _MISSING) is not value:
                setattr(owner, name, value)
        for owner, namespace, names in self.absent.values():
            for name in names & namespace.keys():
                namespace.pop(name) if isinstance(namespace, dict) else delattr(owner, name)
        for container, contents in self.containers.values():
            _refill(container, contents)
        for thing, _, value in self.others.values():
            if isinstance(thing, Tensor) and thing.is_leaf:
                thing.requires_grad_(value[0])


class Array:
    """A numpy array, as a container of its bytes and their layout."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.asarray(array)

    def __iter__(self) -> Iterator[Any]:
        yield from (self.array.tobytes(), self.array.shape, self.array.dtype)


class FunctionCache:
    """That of a function behind `functools.cache` or `lru_cache`, as a container of its entries.

    Such a function shows them only to the garbage collector: after its class come, if it has a limit, a key, a result
    and a class for each entry; and then its table.
    """

    def __init__(self, function: Any) -> None:
        self.function = function
        self._table = [x for x in gc.get_referents(function) if type(x) is dict and x is not vars(function)][-1]

    def __iter__(self) -> Iterator[Any]:
        return iter([self._table, *self._table, *self._table.values()])

    def results(self) -> list[Any]:
        if self.function.cache_info().maxsize is None:
            return [*self._table.values()]
        return gc.get_referents(self.function)[2 : 3 * len(self._table) : 3]


def contents_of(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def placement(tensor: Tensor) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():  # The tracer would take this for the function's own doing.
        if tensor.layout != torch.strided or tensor.is_nested or nn.parameter.is_lazy(tensor):
            return (tensor.requires_grad,)  # No trace can read it.
        hooks = tuple(tensor._backward_hooks or ())
        return tensor.requires_grad, tensor.data_ptr(), tensor.shape, tensor.stride(), hooks


def holds(container: Any, contents: list[Any]) -> bool:
    now = contents_of(container)
    return len(now) == len(contents) and (all(map(operator.is_, now, contents)) or all(map(same, now, contents)))


def _refill(container: Any, contents: list[Any]) -> None:
    if holds(container, contents):
        return
    if isinstance(container, Array):
        container.array[...] = np.frombuffer(contents[0], container.array.dtype).reshape(container.array.shape)
        return
    container.clear()
    if isinstance(container, MutableMapping):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
