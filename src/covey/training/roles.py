"""Who plays which agents, and with what parts: the description from which a `Policy` is built."""

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from covey.algos import ALGORITHMS, Algorithm
from covey.connectors import STOCK, Connector
from covey.connectors.base import arguments_of
from covey.core import options, references
from covey.core.nested import Tensors
from covey.core.spaces import Space

RANDOM = "random"


class MissingCodeError(ValueError):
    """A saved run names code of the user's, which has to be supplied again."""

    def __init__(self, pieces: Iterable["Piece"]) -> None:
        wanted = {p.name: p.name if p.class_is_enough and p.name.isidentifier() else "<the object>" for p in pieces}
        names = ", ".join(f"{name!r}: {what}" for name, what in wanted.items())
        super().__init__(f"this run uses your own code, which is never imported for you: load(run, code={{{names}}})")


@dataclass(frozen=True)
class Piece:
    """A connector, an encoder or a script: a stock one, or the user's own."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    code: str | None = None
    """Where the user's own came from. It is shown, never imported."""
    source: Any = None
    """The object itself, or what makes it. It is not saved."""

    @classmethod
    def of(cls, source: Any) -> "Piece":
        kind = references.named(source)
        arguments = {}
        if isinstance(source, Connector):
            arguments = references.to_data(arguments_of(source))
        elif isinstance(source, nn.Module | functools.partial):  # Its class alone will not make it again.
            arguments = references.to_data({"object": kind})
        code = None if STOCK.get(kind.__name__) is kind else references.reference_to(kind)
        return cls(kind.__name__, arguments, code, source)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "arguments": self.arguments, "code": self.code}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], code: Mapping[str, Any]) -> "Piece":
        source = STOCK[data["name"]] if data["code"] is None else code.get(data["name"])
        return cls(data["name"], dict(data["arguments"]), data["code"], source)

    @property
    def class_is_enough(self) -> bool:
        return references.is_data(self.arguments)

    def connector(self) -> Connector:
        if isinstance(self.source, Connector):
            return copy.deepcopy(self.source)
        made = self._call(**self.arguments) if isinstance(self.source, type) else self._call()
        if not isinstance(made, Connector):
            raise ValueError(f"connectors must be covey.Connector objects, got {self.source!r}")
        return made

    def encoder(self, space: Space) -> Any:
        if isinstance(self.source, nn.Module):
            return copy.deepcopy(self.source)
        parameters = inspect.signature(self.source).parameters.values() if callable(self.source) else ()
        takes_space = any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)
        return self._call(space) if takes_space else self._call()

    def _call(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            if isinstance(self.source, type) and not self.class_is_enough:
                raise ValueError("what it was built with could not be saved")
            inspect.signature(self.source).bind(*arguments, **keywords)
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot make a {self.name} ({error}): give the object itself, or a function") from None
        return self.source(*arguments, **keywords)


@dataclass(frozen=True, kw_only=True)
class Role:
    """One named policy. It learns, unless it is `frozen`, has a `script`, or has no `algo`: then it is random."""

    seats: Mapping[str, Sequence[int]]
    """For each group, which of its agents."""
    algo: Algorithm | None = None
    connectors: Sequence[Piece] = ()
    encoder: Piece | None = None
    script: Piece | None = None
    frozen: str | None = None
    """A checksum of its weights."""
    weights: Tensors | None = None
    """Those weights. They are saved in the checkpoints, not here."""

    @property
    def learns(self) -> bool:
        return self.algo is not None and self.frozen is None

    def pieces(self) -> Iterator[Piece]:
        return (piece for piece in (*self.connectors, self.encoder, self.script) if piece is not None)

    def to_json(self) -> dict[str, Any]:
        return {
            "seats": self.seats,
            "algo": self.algo and {"name": self.algo.name, **options.values(self.algo)},
            "connectors": [piece.to_json() for piece in self.connectors],
            "encoder": self.encoder and self.encoder.to_json(),
            "script": self.script and self.script.to_json(),
            "frozen": self.frozen,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], code: Mapping[str, Any]) -> "Role":
        settings = dict(data["algo"] or {})
        if settings and settings["name"] not in ALGORITHMS:
            raise options.unknown("algorithm", settings["name"], ALGORITHMS)
        return cls(
            seats={group: tuple(columns) for group, columns in data["seats"].items()},
            algo=options.build(ALGORITHMS[settings.pop("name")], settings) if settings else None,
            connectors=[Piece.from_json(piece, code) for piece in data["connectors"]],
            encoder=data["encoder"] and Piece.from_json(data["encoder"], code),
            script=data["script"] and Piece.from_json(data["script"], code),
            frozen=data["frozen"],
        )
