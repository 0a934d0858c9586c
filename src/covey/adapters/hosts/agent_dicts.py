"""One env as dicts by agent, which is how PettingZoo and RLlib know it."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from covey.adapters.hosts import hosted_env
from covey.core import spaces
from covey.core.step import Group, Step
from covey.util import nested, options


class Turn(NamedTuple):
    """One agent's part of a step."""

    obs: Any
    mask: np.ndarray | None
    """A `hosted_env.flat_mask`."""
    alive: bool
    acting: bool
    reward: float
    terminated: bool
    truncated: bool


class AgentDicts(hosted_env.HostedEnv):
    def __init__(self, spec: hosted_env.HostedEnvSpec) -> None:
        super().__init__(spec)
        env = self.env
        self.groups: dict[str, Group] = {agent: group for group in env.groups.values() for agent in group.names}
        """Of each agent."""
        self._idle = {name: hosted_env.row(spaces.example(g.action_space, 1), 0) for name, g in env.groups.items()}

    def play(self, actions: Mapping[str, Any]) -> dict[str, Turn]:
        """Take a step. The turns are of those who were alive before it, or are after it."""
        for agent in actions.keys() - self.groups.keys():
            raise options.unknown("agent", agent, self.groups)
        joined, before = {}, self.now
        for name, group in self.env.groups.items():
            each = []
            for agent, acts in zip(group.names, before[name].acting[0].tolist(), strict=True):
                if acts and agent not in actions:
                    raise ValueError(f"actions must have an entry for {agent!r}, got only {list(actions)}")
                each.append(actions[agent] if acts else self._idle[name])
            joined[name] = nested.apply(lambda part: part[None], hosted_env.stacked(group.action_space, each))
        step = self.step(joined)
        return {agent: t for agent, t in self._turns(step.final or step) if t.alive or t.terminated or t.truncated}

    def start(self, seed: int | None) -> dict[str, Turn]:
        turns = self._turns(self.reset(seed=seed))
        return {agent: t._replace(reward=0.0, terminated=False, truncated=False) for agent, t in turns if t.alive}

    def mask(self, agent: str) -> np.ndarray:
        """The `hosted_env.flat_mask` that its next action must follow."""
        group = self.groups[agent]
        return hosted_env.flat_mask(group, self.now[group.name])[0, group.names.index(agent)].numpy(force=True)

    def info(self) -> dict[str, Any]:
        return {key: value[0] for key, value in hosted_env.plain_info(self.now).items()}

    def _turns(self, step: Step) -> Iterator[tuple[str, Turn]]:
        for name, group in self.env.groups.items():
            frame = step[name]
            obs = hosted_env.arrays(group.observation_space, frame.obs)
            masks = (
                [None] * group.size if frame.mask is None else hosted_env.flat_mask(group, frame)[0].numpy(force=True)
            )
            fields = (frame.alive, frame.acting, frame.reward, frame.terminated, frame.truncated)
            for i, row in enumerate(zip(*(each[0].tolist() for each in fields), strict=True)):
                yield group.names[i], Turn(hosted_env.row(obs, 0, i), masks[i], *row)
