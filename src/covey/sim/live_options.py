"""The float options that a curriculum sets. They are traced as tensors, so that a new value needs no new trace."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from covey.compiler.graph import Untraceable
from covey.compiler.methods import as_number, is_number
from covey.compiler.reads import Reads
from covey.core import options

_TELLING = {"isinstance", "type", "is_tensor"}  # By these, a hook could tell a tensor from a float.


def as_float(value: Any) -> Any:
    """For a kernel's parameter."""
    return value if type(value) is float or is_number(value) else float(value)


class LiveOptions:
    def __init__(self, scenario: object, device: torch.device) -> None:
        self._scenario, self._device = scenario, device
        self._tensors: dict[str, Tensor] = {}
        self._values: dict[str, float] = {}  # that they hold

    def __bool__(self) -> bool:
        return bool(self._tensors)

    def follow(self, more: Iterable[str] = ()) -> bool:
        """Take up the scenario's values, also of `more` options. If true, other options are live than before."""
        before = set(self._tensors)
        for name in {*before, *more}:
            if type(value := getattr(self._scenario, name)) is not float:
                self._tensors.pop(name, None)
            elif name not in before:
                with torch.inference_mode(False):
                    self._tensors[name] = as_number(torch.tensor(value, dtype=torch.float64, device=self._device))
            elif value is not self._values[name]:
                self._tensors[name].fill_(value)
            self._values[name] = value
        return before != self._tensors.keys()

    @contextlib.contextmanager
    def as_tensors(self) -> Iterator[None]:
        """Meanwhile the scenario holds the tensors."""
        floats = {name: getattr(self._scenario, name) for name in self._tensors}
        options.assign(self._scenario, self._tensors)
        try:
            yield
        finally:
            options.assign(self._scenario, floats)

    def release(self, reads: Reads) -> None:
        """Take them out of what a trace `as_tensors` has read."""
        found = [reads.entries.pop((id(self._scenario), name), None) for name in self._tensors]
        if any(found) and any(_TELLING & names for _, _, names in reads.absent.values()):
            raise Untraceable("it may ask for an option's type")
        reads.seal()
