"""How the parts of a round run: as a kernel, or else as a graph of torch's operators, or else in Python.

A part gives the same in all three ways, but for a kernel's rounding. Python defines what is right, and raises errors.
"""

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from covey.algos import settings
from covey.algos.base import Algorithm, Networks
from covey.compiler import jit, recording, updates
from covey.compiler.failures import own_work
from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard, unwatched
from covey.compiler.numbers import Numbers
from covey.compiler.purity import Unwatched
from covey.data.batch import Batch
from covey.data.traced import BatchGraph, BatchKernel
from covey.fused import launching
from covey.util import members
from covey.util.nested import Tensors
from covey.util.tracing import is_tracing

T = TypeVar("T")
P = ParamSpec("P")

_MOST_SECTIONS = 16  # with one label
_CPU = torch.device("cpu")
_UPDATE = "the update of the weights"


class _UnreadyError(Untraceable):
    """A recording has met a part that must first be traced."""


def has_kernels(device: torch.device) -> bool:
    return device.type == "cpu"


def _fusing(method: Callable[Concatenate["Compilation", P], T]) -> Callable[Concatenate["Compilation", P], T]:
    """What it runs may use Triton's kernels, in a graph or not."""

    @functools.wraps(method)
    def fusing(self: "Compilation", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        if self.native:
            return method(self, *arguments, **keywords)
        with launching.allowed(self.enabled):
            return method(self, *arguments, **keywords)

    return fusing


class Compilation(Unwatched):
    def __init__(
        self,
        algorithm: Algorithm,
        networks: Sequence[Networks],
        *,
        enabled: bool,
        strict: bool = False,
        own_code: bool = True,
        device: torch.device = _CPU,
    ) -> None:
        """If it is `strict`, what cannot be compiled is an error. Without `own_code`, only covey changes `networks`."""
        self.enabled, self.native, self.own_code = enabled, enabled and has_kernels(device), own_code
        self._given, self._networks = algorithm, networks
        self.algorithm = copy.copy(algorithm)
        """Its settings as they are now. It is always this object, since traces refer to it."""
        self.say: Callable[[str], None] = lambda _: None
        """Is told of compiling that takes time, and of what stays eager."""
        self.flags = torch.zeros(1, dtype=torch.int32, device=device)
        """Raised by a part that would have raised an error. Then no kernel runs, and its results mean nothing."""
        self.uncompiled = jit.Fallbacks(strict=strict)
        self.uncaptured = jit.Fallbacks(strict=strict and not self.native)
        self.kernels, self.graphs = jit.TraceCache[BatchKernel](self.uncompiled), jit.TraceCache[Any](self.uncaptured)
        self._met: dict[str, collections.deque[Any]] = collections.defaultdict(lambda: collections.deque(maxlen=32))
        self._capturing = True
        updates.why_unbuilt.cache_clear()  # Each run tries once.
        self._varied = [name for name, value in vars(algorithm).items() if isinstance(value, members.PerMember)]
        """The settings in which the members of a batch differ. These always have stand-ins."""
        self._changing = [*dict.fromkeys([*self._varied, *settings.values_after(algorithm, 0, 1)]), "progress"]
        self._numbers = Numbers(device)
        self.advance(0, 1)

    def advance(self, steps: int, total: int, num_envs: int = 1) -> None:
        """A round begins, after that many of the run's `total` steps."""
        now = vars(self._given) | settings.values_after(self._given, steps, total)
        vars(self.algorithm).update(now)
        for nets in self._networks:
            vars(nets)["progress"] = steps / total
        if not self._numbers.update(now | {"progress": steps / total}):
            self.kernels.clear()
            self.forget()
        vars(self.algorithm).update({name: self._numbers.stand_in(name, now[name]) for name in self._varied})
        self.uncompiled.steps = self.uncaptured.steps = steps // num_envs

    @_fusing
    def call(
        self,
        label: str,
        function: Callable[[Batch], T],
        batch: Batch,
        owners: Sequence[Any] = (),
        *,
        rows: bool = True,
        optional: bool = False,
    ) -> T:
        """``function(batch)``. `label` names that part of the run, such as ``agents/explore``.

        It reaches the user's code through the algorithm, the networks, itself or the `owners`. Only a function of
        `rows` can be a kernel. One that is `optional` falls back with no error, and on a CPU with no word.
        """
        recorder = recording.current()
        if not self.enabled or (is_tracing() and recorder is None):
            return function(batch)
        result: T
        if self.native and rows and label not in self.uncompiled.reasons:
            try:
                if recorder is not None and self.kernels.changes(label):  # It is counted once, outside the recording.
                    raise _UnreadyError
                make = functools.partial(self._trace, label, function, batch, owners)
                kernel, inputs = self.kernels.find(label, make, function, batch)
            except Untraceable as error:
                if recorder is not None:
                    raise _UnreadyError from error
                result = function(batch)  # If the fault is the function's own, it is raised here.
                self._stay_uncompiled(label, error, optional)
                return result
            if recorder is not None:
                recorder.reads.append(kernel.reads)
            with unwatched(), torch._C.DisableTorchFunction():  # A recording need only see its operators.
                result = kernel.run(batch, inputs)
            return result
        if (self.native and not rows) or not self._may_capture(label, optional):  # A CPU records it within a section.
            return function(batch)
        if (recorder is None or not optional) and (found := self.graphs.lookup(label, function, batch)):
            graph, inputs = found  # Each use costs copies.
            result = graph.run(batch, inputs)
            return result
        if recorder is not None or not self._has_met(label, None) or self.graphs.is_full(label):
            return function(batch)
        graph = BatchGraph(function)
        forms = functools.partial(graph.recorded, batch), functools.partial(graph.plain, batch)
        captured, _ = self._capture(label, *forms, [function, *owners], optional)
        result = graph.returned
        if captured is not None:
            graph.adopt(captured)
            self.graphs[label].append(graph)
        return result

    @_fusing
    def run(self, label: str, function: Callable[[], T], owners: Sequence[Any] = (), *, times: int = 1) -> T:
        """Call a section of the round that many `times`: one that changes only tensors, and those in place.

        It runs in Python once, is then recorded, and from then on replayed. What it returns lasts until its next call.
        """
        result: T
        while times:
            if not self.enabled or recording.current() is not None or not self._may_capture(label, True):
                result = function()
            elif found := self.graphs.lookup(label, function):
                found[0].replay(times)
                result = found[0].result
                break
            elif not self._has_met(label, function) or self.graphs.is_full(label, _MOST_SECTIONS):
                result = function()
            else:
                captured, result = self._capture(label, function, function, [function, *owners], True)
                if captured is not None:
                    self.graphs[label].append(captured)
            times -= 1
        return result

    def rule_out(self, label: str, reason: str) -> None:
        """That section is known not to be static."""
        if self.enabled and label not in self.uncaptured.reasons:
            self._stay_eager(label, Untraceable(reason), True)

    def forget(self, *labels: str) -> None:
        """The tensors that those sections use have been replaced; by default, that any do."""
        for label in labels or [*self.graphs, *self._met]:
            self.graphs.pop(label, None), self._met.pop(label, None)

    def check(self, function: Callable[[], object]) -> None:
        """Read the flag, just after `function`."""
        if self.enabled and self.flags.item():
            self.explain(function)

    def explain(self, function: Callable[[], object]) -> NoReturn:
        """The flag has been raised in `function`, so in Python it raises an error."""
        self.flags.zero_()
        self.enabled = False
        function()
        raise RuntimeError("a check failed in compiled code, but not in eager torch. Pass compile=False")

    def state(self, steps: int) -> dict[str, Tensors]:
        """After that many steps of the envs. What is not a kernel stays so on resuming, as those round differently."""
        known = jit.Fallbacks()
        known.steps, known.retraces = steps, dict(self.uncompiled.retraces)
        stale = filter(self.kernels.changes, self.kernels)
        eager = {*self.uncompiled.reasons, *filter(known.keeps_changing, stale)}
        retraces = {label: torch.tensor(each) for label, each in known.retraces.items()}
        return {"eager": {label: torch.tensor(True) for label in sorted(eager)}, "retraces": retraces}

    def restore(self, eager: Mapping[str, Tensor], retraces: Mapping[str, Tensor]) -> None:
        if not self.uncompiled.strict:
            self.uncompiled.reasons = dict.fromkeys(eager, "it was not when the run was saved")
            self.uncompiled.retraces = {label: (int(each[0]), int(each[1])) for label, each in retraces.items()}

    def _trace(self, label: str, function: Callable[[Batch], Any], batch: Batch, owners: Sequence[Any]) -> BatchKernel:
        sizes = {n for nets in self._networks for weight in nets.parameters() for n in weight.shape}
        sizes |= {task.agents for nets in self._networks for task in nets.tasks}
        kernel = BatchKernel(function, batch, self._guard([function, *owners]), sizes, self._tracing)
        kernel.load(self.flags, functools.partial(self.say, f"Compiling {label}, for the cache"))
        if _UPDATE not in self.uncompiled.reasons and (reason := updates.why_unbuilt()):
            self._stay_uncompiled(_UPDATE, Untraceable(reason), False)
        return kernel

    def _stay_uncompiled(self, label: str, error: Untraceable, optional: bool) -> None:
        self.kernels.give_up(label, error, optional=optional)
        if not optional:
            self.say(f"Not compiled: {label}, because {error}")

    def _may_capture(self, label: str, optional: bool) -> bool:
        """It drops the graphs that are stale. A part that runs in Python stops the recording that it is in."""
        if not self._capturing:
            return False
        try:
            self.graphs.refresh(label)
        except Untraceable as error:
            self._stay_eager(label, error, optional)
        if (reason := self.uncaptured.reasons.get(label)) and recording.current() is not None:
            raise Untraceable(reason)
        return reason is None

    def _has_met(self, label: str, function: Any) -> bool:
        """The first call may set things up, which must not be replayed."""
        if not (met := any(jit.alike(each, function) for each in self._met[label])):
            self._met[label].append(function)
        return met

    def _capture(
        self, label: str, recorded: Callable[[], Any], plain: Callable[[], Any], through: Sequence[Any], optional: bool
    ) -> tuple[jit.Captured | None, Any]:
        def uncaptured() -> Any:
            self._capturing = False
            try:
                return plain()
            finally:
                self._capturing = True

        outcome, result = jit.capture(recorded, uncaptured, self._guard(through), self.flags, self._as_numbers)
        if isinstance(outcome, jit.Captured):
            return outcome, result
        if not isinstance(outcome, _UnreadyError):
            self._stay_eager(label, outcome, optional)
        return None, result

    def _stay_eager(self, label: str, error: Untraceable, optional: bool) -> None:
        is_news = str(error) not in self.uncaptured.reasons.values()  # A section fails for the reason its part did.
        self.graphs.give_up(label, error, optional=optional)
        if is_news and not self.native:
            self.say(f"Not captured: {label}, because {error}")

    def _guard(self, through: Sequence[Any]) -> Guard:
        return Guard([self.algorithm, *self._networks], self._changing, suspect=self.own_code, through=through)

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """A recording would miss the columns that tracing works out."""
        if recording.current() is not None:
            raise _UnreadyError
        with self._as_numbers(), own_work():
            yield

    @contextlib.contextmanager
    def _as_numbers(self) -> Iterator[None]:
        """The numbers that change have stand-ins meanwhile."""
        *options, progress = self._changing
        swaps = [(vars(self.algorithm), name) for name in options] + [(vars(each), progress) for each in self._networks]
        with contextlib.ExitStack() as undo:
            for attributes, name in swaps:
                undo.callback(attributes.update, {name: attributes[name]})
                attributes[name] = self._numbers.stand_in(name, attributes[name])
            yield
