"""Backward passes: run the kernels of `adjoints` again from a saved state, and then their adjoints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import warp as wp
from torch import Tensor

from covey.compiler.native import LOADING
from covey.sim.kernels import adjoints, cache, events, grid, physics
from covey.sim.kernels.forms import in_form
from covey.sim.kernels.launch import as_array
from covey.sim.kernels.types import State

MOTION = ("pos", "vel", "angle", "spin")
"""The fields that physics changes."""
_USUAL_EVENTS = 16  # in a step of an env


class BackwardPass:
    """One backward pass. `saved` has fields of the state, and any other inputs that are ``[env, ...]``."""

    def __init__(self, saved: Mapping[str, Tensor], layouts: Any, form: int) -> None:
        self._saved, self._layouts, self._form = saved, layouts, form
        self._device = saved["pos"].device
        self._envs = len(saved["pos"])
        self._grads: dict[int, Tensor] = {}  # by the id of the tensor
        self._kept: list[Tensor] = []
        self._launches: list[Callable[[], Any]] = []

    def physics(self, model: Any, form: int, teams: Any, grads: Sequence[Tensor]) -> None:
        """`grads` are those of the `MOTION` after one step."""
        fields, log = dict(self._saved), self._events(model, form, _USUAL_EVENTS)
        for substep in range(model.substeps):
            now, is_contact = (log[..., 0] == substep) & (log[..., 1] > 0), log[..., 1] < events.BOTH_YIELDED
            touches, impacts = _picked(log, now & is_contact), _picked(log, now & ~is_contact)
            loads, before = self._fresh(*fields["angle"].shape, 3), fields
            self._run(adjoints.contacts, touches.shape[1], before, model, teams, touches, loads)
            self._run(adjoints.joints, len(model.pins), before, model, loads)
            fields = self._moved(adjoints.integrate, before, model, teams, substep == 0, loads)
            for k in range(impacts.shape[1]):
                fields = self._moved(adjoints.impact, fields, before, model, teams, impacts, k)
        for name, grad in zip(MOTION, grads, strict=True):
            self._grad(fields[name]).copy_(grad)

    def query(self, kernel: str, *inputs: Any, grad: Tensor) -> None:
        """For the kernel of that name, which takes the state, `inputs`, and an output whose gradient is `grad`."""
        out = self._fresh(self._envs, grad[0].numel())
        self._run(getattr(adjoints, kernel), out.shape[1], self._saved, *inputs, out)
        self._grad(out).copy_(grad.reshape(out.shape))

    def backward(self) -> list[Tensor | None]:
        """The gradient of each saved tensor."""
        for launch in reversed(self._launches):
            launch()
        return [self._grads.get(id(tensor)) for tensor in self._saved.values()]

    def _events(self, model: Any, form: int, room: int) -> Tensor:
        """``[env, event, field]``, from running the fast kernel again on a copy, with `room` for that many."""
        fields, bodies = {name: field.clone() for name, field in self._saved.items()}, self._saved["pos"].shape[1]
        fields["steps"] = self._fresh(self._envs, dtype=torch.int32)
        fields["scratch"] = self._fresh(self._envs, grid.scratch_size(bodies), dtype=torch.int32)
        work = [self._fresh(self._envs, *shape) for shape in physics.work_shapes(bodies, len(model.contacts))]
        log = self._fresh(self._envs, events.HEADER + room * events.FIELDS, dtype=torch.int32)
        self._kept += fields.values()
        self._launch(in_form(physics.simulate, form), self._envs, 0, fields, model, *work, log)
        if (most := int(log[:, 0].max())) > room:
            return self._events(model, form, most)
        return log[:, events.HEADER :].unflatten(1, (room, events.FIELDS))

    def _moved(self, kernel: Any, fields: dict[str, Tensor], *values: Any) -> dict[str, Tensor]:
        """The `fields` after a kernel that writes each body's motion."""
        after = {name: self._fresh(*fields[name].shape) for name in MOTION}
        self._run(kernel, fields["pos"].shape[1], fields, *values, after)
        return fields | after

    def _fresh(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._kept.append(torch.zeros(shape, dtype=dtype, device=self._device))
        return self._kept[-1]

    def _grad(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._grads:
            self._grads[id(tensor)] = torch.zeros_like(tensor)
        return self._grads[id(tensor)]

    def _convert(self, value: Any, kind: Any) -> Any:
        if kind is State:
            state = State()
            state.layouts = self._layouts
            for name in value.keys() & State.vars.keys():
                setattr(state, name, self._convert(value[name], State.vars[name].type))
            return state
        array = as_array(value, kind)
        if isinstance(value, Tensor) and value.is_floating_point():
            array.grad = as_array(self._grad(value), kind)
        return array

    def _launch(self, kernel: Any, threads: Any, *values: Any) -> Callable[[], Any]:
        """Returns the launch of its adjoint."""
        kinds = [argument.type for argument in kernel.adj.args]
        inputs = [self._convert(value, kind) for value, kind in zip(values, kinds, strict=True)]
        where = {"stream": wp.stream_from_torch(self._device)} if self._device.type == "cuda" else {"device": "cpu"}
        self._kept += [value for value in values if isinstance(value, Tensor)]
        with LOADING:
            cache.load(kernel, str(self._device))
            wp.launch(kernel, threads, inputs, **where)
        # Given empty adjoints, Warp adds to the `grad` of each array.
        empty = [None if isinstance(x, wp.array) else kind() for x, kind in zip(inputs, kinds, strict=True)]
        return lambda: wp.launch(kernel, threads, inputs, adj_inputs=empty, adjoint=True, **where)

    def _run(self, kernel: Any, count: int, *values: Any) -> None:
        if count:
            self._launches.append(self._launch(in_form(kernel, self._form), (self._envs, count), *values))


def _picked(log: Tensor, which: Tensor) -> Tensor:
    """``[env, event, field]``: those events of each env in order, and then zeros."""
    order = (~which).byte().argsort(dim=1, stable=True)[:, : int(which.sum(1).max())]
    return (log * which[..., None]).take_along_dim(order[..., None], 1).contiguous()
