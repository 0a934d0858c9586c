"""Recurrent memory. Its state goes in and comes out explicitly, as one ``[..., size]`` tensor."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from covey.data.batch import Batch

MemoryKind: TypeAlias = Literal["lstm", "gru"]


class MemoryCell(nn.Module):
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


def unroll(cell: nn.Module, features: Tensor, batch: Batch) -> Tensor:
    """The state after each row, ``[row, agent, size]``. A sequence starts from the memory stored with its first row."""
    assert batch.memory is not None
    if (time := getattr(batch, "time", 1)) == 1:
        following: Tensor = cell((features, batch.memory))
        return following
    memory, states = batch.memory.chunk(time)[0], []
    if (first := getattr(batch, "first", None)) is None:  # In a rollout, a life begins after the row that ends one.
        first = (batch.terminated | batch.truncated).roll(len(memory), 0)
        first[: len(memory)] = False
    columns = features, batch.acting[..., None], first[..., None]
    for seen, acts, begins in zip(*(column.chunk(time) for column in columns), strict=True):
        memory = memory.masked_fill(begins, 0.0)
        states.append(cell((seen, memory)))
        memory = states[-1].where(acts, memory)
    return torch.cat(states)
