"""Deciding when each node is computed, which nodes are fused into their users, and where the others are kept."""

import collections
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from covey.compiler.graph import SUMS_OVER_ROWS, Graph, Node, Untraceable, Value, element_bytes

_Uses: TypeAlias = dict[Node, list[tuple[Node, Value]]]
REDUCTIONS = ("sum", "amax", "amin")
_NEED_STRIDES = ("dense", "outer", "lookup", "scatter_rows")
_NEED_MEMORY = (*_NEED_STRIDES, "call", "output", "spill", "across")  # They take inputs by address.
_RESULTS = ("output", "flag")
_MOVES = ("pick", "place", "sort", "cumsum")
_NOT_ELEMENTWISE = (*_NEED_MEMORY, *REDUCTIONS, *_MOVES, "row_sum", "assemble", "input", "tensor", "rows")
_FETCHING_COST = 8  # of an element from its buffer and not from the lanes, in comparisons with a write
_MOVING_COST = 3  # of an element into the lanes, likewise
_LEAST_UNREAD = 64  # elements
_ALIGNMENT = 64  # bytes


class Unread(NamedTuple):
    """An input that stays in its buffer, as it is after some `writes`. Its node holds the place and number of each."""

    input: Node
    writes: int


@dataclass
class RowPass:
    """Work that is done once, and then a pass over the rows. The last stage has no pass."""

    once: list[Node] = field(default_factory=list)
    per_tile: list[Node] = field(default_factory=list)
    """A node that two passes need is computed in both, unless it is `kept`."""
    scratch: dict[Node, int] = field(default_factory=dict)
    """Bytes into a thread's scratch space, for those that differ from row to row."""
    scratch_bytes: int = 0
    sums: int = 0
    """Bytes into the shared space, where the pass's sums lie together."""
    sum_bytes: int = 0


class KernelSchedule:
    def __init__(self, graph: Graph, tile: int) -> None:
        """`tile` rows go through the graph together."""
        nodes = _needed_for(graph.nodes, [node for node in graph.nodes if node.op in _RESULTS and node.size])
        if any(node.op == "row_number" for node in nodes):
            raise Untraceable("it counts the rows")
        _trim(nodes)
        self.tile = tile
        self.columns = _columns(nodes)
        """Of each input, those that are read."""
        self.read = {node.data[0] for node in nodes if node.op == "tensor"}
        """The buffers of the weights and constants that some output depends on."""
        uses = _uses(nodes)
        self.unread = {
            version: unread for node in nodes if node.op == "input" for version, unread in _unread(node, uses).items()
        }
        """Of a large grid, say, of which a step looks at a few cells and changes a few."""
        self.fused = _fused(uses)
        """Those that are computed within their only user, and never stored."""
        self.layers: dict[Node, tuple[Node, np.ndarray]] = {}
        """For an elementwise node into which a product is fused: that, and the element that each of its own goes to."""
        for node in nodes:
            if node.op not in _NOT_ELEMENTWISE and node not in self.fused:
                self._fuse_product(node, uses)
        self.shared: dict[Node, int] = {}
        """Bytes into the space that the threads share, for the nodes that are the same for all rows."""
        self.shared_bytes = 0
        ends = [node for node in nodes if node.op in SUMS_OVER_ROWS or (node.op in _RESULTS and node.varying)]
        last = max((node.passes - (node.op not in _RESULTS) for node in ends), default=-1)
        passes = _passes(nodes, ends, last)
        ready: dict[Node, int] = {}
        self.stages = [RowPass() for _ in range(last + 2)]
        for node in nodes:
            ready[node] = max((ready[value.node] for value in node.inputs), default=0)
            if node.op in SUMS_OVER_ROWS:
                ready[node] = passes[node] + 1
            elif not node.varying and node not in self.fused and node.op not in ("tensor", "rows"):
                self.stages[ready[node]].once.append(node)
                self._share(node)
        self.kept: dict[Node, int] = {}
        """For a layer or gate that a later pass needs: bytes into a tile's own space, which follows the shared one."""
        self.kept_bytes, layers = 0, set[Node]()
        for number, stage in enumerate(self.stages[:-1]):
            own = [node for node in ends if passes[node] == number]
            for node in _needed_for(nodes, own, varying=True, known=layers):
                if node not in layers and node not in self.fused:
                    stage.per_tile.append(node)
                elif node in layers and node not in self.kept:
                    self.kept[node], self.kept_bytes = self.kept_bytes, self.kept_bytes + self._tile_bytes(node)
            costly = (node for node in stage.per_tile if self.multiply_adds(node) or node.op == "sigmoid")
            layers.update(node for node in costly if node.varying)
            stage.sums = self.shared_bytes
            for node in own:
                self._share(node)
            stage.sum_bytes = self.shared_bytes - stage.sums
        for stage in self.stages:
            self._allocate(stage)
        self.scratch_bytes = max(stage.scratch_bytes for stage in self.stages)

    def stored_inputs(self, node: Node) -> list[Node]:
        inputs = (value.node for value in node.inputs)
        return [stored for each in inputs for stored in (self.stored_inputs(each) if each in self.fused else [each])]

    def multiply_adds(self, node: Node) -> int:
        """For one row, if it is a matrix product, or has one fused into it."""
        node = self.layers[node][0] if node in self.layers else node
        return node.inputs[0].index.size * node.inputs[1].shape[-1] if node.op in ("dense", "outer") else 0

    def _fuse_product(self, node: Node, uses: _Uses) -> None:
        """A bias and an activation are then applied while the product is still in the nearest cache."""
        inputs = [(value.node, value.index.ravel()) for value in node.inputs]
        for source, index in inputs:
            if source.op == "dense" and len(uses[source]) == 1 and source.size == index.size == len(np.unique(index)):
                self.layers[node] = source, index.argsort()
                self.fused.add(source)
                return
            if source in self.fused and source.op != "part":
                inputs += [(value.node, value.index.ravel()[index]) for value in source.inputs]

    def _share(self, node: Node) -> None:
        if node.op not in _RESULTS:
            self.shared[node] = self.shared_bytes
            self.shared_bytes += -(-node.size * element_bytes(node.dtype) // _ALIGNMENT) * _ALIGNMENT

    def _allocate(self, stage: RowPass) -> None:
        """Space is used again once its node has had its last use, so that a tile stays in the cache."""
        last_use = {each: node for node in stage.per_tile for each in self.stored_inputs(node)}
        free: dict[int, list[int]] = collections.defaultdict(list)  # by size
        for node in stage.per_tile:
            if (taken := self._overwritten(node)) and taken in stage.scratch and last_use[taken] is node:
                stage.scratch[node] = stage.scratch[taken]
                del last_use[taken]
            elif node.varying and node.op not in _RESULTS and node not in self.kept:
                if not (places := free[size := self._tile_bytes(node)]):
                    places.append(stage.scratch_bytes)
                    stage.scratch_bytes += size
                stage.scratch[node] = places.pop()
            for each in dict.fromkeys(self.stored_inputs(node)):
                if each in stage.scratch and last_use.get(each) is node:
                    free[self._tile_bytes(each)].append(stage.scratch[each])

    def _overwritten(self, node: Node) -> Node | None:
        """The input that it can change where it lies, if nothing else needs that later."""
        if node.op != "place" or self.stored_inputs(node).count((base := node.inputs[0]).node) != 1:
            return None
        return base.node if base.is_whole and node not in self.unread else None

    def _tile_bytes(self, node: Node) -> int:
        size = 2 * self.unread[node].writes if node in self.unread else node.size
        return -(-size * element_bytes(node.dtype) * self.tile // 8) * 8


def _unread(given: Node, uses: _Uses) -> dict[Node, Unread]:
    """An input and what indices make of it; or nothing, unless only indices reach it, and few enough."""
    versions, cost = [(given, 0)], 0
    for node, writes in versions:
        for user, value in uses[node]:
            if user.op == "pick" and value is not user.inputs[1]:
                cost += user.size * (_FETCHING_COST + writes) * (value is user.inputs[0])
            elif user.op == "place" and value is user.inputs[0] and value.is_whole:
                versions.append((user, total := writes + user.inputs[1].index.size))
                cost += (total - writes) * (2 * _FETCHING_COST + total * bool(user.data.combine)) + writes
            elif not (user.op == "output" and user.data.buffer == given.data[0] and value.is_whole and writes):
                return {}
    gains = given.size >= _LEAST_UNREAD and cost < _MOVING_COST * given.size
    return {node: Unread(given, writes) for node, writes in versions if gains}


def _passes(nodes: Sequence[Node], ends: Sequence[Node], last: int) -> dict[Node, int]:
    """For each result and sum. A sum that no row needs is made where most of what it depends on is computed anyway."""
    early = set(_needed_for(nodes, [value.node for node in ends for value in node.inputs]))
    passes = {node: last if node.op in _RESULTS else node.passes - 1 for node in ends}
    free = [node for node in ends if node not in early and passes[node] < last]
    fixed = [[node for node in ends if passes[node] == number and node not in free] for number in range(last + 1)]
    computed = [set(_needed_for(nodes, each, varying=True)) for each in fixed] if free else []
    for node in free:
        needed = set(_needed_for(nodes, [node], varying=True))
        costs = {
            number: sum(each.size for each in needed - computed[number]) for number in range(passes[node], last + 1)
        }
        passes[node] = min(reversed(costs), key=costs.__getitem__)
        computed[passes[node]] |= needed
    return passes


def _trim(nodes: Sequence[Node]) -> None:
    """Cut each node down to the box of elements that are used: of a critic's input gradient, say, only the action."""
    uses = _uses(nodes)
    for node in reversed(nodes):
        users = list(dict.fromkeys(user for user, _ in uses[node]))
        read = [value.index.ravel() for user in users for value in user.inputs if value.node is node]
        if not 0 < sum(map(len, read)) < node.size or any(user.op in _NEED_STRIDES for user in users):
            continue
        if node.op == "dense":
            shape = (*node.inputs[0].shape[: 2 - len(node.inputs[1].shape)], node.inputs[1].shape[-1])
        elif node.op in REDUCTIONS:
            shape = node.inputs[0].shape[: -node.data]
        elif node.op not in (*_NOT_ELEMENTWISE, "part"):
            shape = node.inputs[0].shape
        else:
            continue
        box = tuple(slice(each.min(), each.max() + 1) for each in np.unravel_index(np.concatenate(read), shape))
        boxes = [box[:-1], (box[0], ..., box[-1])] if node.op == "dense" else [box] * len(node.inputs)
        node.inputs = [replace(value, index=value.index[own]) for value, own in zip(node.inputs, boxes, strict=True)]
        kept = np.arange(node.size).reshape(shape)[box].ravel()
        node.size = len(kept)
        for user in users:
            user.inputs = [
                replace(value, index=np.asarray(kept.searchsorted(value.index))) if value.node is node else value
                for value in user.inputs
            ]


def _columns(nodes: Sequence[Node]) -> dict[Node, range]:
    ends: dict[Node, list[int]] = collections.defaultdict(list)
    for value in (value for node in nodes for value in node.inputs if value.node.op == "input" and value.index.size):
        ends[value.node] += [int(value.index.min()), int(value.index.max())]
    return {node: range(min(places), max(places) + 1) for node, places in ends.items()}


def _needed_for(
    nodes: Sequence[Node], ends: Iterable[Node], *, varying: bool = False, known: Container[Node] = ()
) -> list[Node]:
    """In order. It looks into none that is `known`; nor, with `varying`, into what is the same for all rows."""
    needed = set(ends)
    for node in reversed(nodes):
        if node in needed and node not in known:
            needed.update(value.node for value in node.inputs if value.node.varying or not varying)
    return [node for node in nodes if node in needed]


def _uses(nodes: Sequence[Node]) -> _Uses:
    uses = collections.defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            uses[value.node].append((node, value))
    return uses


def _fused(uses: _Uses) -> set[Node]:
    fused = {node for node in uses if node.op == "part"}
    for node, ((user, value), *others) in uses.items():
        same_place = node.varying == (user.varying or user.op in SUMS_OVER_ROWS)
        fusible = node.op not in _NOT_ELEMENTWISE and user.op not in _NEED_MEMORY
        if fusible and same_place and not others and value.index.size <= node.size:
            fused.add(node)
    return fused
