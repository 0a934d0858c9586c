"""PettingZoo's `ParallelEnv`. ``infos[agent]["action_mask"]`` is what ``action_space.sample(mask=...)`` takes."""

import copy
from collections.abc import Mapping
from typing import Any

import pettingzoo

from covey.adapters.hosts import hosted_env
from covey.adapters.hosts.agent_dicts import AgentDicts, Turn
from covey.adapters.hosts.gymnasium import metadata_of


class ParallelEnv(hosted_env.Host[AgentDicts], pettingzoo.ParallelEnv):  # type: ignore[misc]
    def __init__(self, spec: hosted_env.HostedEnvSpec) -> None:
        self._hosted = hosted = AgentDicts(spec)
        env = spec.env
        self.metadata = metadata_of(env) | {"name": "covey", "is_parallelizable": True}
        self.possible_agents = list(hosted.groups)
        self.agents: list[str] = []
        # A space has a random generator, so each agent gets its own.
        self.observation_spaces = {agent: copy.deepcopy(g.observation_space) for agent, g in hosted.groups.items()}
        self.action_spaces = {agent: copy.deepcopy(group.action_space) for agent, group in hosted.groups.items()}
        if env.state_space is not None:
            self.state_space = env.state_space

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        turns = self._hosted.start(seed)
        self.agents = list(turns)
        return {agent: turn.obs for agent, turn in turns.items()}, self._infos(turns, {})

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        if not self.agents:
            raise ValueError("no agent is left to act: call reset")
        turns = self._hosted.play(actions)
        self.agents = [agent for agent, turn in turns.items() if not (turn.terminated or turn.truncated)]
        fields = ("obs", "reward", "terminated", "truncated")
        results = [{agent: getattr(turn, field) for agent, turn in turns.items()} for field in fields]
        return *results, self._infos(turns, self._hosted.info())

    def state(self) -> Any:
        if (space := self._hosted.env.state_space) is None:
            raise NotImplementedError("this env has no state beside its observations")
        now = self._hosted.now
        return hosted_env.row(hosted_env.arrays(space, (now if self.agents else now.final or now).state), 0)

    def _infos(self, turns: Mapping[str, Turn], shared: dict[str, Any]) -> dict[str, Any]:
        infos = {agent: dict(shared) for agent in turns}
        for agent, turn in turns.items():
            if turn.mask is not None:
                infos[agent]["action_mask"] = hosted_env.sampling_mask(self.action_spaces[agent], turn.mask)
        return infos
