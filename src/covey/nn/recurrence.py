"""A GRU or an LSTM over whole sequences, as one native step forwards and one backwards.

The products with the cell's inputs, and the sums for its weights' gradients, need no order in time, and stay torch's.
Rows are ``time * sequence``, time first. A state is ``[..., unit]``; or for an LSTM, its output and then its cell.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from covey.compiler import native, tracing
from covey.compiler.graph import Untraceable


class Turns(NamedTuple):
    """How memory passes from each row of a sequence to the next."""

    time: int
    acting: Tensor
    """Bool ``[row, ...]``. Where it is false, the memory stays as it was."""
    clears: Tensor
    """Likewise: the memory is cleared before this row, or if `clears_after`, after it."""
    clears_after: bool


def is_native(features: Tensor) -> bool:
    return tracing.current() is not None


def states_of(cell: nn.GRUCell | nn.LSTMCell, features: Tensor, memory: Tensor, turns: Turns) -> Tensor:
    """The state after each row. Only the first time of `memory` is read. It needs `is_native`."""
    units, lanes = cell.hidden_size, native.vector_lanes()
    width = -(-units // lanes) * lanes  # The units that are added have no weights, so they change nothing.

    def resized(x: Tensor, before: int, after: int) -> Tensor:
        return x if before == after else functional.pad(x.unflatten(-1, (-1, before)), (0, after - before)).flatten(-2)

    inputs = functional.linear(features, cell.weight_ih, cell.bias_ih)
    given = inputs, memory, resized(cell.weight_hh.T, units, width).T, cell.bias_hh
    states = _Recurrence.apply(*(resized(x, units, width) for x in given), turns)  # type: ignore[no-untyped-call]
    return resized(states, width, units)


class _Recurrence(torch.autograd.Function):
    """`inputs` is ``[row, ..., gate * unit]``: the input's part of each gate, in torch's order."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, memory: Tensor, weight: Tensor, bias: Tensor, turns: Turns) -> Tensor:
        states, previous, saved = _forward(inputs, memory, weight, bias, turns)
        context.save_for_backward(previous, saved, weight)
        context.turns = turns
        return states

    @staticmethod
    def backward(context: Any, changes: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise Untraceable("it differentiates a memory's gradient")
        previous, saved, weight = context.saved_tensors
        gradients, (gates, units) = _backward(changes, previous, saved, weight, context.turns), weight.shape
        of_hidden = of_inputs = gradients[..., -gates:]
        if gates == 3 * units:  # The reset gate scales only the hidden part of a GRU's third gate.
            of_inputs = torch.cat([gradients[..., units:gates], gradients[..., :units]], -1)
        of_hidden = of_hidden.flatten(0, -2)
        return of_inputs, None, of_hidden.T @ previous[..., :units].flatten(0, -2), of_hidden.sum(0), None


def _forward(inputs: Tensor, memory: Tensor, weight: Tensor, bias: Tensor, turns: Turns) -> list[Tensor]:
    """Each row's new state, the state that it began with, and ``[row, ..., 4 * unit]`` for `_backward`."""
    tracer, units, lanes = tracing.current(), weight.shape[1], native.vector_lanes()
    assert tracer is not None
    packed = weight.reshape(-1, units // lanes, lanes, units).permute(1, 3, 0, 2)
    shapes = [memory.shape[1:], memory.shape[1:], (*memory.shape[1:-1], 4 * units)]
    columns = [inputs, memory, turns.acting, turns.clears]
    return tracer.across_rows(f"{_routines(weight, turns)}::forward", columns, [packed, bias], shapes)


def _backward(changes: Tensor, previous: Tensor, saved: Tensor, weight: Tensor, turns: Turns) -> Tensor:
    """From the states' gradients, ``[row, ..., 4 * unit]``: those of an LSTM's gates.

    For a GRU, they are those of the input's part of the third gate, and of the hidden parts of all three.
    """
    tracer, columns = tracing.current(), [changes, previous, saved, turns.acting, turns.clears]
    assert tracer is not None
    shapes = [saved.shape[1:], changes.shape[1:]]
    return tracer.across_rows(f"{_routines(weight, turns)}::backward", columns, [weight], shapes)[0]


def _routines(weight: Tensor, turns: Turns) -> str:
    """In sequences.h."""
    cell, agents = "Gru" if len(weight) == 3 * weight.shape[1] else "Lstm", turns.acting.shape[1:].numel()
    return f"Recurrence<{cell}, {turns.time}, {agents}, {weight.shape[1]}, {int(turns.clears_after)}>"
