"""Running kernels on torch memory: recorded once, replayed cheaply, shared between CPU cores when large."""

import ctypes
import functools
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import warp as wp
from torch import Tensor

from covey.compiler.native import LOADING
from covey.compiler.threads import Threaded, openmp
from covey.sim.kernels import cache, threads
from covey.util import members

_TIMED_CALLS = 3


class Launch(Threaded):
    """A kernel ``(first, *fixed, *varying)`` over `num_envs` envs.

    Tensors among `varying` must keep their shape, strides and dtype from call to call. Where a
    tensor has more axes than the kernel's array, the kernel sees those after the first as one.
    """

    def __init__(self, kernel: Any, num_envs: int, device: torch.device, *fixed: Any) -> None:
        self._kernel = kernel
        self._num_envs = num_envs
        self._device = device
        self._fixed = fixed
        self._slots: list[Any] = []  # For each varying argument, the memory that the next launch reads.
        self._run: Callable[[], None] = self._run_timed
        self._timings: list[float] = []  # s
        self._recorded: Any = None
        self._kept: list[object] = []  # what native code holds the addresses of

    def __call__(self, *varying: Any) -> None:
        if self._recorded is None:
            self._record(varying)
        for slot, value, is_tensor in zip(self._slots, varying, self._tensors):  # noqa: B905 (strict is slow)
            if is_tensor:
                slot.data = value.data_ptr()
            else:
                slot.value = value
        self._run()

    def _record(self, varying: Sequence[Any]) -> None:
        if members.current().is_active:
            raise RuntimeError("a part of the env's step is not compiled")
        self._tensors = [isinstance(value, Tensor) for value in varying]
        values = [0, *self._fixed, *varying]
        inputs = [as_array(v, arg.type) for v, arg in zip(values, self._kernel.adj.args, strict=True)]
        with LOADING:
            cache.load(self._kernel, str(self._device))
            recorded = wp.launch(self._kernel, self._num_envs, inputs, device=str(self._device), record_cmd=True)
        recorded.fwd_args = None  # Do not keep the first call's tensors alive.
        self._recorded, self._inputs = recorded, inputs[: len(values) - len(varying)]
        bounds, *params = recorded.params
        if self._device.type == "cuda":  # A CUDA launch reads each parameter where it lies.
            self._run = lambda: recorded.launch(stream=wp.stream_from_torch(self._device))
        else:  # Warp would pack the parameters anew for each launch, which takes longer than a small kernel.
            fields = [(f"p{i}", type(param)) for i, param in enumerate(params)]
            self._packet = type("Packet", (ctypes.Structure,), {"_fields_": fields})(*params)
            params = [kind.from_buffer(self._packet, getattr(type(self._packet), n).offset) for n, kind in fields]
            self._whole = functools.partial(recorded.hooks.forward, ctypes.byref(bounds), ctypes.byref(self._packet))
        self._slots = params[len(params) - len(varying) :]

    def _run_timed(self) -> None:
        # Envs are independent, so the split that follows from these timings cannot change any result.
        start = time.perf_counter()
        self._whole()
        self._timings.append(time.perf_counter() - start)
        if len(self._timings) == _TIMED_CALLS:
            self._most_parts = min(int(min(self._timings) / threads.SECONDS_PER_THREAD), self._num_envs)
            self._run = self.run if self._most_parts > 1 and openmp() else self._whole
            self._shared: dict[int, Callable[[], None]] = {1: self._whole}  # by thread count

    def make_room(self, threads: int) -> None:
        if threads not in self._shared:
            self._shared[threads] = self._share(min(threads, self._most_parts))
        self._threads = threads

    def _start(self) -> None:
        self._shared[self._threads]()

    def _share(self, count: int) -> Callable[[], None]:
        parts = []
        for start, stop in itertools.pairwise(self._num_envs * i // count for i in range(count + 1)):
            self._recorded.set_dim(stop - start)
            parts.append((start, self._recorded.bounds))
        job = threads.job_for(self._recorded.hooks.forward, self._packet, parts)
        (launch := Launch(threads.run_job, 1, self._device, job))._record(())
        self._kept.append((launch, parts))
        return launch._whole


def struct(kind: Any, fields: Mapping[str, Any]) -> Any:
    """An instance of the Warp struct `kind`. Tensors are shared, not copied."""
    instance = kind()
    for name, variable in kind.vars.items():
        setattr(instance, name, as_array(fields[name], variable.type))
    return instance


def struct_array(kind: Any, items: Sequence[Any], device: torch.device, *inner: int) -> Any:
    """A Warp array of structs, of shape ``[-1, *inner]``."""
    if not items:
        return wp.empty((0, *inner), dtype=kind, device=str(device))
    return wp.array(items, dtype=kind, device=str(device)).reshape((-1, *inner))


def as_array(value: Any, kind: Any) -> Any:
    """A tensor as a Warp array of the type `kind`, sharing its memory. Anything else passes unchanged."""
    if not isinstance(value, Tensor):
        return value
    inner = getattr(kind.dtype, "_shape_", ())
    if kind.dtype is wp.uint8:  # Rows of anything, as bytes.
        value = value.view(len(value), value[0].numel()).view(torch.uint8)
    elif value.ndim != kind.ndim + len(inner):
        value = value.view(len(value), value[0].numel() // math.prod(inner), *inner)
    return wp.from_torch(value, dtype=kind.dtype, requires_grad=False)
