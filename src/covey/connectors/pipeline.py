"""A chain of connectors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium
from torch import Tensor, nn

from covey.connectors.base import Connector, Experience, Flow, initial_memory
from covey.connectors.history import turns_remembered
from covey.core import spaces
from covey.core.spaces import Space
from covey.util import nested
from covey.util.nested import Nested, Tensors


class ReplayInput(NamedTuple):
    """A `Flow` as it enters the connectors that can be run again from a replay buffer."""

    obs: Nested
    mask: Nested
    extras: dict[str, Nested]
    prev_action: Nested
    prev_reward: Tensor | None


class Pipeline(nn.Module):
    """Connectors in a row. Their memories travel as one dict, with names ``<position>/<name>``."""

    def __init__(
        self,
        connectors: Sequence[Connector],
        observation_space: Space,
        action_space: Space,
        mark: Callable[[Space, Space], Space] = lambda made, _: made,
    ) -> None:
        """`mark` gets each observation space that a connector declares, and the one that it was given."""
        super().__init__()
        self.pieces = nn.ModuleList(connectors)
        self._connectors = list(connectors)
        self._declared: list[Space] = []
        given = observation_space
        for connector in connectors:
            made = _declared(connector, connector.observation_space(observation_space, action_space))
            observation_space = mark(made, observation_space)
            action_space = _declared(connector, connector.action_space(action_space))
            self._declared.append(observation_space)
        self.observation_space, self.action_space = observation_space, action_space
        self.uses_previous = any(connector.uses_previous for connector in connectors)
        self.initial: Tensors = {
            f"{i}/{name}": value for i, piece in enumerate(connectors) for name, value in initial_memory(piece).items()
        }
        self._verified = False
        spans = [turns_remembered(connector) for connector in connectors]
        self._replayed = range(max((i + 1 for i, span in enumerate(spans) if span is None), default=0), len(spans))
        self.replays = bool(self._replayed)
        """Whether `replay` has anything to do."""
        self.replayed_space = [given, *self._declared][self._replayed.start]
        """Of the obs in a `ReplayInput`."""
        self.history = sum(spans[i] or 0 for i in self._replayed)
        """How many earlier turns `replay` needs."""
        self.reviews = any(type(connector).to_learner is not Connector.to_learner for connector in connectors)
        self.changes_actions = any(type(connector).to_env is not Connector.to_env for connector in connectors)

    def to_policy(self, flow: Flow, memory: Tensors) -> ReplayInput:
        """Returns what to store, so that `replay` can do this again with the statistics of that time."""
        source = None
        for i, connector in self._lending(flow, memory, range(len(self._connectors))):
            source = _replay_input(flow) if i == self._replayed.start else source
            connector.to_policy(flow)
            if not self._verified:
                name = f"{type(connector).__name__} does not keep to the space that it declared: obs"
                spaces.conform(self._declared[i], flow.obs, tuple(flow.acting.shape), flow.acting.device, name)
        if not self._verified:  # Setting a module's attribute is slow.
            self._verified = True
        return source or _replay_input(flow)

    def replay(self, turns: Sequence[tuple[ReplayInput, Tensor]]) -> tuple[Nested, dict[str, Nested]]:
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
                memory[name] = nested.select(real, memory[name], old)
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

    def undo_value(self, value: Tensor) -> Tensor:
        for connector in reversed(self._connectors):
            value = connector.undo_value(value)
        return value

    def _lending(self, flow: Flow, memory: Tensors, order: range) -> Iterator[tuple[int, Connector]]:
        """Each connector, while `flow.memory` is its own share of `memory`."""
        for i in order:
            connector = self._connectors[i]
            names = initial_memory(connector)
            flow.memory = {name: memory[f"{i}/{name}"] for name in names}
            yield i, connector
            for name, value in flow.memory.items():
                if name not in names or value.shape != memory[f"{i}/{name}"].shape:
                    raise ValueError(
                        f"{type(connector).__name__} must declare memory {name!r}, of this shape, with remember"
                    )
                memory[f"{i}/{name}"] = value


def _replay_input(flow: Flow) -> ReplayInput:
    return ReplayInput(flow.obs, flow.mask, dict(flow.extras), flow.prev_action, flow.prev_reward)


def _declared(connector: Connector, space: Any) -> Space:
    if not isinstance(space, gymnasium.Space):
        raise ValueError(f"{type(connector).__name__} must declare a Gymnasium space, got {space!r}")
    return space
