"""Recurrent memory. Its state goes in and comes out explicitly, as one ``[..., size]`` tensor."""

from typing import Literal, TypeAlias, cast

import torch
from torch import Tensor, nn

from covey.compiler import tracing
from covey.data.batch import Batch
from covey.data.sequences import scan
from covey.nn import recurrence
from covey.nn.layers import PerAgent, linear
from covey.nn.recurrence import Turns

MemoryKind: TypeAlias = Literal["lstm", "gru", "mingru"]


class MemoryCell(nn.Module):
    """A GRU (Cho et al. 2014) or an LSTM (Hochreiter and Schmidhuber 1997)."""

    def __init__(self, kind: MemoryKind, features: int, units: int) -> None:
        super().__init__()
        self.size = 2 * units if kind == "lstm" else units
        """The first `units` of the state are the cell's output."""
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(features, units)
        with torch.no_grad():  # The second gate of both kinds keeps the old state: start with it mostly open.
            self.cell.bias_ih[units : 2 * units] += 1.0

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        """The next state, from the features and the state."""
        features, state = (tensor.flatten(0, -2) for tensor in inputs)
        if isinstance(self.cell, nn.LSTMCell):
            following = torch.cat(self.cell(features, state.chunk(2, -1)), -1)
        else:
            following = self.cell(features, state)
        return following.view_as(inputs[1])

    def unroll(self, features: Tensor, memory: Tensor, turns: Turns) -> Tensor:
        if tracing.current() is not None and not memory.requires_grad:
            return recurrence.states_of(self.cell, features, memory, turns)
        return turns.unroll(self.forward, features, memory.unflatten(0, (turns.time, -1))[0])


class MinGRU(nn.Module):
    """A GRU whose gates do not read the state (Feng et al. 2024), so that a sequence is one linear recurrence."""

    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.size = units
        self.gates = linear(features, 2 * units, gain=1.0)
        with torch.no_grad():  # Each unit starts with another time scale, from 2 turns to about 50.
            self.gates.bias[:units] = torch.linspace(0, 4, units)

    def forward(self, inputs: tuple[Tensor, Tensor]) -> Tensor:
        keep, written = self._gates(inputs[0])
        return keep * inputs[1] + written

    def unroll(self, features: Tensor, memory: Tensor, turns: Turns) -> Tensor:
        (keep, written), acts, clears = self._gates(features), turns.acting[..., None], turns.clears[..., None]
        carried = written.where(acts & ~clears if turns.clears_after else acts, 0.0)
        previous = scan(carried, keep.where(acts, 1.0).masked_fill(clears, 0.0), turns.time, memory)
        return keep * (previous if turns.clears_after else previous.masked_fill(clears, 0.0)) + written

    def _gates(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The share of the state that is kept, and what is added to that."""
        keep, fresh = self.gates(features).chunk(2, -1)
        keep = keep.sigmoid()
        return keep, (1 - keep) * fresh


def make_cell(kind: MemoryKind, features: int, units: int) -> MemoryCell | MinGRU:
    return MinGRU(features, units) if kind == "mingru" else MemoryCell(kind, features, units)


def unroll(cell: PerAgent[MemoryCell | MinGRU], features: Tensor, batch: Batch) -> Tensor:
    """The state after each row, ``[row, agent, size]``. A sequence starts from the memory stored with its first row."""
    memory = batch.memory
    assert memory is not None
    if (time := getattr(batch, "time", 1)) == 1:
        following: Tensor = cell((features, memory))
        return following
    first = getattr(batch, "first", None)  # In a rollout, a life begins after the row that ends one.
    acting, clears = batch.acting, batch.terminated | batch.truncated if first is None else first
    members, turns = cast(list[MemoryCell | MinGRU], list(cell.members)), Turns(time, acting, clears, first is None)
    cells = [each.cell for each in members if isinstance(each, MemoryCell)]
    if cells and (fused := recurrence.fused_states(cells, features, memory, turns)) is not None:
        return fused
    if len(members) == 1:
        return members[0].unroll(features, memory, turns)
    states = [
        own.unroll(features[:, i], memory[:, i], turns._replace(acting=acting[:, i], clears=clears[:, i]))
        for i, own in enumerate(members)
    ]
    return torch.stack(states, 1)
