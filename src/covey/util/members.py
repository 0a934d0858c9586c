"""Runs that train as one batch, as the code of a round sees them. Each is a member, and a lone run is the only one.

That code is written for one run. `compiler/member_axis.py` gives its tensors a hidden leading axis, so it needs this
module only where Python holds or reads something that differs between the members.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NoReturn, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from covey.util.exhaustion import is_out_of_memory

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)


class PartingError(Exception):
    """The members cannot go on as one batch. Those with equal `labels` may try to, as a smaller one."""

    def __init__(self, reason: str, labels: Sequence[Hashable]) -> None:
        super().__init__(reason)
        self.labels = labels


class PerMember:
    """In place of a Python value that differs between the members. Code that would use it as one fails."""

    __slots__ = ("values",)

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = tuple(values)

    def _refuse(self, *_: Any) -> NoReturn:
        raise PartingError("a seed or setting in which they differ is needed as a Python value", self.values)

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __float__ = __index__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __neg__ = _refuse
    __hash__ = object.__hash__


class Members:
    """These are the answers for a lone run."""

    count = 1
    is_active = False
    """Whether each of torch's operators now works for all the members."""
    default_generator = torch.default_generator

    def paused(self) -> AbstractContextManager[None]:
        """Meanwhile, a tensor is the first member's, and torch is as usual."""
        return contextlib.nullcontext()

    def resumed(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def whole(self, tensor: Tensor) -> Tensor:
        """A view ``[member, ...]``, for use while it is `paused`."""
        return tensor.detach()[None]

    def stacked(self, whole: Tensor) -> Tensor:
        """The inverse of `whole`. It may make a copy."""
        return whole[0]

    def addresses(self, first: np.ndarray) -> np.ndarray:
        """``[member, ...]``, from the first member's. Any other number stays as it is."""
        return first[None]

    def read(self, tensor: Tensor) -> np.ndarray:
        """``[member, ...]``"""
        with self.paused():
            return self.whole(tensor).numpy(force=True)

    def fill(self, tensor: Tensor, value: Any) -> Tensor:
        """With a number, which may be `PerMember`."""
        if self.count == 1:
            return tensor.fill_(value)
        with self.paused():
            if isinstance(value, PerMember):
                self.whole(tensor).copy_(torch.tensor(value.values, dtype=tensor.dtype).view(-1, *[1] * tensor.ndim))
            else:  # It needs no transfer, for which a GPU would wait.
                self.whole(tensor).fill_(value)
        return tensor


_CURRENT = contextvars.ContextVar("members", default=Members())  # noqa: B039
current: Callable[[], Members] = _CURRENT.get


@contextlib.contextmanager
def using(members: Members) -> Iterator[None]:
    token = _CURRENT.set(members)
    try:
        with members.resumed():
            yield
    finally:
        _CURRENT.reset(token)


class Generators(torch.Generator):
    """In place of a generator: `each` member draws from its own."""

    _known: ClassVar = weakref.WeakValueDictionary[int, torch.Generator]()

    def __new__(cls, device: torch.device, count: int) -> Self:
        return super().__new__(cls, device)  # type: ignore[call-arg]

    def __init__(self, device: torch.device, count: int) -> None:
        self.each = [torch.Generator(device) for _ in range(count)]
        self.on_seeding: Callable[[], None] | None = None
        """Set by whatever has taken to drawing for them all from their seeds. Their states then no longer tell all."""
        self._known[_identity(self)] = self

    @classmethod
    def of(cls, generator: torch.Generator) -> torch.Generator:
        """An operator is given a new Python object for its generator."""
        return cls._known.get(_identity(generator), generator)

    def manual_seed(self, seed: Any) -> Self:
        mapped(torch.Generator.manual_seed, PerMember(self.each), seed)
        if self.on_seeding is not None:
            with current().paused():
                self.on_seeding()
        return self

    def initial_seed(self) -> Any:
        return PerMember(each.initial_seed() for each in self.each)

    def get_state(self) -> Any:
        with current().paused():
            return PerMember(each.get_state() for each in self.each)

    def set_state(self, state: Any) -> Self:
        if self.on_seeding is not None:
            raise RuntimeError("a generator is set back to an earlier state")
        mapped(torch.Generator.set_state, PerMember(self.each), state)
        return self


def _identity(generator: Any) -> int:
    return int(generator._cdata)


def new_generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device) if (count := current().count) == 1 else Generators(device, count)


def mapped(function: Callable[..., Any], *operands: Any) -> Any:
    """``function(*operands)``, which is `PerMember` if any of those is."""
    counts = [len(each.values) for each in operands if isinstance(each, PerMember)]
    if not counts:
        return function(*operands)
    return PerMember(map(function, *(x.values if isinstance(x, PerMember) else [x] * counts[0] for x in operands)))


def value_for(member: int, value: Any) -> Any:
    return value.values[member] if isinstance(value, PerMember) else value


def values_in(value: Any) -> Sequence[Any]:
    return value.values if isinstance(value, PerMember) else (value,)


def agreed(answers: Iterable[H], question: str) -> H:
    """The one answer of all the members."""
    if len(set(answers := list(answers))) > 1:
        raise PartingError(f"they differ in {question}", answers)
    return answers[0]


def require_sound(faulty: Sequence[bool]) -> None:
    """In a batch, each member that is `faulty` is to go on alone, which raises its own error."""
    if len(faulty) > 1 and any(faulty):
        raise PartingError("one has a fault", [member if bad else None for member, bad in enumerate(faulty)])


def require_room(error: BaseException) -> None:
    """For whoever would fall back after that error. A batch that lacks memory is to be halved instead."""
    if current().count > 1 and is_out_of_memory(error):
        raise MemoryError("the batch does not fit") from error


def for_each(function: Callable[[T], Any], items: Sequence[T]) -> list[Any]:
    """Its result for each member's item. One for which it raises an error is faulty."""
    if len(items) == 1:
        return [function(items[0])]
    results, faulty = [], [False] * len(items)
    for member, item in enumerate(items):
        try:
            results.append(function(item))
        except PartingError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            faulty[member] = True
    require_sound(faulty)
    return results
