"""The C++ of a routine as it is written, and without what turns out not to be needed."""

import collections
import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from covey.compiler.graph import Routine
from covey.sim.kernels.lowering.values import Kind, Scalar, Variable, text_of, type_name

_NAME = re.compile(r"\b[na]\d+\b")  # of a variable or a loop, or of an array
_MOST_LINES = 20_000  # Beyond this, compact code is worth its slower run.
_MOST_COMPACT_LINES = 60_000  # Beyond this, compiling takes too long.


class Access(NamedTuple):
    array: int
    lanes: str
    """The type of its elements."""
    indices: range
    writes: bool


class CodeLine(NamedTuple):
    target: str
    """The name that it gives a value to."""
    text: str
    cost: int = 1
    """About how many vector operations it takes."""
    access: Access | None = None


class Block(NamedTuple):
    head: str
    body: "list[Statement]"
    repeats: float
    """About how often it runs, each time it is reached."""


Statement: TypeAlias = CodeLine | Block


class TooLong(Exception):
    """The code has outgrown its limit."""


class Code:
    def __init__(self, *, compact: bool) -> None:
        self.compact = compact
        """Whether a loop over teams is written once, and not once for each with its constants known."""
        self._most_lines = _MOST_COMPACT_LINES if compact else _MOST_LINES
        self.body: list[Statement] = []
        self.serial = 0
        """That of the latest name."""
        self.cost = 0
        """Of all that has been written."""

    def variable(self, kind: Kind, varying: bool) -> Variable:
        self.serial += 1
        if self.serial > 10 * self._most_lines:
            raise TooLong
        return Variable(self.serial, kind, varying)

    def add(self, line: CodeLine) -> None:
        self.body.append(line)
        self.cost += line.cost

    def define(self, kind: Kind, varying: bool, text: str, cost: int = 1, access: Access | None = None) -> Variable:
        name = str(variable := self.variable(kind, varying))
        self.add(CodeLine(name, f"{type_name(kind, varying)} {name} = {text};", cost, access))
        return variable

    def assign(self, variable: Variable, value: Scalar) -> None:
        self.add(CodeLine(str(variable), f"{variable} = {text_of(value, variable.varying)};", 0))

    @contextlib.contextmanager
    def apart(self) -> Iterator[list[Statement]]:
        """What is written meanwhile goes to this list instead."""
        outer, self.body = self.body, []
        try:
            yield self.body
        finally:
            self.body = outer

    def routine(self) -> tuple[Routine, list[tuple[int, slice, slice | None]]]:
        """And for each of its arrays: the number, the part that it touches, and the part that it writes."""
        needed, lines, accesses = _needed(self.body), list[str](), collections.defaultdict(list)

        def write(body: Sequence[Statement]) -> float:
            work = 0.0
            for each in body:
                if isinstance(each, Block):
                    lines.append(opening := f"{each.head} {{")
                    work += each.repeats * write(each.body)
                    lines.pop() if lines[-1] is opening else lines.append("}")
                elif each.target in needed:
                    lines.append(each.text)
                    work += each.cost
                    if each.access:
                        accesses[each.access.array].append(each.access)
            return work

        work, spans, starts = write(self.body), [], []
        if len(lines) > self._most_lines:
            raise TooLong
        for parameter, (array, found) in enumerate(sorted(accesses.items())):
            touched, writes = _hull(found), [access for access in found if access.writes]
            spans.append((array, touched, _hull(writes) if writes else None))
            starts.append(f"char* a{array} = p{parameter} - {touched.start} * sizeof({found[0].lanes});")
        changes = tuple(written is not None for *_, written in spans)
        return Routine("\n".join([*starts, *lines]), changes, int(work)), spans


def _hull(accesses: Sequence[Access]) -> slice:
    return slice(min(each.indices.start for each in accesses), max(each.indices.stop for each in accesses))


def _needed(body: Sequence[Statement]) -> set[str]:
    """The names that some array's contents depend on."""
    sources: dict[str, list[str]] = collections.defaultdict(list)

    def note(body: Sequence[Statement], heads: str) -> None:
        for each in body:
            if isinstance(each, Block):
                note(each.body, f"{heads} {each.head}")
            else:
                sources[each.target] += [each.text, heads]

    note(body, "")
    needed = {name for name in sources if name[0] == "a"}
    waiting, read = list(needed), set[str]()
    while waiting:
        for text in set(sources[waiting.pop()]) - read:
            read.add(text)
            waiting += (new := set(_NAME.findall(text)) - needed)
            needed |= new
    return needed
