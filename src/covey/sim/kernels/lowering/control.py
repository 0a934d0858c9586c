"""Branches and loops, for lanes that may go different ways.

A mask says which lanes run. Only stores obey it: variables are computed in all lanes, and blended where paths meet.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from covey.sim.kernels.lowering.arithmetic import FALSE, TRUE, Arithmetic
from covey.sim.kernels.lowering.arrays import NeedsConstant
from covey.sim.kernels.lowering.code import Block, Code, CodeLine
from covey.sim.kernels.lowering.values import (
    Scalar,
    Variable,
    bounds,
    is_known,
    is_varying,
    kind_of,
    mapped,
    same,
    scalars,
    text_of,
)

Variables: TypeAlias = dict[str, Any]
Action: TypeAlias = Callable[[Variables], None]

# These are kept among a function's variables. Each flag implies the one before.
SKIPPING = "skips the rest of this round"
LEAVING = "leaves this loop"
RETURNING = "leaves this function"
RESULT = "the result"
RUNNING = dict.fromkeys((SKIPPING, LEAVING, RETURNING), FALSE)

_WORTH_SKIPPING = 40  # vector operations: about what a mispredicted branch costs
_SELDOM_REACHED = 2000  # vector operations. Code that is so long, such as that of impacts, is not for every step.
_USUAL_ROUNDS = 4


@dataclass(frozen=True)
class Loop:
    key: Hashable
    test: Callable[[Variables], Scalar]
    body: Action
    advance: Action
    """What follows each round, even one that is cut short."""
    assigned: Collection[str]
    """The names that may change."""
    leaves_early: bool
    counter: str | None
    """An int that is below `limit` within the body."""
    limit: Callable[[Variables], Scalar]
    rises: bool
    """Whether the counter never falls."""


class Control:
    def __init__(self, code: Code, arithmetic: Arithmetic) -> None:
        self.mask: Scalar = TRUE
        self._code, self._arithmetic = code, arithmetic
        self._unrolled: set[Hashable] = set()
        self._carried: dict[tuple[Hashable, str, int], bool] = {}  # scalars that a loop changes: whether each varies

    def branch(self, variables: Variables, condition: Scalar, yes: Action, no: Action) -> None:
        if is_known(condition):
            (yes if condition else no)(variables)
            return
        taken = self._side(variables, condition, yes)
        other = self._side(variables, self._arithmetic.invert(condition), no)
        for name, value in (other | taken).items():
            variables[name] = self._arithmetic.select(condition, value, other.get(name, value))

    def loop(self, variables: Variables, loop: Loop) -> None:
        """It is unrolled only if it has one round, or if an index must be known."""

        def unrolled_round(inner: Variables) -> None:
            inner |= RUNNING
            loop.body(inner)

        while variables[LEAVING] is not TRUE:
            with self._code.apart():
                goes_on, rounds = loop.test(variables), self._rounds(variables, loop)
            if goes_on is FALSE:
                break
            if goes_on is TRUE and (loop.key in self._unrolled or rounds == 1):
                self.branch(variables, variables[LEAVING], lambda _: None, unrolled_round)
                loop.advance(variables)
            elif self._rolled(variables, loop, rounds, can_unroll=goes_on is TRUE):
                break
        variables[SKIPPING] = variables[LEAVING] = variables[RETURNING]

    @contextlib.contextmanager
    def _masked(self, mask: Scalar) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        try:
            yield
        finally:
            self.mask = outer

    def _side(self, variables: Variables, condition: Scalar, action: Action) -> Variables:
        """The variables after `action`, which are right only where the `condition` holds."""
        code, inner, mask = self._code, dict(variables), self._arithmetic.both(self.mask, condition)
        serial, cost = code.serial, code.cost
        with self._masked(mask), code.apart() as body:
            action(inner)
        if code.cost - cost < _WORTH_SKIPPING:
            code.body += body
            return inner
        seldom = code.cost - cost > _SELDOM_REACHED
        outside: dict[Variable, Variable] = {}

        def exported(x: Any) -> Any:
            if type(x) is not Variable or x.serial <= serial:
                return x
            if x not in outside:  # If the block is skipped, it must still keep to its bounds.
                idle = x.kind(min(max(0, x.low), x.high))
                outside[x] = replace(self._cell(idle, x.varying), low=x.low, high=x.high)
                body.append(CodeLine(str(outside[x]), f"{outside[x]} = {x};", 0))
            return outside[x]

        inner = {
            name: value if value is variables.get(name) else mapped(exported, value) for name, value in inner.items()
        }
        code.body.append(
            Block(f"if (SELDOM({_any(mask)}))", body, 0.05) if seldom else Block(f"if ({_any(mask)})", body, 0.5)
        )
        return inner

    def _cell(self, start: Scalar, varying: bool) -> Variable:
        return self._code.define(kind_of(start), varying, text_of(start, varying), 0)

    def _rounds(self, variables: Variables, loop: Loop) -> float:
        """At most, if the counter rises by 1."""
        if loop.counter is None or not loop.rises:
            return math.inf
        return bounds(loop.limit(variables))[1] - bounds(variables[loop.counter])[0]

    def _rolled(self, variables: Variables, loop: Loop, rounds: float, *, can_unroll: bool) -> bool:
        """Write it as a loop, or else note that it must be unrolled."""
        while True:  # Each try may find more scalars that change from round to round.
            counters: list[Scalar] = []
            try:
                with self._code.apart() as written:
                    after = self._try_loop(variables, loop, rounds, counters)
            except NeedsConstant as needed:
                if not can_unroll or needed.args[0] not in counters:
                    raise
                self._unrolled.add(loop.key)
                return False
            if after is not None:
                self._code.body += written
                self._code.cost += _WORTH_SKIPPING
                variables |= after
                return True

    def _try_loop(self, variables: Variables, loop: Loop, rounds: float, counters: list[Scalar]) -> Variables | None:
        """The variables afterwards; or None, if it took some scalar to change less than it does."""
        code, arithmetic = self._code, self._arithmetic
        names = [name for name in variables if name in loop.assigned or name in (LEAVING, RETURNING, RESULT)]
        cells = {name: self._cells(loop, name, variables[name]) for name in names}
        # A lane that has left never comes back, so only what is read after the loop needs blending.
        lasts = {name: mapped(lambda x: x if is_known(x) else self._cell(x, True), cells[name]) for name in names}
        running, label = self._cell(self.mask, True), str(code.variable(np.bool_, False))
        with code.apart() as body:
            inner = variables | {name: mapped(self._read, cells[name]) for name in names}
            before = dict(inner)
            goes_on = arithmetic.both(loop.test(inner), arithmetic.invert(inner[LEAVING]))
            mask = arithmetic.both(running, goes_on) if is_varying(goes_on) else self.mask
            code.add(CodeLine(label, f"if (!{_any(mask if is_varying(goes_on) else goes_on)}) break;"))
            if loop.counter is not None and not is_known(counter := inner[loop.counter]):
                counter.low = bounds(variables[loop.counter])[0] if loop.rises else -math.inf
                counter.high = bounds(loop.limit(inner))[1] - 1
                counters.append(counter)
            with self._masked(mask):
                loop.body(inner := inner | RUNNING)
                loop.advance(inner)
            if RESULT in inner and RESULT not in variables:
                variables[RESULT] = mapped(lambda x: kind_of(x)(0), inner[RESULT])
                return None
            if [name for name in names if not self._settled(loop, name, before[name], inner[name])]:
                return None
            code.assign(running, mask)
            for name in names:
                for cell, last, new in zip(*map(scalars, (cells[name], lasts[name], inner[name])), strict=True):
                    if type(cell) is Variable:
                        code.assign(cell, new)
                        code.assign(last, arithmetic.select(mask, new, last))
        code.body.append(Block(f"for (;;) /* {label} */", body, rounds if rounds < math.inf else _USUAL_ROUNDS))
        return lasts if is_varying(goes_on) else cells

    def _cells(self, loop: Loop, name: str, value: Any) -> Any:
        """`value`, with a variable for each scalar that the loop may change. Most floats and flags do, in each lane."""
        indices = itertools.count()

        def cell(x: Any) -> Any:
            key = loop.key, name, next(indices)
            if not isinstance(x, Variable | np.generic):
                return x
            if kind_of(x) in (np.float32, np.bool_) and (name not in RUNNING or loop.leaves_early):
                return self._cell(x, True)
            if key in self._carried or name == loop.counter or not is_known(x):
                return self._cell(x, is_varying(x) or self._carried.get(key, False))
            return x

        return mapped(cell, value)

    def _read(self, cell: Any) -> Any:
        return self._cell(cell, cell.varying) if type(cell) is Variable else cell

    def _settled(self, loop: Loop, name: str, before: Any, after: Any) -> bool:
        settled = True
        for index, (old, new) in enumerate(zip(scalars(before), scalars(after), strict=True)):
            if not same(old, new) if is_known(old) else is_varying(new) > is_varying(old):
                self._carried[loop.key, name, index], settled = is_varying(new), False
        return settled


def _any(mask: Scalar) -> str:
    return f"any({mask})" if is_varying(mask) else text_of(mask, False)
