"""The calls that a function makes to torch, to compare between numbers of rows.

A trace is made with about a hundred rows, and cannot show that code such as ``if len(x) > 256`` would go another way.
Nor that torch would: with one row, ``squeeze`` drops their axis, and ``reshape`` may give a view in place of a copy.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.guards import Guard
from covey.compiler.numbers import is_number
from covey.compiler.purity import is_plain, same
from covey.compiler.tensor_map import require_dense


class CallLog:
    def __init__(self, rows: int, expected: "CallLog | None" = None) -> None:
        self._rows, self._expected = rows, expected
        self.guard: Guard | None = None
        """It knows the tensors that come from outside."""
        self.operands: list[str] = []
        """Each operator, with the numbers that it was given. Unlike the calls, they include a backward pass's."""
        self._words: list[Any] = []
        self._tensors: dict[int, tuple[str, int, Tensor]] = {}  # It is kept, so that its id is not used again.

    def note(self, thing: Any) -> None:
        """A call's name and arguments, or a result. It raises `Untraceable` at the first that is not as expected."""
        if isinstance(thing, slice):
            self.note([thing.start, thing.stop, thing.step])
        elif isinstance(thing, list | tuple | dict):
            for part in thing.items() if isinstance(thing, dict) else thing:
                self.note(part)
        elif isinstance(thing, Tensor):
            self._write(self._name_of(thing))
        elif is_number(thing):
            self._write(f"the number at {id(thing)}")
        elif is_plain(thing):
            self._write(thing)

    def note_operator(self, operator: Any, arguments: Sequence[Any], *, decomposing: bool = False) -> None:
        """It raises as `note` does. Only a trace goes on into the operators of which this one is made."""
        name = operator.overloadpacket.__name__
        numbers: list[Any] = [x for x in arguments if type(x) in (int, float)]
        if name in ("mul", "div"):  # A kernel works out such a multiple for its own rows.
            numbers = [f"{x // self._rows} * rows" if x % self._rows == 0 and abs(x) < 2**24 else x for x in numbers]
        elif name in ("lift_fresh", "roll"):  # A graph holds these as they were traced. The first is a tensor's data.
            numbers = arguments[0].tolist() if name == "lift_fresh" else [*arguments[1:]]
            if not decomposing:
                self._write(repr(numbers))
        if name != "detach":  # Torch adds one wherever a tracer still holds a new tensor.
            self.operands.append(repr((name, numbers)))

    def name(self, result: Any) -> None:
        """Tensors are known by the order in which they were made."""
        for part in result if isinstance(result, list | tuple) else [result]:
            if isinstance(part, Tensor):
                require_dense(part)
                self._name_of(part)
                self.note([part.ndim, *part.shape])

    def end(self, inputs: Sequence[Tensor]) -> None:
        self.note(inputs)
        self._write("the end")
        self._tensors.clear()

    def _name_of(self, tensor: Tensor) -> str:
        """With the number of writes to its memory since it was first met."""
        version = 0 if tensor.is_inference() else tensor._version
        name = f"at {id(tensor)}" if self.guard and self.guard.watches(tensor) else f"tensor {len(self._tensors)}"
        name, first, _ = self._tensors.setdefault(id(tensor), (name, version, tensor))
        return f"{name}, after {version - first} writes"

    def _write(self, word: Any) -> None:
        if self._expected is not None:
            before, rows = self._expected._words[len(self._words)], self._expected._rows
            if type(before) in (int, float) and before % rows == 0:
                before = type(before)(before // rows * self._rows)
            if not same(before, word) and repr(before) != repr(word):  # NaN is not the same as itself.
                raise Untraceable("what it does depends on the number of rows")
        self._words.append(word)
