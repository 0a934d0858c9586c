"""Consecutive stages, traced into one kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.compiler import jit, native, recording
from covey.compiler.executable import MOST_NODES, Executable
from covey.compiler.failures import own_work
from covey.compiler.graph import SUMS_OVER_ROWS, Graph, Node, Untraceable
from covey.compiler.guards import Guard
from covey.compiler.kernel import Binding, trace
from covey.compiler.purity import is_pure
from covey.compiler.reads import Reads
from covey.compiler.tracing import Rehearsal, Tracer
from covey.sim.bodies import ASSIGNABLE
from covey.sim.dynamics import Dynamics
from covey.sim.engine import Engine
from covey.sim.kernels.per_thread import MOST_SCRATCH_BYTES, PerThread
from covey.sim.stages import Stage, Values, run_eagerly
from covey.sim.traced import TracedEngine, require_narrow
from covey.sim.world import World
from covey.util import nested

TRIAL_ROWS = 211  # A prime, of which few of a scenario's sizes are multiples.
_WORKED_ON = {"pick": slice(2), "lookup": slice(1, None)}  # of their inputs: a table may have any size


class Segment(jit.Trace):
    too_many = "it reads the form of its input, which keeps changing"

    def __init__(
        self,
        stages: Sequence[Stage],
        engine: Engine,
        values: Values,
        owners: Sequence[Any],
        release: Callable[[Reads], None] = lambda _: None,
    ) -> None:
        """`values` are like those that each call will get. `owners` have the user's code.

        What `release` takes out of a stage's reads may change freely. It raises `Refusal` or `BuildError`.
        """
        self.stages, self._engine, self._current = stages, engine, stages[0]
        given = {need: values[need] for stage in stages for need in stage.needs if need in values}
        self._needs, self._form = list(given), _form(*nested.leaves_and_structure(given))
        self._guards = {stage.name: _guard_for(stage, owners) for stage in stages}
        try:
            with torch.inference_mode(False), torch.enable_grad(), own_work():
                self.kernel = trace(
                    lambda tracer: self._traced(tracer, given),
                    self._guards.values(),
                    least=TRIAL_ROWS,
                    rows=engine.num_envs,
                    build=lambda tracer: _executable(tracer.graph),
                    device=engine.device,
                )
            for guard in self._guards.values():
                release(guard.reads)
        except Untraceable as error:
            raise jit.Refusal({self._current.name: str(error)}) from error
        self.parts = [(name, guard.reads) for name, guard in self._guards.items()]
        self.reads = Reads(reads for _, reads in self.parts)
        self.kernel.executable.load()
        self._bindings: dict[bool, Binding] = {}

    def inputs(self, values: Values) -> list[Tensor] | None:
        leaves, structure = nested.leaves_and_structure({need: values[need] for need in self._needs})
        return [leaf.contiguous() for leaf in leaves] if _form(leaves, structure) == self._form else None

    def bind(self, mark: int = 1, *, some_envs: bool = False) -> Binding:
        """To the engine's state. With `some_envs`, its call takes only those that ``header.where`` picks."""
        engine = self._engine
        binding = Binding(self.kernel, engine.flags, engine.num_envs, mark)
        binding.point(engine.fields.values(), -len(engine.fields))
        if some_envs:
            binding.call.take_some_rows()
        return binding

    def run(self, inputs: Sequence[Tensor] = (), where: Tensor | None = None) -> Values | None:
        """What the stages give, which is valid only `where` they ran; or None, if a check has failed.

        The first run may raise `BuildError`, with nothing changed.
        """
        if (some_envs := where is not None) not in self._bindings:
            (binding := self.bind(some_envs=some_envs)).call.build()
            self._bindings[some_envs] = binding
        binding = self._bindings[some_envs]
        binding.point(inputs)
        binding.call.header.where = 0 if where is None else where.data_ptr()
        results: Values = binding.new_results()
        recording.launch(binding.call, {})
        return None if self._engine.take_fault() else results

    def _traced(self, tracer: Tracer, given: Values) -> Values:
        values = nested.apply(tracer.input, given)
        world = World(engine := TracedEngine(self._engine, tracer))
        for stage in self.stages:
            self._current, nodes, names = stage, len(tracer.graph.nodes), len(values)
            with tracer.watching(self._guards[stage.name]):
                run_eagerly([stage], world, values)
            with tracer.paused(), tracer.working():
                tracer.log.note([*engine.fields.values()])  # So a stray write is laid to the stage that made it.
                added = tracer.graph.nodes[nodes:]
                _require_suitable(tracer, added, nested.tensors([*values.values()][names:]))
                if stage.name == "success" and any(node.op == "flag" for node in added):
                    raise Untraceable("it could raise an error in a step in which no episode ends, and it is not asked")
                if any(each is not None and self._engine.holds(each) for each in tracer.graph.buffers):
                    raise Untraceable("it reads the world by another way than its argument")
        engine.finish()
        results = {name: value for name, value in values.items() if name not in given}
        with tracer.paused():
            self.forms = {name: _form(*nested.leaves_and_structure(value)) for name, value in results.items()}
        return results


def bound(name: str, function: Callable[[Engine, Any], Values], engine: Engine, given: Any, mark: int = 1) -> Binding:
    """A function of covey's own as a kernel, on the tensors that are `given`. It raises as a `Segment` does."""
    stage = Stage(name, lambda world, values: function(world._engine, values), ("given",))
    binding = Segment([stage], engine, {"given": given}, ()).bind(mark)
    binding.point(nested.tensors(given))
    return binding


def _form(leaves: Sequence[Any], structure: Any) -> Any:
    """A value's nesting, and each tensor's dtype, device and axes after ``[env]``."""
    return structure, [(x.dtype, x.device, x.shape[1:]) if isinstance(x, Tensor) else type(x) for x in leaves]


def _guard_for(stage: Stage, owners: Sequence[Any]) -> Guard:
    """The user's own `Dynamics` is watched even if it only borrows covey's code."""
    own = [each for each in owners if stage.name == "control" and isinstance(each, Dynamics) and not is_pure(each)]
    return Guard(own, through=owners, suspect=bool(own), names=(stage.name, "command", "read"), assignable=ASSIGNABLE)


def _executable(graph: Graph) -> Executable:
    if graph.device.type != "cpu":
        return PerThread(graph)
    return Executable(graph, target := native.for_simulating(), target.tile * MOST_SCRATCH_BYTES)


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
        used += () if node.op == "part" else node.inputs[_WORKED_ON.get(node.op, slice(None))]
    ops = {node.op for node in nodes if node.op != "row_number"} | {value.node.op for value in used}
    if ops & {*SUMS_OVER_ROWS, "rows", "row_number"}:
        raise Untraceable("it counts the envs, or combines one with another")
    require_narrow(max((value.index.size for value in used), default=0))
    if len(tracer.graph.nodes) > MOST_NODES:
        raise Untraceable("it has too many operators")
