"""Which parts of a program are compiled or captured, why the others are not, and the one rule for a stale trace."""

import contextlib
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from covey.compiler.failures import as_untraceable, own_work
from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.purity import is_plain, same
from covey.compiler.recording import Recorder
from covey.compiler.replaying import LaunchList

_MOST_RETRACES = 3  # in quick succession
_STEPS_TO_REPAY = 1000  # A trace that lasts this long has saved more time than it took.
_TOLERANCE = 0.02  # of the length of a change. A GPU adds in any order.
_SLACK = 1e-3  # for a figure that is logged, such as a loss, which may be close to 0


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

    def note_change(self, label: str, change: str) -> None:
        """Its trace is stale. It raises `Untraceable` unless a new one is likely to pay."""
        count, last = self.retraces.get(label, (0, 0))
        self.retraces[label] = count, _ = 1 + count * (self.steps - last < _STEPS_TO_REPAY), self.steps
        if count > _MOST_RETRACES:
            raise Untraceable(f"it reads {change}, which keeps changing")


class Captured(NamedTuple):
    replay: LaunchList
    result: Any
    """Each replay writes to its tensors."""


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
    recorder = Recorder(flags)
    failure: Untraceable | None = None
    try:
        with own_work():
            with context():
                result = recorder.run(recorded, guard)
            recorder.undo()
            if odd := [each for each in optree.tree_leaves(result) if not (isinstance(each, Tensor) or is_plain(each))]:
                raise Untraceable(f"it returns a {type(odd[0]).__name__}")
            replay = LaunchList(recorder)
            if flags.is_cuda:
                replay.capture(recorder.undo)
            with as_untraceable() if flags[0] else contextlib.nullcontext():  # A kernel that fails leaves nonsense.
                replay()
            found = _effects(recorder, result)
    except Untraceable as error:
        failure, result = error, None
    finally:
        recorder.undo()
    expected = plain()
    if failure is None and not _agree(found, _effects(recorder, expected), [each.before for each in recorder.written]):
        failure = Untraceable("its first replay differed from running it")
    return failure or Captured(replay, result), expected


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
    return [*(each.now() for each in recorder.written), *states, *optree.tree_leaves(result)]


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
