"""`Batch.info` and `Batch.reward_terms`: columns that are looked up by the env's own names."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.data.batch import Batch
from covey.util import options

_ADVICE = {
    "info": "It has the numbers that the env has given so far, one for each env or for each agent. If several groups "
    "have that many agents, give them by group, as {key: {group: value}}",
    "reward_terms": "They are the keys of the dict that a scenario's reward returns",
}


class NamedColumns(Batch, Mapping[str, Tensor]):
    """As a batch, it is indexed with the one that holds it, and only the keys that are read are a kernel's inputs."""

    label: str
    """Its name in that batch."""
    names: tuple[str, ...]

    @classmethod
    def of(cls, label: str, columns: Mapping[str, Tensor]) -> "NamedColumns":
        return cls(label=label, names=tuple(sorted(columns)), **{f"/{key}": each for key, each in columns.items()})

    @classmethod
    def joined(cls, parts: Sequence["NamedColumns"]) -> "NamedColumns":
        """Of several policies, which have the same keys."""
        return cls(functools.partial(_side_by_side, parts), label=parts[0].label, names=parts[0].names)

    def map(self, change: Callable[[Tensor], Tensor]) -> "NamedColumns":
        return NamedColumns(functools.partial(getattr, super().map(change)))

    def __getitem__(self, key: str) -> Tensor:
        column: Tensor | None = getattr(self, f"/{key}", None)
        if column is None:
            unknown = options.unknown(f"key of batch.{self.label}", key, self.names)
            late = f"For one that comes only in some steps, use batch.{self.label}.get({key!r}, 0.0)"
            raise options.UnknownNameError(f"{unknown}. {_ADVICE[self.label]}. {late}")
        return column

    def get(self, key: str, default: Any = None) -> Any:
        return getattr(self, f"/{key}", default)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _side_by_side(parts: Sequence[NamedColumns], name: str) -> Tensor:
    return torch.cat([getattr(part, name) for part in parts], -1)
