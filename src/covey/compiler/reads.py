"""Python state as some code read it, to compare with later."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from covey.compiler.purity import all_same, same
from covey.util.reachable import cell_contents, parts_of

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
        """A tensor, an array or a cell, how to read it, and what that gave."""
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
            if not all_same(parts_of(container), contents):
                return f"a {type(container).__name__}"
        for thing, read, value in self.others.values():
            if (now := read(thing)) is not value and not (same(now, value) if read is cell_contents else now == value):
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
        for thing, read, value in self.others.values():
            if isinstance(thing, Tensor) and thing.is_leaf:
                thing.requires_grad_(value[0])
            elif read is array_contents and read(thing) != value:
                np.asarray(thing)[...] = np.frombuffer(value[0], thing.dtype).reshape(thing.shape)


def array_contents(array: np.ndarray) -> tuple[Any, ...]:
    return np.asarray(array).tobytes(), array.shape, array.dtype


def placement(tensor: Tensor) -> tuple[Any, ...]:
    with torch._C.DisableTorchFunction():  # The tracer would take this for the function's own doing.
        if tensor.layout != torch.strided or tensor.is_nested or nn.parameter.is_lazy(tensor):
            return (tensor.requires_grad,)  # No trace can read it.
        hooks = tuple(tensor._backward_hooks or ())
        return tensor.requires_grad, tensor.data_ptr(), tensor.shape, tensor.stride(), hooks


def _refill(container: Any, contents: list[Any]) -> None:
    if all_same(parts_of(container), contents):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
