"""The float options that a curriculum sets. Each is traced as a `Number`, so that a new value needs no new trace."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from covey.compiler.graph import Untraceable
from covey.compiler.numbers import Numbers, of_numbers
from covey.compiler.purity import TELLING
from covey.compiler.reads import Reads
from covey.util import options

_to_float = of_numbers(float)


def as_float(value: Any) -> Any:
    """For a kernel's parameter."""
    return value if type(value) is float else _to_float(value)


class LiveOptions:
    def __init__(self, scenario: object, device: torch.device) -> None:
        self._scenario, self._numbers = scenario, Numbers(device)
        self._values: dict[str, float] = {}

    def __bool__(self) -> bool:
        return bool(self._values)

    def follow(self, more: Iterable[str] = ()) -> bool:
        """Take up the scenario's values, also of `more` options. If true, no earlier trace holds."""
        before = self._values
        self._values = {name: x for name in (*before, *more) if type(x := getattr(self._scenario, name)) is float}
        if self._values == before:
            return False
        if self._values.keys() == before.keys():
            return not self._numbers.update(self._values)
        self._numbers = Numbers(self._numbers.device)
        return True

    @contextlib.contextmanager
    def as_numbers(self) -> Iterator[None]:
        """Meanwhile the scenario holds their stand-ins."""
        floats = {name: getattr(self._scenario, name) for name in self._values}
        options.assign(self._scenario, {name: self._numbers.stand_in(name, x) for name, x in self._values.items()})
        try:
            yield
        finally:
            options.assign(self._scenario, floats)

    def release(self, reads: Reads) -> None:
        """Take them out of what a trace `as_numbers` has read."""
        found = [reads.entries.pop((id(self._scenario), name), None) for name in self._values]
        if any(found) and any(TELLING & names for _, _, names in reads.absent.values()):
            raise Untraceable("it may ask for an option's type")
        reads.seal()
