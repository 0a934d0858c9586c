"""Which elements of the graph each tensor holds, through views and writes in place.

Every view keeps the rows apart, so two tensors share an element just where their first rows share an address.
"""

import collections
from typing import Any

import numpy as np
import torch
from torch import Tensor

from covey.compiler.graph import Graph, Node, Untraceable, Value, strided

_NODE = 2**32  # An element is known by its node's number times this, plus its index.
_ALL = slice(None)


class TensorMap:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._views: dict[tuple[int, Any], Value] = {}  # as each was made
        self._written: dict[int, np.ndarray] = {}  # by storage: the element last written to each address, or -1
        self._writes = collections.Counter[int]()  # likewise
        self._nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self._pieced: dict[Node, np.ndarray] = {}  # the elements that each was put together from
        self._kept: list[Tensor] = []  # so that no storage is used again

    def __contains__(self, tensor: Tensor) -> bool:
        return _identity(tensor) in self._views

    def bind(self, tensor: Tensor, value: Value) -> None:
        """For a new tensor or view. One that lies just as an earlier one does is that one."""
        self._views.setdefault(_identity(tensor), value)
        self._kept.append(tensor)

    def row_of(self, tensor: Tensor) -> int | None:
        return self._views[_identity(tensor)].row

    def read(self, tensor: Tensor, part: slice = _ALL) -> Value:
        """All of it; or ``[1, element]``, for a `part` of each flattened row."""
        value = self._views[_identity(tensor)]
        if part is _ALL and storage_of(tensor) not in self._written:
            return value
        elements = self._current(tensor)
        return self._gathered(elements if part is _ALL else elements.reshape(1, -1)[:, part], value)

    def write(self, tensor: Tensor, value: Value, part: slice = _ALL) -> None:
        """The reverse of `read`."""
        if (storage := storage_of(tensor)) not in self._written:
            self._written[storage] = np.full(tensor.untyped_storage().nbytes() // tensor.itemsize, -1)
        self._writes[storage] += 1
        self._written[storage][self._addresses(tensor).ravel()[part]] = self._elements(value).ravel()

    def writes_to(self, tensor: Tensor) -> int:
        """Through any view of it, so far."""
        return self._writes[storage_of(tensor)]

    def overlap(self, target: Tensor, source: Tensor) -> bool:
        """Whether they share elements that lie at different places in each."""
        if storage_of(target) != storage_of(source) or _identity(target) == _identity(source):
            return False
        mine, theirs = self._addresses(target), self._addresses(source)
        return not np.array_equal(mine, theirs) and bool(np.isin(mine, theirs).any())

    def changed(self, tensor: Tensor) -> slice | None:
        """The part of each flattened row that is no longer as it was made."""
        (places,) = (self._current(tensor) != self._elements(self._views[_identity(tensor)])).ravel().nonzero()
        return slice(int(places[0]), int(places[-1]) + 1) if len(places) else None

    def _current(self, tensor: Tensor) -> np.ndarray:
        elements = self._elements(self._views[_identity(tensor)])
        if (written := self._written.get(storage_of(tensor))) is None:
            return elements
        latest = written[self._addresses(tensor)]
        return np.where(latest < 0, elements, latest)

    def _addresses(self, tensor: Tensor) -> np.ndarray:
        return np.asarray(int(tensor.storage_offset()) + strided(self._views[_identity(tensor)].shape, tensor.stride()))

    def _elements(self, value: Value) -> np.ndarray:
        if value.node in self._pieced:
            return np.asarray(self._pieced[value.node][value.index])
        if value.node not in self._numbers:
            self._numbers[value.node] = len(self._nodes)
            self._nodes.append(value.node)
        return np.asarray(self._numbers[value.node] * _NODE + value.index)

    def _gathered(self, elements: np.ndarray, like: Value) -> Value:
        numbers, index = np.divmod(elements.ravel(), _NODE)
        if len(sources := dict.fromkeys(numbers.tolist())) <= 1:
            return Value(self._nodes[numbers[0]] if sources else like.node, index.reshape(elements.shape), like.row)
        places = [np.flatnonzero(numbers == number) for number in sources]
        pieces = [(at, Value(self._nodes[number], index[at])) for number, at in zip(sources, places, strict=True)]
        value = self._graph.assemble(elements.shape, like.row, pieces)
        self._pieced[value.node] = elements.ravel()
        return value


def require_dense(tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Untraceable("it uses a sparse or nested tensor")


def storage_of(tensor: Tensor) -> int:
    require_dense(tensor)
    storage: int = tensor.untyped_storage()._cdata
    return storage


def _identity(tensor: Tensor) -> tuple[int, Any]:
    """Autograd makes new objects for the tensors that it has saved, so they are known by their memory."""
    return storage_of(tensor), (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
