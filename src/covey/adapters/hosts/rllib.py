"""RLlib's `MultiAgentEnv`, which RLlib cannot batch. Masks take the form of its action-masking example."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from covey.adapters.hosts import hosted_env
from covey.adapters.hosts.agent_dicts import AgentDicts, Turn


class RLlibEnv(hosted_env.Host[AgentDicts], MultiAgentEnv):  # type: ignore[misc]
    def __init__(self, spec: hosted_env.HostedEnvSpec) -> None:
        self._hosted = hosted = AgentDicts(spec)
        self.possible_agents, self.agents = list(hosted.groups), list(hosted.groups)
        self.action_spaces = {agent: copy.deepcopy(group.action_space) for agent, group in hosted.groups.items()}
        self.observation_spaces = {agent: group.observation_space for agent, group in hosted.groups.items()}
        for agent, group in hosted.groups.items():
            if (frame := hosted.now[group.name]).mask is not None:
                mask = Box(0, 1, hosted_env.flat_mask(group, frame).shape[2:])
                self.observation_spaces[agent] = Dict(observations=group.observation_space, action_mask=mask)
        self._sample_legally()
        super().__init__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._sample_legally()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        turns = self._hosted.start(seed)
        self.agents = list(turns)
        return (obs := _observations(turns)), {agent: {} for agent in obs}

    def step(self, action_dict: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        turns, info = self._hosted.play(action_dict), self._hosted.info()
        self.agents = list(turns)
        rewards, terminated, truncated = (
            {agent: getattr(turn, field) for agent, turn in turns.items()}
            for field in ("reward", "terminated", "truncated")
        )
        terminated["__all__"], truncated["__all__"] = map(bool, hosted_env.endings(self._hosted.now))
        return (obs := _observations(turns)), rewards, terminated, truncated, {agent: dict(info) for agent in obs}

    def _sample_legally(self) -> None:
        """RLlib checks an env by playing what its action spaces sample, and gives them no mask."""
        for agent, group in self._hosted.groups.items():
            if self._hosted.now[group.name].mask is not None:
                space: Any = self.action_spaces[agent]
                space.sample = _LegalSample(space, self._hosted, agent)


class _LegalSample:
    """A space's `sample`, whose mask is by default the agent's present one."""

    def __init__(self, space: Any, hosted: AgentDicts, agent: str) -> None:
        self._space, self._hosted, self._agent = space, hosted, agent

    def __call__(self, mask: Any = None, probability: Any = None) -> Any:
        if mask is None and probability is None:
            mask = hosted_env.sampling_mask(self._space, self._hosted.mask(self._agent))
        return type(self._space).sample(self._space, mask=mask, probability=probability)

    def __reduce__(self) -> tuple[Any, ...]:
        """RLlib copies spaces into its modules and checkpoints. There they are plain ones, and hold no env."""
        return functools.partial, (type(self._space).sample, self._space)


def _observations(turns: Mapping[str, Turn]) -> dict[str, Any]:
    """RLlib asks for an action from whoever it is shown, unless that agent has ended."""
    return {
        agent: t.obs if t.mask is None else {"observations": t.obs, "action_mask": t.mask.astype(np.float32)}
        for agent, t in turns.items()
        if t.acting or t.terminated or t.truncated
    }
