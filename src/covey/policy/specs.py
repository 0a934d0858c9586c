"""Who plays which agents, and with what parts: the description from which a `Policy` is built."""

import copy
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, Literal, TypeAlias

from torch import nn

from covey.algos import ALGORITHMS, Algorithm
from covey.connectors import STOCK, Connector
from covey.connectors.base import arguments_of
from covey.core.images import ImageConventions
from covey.core.spaces import Space
from covey.util import options, references
from covey.util.nested import Tensors

RANDOM = "random"
HEURISTIC: Final = "heuristic"
ENCODERS = ("encoder", "team_encoder", "critic_encoder")

StackScaling: TypeAlias = Literal["cnn", "connectors"]


class WrongCodeError(ValueError):
    """The code that was supplied for a saved run does not fit it."""


class MissingCodeError(WrongCodeError):
    """A saved run names code of the user's, which has to be supplied again."""

    def __init__(self, components: Iterable["ComponentSpec"]) -> None:
        wanted = {p.name: p.name if p.class_is_enough and p.name.isidentifier() else "<the object>" for p in components}
        names = ", ".join(f"{name!r}: {what}" for name, what in wanted.items())
        super().__init__(f"this run uses your own code, which is never imported for you: load(run, code={{{names}}})")


@dataclass(frozen=True)
class ComponentSpec:
    """A connector, an encoder, a scripted player or an algorithm: a stock one, or the user's own."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    code: str | None = None
    """Where the user's own came from. It is shown, never imported."""
    source: Any = None
    """The object itself, or what makes it. It is not saved."""

    @classmethod
    def of(cls, source: Any) -> "ComponentSpec":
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
    def from_json(cls, data: Mapping[str, Any], code: Mapping[str, Any]) -> "ComponentSpec":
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
            return copy.deepcopy(self.source).float()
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


@dataclass(frozen=True)
class AlgorithmSpec:
    """An algorithm as a run records it. The user's own is saved by reference."""

    name: str
    settings: Mapping[str, Any]
    """As `references.to_data` gives them."""
    own: ComponentSpec | None = None
    needs_code: bool = False
    """False too for a subclass that changes only defaults, since the built-in algorithm can stand in for that."""
    algorithm: Algorithm | None = None
    """None if it needs code that was not given."""

    @classmethod
    def of(cls, algorithm: Algorithm) -> "AlgorithmSpec":
        kind, settings = type(algorithm), references.to_data(options.values(algorithm))
        if ALGORITHMS.get(kind.name) is kind:
            return cls(kind.name, settings, algorithm=algorithm)
        own = ComponentSpec(kind.__name__, settings, references.reference_to(kind), algorithm)
        return cls(kind.name, settings, own, not _changes_only_defaults(kind), algorithm)

    @property
    def label(self) -> str:
        return self.name if self.own is None else self.own.name

    def to_json(self) -> dict[str, Any]:
        own = self.own and {"name": self.own.name, "code": self.own.code, "needed": self.needs_code}
        return {"algo": {"name": self.name, **self.settings}, "own_algo": own}

    @classmethod
    def from_json(cls, data: Mapping[str, Any], code: Mapping[str, Any]) -> "AlgorithmSpec":
        settings, own = dict(data["algo"]), data["own_algo"]
        name = options.read("the algorithm's name", settings.pop("name"), str)
        component = own and ComponentSpec(own["name"], settings, own["code"], code.get(own["name"]))
        spec = cls(name, settings, component, bool(own and own["needed"]))
        source, plain = component and component.source, {k: v for k, v in settings.items() if references.is_data(v)}
        if source is None and spec.needs_code:
            return spec
        if source is None:
            if name not in ALGORITHMS:
                raise options.unknown("algorithm", name, ALGORITHMS)
            source = ALGORITHMS[name]
            plain = {key: value for key, value in plain.items() if not own or key in options.fields(source)}
        elif not issubclass(source if isinstance(source, type) else type(source), Algorithm) or (
            isinstance(source, type) and not component.class_is_enough
        ):
            raise MissingCodeError([component])
        kept = {} if isinstance(source, type) else options.values(source)
        try:
            algorithm: Algorithm = options.build(source if isinstance(source, type) else type(source), kept | plain)
        except ValueError as error:
            if component and component.source:
                raise WrongCodeError(
                    f"what was given as {own['name']} cannot take the run's settings: {error}"
                ) from None
            raise
        # An option that the algorithm has gained since has its default.
        return replace(spec, settings=settings | references.to_data(options.values(algorithm)), algorithm=algorithm)


@dataclass(frozen=True, kw_only=True)
class Conventions(ImageConventions):
    """How a policy's networks meet its spaces. A new policy has the defaults, and a saved one keeps its own."""

    action_range: Literal["likely", "literal"] = "likely"
    """Which `Scale` a Box has."""


@dataclass(frozen=True, kw_only=True)
class PolicySpec:
    """One named policy. It learns, unless it is `frozen` or has no `algo`: then it is scripted or random."""

    columns: Mapping[str, Sequence[int]]
    """For each group, which of its agents it plays."""
    algo: AlgorithmSpec | None = None
    connectors: Sequence[ComponentSpec] = ()
    encoders: Mapping[str, ComponentSpec] = field(default_factory=dict)
    """By their keyword, which is among `ENCODERS`."""
    script: ComponentSpec | None = None
    heuristic: bool = False
    """It is the scenario's."""
    frozen: str | None = None
    """A checksum of its weights."""
    weights: Tensors | None = None
    """Those weights. They are saved in the checkpoints, not here."""
    whole_group: bool = False
    """It is frozen, and has separate weights for each agent of a group, of which it plays only some."""
    ids: int = 0
    """With `agent_ids`, the length of the one-hot: the size of the largest group that it was trained for."""
    partner: tuple[str, int] | None = None
    """If it plays for one of a list of partners: the first agent that the list is for, and that partner's place."""
    conventions: Conventions = Conventions()
    stack_scaling: StackScaling = "cnn"
    """What scales a stack of images. If it is the CNN, connectors treat the stack as an image, and keep its bytes."""
    origins: Sequence[Sequence[float] | None] = ()
    """For each leaf of the observation, what is subtracted from its entries before they are rounded to float32."""

    @property
    def learns(self) -> bool:
        return self.algo is not None and self.frozen is None

    @property
    def algorithm(self) -> Algorithm:
        assert self.algo is not None
        assert self.algo.algorithm is not None
        return self.algo.algorithm

    def components(self, *, needed: bool = False) -> Iterator[ComponentSpec]:
        """With `needed`, only those that it cannot be built without."""
        algo = self.algo.own if self.algo and (self.algo.needs_code or not needed) else None
        return (each for each in (algo, *self.connectors, *self.encoders.values(), self.script) if each is not None)

    def to_json(self) -> dict[str, Any]:
        return {
            "seats": self.columns,
            **(self.algo.to_json() if self.algo else {"algo": None, "own_algo": None}),
            "connectors": [component.to_json() for component in self.connectors],
            **{key: self.encoders[key].to_json() if key in self.encoders else None for key in ENCODERS},
            "script": self.script and self.script.to_json(),
            "heuristic": self.heuristic,
            "frozen": self.frozen,
            **{key: value for key in ("whole_group", "ids", "partner") if (value := getattr(self, key))},
            "conventions": options.values(self.conventions),
            "stack_scaling": self.stack_scaling,
            "origins": self.origins,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], code: Mapping[str, Any]) -> "PolicySpec":
        return cls(
            columns={group: tuple(columns) for group, columns in data["seats"].items()},
            algo=AlgorithmSpec.from_json(data, code) if data["algo"] else None,
            connectors=[ComponentSpec.from_json(component, code) for component in data["connectors"]],
            encoders={key: ComponentSpec.from_json(data[key], code) for key in ENCODERS if data[key]},
            script=data["script"] and ComponentSpec.from_json(data["script"], code),
            heuristic=options.read("heuristic", data.get("heuristic", False), bool),
            frozen=data["frozen"],
            whole_group=options.read("whole_group", data.get("whole_group", False), bool),
            ids=options.read("ids", data.get("ids", 0), int, least=0),
            partner=options.read("partner", data.get("partner"), tuple[str, int] | None),
            conventions=options.build(Conventions, data.get("conventions", {})),
            stack_scaling=options.read("stack_scaling", data.get("stack_scaling", "cnn"), StackScaling),
            origins=[each and list(each) for each in data.get("origins", ())],
        )


def _changes_only_defaults(kind: type[Algorithm]) -> bool:
    stock = ALGORITHMS.get(kind.name)
    if stock is None or not issubclass(kind, stock) or options.fields(kind).keys() != options.fields(stock).keys():
        return False
    added = {name for base in kind.__mro__ if base not in stock.__mro__ for name in vars(base)}
    return not any(hasattr(stock, name) for name in added - options.fields(stock).keys() if not name.startswith("__"))
