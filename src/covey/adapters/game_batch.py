"""A batch of games as numpy arrays. It runs in this process or, unchanged, in a worker."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from covey.adapters import objections, precision
from covey.adapters.entries import Entries
from covey.adapters.foreign_spaces import convert, kind_of
from covey.adapters.game_sources import GameList, Source, owner_of
from covey.adapters.games import MAPPINGS, SOLO, GameStep, TeamGame, TurnGame, time_limit
from covey.adapters.groups import GroupArrays, GroupState, sort_agents
from covey.adapters.infos import preserved
from covey.adapters.masks import MaskOptions
from covey.core import spaces
from covey.core.actions import ActionRules
from covey.core.spaces import Space
from covey.core.step import Frame, Group


@dataclass(frozen=True, kw_only=True)
class GameBatchSpec:
    """How to build a `GameBatch`. It is sent to workers, so it holds no env, only the means to make some."""

    source: Callable[[range], Source]
    """Given the indices of its envs."""
    mask: MaskOptions
    groups: Mapping[str, Sequence[Hashable]] | None
    max_steps: int | None
    max_items: Any = None
    turn_rewards: Literal["rewards", "last"] | None = None
    has_float64: bool = True
    """Whether the device does."""
    saved: Mapping[str, Group] | None = None
    """The groups of a run that is to play these envs. They are read as that run read them."""


class Description(NamedTuple):
    groups: dict[str, Group]
    mask_sources: dict[str, str]
    state_space: Space | None
    steps_per_round: int
    step_limit: int | None
    restarts_singly: bool
    repeats_seeds: bool
    objections: list[str]
    """Why results on these envs would be wrong, with what to do about it."""


class StepArrays(NamedTuple):
    """A `GameBatch`'s part of a step."""

    frames: dict[str, GroupArrays]
    done: list[bool]
    state: np.ndarray | None
    infos: list[Any]


class GameBatch:
    def __init__(self, spec: GameBatchSpec, size: int, offset: int = 0) -> None:
        self._max_steps = spec.max_steps
        self._source = source = _as_teams(spec.source(range(offset, offset + size)), spec)
        for game in source.games:
            if isinstance(game, TurnGame):
                game.counts = spec.turn_rewards
        self._ends_if_stuck = spec.mask.if_empty == "end"
        first = source.preview()
        self._steps_per_round = source.games[0].steps_per_round(first) if source.games else 1
        wide = precision.Widening(spec.saved or {}, spec.has_float64)
        self._groups = {
            name: GroupState(name, ids, source, first, spec.mask, spec.max_items, wide, offset)
            for name, ids in sort_agents(source.agents, spec.groups).items()
        }
        if spec.mask.where not in (True, False) and not any(each.mask_source for each in self._groups.values()):
            raise ValueError(f"mask={spec.mask.where!r} is not a key of the observation or info, nor an attribute")
        self._get_state = None if source.state_space is None else source.getter("state")
        self._state_space = self._get_state and convert(source.state_space, "the state space", [])
        self._state = None if self._state_space is None else np.zeros((size, *source.state_space.shape), np.float32)
        self._steps = [0] * size
        self._done = [False] * size
        self._infos: list[Any] = [{}] * size

    def describe(self) -> Description:
        found = [self._source.find(objections.to_running_statistics), objections.to_unlike_copies(self._source)]
        limits = [self._max_steps, self._source.of_single(time_limit), *(g.step_limit for g in self._source.games[:1])]
        return Description(
            groups={name: each.group for name, each in self._groups.items()},
            mask_sources={name: each.mask_source for name, each in self._groups.items() if each.mask_source},
            state_space=self._state_space,
            steps_per_round=self._steps_per_round,
            step_limit=min(filter(None, limits), default=None),
            restarts_singly=self._source.restarts_singly,
            repeats_seeds=all(game.repeats_seeds for game in self._source.games),
            objections=[*filter(None, (*found, *(each.objection for each in self._groups.values())))],
        )

    def reset(self, seeds: Mapping[int, int | None]) -> StepArrays:
        """Restart the envs whose indices are the keys, which may be none."""
        for env, step in self._source.reset(seeds) if seeds else ():
            self._steps[env] = 0
            for each in self._groups.values():
                each.forget(env)
            self._write(env, step)
        return self._take()

    def step(self, leaves: Mapping[str, Sequence[np.ndarray]]) -> StepArrays:
        """Step the envs that are not done. `leaves` has each group's actions, one array per leaf of its space."""
        actions: list[dict[Hashable, Any] | None] = [None if done else {} for done in self._done]
        for name, each in self._groups.items():
            each.actions(leaves[name], actions)
        for env, step in self._source.step(actions):
            if actions[env]:
                self._steps[env] += 1
            timeout = self._steps[env] == self._max_steps
            self._write(env, replace(step, acting=(), done=True) if timeout else step)
            if self._ends_if_stuck and any(each.is_stuck(env) for each in self._groups.values()):
                self._write(env, replace(step, acting=(), terminated=self._source.agents, done=True))
        return self._take()

    def render(self, env: int | None) -> Any:
        render = self._source.getter("render")
        return None if render is None or env is None else render(env)

    def close(self) -> None:
        self._source.close()

    def _write(self, env: int, step: GameStep) -> None:
        if not isinstance(step.obs, MAPPINGS):
            raise ValueError(f"a multi-agent env must give a dict of observations, got a {type(step.obs).__name__}")
        for agent in step.acting:
            if agent not in self._source.agents:
                raise ValueError(
                    f"agent {agent!r} appeared, but is not among possible_agents: {list(self._source.agents)}"
                )
        for each in self._groups.values():
            each.write(env, step)
        self._done[env] = step.done
        self._infos[env] = preserved(step.infos.get(SOLO, step.infos))
        if self._get_state is not None and self._state is not None:
            if not step.done:
                self._state[env] = self._get_state(env)
                return
            with contextlib.suppress(Exception):  # It may have torn its world down. Then the state before stands.
                if np.isfinite(state := np.reshape(self._get_state(env), self._state.shape[1:])).all():
                    self._state[env] = state

    def _take(self) -> StepArrays:
        state = None if self._state is None else self._state.copy()
        return StepArrays(
            {name: each.take() for name, each in self._groups.items()}, [*self._done], state, [*self._infos]
        )


def _as_teams(source: Source, spec: GameBatchSpec) -> Source:
    """A Gymnasium env with an entry for each agent holds a team if `groups`, its `n_agents` or its rewards say so."""
    if source.agents.keys() != {SOLO} or (entries := Entries.of(*source.agents[SOLO])) is None:
        return source
    if isinstance(spec.groups, Mapping):
        is_team = [*spec.groups.values()] not in ([[SOLO]], [(SOLO,)])
    elif spec.saved is not None:
        is_team = [group.ids for group in spec.saved.values()] != [(SOLO,)]
    else:
        is_team = 1 < len(entries.agents) == source.find(_agent_count) or _rewards_each(source, entries, spec)
    return source.as_teams(entries) if is_team else source


def _agent_count(env: Any) -> int | None:
    counts = (getattr(owner_of(env, name), name, None) for name in ("n_agents", "num_agents"))
    return next((int(count) for count in counts if isinstance(count, int | np.integer)), None)


def _rewards_each(source: Source, entries: Entries, spec: GameBatchSpec) -> bool:
    """Whether an env with Tuple spaces gives a reward for each entry. It takes one legal step to tell."""
    if not source.games or not all("Tuple" in kind_of(space) for space in source.agents[SOLO]):
        return False
    trial = TeamGame(source.games[0].env, entries)
    with contextlib.suppress(ValueError):  # If the fault is the env's, it will come up again.
        batch = GameBatch(replace(spec, source=lambda _: GameList([trial]), groups=None), 1)
        groups, first = batch.describe().groups, batch.reset({0: 0})
        batch.step({name: _any_legal(group, first.frames[name]) for name, group in groups.items()})
    return trial.rewards_each


def _any_legal(group: Group, arrays: GroupArrays) -> list[np.ndarray]:
    rules, acting = ActionRules(group, torch.device("cpu")), torch.from_numpy(arrays.acting)
    masks = [None if mask is None else torch.from_numpy(mask) for mask in arrays.masks]
    action = rules.sample(Frame.start(None, rules.heads.join_masks(masks), acting, acting), [0])
    return [part.numpy() for part in spaces.split(group.action_space, action, "action")]
