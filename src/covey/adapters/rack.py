"""A batch of games as numpy arrays. It runs in this process or, unchanged, in a worker."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from covey.adapters.foreign_spaces import convert
from covey.adapters.games import MAPPINGS, SOLO, Moment
from covey.adapters.masks import MaskOptions
from covey.adapters.sources import Source
from covey.adapters.teams import Arrays, Team, sort_agents
from covey.core.spaces import Space
from covey.core.step import Group


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How to build a rack. It is sent to workers, so it holds no env, only the means to make some."""

    source: Callable[[int], Source]
    """Given how many envs."""
    mask: MaskOptions
    groups: Mapping[str, Sequence[Hashable]] | None
    max_steps: int | None


class Description(NamedTuple):
    groups: dict[str, Group]
    mask_sources: dict[str, str]
    state_space: Space | None
    steps_per_round: int
    step_limit: int | None
    restarts_singly: bool


class Sheet(NamedTuple):
    """A rack's part of a step."""

    frames: dict[str, Arrays]
    done: list[bool]
    state: np.ndarray | None
    infos: list[Any]


class Rack:
    def __init__(self, recipe: Recipe, size: int, offset: int = 0) -> None:
        self._max_steps = recipe.max_steps
        self._source = source = recipe.source(size)
        # Masks can be found only in an env that has been reset.
        first = source.reset(dict.fromkeys(range(size), 0))[0]
        self._steps_per_round = source.steps_per_round(first)
        self._teams = {
            name: Team(name, ids, source, first, recipe.mask, offset)
            for name, ids in sort_agents(source.agents, recipe.groups).items()
        }
        if recipe.mask.where not in (True, False) and not any(team.mask_source for team in self._teams.values()):
            raise ValueError(f"mask={recipe.mask.where!r} is not a key of the observation or info, nor an attribute")
        self._get_state = None if source.state_space is None else source.getter("state")
        self._state_space = self._get_state and convert(source.state_space, "the state space", [])
        self._state = None if self._state_space is None else np.zeros((size, *source.state_space.shape), np.float32)
        self._steps = [0] * size
        self._done = [False] * size
        self._infos: list[Any] = [{}] * size

    def describe(self) -> Description:
        return Description(
            groups={name: team.group for name, team in self._teams.items()},
            mask_sources={name: team.mask_source for name, team in self._teams.items() if team.mask_source},
            state_space=self._state_space,
            steps_per_round=self._steps_per_round,
            step_limit=min(filter(None, (self._max_steps, self._source.time_limit())), default=None),
            restarts_singly=self._source.restarts_singly,
        )

    def reset(self, seeds: Mapping[int, int | None]) -> Sheet:
        """Restart the envs whose indices are the keys, which may be none."""
        for env, moment in self._source.reset(seeds).items() if seeds else ():
            self._steps[env] = 0
            for team in self._teams.values():
                team.forget(env)
            self._write(env, moment)
        return self._take()

    def step(self, leaves: Mapping[str, Sequence[np.ndarray]]) -> Sheet:
        """Step the envs that are not done. `leaves` has each group's actions, one array per leaf of its space."""
        actions: list[dict[Hashable, Any] | None] = [None if done else {} for done in self._done]
        for name, team in self._teams.items():
            team.actions(leaves[name], actions)
        for env, moment in self._source.step(actions).items():
            if actions[env]:
                self._steps[env] += 1
            timeout = self._steps[env] == self._max_steps
            self._write(env, replace(moment, acting=(), done=True) if timeout else moment)
        return self._take()

    def render(self, env: int | None) -> Any:
        render = self._source.getter("render")
        return None if render is None or env is None else render(env)

    def close(self) -> None:
        self._source.close()

    def _write(self, env: int, moment: Moment) -> None:
        if not isinstance(moment.obs, MAPPINGS):
            raise ValueError(f"a multi-agent env must give a dict of observations, got a {type(moment.obs).__name__}")
        for agent in moment.acting:
            if agent not in self._source.agents:
                raise ValueError(
                    f"agent {agent!r} appeared, but is not among possible_agents: {list(self._source.agents)}"
                )
        for team in self._teams.values():
            team.write(env, moment)
        self._done[env] = moment.done
        self._infos[env] = moment.infos.get(SOLO, moment.infos)
        if self._get_state is not None and self._state is not None:
            self._state[env] = self._get_state(env)

    def _take(self) -> Sheet:
        state = None if self._state is None else self._state.copy()
        return Sheet({name: team.take() for name, team in self._teams.items()}, [*self._done], state, [*self._infos])
