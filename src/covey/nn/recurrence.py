"""A GRU or an LSTM over whole sequences, as one step forwards and one backwards: native on a CPU, or fused on a GPU.

The products with the cell's inputs, and the sums for its weights' gradients, need no order in time, and stay torch's.
Rows are ``time * sequence``, time first. A state is ``[..., unit]``; or for an LSTM, its output and then its cell.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from covey.compiler import native, tracing
from covey.compiler.graph import Untraceable
from covey.fused import launching
from covey.fused.operation import Operation
from covey.fused.stacking import stacked

_WIDEST_FUSED = 128  # One processor takes a sequence through time. For wider cells, all of them should share each step.


class Turns(NamedTuple):
    """How memory passes from each row of a sequence to the next."""

    time: int
    acting: Tensor
    """Bool ``[row, ...]``. Where it is false, the memory stays as it was."""
    clears: Tensor
    """Likewise: the memory is cleared before this row, or if `clears_after`, after it."""
    clears_after: bool

    def unroll(self, step: Callable[[tuple[Tensor, Tensor]], Tensor], features: Tensor, memory: Tensor) -> Tensor:
        """The state after each row, in plain torch. `memory` is the first time's, and `step` takes one time on."""
        columns, states = (features, self.acting[..., None], self.clears[..., None]), []
        for seen, acts, clears in zip(*(column.unflatten(0, (self.time, -1)) for column in columns), strict=True):
            memory = memory if self.clears_after else memory.masked_fill(clears, 0.0)
            states.append(step((seen, memory)))
            memory = states[-1].where(acts, memory)
            memory = memory.masked_fill(clears, 0.0) if self.clears_after else memory
        return torch.cat(states)


def states_of(cell: nn.GRUCell | nn.LSTMCell, features: Tensor, memory: Tensor, turns: Turns) -> Tensor:
    """The state after each row. Only the first time of `memory` is read. It is for a function that is being traced."""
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


def fused_states(
    cells: Sequence[nn.GRUCell | nn.LSTMCell], features: Tensor, memory: Tensor, turns: Turns
) -> Tensor | None:
    """Like `states_of`, for ``[row, agent, ...]`` and a cell for all agents or for each. None if no kernel does it."""
    cell, rows, flags = cells[0], features.shape[:-1], (turns.acting, turns.clears)
    if cell.hidden_size > _WIDEST_FUSED or not launching.usable(features, memory, *flags, cell.weight_hh):
        return None
    size = cell.hidden_size * (1 + isinstance(cell, nn.LSTMCell))
    fits = len(rows) == 2 and len(cells) in (1, rows[1]) and memory.shape == (*rows, size)
    if not fits or any((each.shape, each.dtype) != (rows, torch.bool) for each in flags):
        return None  # Plain torch broadcasts them, or raises the error.
    if len(cells) == 1:
        weight, bias = cell.weight_hh[None], cell.bias_hh[None]
        inputs = functional.linear(features, cell.weight_ih, cell.bias_ih)
    else:
        weight, bias, *of_inputs = stacked([(c.weight_hh, c.bias_hh, c.weight_ih, c.bias_ih) for c in cells])
        inputs = _affine(features, *of_inputs)
    given = inputs, memory.unflatten(0, (turns.time, -1))[0], weight, bias, *flags
    states = _FusedRecurrence(turns.time, turns.clears_after).attempt(*given)
    return None if states is None else states[0]


@dataclass(frozen=True)
class _FusedRecurrence(Operation):
    """It takes the input's part of the gates, the first time's state, the state's weight and bias, and the two flags.

    The weights have an axis of members: 1, or the agents. All may lead with axes of runs.
    """

    time: int
    clears_after: bool
    reads_outputs, takes_runs = False, True

    def plain(self, *inputs: Tensor) -> Sequence[Tensor]:
        given, start, weight, bias, acting, clears = inputs
        units = weight.shape[-1]

        def step(now: tuple[Tensor, Tensor]) -> Tensor:
            parts, state = now
            hidden = _affine(state[..., :units], weight, bias)
            if state.shape[-1] > units:
                write, keep, fresh, show = (parts + hidden).chunk(4, -1)
                cell = keep.sigmoid() * state[..., units:] + write.sigmoid() * fresh.tanh()
                return torch.cat([show.sigmoid() * cell.tanh(), cell], -1)
            reset, keep = (parts + hidden)[..., : 2 * units].sigmoid().chunk(2, -1)
            return (parts[..., 2 * units :] + reset * hidden[..., 2 * units :]).tanh().lerp(state, keep)

        turns = Turns(self.time, acting.movedim(-2, 0), clears.movedim(-2, 0), self.clears_after)
        return [turns.unroll(step, given.movedim(-3, 0), start.movedim(-3, 0)).movedim(0, -3)]

    def forward(self, inputs: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        from covey.fused import recurrence_kernels

        states, *others = recurrence_kernels.forward(inputs, self.time, self.clears_after, any(needed))
        return [states], others

    def backward(
        self, inputs: Sequence[Tensor], results: Sequence[Tensor], gradients: Sequence[Tensor], needed: Sequence[bool]
    ) -> Sequence[Tensor | None]:
        from covey.fused import recurrence_kernels

        weight, (previous, saved) = inputs[2], results[-2:] or self.forward(inputs, needed)[1]
        of_inputs, of_hidden, of_start = recurrence_kernels.backward(
            inputs, previous, saved, gradients[0], self.time, self.clears_after
        )
        by_member = (*weight.shape[:-3], -1, weight.shape[-3])  # [run, sample, member]
        of_hidden, previous = (each.view(*by_member, each.shape[-1]) for each in (of_hidden, previous))
        outputs = previous[..., : weight.shape[-1]].transpose(-2, -3)
        of_weight = of_hidden.movedim(-3, -1) @ outputs if needed[2] else None
        return of_inputs, of_start, of_weight, of_hidden.sum(-3) if needed[3] else None, None, None

    def examples(self, inputs: Sequence[Tensor], generator: torch.Generator) -> list[Tensor]:
        *numbers, acting, clears = super().examples(inputs, generator)
        acting, clears = torch.rand(2, *acting.shape, generator=generator, device=acting.device)
        return [*numbers, acting < 0.8, clears < 0.1]


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Of ``[row, ..., agent, input]``, by ``[..., member, output, input]`` and ``[..., member, output]``."""
    return torch.einsum("n...ai,...aoi->n...ao", x, weight) + bias
