"""What a connector is, and a chain of them."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import gymnasium
from torch import Tensor, nn

from covey.core import spaces
from covey.core.experience import Experience
from covey.core.nested import Nested, Tensors
from covey.core.spaces import Space


@dataclass(kw_only=True)
class Flow:
    """One step's trip from the env to the policy and back. Tensors lead with ``[env, agent]``.

    Connectors assign new values to its fields. They must not change a tensor in place.
    """

    obs: Nested
    mask: Nested
    acting: Tensor
    training: bool = False
    """Running statistics may take this step in. False in evaluation, and whenever a step is only looked at."""
    extras: dict[str, Nested] = field(default_factory=dict)
    """Values put aside. They are still here on the way back, and reach the learner's batch."""
    memory: Tensors = field(default_factory=dict)
    """What this connector declared with `remember`. A new value is kept only for agents that go on to act."""
    action: Nested = None
    """On the way back."""
    prev_action: Nested = None
    """If a connector `uses_previous`: the agent's last action as `spaces.features`; zeros at its first turn."""
    prev_reward: Tensor | None = None
    """Likewise: all that it has earned since."""


class Source(NamedTuple):
    """A `Flow` as it enters the connectors that can be run again from a replay buffer."""

    obs: Nested
    mask: Nested
    extras: dict[str, Nested]
    prev_action: Nested
    prev_reward: Tensor | None


class Connector(nn.Module):
    """Override only what you need. Observations pass through a list of connectors in order, actions in reverse.

    Each policy gets its own copy. Its buffers are saved, as are the arguments that it was built with.
    """

    uses_previous: ClassVar[bool] = False
    """Whether it reads `Flow.prev_action` and `Flow.prev_reward`."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        connector = super().__new__(cls)
        vars(connector).update(_built_with=(arguments, keywords), _initial={})
        return connector

    def observation_space(self, space: Space, action_space: Space) -> Space:
        """Given one agent's spaces on the env's side, declare the observations that `to_policy` gives.

        It is called once, before anything else: so build what depends on the spaces here.
        """
        return space

    def action_space(self, space: Space) -> Space:
        """Given the actions on the env's side, declare those that `to_env` takes."""
        return space

    def to_policy(self, flow: Flow) -> None:
        """Change `flow.obs`, `flow.mask`, `flow.extras` or `flow.memory`."""

    def to_env(self, flow: Flow) -> None:
        """Change `flow.action` or `flow.memory`."""

    def to_learner(self, batch: Experience) -> None:
        """Read the batch before each update, and perhaps change `batch.reward`."""

    def undo_action(self, action: Nested) -> tuple[Nested, Tensor | float]:
        """For `Policy.log_prob`: the inverse of `to_env`, and the log of that inverse's Jacobian determinant."""
        return action, 0.0

    def _turns_remembered(self) -> int | None:
        """How many earlier turns decide what `to_policy` gives; None if there is no telling."""
        return None if vars(self)["_initial"] else 0

    def remember(self, name: str, initial: Tensor) -> None:
        """Declare ``flow.memory[name]``. Each agent's starts each of its episodes as `initial`."""
        vars(self)["_initial"][name] = initial


def arguments_of(connector: Connector) -> dict[str, Any]:
    arguments, keywords = vars(connector)["_built_with"]
    if type(connector).__init__ is nn.Module.__init__:
        return {}
    bound = inspect.signature(type(connector).__init__).bind(connector, *arguments, **keywords)
    bound.apply_defaults()
    return dict(list(bound.arguments.items())[1:])


class Pipeline(nn.Module):
    """Connectors in a row. Their memories travel as one dict, with names ``<position>/<name>``."""

    def __init__(self, connectors: Sequence[Connector], observation_space: Space, action_space: Space) -> None:
        super().__init__()
        self.pieces = nn.ModuleList(connectors)
        self._connectors = list(connectors)
        self._declared: list[Space] = []
        for connector in connectors:
            observation_space = _declared(connector, connector.observation_space(observation_space, action_space))
            action_space = _declared(connector, connector.action_space(action_space))
            self._declared.append(observation_space)
        self.observation_space, self.action_space = observation_space, action_space
        self.uses_previous = any(connector.uses_previous for connector in connectors)
        self.initial: Tensors = {
            f"{i}/{name}": value
            for i, piece in enumerate(connectors)
            for name, value in vars(piece)["_initial"].items()
        }
        self._verified = False
        spans = [connector._turns_remembered() for connector in connectors]
        self._replayed = range(max((i + 1 for i, span in enumerate(spans) if span is None), default=0), len(spans))
        self.history = sum(spans[i] or 0 for i in self._replayed)
        """How many earlier turns `replay` needs."""
        self.reviews = any(type(connector).to_learner is not Connector.to_learner for connector in connectors)

    def to_policy(self, flow: Flow, memory: Tensors) -> Source:
        """Returns what to store, so that `replay` can do this again with the statistics of that time."""
        source = None
        for i, connector in self._lending(flow, memory, range(len(self._connectors))):
            source = _source_of(flow) if i == self._replayed.start else source
            connector.to_policy(flow)
            if not self._verified:
                name = f"{type(connector).__name__} does not keep to the space that it declared: obs"
                spaces.conform(self._declared[i], flow.obs, tuple(flow.acting.shape), flow.acting.device, name)
        self._verified = True
        return source or _source_of(flow)

    def replay(self, turns: Sequence[tuple[Source, Tensor]]) -> tuple[Nested, dict[str, Nested]]:
        """The obs and extras at the last of `turns`: each is a source, and where it belongs to the same life."""
        batch = turns[0][1].shape
        memory = {
            name: value.to(turns[0][1].device).expand(*batch, *value.shape) for name, value in self.initial.items()
        }
        for source, real in turns:
            flow, before = Flow(obs=source.obs, mask=source.mask, acting=real, extras=dict(source.extras)), dict(memory)
            flow.prev_action, flow.prev_reward = source.prev_action, source.prev_reward
            for _, connector in self._lending(flow, memory, self._replayed):
                connector.to_policy(flow)
            for name, old in before.items() if source is not turns[-1][0] else ():
                memory[name] = memory[name].where(real.reshape(*batch, *[1] * (old.ndim - len(batch))), old)
        return flow.obs, flow.extras

    def to_env(self, flow: Flow, memory: Tensors) -> None:
        for _, connector in self._lending(flow, memory, range(len(self._connectors))[::-1]):
            connector.to_env(flow)

    def to_learner(self, batch: Experience) -> None:
        for connector in self._connectors:
            connector.to_learner(batch)

    def undo_action(self, action: Nested) -> tuple[Nested, Tensor | float]:
        total: Tensor | float = 0.0
        for connector in self._connectors:
            kind = type(connector)
            if kind.action_space is not Connector.action_space and kind.undo_action is Connector.undo_action:
                raise ValueError(
                    f"log_prob needs {kind.__name__}, which changes the action space, to define undo_action"
                )
            action, log_jacobian = connector.undo_action(action)
            total = total + log_jacobian
        return action, total

    def _lending(self, flow: Flow, memory: Tensors, order: range) -> Iterator[tuple[int, Connector]]:
        """Each connector, while `flow.memory` is its own share of `memory`."""
        for i in order:
            connector = self._connectors[i]
            names = vars(connector)["_initial"]
            flow.memory = {name: memory[f"{i}/{name}"] for name in names}
            yield i, connector
            for name, value in flow.memory.items():
                if name not in names or value.shape != memory[f"{i}/{name}"].shape:
                    raise ValueError(
                        f"{type(connector).__name__} must declare memory {name!r}, of this shape, with remember"
                    )
                memory[f"{i}/{name}"] = value


def _source_of(flow: Flow) -> Source:
    return Source(flow.obs, flow.mask, dict(flow.extras), flow.prev_action, flow.prev_reward)


def _declared(connector: Connector, space: Any) -> Space:
    if not isinstance(space, gymnasium.Space):
        raise ValueError(f"{type(connector).__name__} must declare a Gymnasium space, got {space!r}")
    return space


def map_leaves(space: Space, value: Nested, change: Any) -> Nested:
    """`value`, with ``change(index, part)`` in place of each leaf's part."""
    parts = iter(enumerate(spaces.split(space, value, "obs")))
    return spaces.assemble(space, lambda *_: change(*next(parts)))
