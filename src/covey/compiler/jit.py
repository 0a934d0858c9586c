"""When a trace is used, made anew or given up, for the simulator and the learner alike; and capturing a function."""

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import optree
import torch
from torch import Tensor

from covey.compiler.failures import as_untraceable, own_work
from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard, unwatched
from covey.compiler.kernel import require_plain
from covey.compiler.purity import same
from covey.compiler.reads import Reads
from covey.compiler.recording import Recorder
from covey.compiler.replaying import LaunchList
from covey.util import members

_MOST_VARIANTS = 4  # of a part. One that is new at each call would be traced for ever.
_MOST_RETRACES = 3  # in quick succession
_STEPS_TO_REPAY = 1000  # A trace that lasts this long has saved more time than it took.
_TOLERANCE = 0.02  # of the length of a change. A GPU adds in any order.
_SLACK = 1e-3  # for a figure that is logged, such as a loss, which may be close to 0


class Refusal(Untraceable):
    """Of particular parts, each with its label and its reason."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(next(iter(reasons.values())))
        self.reasons = reasons


class Fallbacks:
    """The parts, each with a label, that stay eager."""

    def __init__(self, *, strict: bool = False) -> None:
        """If it is `strict`, a part that cannot be compiled is an error."""
        self.strict = strict
        self.reasons: dict[str, str] = {}
        self.steps = 0
        """Of the envs, so far."""
        self.retraces: dict[str, tuple[int, int]] = {}
        """For each part: how many came in quick succession, and the `steps` at the last."""

    def give_up(self, label: str, reason: str, *, optional: bool = False) -> None:
        if self.strict and not optional:
            raise ValueError(f"compile=True, but {label} cannot be compiled, because {reason}. Use compile='auto'")
        self.reasons[label] = reason

    def keeps_changing(self, label: str) -> bool:
        """Count a stale trace of it. If true, a new one is unlikely to pay."""
        count, last = self.retraces.get(label, (0, 0))
        self.retraces[label] = count, _ = 1 + count * (self.steps - last < _STEPS_TO_REPAY), self.steps
        return count > _MOST_RETRACES


class Trace:
    """A function as a kernel or a graph. It holds for as long as the Python state that it `reads` stays the same."""

    reads: Reads
    parts: Sequence[tuple[str, Reads]] = ()
    """If it has several, the label of each and what that reads."""
    too_many: str
    """Why its part is given up, if that keeps getting other kinds of argument."""

    def inputs(self, *given: Any) -> Any:
        """What it needs to run on those arguments; or None, if it was made for others."""
        raise NotImplementedError


T = TypeVar("T", bound=Trace)


class TraceCache(dict[str, list[T]]):
    """The traces of each part, by its label."""

    def __init__(self, fallbacks: Fallbacks, scope: str = "") -> None:
        """Caches that share their `fallbacks` give up together, but each `scope` counts its own stale traces."""
        self.fallbacks, self._scope = fallbacks, scope

    def __missing__(self, label: str) -> list[T]:
        return self.setdefault(label, [])

    def find(self, label: str, make: Callable[[], T], *given: Any) -> tuple[T, Any]:
        """A fresh trace for those arguments, which it may have to `make`, and its inputs. It raises `Untraceable`."""
        self.refresh(label)
        if found := self.lookup(label, *given):
            return found
        if self.is_full(label):
            raise Untraceable(self[label][0].too_many)
        self[label].append(trace := make())
        return trace, trace.inputs(*given)

    def lookup(self, label: str, *given: Any) -> tuple[T, Any] | None:
        """A trace for those arguments, be it fresh or not, and its inputs."""
        for trace in self[label]:
            if (inputs := trace.inputs(*given)) is not None:
                return trace, inputs
        return None

    def is_full(self, label: str, most: int = _MOST_VARIANTS) -> bool:
        return len(self[label]) >= most

    def changes(self, label: str) -> dict[str, str]:
        """The parts that have made a trace of it stale, each with what it reads that has changed."""
        with unwatched():
            for trace in self[label]:
                if change := trace.reads.change():
                    return {part: own for part, reads in trace.parts if (own := reads.change())} or {label: change}
        return {}

    def refresh(self, label: str) -> None:
        """Drop its traces if they are stale. It raises `Refusal` if they are so once too often."""
        if changes := self.changes(label):
            del self[label]
            if restless := [part for part in changes if self.fallbacks.keeps_changing(self._scope + part)]:
                raise Refusal({part: f"it reads {changes[part]}, which keeps changing" for part in restless})

    def give_up(self, label: str, error: Untraceable, *, optional: bool = False) -> None:
        """From now on it is eager; or for a `Refusal`, those of its parts are."""
        self.pop(label, None)
        for part, reason in (error.reasons if isinstance(error, Refusal) else {label: str(error)}).items():
            self.fallbacks.give_up(part, reason, optional=optional)


class Captured(Trace):
    def __init__(self, function: Callable[[], Any], replay: LaunchList, result: Any) -> None:
        """Each `replay` writes to the tensors of the `result`."""
        self._function, self.replay, self.result, self.reads = function, replay, result, replay.reads

    def inputs(self, function: Callable[[], Any]) -> tuple[()] | None:
        return () if alike(self._function, function) else None


def capture(
    recorded: Callable[[], Any],
    plain: Callable[[], Any],
    guard: Guard,
    flags: Tensor,
    context: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> tuple[Captured | Untraceable, Any]:
    """The replay of a function, or why there is none; and what the function returns. It takes effect just once.

    `recorded` is the form to record, in that `context`, and `plain` that to run. The first replay must agree with the
    latter, from the same state.
    """
    recorder, batch = Recorder(flags), members.current()
    failure: Untraceable | None = None

    def for_all_members() -> Any:
        """It lies above the recorder, which so sees what is really launched."""
        with batch.resumed():
            return recorded()

    with batch.paused():
        try:
            with own_work():
                with context():
                    result = recorder.run(for_all_members, guard)
                recorder.undo()
                require_plain(optree.tree_leaves(result))
                replay = LaunchList(recorder)
                if flags.is_cuda:
                    replay.capture(recorder.undo)
                has_failed = batch.whole(flags)[:, 0].any()  # A kernel that fails leaves nonsense.
                with as_untraceable() if has_failed else contextlib.nullcontext():
                    replay()
                found = _effects(recorder, result)
        except Untraceable as error:
            members.require_room(error)
            failure, result = error, None
        finally:
            recorder.undo()
    expected = plain()
    with batch.paused():
        before = [each.before for each in recorder.written]
        if failure is None and not _agree(found, _effects(recorder, expected), before):
            failure = Untraceable("its first replay differed from running it")
    return failure or Captured(recorded, replay, result), expected


def alike(a: Any, b: Any) -> bool:
    """Whether two functions must do the same, though each may have been made anew, as a lambda is."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is types.MethodType:
        return bool(a == b)
    if type(a) is functools.partial:
        return alike(a.func, b.func) and alike(a.args, b.args) and alike(a.keywords, b.keywords)
    if type(a) is types.FunctionType:
        return a.__code__ is b.__code__ and a.__globals__ is b.__globals__ and alike(_closure(a), _closure(b))
    if type(a) is dict:
        return a.keys() == b.keys() and all(alike(value, b[key]) for key, value in a.items())
    return len(a) == len(b) and all(map(alike, a, b)) if isinstance(a, tuple | list) else same(a, b)


def _closure(function: types.FunctionType) -> tuple[Any, ...]:
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__defaults__, function.__kwdefaults__, [each for each in cells if each is not function]


def _effects(recorder: Recorder, result: Any) -> list[Any]:
    states = [generator.get_state() for generator in recorder.generators]
    results = (members.current().whole(x) if isinstance(x, Tensor) else x for x in optree.tree_leaves(result))
    return [*(each.now() for each in recorder.written), *states, *results]


def _agree(found: Sequence[Any], expected: Sequence[Any], before: Sequence[Tensor]) -> bool:
    """Bit for bit, but for the floats of a GPU. `before` has what the first few held at the start."""

    def close(place: int, a: Any, b: Any) -> bool:
        if not isinstance(a, Tensor) or not isinstance(b, Tensor) or (a.shape, a.dtype) != (b.shape, b.dtype):
            return same(a, b)
        if a.is_cpu or not a.is_floating_point():
            return bool(((a == b) | (a != a) & (b != b)).all())
        change = b - before[place] if place < len(before) else b
        near = (a - b).nan_to_num(0).norm() <= _TOLERANCE * change.nan_to_num(0).norm() + _SLACK * (b.numel() <= 2)
        return bool(near) and torch.equal(a.isnan(), b.isnan())

    return len(found) == len(expected) and all(map(close, range(len(found)), found, expected))
