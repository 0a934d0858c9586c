"""The engine's back end for compiling. Its state is a tracer's stand-ins, and a launch becomes a node of the graph."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.compiler.graph import Destination, Untraceable, Value
from covey.compiler.numbers import is_number
from covey.compiler.purity import is_plain
from covey.compiler.tracing import Rehearsal, Tracer
from covey.sim.engine import INSPECTED, Engine
from covey.sim.kernels import episode, lowering

_WIDEST = 2**16  # numbers of an env. Beyond this, one tensor of a tile of envs is far larger than a core's cache.


class TracedEngine(Engine):
    copies_always = True

    def __init__(self, live: Engine, tracer: Tracer) -> None:
        self._tracer, self.rehearsing = tracer, live.rehearsing
        storage = copy.copy(live.storage)
        storage.fields = {name: tracer.input(field, writable=True) for name, field in live.fields.items()}
        self._attach(live.plan, storage, live.model)
        self.flags = self.allocator((episode.FLAGS,), torch.int32)()
        self._versions = self._current_versions()

    def finish(self) -> None:
        """Add what the kernel does in the end: it raises its flags, and stores what has changed of the state."""
        if self.plan.embodied and self._versions != self._current_versions():
            self._inspect(episode.UNSOUND)  # An eager engine would look at the start of the next step.
        if isinstance(self._tracer, Rehearsal):
            return
        with self._tracer.paused(), self._tracer.working():
            graph, tensors = self._tracer.graph, self._tracer.tensors
            for index in range(episode.FLAGS):
                if (flag := tensors.read(self.flags, slice(index, index + 1))).node.varying:
                    graph.flag(flag, index)
            for buffer, field in zip(self._tracer.inputs[-len(self.fields) :], self.fields.values(), strict=True):
                if (part := tensors.changed(field)) is not None:
                    destination = Destination(buffer, field.dtype, field[0].numel(), part.start)
                    graph.update(tensors.read(field, part), destination)

    def prepared(self, *recipe: Any) -> Any:
        with self._tracer.paused():  # The tensors that it makes are constants.
            return super().prepared(*recipe)

    def launch(self, kernel: Any, *fixed: Any) -> Callable[..., None]:
        return functools.partial(self._note_launch, kernel, fixed)

    def allocator(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Callable[[], Tensor]:
        require_narrow(math.prod(shape))
        return lambda: torch.zeros((self.num_envs, *shape), dtype=dtype, device=self.device)

    def writes(self) -> list[Any]:
        with self._tracer.paused():
            return [self.placements, *map(self._tracer.tensors.writes_to, self.fields.values())]

    def vary(self, team: str, constant: str) -> None:
        if (team, constant) not in self.plan.varied:
            raise Untraceable(f"it began to use the {constant} of {team!r} only after the env was made")

    def hold(self, where: Tensor) -> Callable[[], None]:
        tracer, graph, tensors = self._tracer, self._tracer.graph, self._tracer.tensors
        if isinstance(tracer, Rehearsal):
            return lambda: None
        with tracer.paused(), tracer.working():
            held, before = (
                tensors.read(where, slice(1)),
                [tensors.read(x, slice(0, None)) for x in self.fields.values()],
            )

        def release() -> None:
            with tracer.paused(), tracer.working():
                for field, old in zip(self.fields.values(), before, strict=True):
                    if (part := tensors.changed(field)) is not None:
                        kept = graph.put_back(held, old.take(1, part), tensors.read(field, part))
                        tensors.write(field, kept, part)

        return release

    def finds(self, faults: Tensor) -> bool:
        sound = ~faults
        with self._tracer.paused():
            self._tracer.require(sound)
        return False

    def take_fault(self) -> int:
        return 0

    def some_done(self) -> bool:
        return True

    def inspect(self, *, always: bool = False) -> None:
        if self.plan.embodied:
            self._inspect(episode.FAULT)
        self._versions = self._current_versions()

    def _current_versions(self) -> list[int]:
        return [self.fields[name]._version for name in INSPECTED]

    def _note_launch(self, kernel: Any, fixed: Sequence[Any], *varying: Any) -> None:
        arguments = *fixed, *varying
        with (tracer := self._tracer).paused(), tracer.working():
            tracer.log.note([kernel.key, *(repr(each) if is_plain(each) else each for each in arguments)])
            if isinstance(tracer, Rehearsal):
                return
            # Floats are data, so that other values find the kernel in the cache. A zero may spare it some code.
            data = [torch.tensor(x, device=self.device) if type(x) is float and x else x for x in varying]
            data = [x.tensor() if is_number(x) else x for x in data]
            routine, uses = lowering.lower(kernel, self.kernel_state, (*fixed, *data), self.num_envs)
            given = [*map(self._argument, uses)]
            for (tensor, touched, written, _), array in zip(uses, tracer.graph.call(routine, given), strict=True):
                if written is not None:
                    index = array.index[:, written.start - touched.start : written.stop - touched.start]
                    tracer.tensors.write(tensor, Value(array.node, index), written)

    def _argument(self, use: lowering.Use) -> Value:
        tracer = self._tracer
        if not use.tensor.ndim:
            return tracer.graph.cast(tracer.value_of(use.tensor), torch.float32)
        return tracer.graph.tensor(use.tensor) if use.shared else tracer.tensors.read(use.tensor, use.touched)


def require_narrow(numbers: int) -> None:
    if numbers > _WIDEST:
        raise Untraceable(f"it works on more than {_WIDEST:,} numbers of an env at once")
