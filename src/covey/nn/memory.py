"""Recurrent memory. Its state goes in and comes out explicitly, as one ``[..., size]`` tensor."""

from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

MemoryKind: TypeAlias = Literal["lstm", "gru"]


class Cell(nn.Module):
    def __init__(self, kind: MemoryKind, features: int, units: int) -> None:
        super().__init__()
        self.units = units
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
