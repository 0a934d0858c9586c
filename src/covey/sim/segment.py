"""Consecutive stages, traced into one kernel."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.compiler import native
from covey.compiler.executable import MOST_NODES, Call, Executable, slot
from covey.compiler.failures import own_work
from covey.compiler.graph import SUMS_OVER_ROWS, Graph, Node, Untraceable
from covey.compiler.guards import Guard
from covey.compiler.purity import is_pure
from covey.compiler.reads import Reads
from covey.compiler.tracing import Rehearsal, Tracer
from covey.core import nested
from covey.sim.bodies import ASSIGNABLE
from covey.sim.dynamics import Dynamics
from covey.sim.engine import Engine
from covey.sim.kernels.per_thread import PerThread
from covey.sim.stages import Stage, Values, run_eagerly
from covey.sim.traced import TracedEngine, require_narrow
from covey.sim.world import World

TRIAL_ROWS = (211, 223)  # Primes. The second is for a scenario that happens to use a multiple of the first.
_WIDEST_SHARED = 2**14  # numbers in a tensor that is the same for all envs, unless it is only looked up


class Fallback(Exception):
    """That stage cannot be compiled."""

    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(stage, reason)
        self.stage, self.reason = stage, reason


class Output(NamedTuple):
    place: int
    """Among the leaves of what the stages give."""
    slot: int
    allocate: Callable[[], Tensor]


class Segment:
    def __init__(
        self,
        stages: Sequence[Stage],
        engine: Engine,
        values: Values,
        owners: Sequence[Any],
        release: Callable[[Reads], None] = lambda _: None,
    ) -> None:
        """`values` are like those that each call will get. `owners` have the user's code.

        What `release` takes out of a stage's reads may change freely. It raises `Fallback` or `BuildError`.
        """
        self.stages, self._engine, self._owners = stages, engine, owners
        given = {need: values[need] for stage in stages for need in stage.needs if need in values}
        self._needs, self._form = list(given), form_of(given)
        for rows in TRIAL_ROWS:
            try:
                self._compile(rows, given)
                for guard in self._guards:
                    release(guard.reads)
                break
            except Untraceable as error:
                if rows == TRIAL_ROWS[-1] or any(guard.failed for guard in self._guards):
                    raise Fallback(self._current.name, str(error)) from error
        self.reads = Reads(guard.reads for guard in self._guards)
        self.executable.load()
        self._calls: dict[bool, Call] = {}

    def stale(self, values: Values) -> dict[str, str]:
        """The stages that no longer do what was traced, each with what has changed."""
        if form_of({need: values[need] for need in self._needs}) != self._form:
            return {stage.name: "the form of its input" for stage in self.stages if {*stage.needs} & {*self._needs}}
        pairs = zip(self.stages, self._guards, strict=True) if self.reads.change() else ()
        return {stage.name: change for stage, guard in pairs if (change := guard.change())}

    def bind(self, mark: int = 1, *, some_envs: bool = False) -> Call:
        """A call on the engine's state. With `some_envs`, it takes only those that ``header.where`` picks."""
        call = self.executable.call(self._engine.flags, mark)
        call.set_rows(self._engine.num_envs)
        for at, field in zip(self._fields, self._engine.fields.values(), strict=True):
            call.slots[at] = field.data_ptr()
        if some_envs:
            call.take_some_rows()
        return call

    def run(self, values: Values, where: Tensor | None = None) -> Values | None:
        """What the stages give, which is valid only `where` they ran; or None, if a check has failed.

        The first run may raise `BuildError`, with nothing changed.
        """
        if (some_envs := where is not None) not in self._calls:
            (call := self.bind(some_envs=some_envs)).build()
            self._calls[some_envs] = call
        call = self._calls[some_envs]
        inputs = [leaf.contiguous() for leaf in nested.tensors({need: values[need] for need in self._needs})]
        for at, tensor in zip(self.inputs, inputs, strict=True):
            call.slots[at] = tensor.data_ptr()
        call.header.where, results = 0 if where is None else where.data_ptr(), self.new_results(call)
        call.run()
        return None if self._engine.take_fault() else results

    def new_results(self, call: Call) -> Values:
        """Fresh tensors, which that call will fill."""
        slots, leaves = call.slots, self._leaves.copy()
        for place, at, allocate in self.outputs:
            leaves[place] = tensor = allocate()
            slots[at] = tensor.data_ptr()
        results: Values = self.structure.unflatten(leaves)
        return results

    @torch.inference_mode(False)
    @torch.enable_grad()
    @own_work()
    def _compile(self, rows: int, given: Values) -> None:
        engine, count = self._engine, len(nested.tensors(given))
        self._guards = [_guard_for(stage, self._owners) for stage in self.stages]
        self._current, tracer = self.stages[0], Tracer(rows, device=engine.device)
        results = tracer.run(lambda each: self._traced(each, given))
        self.inputs, self._fields = ([*map(slot, part)] for part in (tracer.inputs[:count], tracer.inputs[count:]))
        self.forms = {name: form_of(value) for name, value in results.items()}
        self._leaves, self.structure = nested.leaves_and_structure(results)
        self.outputs: list[Output] = []
        for place, leaf in enumerate(self._leaves):
            if isinstance(leaf, Tensor):
                buffer = tracer.graph.output(tracer.value_of(leaf), leaf.dtype)
                self.outputs.append(Output(place, slot(buffer), engine.allocator(leaf.shape[1:], leaf.dtype)))
                self._leaves[place] = None
        Rehearsal(engine.num_envs, None, tracer.script).run(lambda each: self._traced(each, given))
        self.executable = _executable(tracer.graph)

    def _traced(self, tracer: Tracer, given: Values) -> Values:
        values = nested.apply(tracer.input, given)
        world = World(engine := TracedEngine(self._engine, tracer))
        for stage, guard in zip(self.stages, self._guards, strict=True):
            self._current, nodes, names = stage, len(tracer.graph.nodes), len(values)
            with tracer.watching(guard):
                run_eagerly([stage], world, values)
            with tracer.paused(), tracer.working():
                tracer.script.note(
                    [*engine.fields.values()]
                )  # So that a stray write is laid to the stage that made it.
                _require_suitable(
                    tracer, added := tracer.graph.nodes[nodes:], nested.tensors([*values.values()][names:])
                )
                if stage.name == "success" and any(node.op == "flag" for node in added):
                    raise Untraceable("it could raise an error in a step in which no episode ends, and it is not asked")
                if any(each is not None and self._engine.holds(each) for each in tracer.graph.buffers):
                    raise Untraceable("it reads the world by another way than its argument")
        engine.finish()
        return {name: value for name, value in values.items() if name not in given}


def form_of(value: nested.Nested) -> Any:
    """Its nesting, and each tensor's dtype, device and axes after ``[env]``."""
    leaves, structure = nested.leaves_and_structure(value)
    return structure, [(x.dtype, x.device, x.shape[1:]) if isinstance(x, Tensor) else type(x) for x in leaves]


def _guard_for(stage: Stage, owners: Sequence[Any]) -> Guard:
    """The user's own `Dynamics` is watched even if it only borrows covey's code."""
    own = [each for each in owners if stage.name == "control" and isinstance(each, Dynamics) and not is_pure(each)]
    return Guard(own, through=owners, suspect=bool(own), names=(stage.name, "command", "read"), assignable=ASSIGNABLE)


def _executable(graph: Graph) -> Executable:
    return Executable(graph, native.for_simulating()) if graph.device.type == "cpu" else PerThread(graph)


def _require_suitable(tracer: Tracer, nodes: Sequence[Node], results: Sequence[Any]) -> None:
    """Of what one stage has added."""
    results = [each for each in results if isinstance(each, Tensor)]
    if tracer.failure is not None:
        raise tracer.failure
    if tracer.draws:
        raise Untraceable("it draws from torch's generator, and not from the world's streams")
    if any(each.requires_grad for each in results):
        raise Untraceable("it gives a tensor that has a gradient")
    if isinstance(tracer, Rehearsal):
        return
    used = [*map(tracer.value_of, results)]
    if any(value.row != 0 for value in used):
        raise Untraceable("it gives a tensor that was not made for the envs")
    for node in nodes:
        only_looks_up = node.op in ("pick", "lookup") and not node.inputs[0].node.varying
        used += () if node.op == "part" else node.inputs[only_looks_up:]
    ops = {node.op for node in nodes if node.op != "row_number"} | {value.node.op for value in used}
    if ops & {*SUMS_OVER_ROWS, "rows", "row_number"}:
        raise Untraceable("it counts the envs, or combines one with another")
    require_narrow(max((value.index.size for value in used if value.node.varying), default=0))
    if any(value.index.size > _WIDEST_SHARED for value in used) or len(tracer.graph.nodes) > MOST_NODES:
        raise Untraceable("it has too many operators, or too large a constant")
