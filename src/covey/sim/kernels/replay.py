"""Backward passes: run the kernels of `adjoints` again from a saved state, and then their adjoints."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import warp as wp
from torch import Tensor

from covey.compiler.native import LOADING
from covey.sim.kernels import adjoints, cache
from covey.sim.kernels.launch import as_array
from covey.sim.kernels.types import State

MOTION = ("pos", "vel", "angle", "spin")
"""The fields that physics changes."""


class Replay:
    """One backward pass. `saved` has fields of the state, and any other inputs that are ``[env, ...]``."""

    def __init__(self, saved: Mapping[str, Tensor]) -> None:
        self._saved = saved
        self._device = saved["pos"].device
        self._envs = len(saved["pos"])
        self._grads: dict[int, Tensor] = {}  # by the id of the tensor
        self._kept: list[Tensor] = []
        self._launches: list[Callable[[], Any]] = []

    def physics(self, model: Any, teams: Any, pairs: Tensor, grads: Sequence[Tensor]) -> None:
        """`grads` are those of the `MOTION` after one step."""
        fields = dict(self._saved)
        for substep in range(model.substeps):
            loads = self._fresh(*fields["angle"].shape, 3)
            after = {name: self._fresh(*fields[name].shape) for name in MOTION}
            self._run(adjoints.contacts, len(pairs), fields, model, teams, pairs, loads)
            self._run(adjoints.joints, len(model.pins), fields, model, loads)
            self._run(adjoints.integrate, len(teams), fields, model, teams, substep == 0, loads, after)
            fields = fields | after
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

    def _fresh(self, *shape: int) -> Tensor:
        self._kept.append(torch.zeros(shape, device=self._device))
        return self._kept[-1]

    def _grad(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._grads:
            self._grads[id(tensor)] = torch.zeros_like(tensor)
        return self._grads[id(tensor)]

    def _convert(self, value: Any, kind: Any) -> Any:
        if kind is State:
            state = State()
            for name in value.keys() & State.vars.keys():
                setattr(state, name, self._convert(value[name], State.vars[name].type))
            return state
        array = as_array(value, kind)
        if isinstance(value, Tensor) and value.is_floating_point():
            array.grad = as_array(self._grad(value), kind)
        return array

    def _run(self, kernel: Any, count: int, *values: Any) -> None:
        if not count:
            return
        kinds = [argument.type for argument in kernel.adj.args]
        inputs = [self._convert(value, kind) for value, kind in zip(values, kinds, strict=True)]
        where = {"stream": wp.stream_from_torch(self._device)} if self._device.type == "cuda" else {"device": "cpu"}
        with LOADING:
            cache.load(kernel, str(self._device))
            wp.launch(kernel, (self._envs, count), inputs, **where)
        # Given empty adjoints, Warp adds to the `grad` of each array.
        empty = [None if isinstance(x, wp.array) else kind() for x, kind in zip(inputs, kinds, strict=True)]
        self._launches.append(
            lambda: wp.launch(kernel, (self._envs, count), inputs, adj_inputs=empty, adjoint=True, **where)
        )
