"""What writes in place, which a traced function cannot do: Adam, Polyak averaging, counting and moving rows."""

import functools
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from covey.compiler import native
from covey.compiler.executable import NativeCall, Program, slot

_SOURCE = Path(__file__).with_suffix(".h").read_text()


def can_update(tensors: Sequence[Tensor]) -> bool:
    plain = all(each.is_cpu and each.dtype == torch.float32 and each.is_contiguous() for each in tensors)
    return plain and not why_unbuilt()


@functools.cache
def why_unbuilt() -> str | None:
    """None if the kernels can be had. Otherwise torch's operators do their work."""
    try:
        native.load(_SOURCE, "adam")
    except native.BuildError as error:
        return str(error)
    return None


def call_of(name: str, tensors: Sequence[Tensor | None], rows: int, flags: Tensor) -> NativeCall:
    """Of that function of updates.h. The caller keeps the `tensors` alive."""
    call = _program(name, len(tensors)).call(flags)
    call.header.rows = rows
    for buffer, tensor in enumerate(tensors):
        call.slots[slot(buffer)] = 0 if tensor is None else tensor.data_ptr()
    return call


def moving(name: str, to: Tensor, source: Tensor, index: Tensor | None, flags: Tensor) -> NativeCall:
    """``copy`` all of `source`, ``gather`` its rows at `index`, or ``scatter`` them there. All are contiguous."""
    table = source if name == "gather" else to
    call = call_of(name, [to, source, index], to.nbytes if index is None else len(index), flags)
    call.header.chunks, call.header.first = (0, 0) if index is None else (len(table), table.nbytes // len(table))
    return call


@functools.cache
def _program(name: str, buffers: int) -> Program:
    program = Program([None] * buffers, native.for_learning())
    program.function = native.load(_SOURCE, name)
    return program
