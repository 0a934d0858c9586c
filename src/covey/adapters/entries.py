"""A team within one Gymnasium env, whose spaces and values have an entry for each agent."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from covey.adapters.foreign_spaces import kind_of


class Entries:
    """The agents' ids are the keys of a Dict, or else count from 0."""

    def __init__(self, observations: Mapping[Hashable, Any], actions: Mapping[Hashable, Any], joint: Any) -> None:
        """`joint` is the env's action space."""
        self.agents = {agent: (space, actions[agent]) for agent, space in observations.items()}
        """Each with its observation space and action space."""
        self._joint = joint

    @classmethod
    def of(cls, observation_space: Any, action_space: Any) -> "Entries | None":
        """None unless both spaces have the same entries. A Dict of observations may have them in each of its parts."""
        observations, actions = _entries(observation_space, least_axes=2), _entries(action_space, least_axes=1)
        if actions and observations.keys() != actions.keys() and "Dict" in kind_of(observation_space):
            parts = {key: _entries(part, least_axes=2) for key, part in observation_space.spaces.items()}
            if all(part.keys() == actions.keys() for part in parts.values()):
                observations = {agent: gym.Dict([(key, parts[key][agent]) for key in parts]) for agent in actions}
        return cls(observations, actions, action_space) if actions and observations.keys() == actions.keys() else None

    def by_agent(self, values: Any) -> dict[Hashable, Any] | None:
        """None unless it has an entry for each agent, or is the joined masks of a MultiDiscrete."""
        if isinstance(values, Mapping):
            if values.keys() == self.agents.keys():
                return dict(values)
            parts = {key: each for key, part in values.items() if (each := self.by_agent(part))}
            if not parts or len(parts) < len(values):
                return None
            return {agent: {key: each[agent] for key, each in parts.items()} for agent in self.agents}
        if not isinstance(values, list | tuple) and getattr(values, "ndim", 0) == 0:
            return None
        if len(values) == len(self.agents):
            return dict(zip(self.agents, values, strict=True))
        sizes = getattr(self._joint, "nvec", None)
        if sizes is not None and sizes.ndim == 1 and len(values) == sizes.sum() and np.isscalar(values[0]):
            return {k: values[end - sizes[k] : end] for k, end in enumerate(sizes.cumsum())}
        return None

    def join(self, actions: Mapping[Hashable, Any]) -> Any:
        """The env's action, from that of every agent."""
        listed, kinds = [actions[agent] for agent in self.agents], kind_of(self._joint)
        if "Dict" in kinds:
            return dict(zip(self.agents, listed, strict=True))
        if kinds & {"Box", "MultiDiscrete"}:
            return np.array(listed, self._joint.dtype)
        return listed if "list" in kinds else tuple(listed)


def _entries(space: Any, *, least_axes: int) -> dict[Hashable, Any]:
    """An array's are along its first axis."""
    kinds = kind_of(space)
    if "Dict" in kinds:
        return dict(space.spaces)
    if kinds & {"Tuple", "list", "tuple"}:
        return dict(enumerate(space))
    if not kinds & {"Box", "MultiDiscrete", "MultiBinary"} or len(space.shape) < least_axes:
        return {}
    if "Box" in kinds:
        rows = range(space.shape[0])
        return {k: gym.Box(space.low[k, ...], space.high[k, ...], dtype=space.dtype) for k in rows}
    if "MultiBinary" in kinds:
        return dict.fromkeys(range(space.shape[0]), gym.MultiBinary(space.shape[1:])) if least_axes > 1 else {}
    return {k: space[k] for k in range(space.shape[0])}
