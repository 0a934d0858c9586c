"""A Warp kernel as a routine of a compiled step, with an env in each vector lane.

The kernel's Python source is interpreted, with its model and its plain arguments known. What depends only on those is
worked out, and what depends on the state is written down as C++. Both sides of a branch are computed and blended,
unless a side is long and no lane takes it. So the physics is written once, and a world gets only the code it needs.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import warp as wp
from torch import Tensor

from covey.compiler.graph import Routine, Untraceable
from covey.sim.kernels import forms, types
from covey.sim.kernels.lowering.arrays import SharedTable, TensorArray
from covey.sim.kernels.lowering.code import Code, TooLong
from covey.sim.kernels.lowering.interpreter import Interpreter
from covey.sim.kernels.lowering.values import Vec, kind_of_type, record_of


class Use(NamedTuple):
    """Of one of a routine's arrays."""

    tensor: Tensor
    touched: slice
    """Within each env's flattened row."""
    written: slice | None
    shared: bool
    """Whether it is a table for all envs, of which only the address is needed."""


def lower(kernel: Any, fields: Mapping[str, Any], arguments: Sequence[Any], num_envs: int) -> tuple[Routine, list[Use]]:
    """For ``kernel(first, state, *arguments)``. A tensor that leads with `num_envs` has a row for each env.

    So has the parameter `flags`, which in a launch all envs share. A tensor with no axes gives a float as the routine
    runs. It raises `Untraceable` for a crowd.
    """
    tensors: list[Tensor] = []
    tables: set[int] = set()

    def table(array: Any, kind: Any) -> Any:
        if not hasattr(kind, "ndim"):
            return _constant(array, kind)
        tables.add(len(tensors))
        width, flat = getattr(kind.dtype, "_length_", 1), wp.to_torch(array).view(-1)
        tensors.append((flat if len(flat) else flat.new_zeros(width))[:1])  # Lanes that do not run still read.
        return TensorArray(len(tensors) - 1, kind_of_type(kind.dtype), width, (len(array),), len(array), shared=True)

    def known(value: Any, kind: Any, *, by_env: bool = True) -> Any:
        if kind in types.LARGE:
            return record_of(kind)(*(table(getattr(value, name), each.type) for name, each in kind.vars.items()))
        if isinstance(value, Tensor) and not value.ndim:
            tensors.append(value)
            return TensorArray(len(tensors) - 1, np.float32, 1, (), 1, shared=True)
        if not isinstance(value, Tensor) or len(value) != num_envs:
            return _constant(value, kind)
        tensors.append(value)
        width = getattr(kind.dtype, "_length_", 1)
        size = value.shape[1:].numel() // width
        axes = tuple(value.shape[1 : kind.ndim]) if value.ndim == kind.ndim + (width > 1) else (size,)
        return TensorArray(len(tensors) - 1, kind_of_type(kind.dtype), width, axes, size, by_env=by_env)

    state = {name: known(fields[name], each.type) for name, each in types.State.vars.items() if name != "scratch"}
    state["scratch"] = TensorArray(None, np.int32, 1, (1,), 1, by_env=True)
    rest = zip(arguments, kernel.adj.args[2:], strict=True)
    values = [known(value, each.type, by_env=each.label != "flags") for value, each in rest]
    form = forms.EVERYTHING if len(fields["layouts"].grids) else forms.SIMPLE_SHAPES
    routine, spans = _lowered(kernel.func, form, (np.int32(0), record_of(types.State)(**state), *values))
    return routine, [Use(tensors[number], touched, written, number in tables) for number, touched, written in spans]


@functools.lru_cache(maxsize=256)
@np.errstate(all="ignore")
def _lowered(
    function: Any, form: int, arguments: tuple[Any, ...]
) -> tuple[Routine, list[tuple[int, slice, slice | None]]]:
    for compact in (False, True):
        with contextlib.suppress(TooLong):
            Interpreter(code := Code(compact=compact), form).launch(function, arguments)
            return code.routine()
    raise Untraceable("its kernel would be too long")


def _constant(value: Any, kind: Any) -> Any:
    if hasattr(kind, "cls"):
        return record_of(kind)(*(_constant(getattr(value, name), each.type) for name, each in kind.vars.items()))
    if hasattr(kind, "ndim"):
        shape = tuple(value.shape[: kind.ndim])
        if hasattr(kind.dtype, "cls"):
            items = value.list() if value.size else []
        else:
            numbers = (value if isinstance(value, Tensor) else wp.to_torch(value)).numpy(force=True)
            items = numbers.reshape(-1, *numbers.shape[kind.ndim :]) if numbers.size else []
        return SharedTable(tuple(_constant(item, kind.dtype) for item in items), shape)
    number = kind_of_type(kind)
    return Vec(map(number, value)) if getattr(kind, "_length_", 1) > 1 else number(value)
