"""Sorting an env's agents into groups, and packing each group's values into arrays ``[env, agent, ...]``."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces as gym

from covey.adapters import masks, objections, observations, precision
from covey.adapters.foreign_spaces import convert
from covey.adapters.game_sources import Source
from covey.adapters.games import GameStep
from covey.adapters.masks import MaskOptions
from covey.core import spaces
from covey.core.actions import as_members
from covey.core.heads import Head, require_binary
from covey.core.raw import RawForm
from covey.core.step import Group, heads_of
from covey.util import options
from covey.util.nested import Path, label
from covey.util.resources import require_memory

_ARRAY_COPIES = 4  # ours, this step's, the last one's and the final one's


class GroupArrays(NamedTuple):
    """A group's part of a step: the fields of a `Frame`."""

    obs: list[np.ndarray]
    """One for each leaf of the space."""
    masks: list[np.ndarray | None]
    """One for each head; or none at all, if the env has no masks."""
    alive: np.ndarray
    acting: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


def sort_agents(
    agents: Mapping[Hashable, tuple[Any, Any]], given: Mapping[str, Sequence[Hashable]] | None
) -> dict[str, list[Hashable]]:
    """The ids in each group: as `given`, or else by name prefix and spaces."""
    if given is not None:
        return _check_groups(agents, given)
    groups: dict[str, list[Hashable]] = {}
    for agent, both in agents.items():
        name = prefix = re.sub(r"\W+", "_", re.sub(r"[\W_]*\d+$", "", str(agent))) or "agents"
        for number in range(2, len(agents) + 2):
            if name not in groups or agents[groups[name][0]] == both:
                break
            name = f"{prefix}{number}"
        groups.setdefault(name, []).append(agent)
    return {"agents": list(agents)} if len(groups) == 1 else groups


class _LatestValues:
    """The latest values of one leaf of a group's observation."""

    def __init__(self, path: Path, leaf: spaces.Leaf, batch: tuple[int, int]) -> None:
        self.name, self._shape = label("obs", path), leaf.shape or ()
        self._dtype = np.dtype(np.float32 if isinstance(leaf, gym.MultiBinary) else leaf.dtype)  # Ready for a network.
        self._is_whole = self._dtype.kind != "f"
        self.array = np.empty((*batch, *self._shape), self._dtype)
        self.blank = np.asarray(getattr(leaf, "start", 0), self._dtype)
        self.rule: tuple[str, Callable[[np.ndarray], np.ndarray]] | None = None
        """What each value must be, and a function that tells which are."""
        if isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
            self._end = np.asarray(leaf.start + (leaf.n if isinstance(leaf, gym.Discrete) else leaf.nvec))
            self.rule = "in its space", self._are_choices
        elif not self._is_whole:
            self.rule = "finite", np.isfinite

    def write(self, at: tuple[int, int], part: Any) -> None:
        kind = type(part)
        shape = part.shape if kind is np.ndarray else () if kind is int else np.shape(part)
        if shape != self._shape or part is None:
            found = "None" if part is None else list(shape)
            raise ValueError(f"{self.name} must have shape {list(self._shape)}, got {found}")
        self.array[at] = part
        if self._is_whole and getattr(part, "dtype", self._dtype) != self._dtype and (self.array[at] != part).any():
            raise ValueError(f"{self.name} has values that its space's {self._dtype} cannot hold")

    def _are_choices(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.blank) & (values < self._end)


class GroupState:
    """One group in a batch of envs. It keeps the latest of everything that the envs have said about it."""

    def __init__(
        self,
        name: str,
        ids: Sequence[Hashable],
        source: Source,
        first: GameStep,
        mask: MaskOptions,
        max_items: Any,
        widening: precision.Widening,
        offset: int,
    ) -> None:
        self._columns = list(enumerate(ids))
        self._offset = offset  # of this batch's envs within the whole one
        self._readers = masks.find_readers(source, first, ids, mask)
        self._may_appear = mask.where is True and not self._readers
        self.mask_source = " and ".join(self._readers)
        present = [agent for agent in ids if first.obs.get(agent) is not None]
        example = first.obs[present[0]] if present else None
        observation_space, raw = observations.read_space(source.agents[ids[0]][0], example, mask, max_items)
        observation_space, raw = widening.apply(name, source.agents[ids[0]][0], observation_space, raw, example)
        action_space = convert(source.agents[ids[0]][1], "the action space")
        examples = (read(0, first, agent) for read in self._readers.values() for agent in ids if agent in first.acting)
        parents = masks.infer_parents(action_space, next(examples, None)) if mask.parents is None else mask.parents
        self.group = Group(name, len(ids), observation_space, action_space, parents=parents, ids=tuple(ids), raw=raw)
        self._heads = heads_of(self.group)
        agent = next((agent for agent in ids if agent in first.acting), (present or ids)[0])
        self.objection = objections.to_unread_mask(source, first, agent, self._heads) if self._may_appear else None
        self._plain = not isinstance(observation_space, gym.Dict | gym.Tuple) and raw == RawForm(inverted=raw.inverted)
        self._action_leaves = [leaf for _, leaf in spaces.leaves(action_space)]
        self._nested_actions = isinstance(action_space, gym.Dict | gym.Tuple)

        self._batch = batch = (source.size, len(ids))
        leaves = list(spaces.leaves(observation_space))
        per_agent = sum(np.zeros(leaf.shape or (), leaf.dtype).nbytes for _, leaf in leaves)
        require_memory(_ARRAY_COPIES * per_agent * source.size * len(ids), f"{source.size:,} envs")
        self._obs = [_LatestValues(path, leaf, batch) for path, leaf in leaves]
        self._masks = [
            np.ones((*batch, *self._heads.mask_shape(head)), np.float32) if head.n else None
            for head in (self._heads if self._readers else ())
        ]
        self._masked = [(i, array) for i, array in enumerate(self._masks) if array is not None]
        self._alive, self._acting, self._gone = np.zeros((3, *batch), bool)
        self._clear_outcome()

    def forget(self, env: int) -> None:
        """Before a new episode."""
        self._alive[env] = self._acting[env] = self._gone[env] = False
        for latest in self._obs:
            latest.array[env] = latest.blank

    def write(self, env: int, step: GameStep) -> None:
        for k, agent in self._columns:
            at = (env, k)
            if agent in step.obs:
                if (obs := step.obs[agent]) is not None or agent in step.acting:  # Or else its last one stands.
                    self._write_obs(at, obs)
                if self._readers:
                    self._write_mask(at, step, agent)
                elif self._may_appear and isinstance(info := step.infos.get(agent), dict) and masks.USUAL_KEY in info:
                    raise ValueError(
                        f"{self._locate(at)}: info has an {masks.USUAL_KEY} now, but had none after reset. "
                        "Give it there too, or pass mask=False"
                    )
            if agent in step.rewards:
                reward = step.rewards[agent]
                self._reward[at] = reward if isinstance(reward, (float, int)) else self._number(at, reward)
            if agent in step.acting:
                if not self._acting[at]:
                    self._acting[at], self._alive[at], self._gone[at] = True, True, False
                continue
            self._acting[at] = False
            if agent in step.terminated or agent in step.truncated or step.done:
                if self._alive[at] or (agent in step.rewards and not self._gone[at]):
                    (self._terminated if agent in step.terminated else self._truncated)[at] = True
                    self._alive[at] = self._acting[at] = step.done  # At an episode's end, as in `final`.
                    self._gone[at] = True
            elif agent in step.obs and not self._gone[at]:
                self._alive[at] = True

    def is_stuck(self, env: int) -> bool:
        """Whether an agent that is to act there has no legal action."""
        if not self._masked:
            return False
        heads = list(self._heads)
        # [head, agent]: whether some entry of the head has no choice at all
        empty = np.array([_is_empty(array[env], heads[i]) for i, array in self._masked])
        optional = np.array([heads[i].may_be_empty for i, _ in self._masked])
        return bool((self._acting[env] & (empty[~optional].any(0) | empty.all(0))).any())

    def actions(self, leaves: Sequence[np.ndarray], into: Sequence[dict[Hashable, Any] | None]) -> None:
        """Add the acting agents' actions to each env's dict, as Gymnasium's own samples would be."""
        columns = [
            part.tolist() if isinstance(leaf, gym.Discrete) else as_members(leaf, part)
            for part, leaf in zip(leaves, self._action_leaves)  # noqa: B905 (strict is slow)
        ]
        for env, acting in enumerate(self._acting.tolist()):
            if (actions := into[env]) is None:
                continue
            for k, agent in self._columns:
                if acting[k]:
                    actions[agent] = self._nested(columns, env, k) if self._nested_actions else _own(columns[0], env, k)

    def take(self) -> GroupArrays:
        """Checked arrays, which are the caller's to keep. Rewards and endings then start from nothing again."""
        self._require("the reward", self._reward, "finite", np.isfinite)
        for latest in self._obs:
            if latest.rule:
                self._require(latest.name, latest.array, *latest.rule)
        arrays = GroupArrays(
            [latest.array.copy() for latest in self._obs],
            [None if mask is None else self._legal(mask) for mask in self._masks],
            self._alive.copy(),
            self._acting.copy(),
            self._reward,
            self._terminated,
            self._truncated,
        )
        self._clear_outcome()
        return arrays

    def _clear_outcome(self) -> None:
        self._reward = np.zeros(self._batch, np.float32)
        self._terminated, self._truncated = np.zeros(self._batch, bool), np.zeros(self._batch, bool)

    def _nested(self, columns: Sequence[Any], env: int, k: int) -> Any:
        return spaces.nest(self.group.action_space, [_own(column, env, k) for column in columns])

    def _write_obs(self, at: tuple[int, int], obs: Any) -> None:
        try:
            if self._plain:
                self._obs[0].write(at, obs)
            else:
                parts = spaces.split(self.group.observation_space, self.group.raw.strip(obs), "obs")
                for latest, part in zip(self._obs, parts):  # noqa: B905 (strict is slow)
                    latest.write(at, part)
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{self._locate(at)}: {error}") from None

    def _write_mask(self, at: tuple[int, int], step: GameStep, agent: Hashable) -> None:
        agreed, first = None, ""
        for name, read in self._readers.items():
            if (raw := read(at[0], step, agent)) is None:
                continue
            try:
                parts = self._heads.read_masks(raw, (), np.asarray, name, inverted=self.group.raw.inverted)
            except ValueError as error:
                raise ValueError(f"{self._locate(at)}: {error}") from None
            if agreed is None:
                agreed, first = parts, name
            elif agent in step.acting and not all(map(np.array_equal, parts, agreed)):
                raise ValueError(
                    f"{self._locate(at)}: the masks in {first} and {name} disagree. Choose one, such as mask={first!r}"
                )
        for i, array in self._masked:
            part = None if agreed is None else agreed[i]
            array[at] = 1 if part is None else 1.0 - part if self.group.raw.inverted else part

    def _number(self, at: tuple[int, int], reward: Any) -> float:
        try:
            return float(reward.item() if isinstance(reward, np.ndarray) else reward)
        except (TypeError, ValueError):
            raise ValueError(f"{self._locate(at)}: the reward must be one number, got {reward!r}") from None

    def _legal(self, mask: np.ndarray) -> np.ndarray:
        legal = mask.astype(bool)
        if np.count_nonzero(legal != mask):
            require_binary(mask, f"the mask in {self.mask_source}")
        return legal

    def _require(self, name: str, values: np.ndarray, rule: str, follow: Callable[[np.ndarray], np.ndarray]) -> None:
        good = follow(values)
        if np.count_nonzero(good) < good.size:  # On small arrays, `all` takes three times as long.
            at = tuple(np.argwhere(~good)[0])
            raise ValueError(f"{self._locate(at)}: {name} must be {rule}, got {values[at]}")

    def _locate(self, at: Sequence[int]) -> str:
        return f"env {self._offset + at[0]}, agent {self.group.name}_{at[1]}"


def _own(column: Any, env: int, k: int) -> Any:
    """A Box without axes still gets an array."""
    return column[env][k] if type(column) is list else column[env, k, ...]


def _is_empty(mask: np.ndarray, head: Head) -> np.ndarray:
    """``[agent]``, for a mask ``[agent, ..., n]``. A conditional head's is empty if all its rows are."""
    lacking = ~mask.any(-1).reshape(len(mask), -1)
    return np.asarray(lacking.any(1) if head.parent is None else lacking.all(1))


def _check_groups(agents: Mapping[Hashable, tuple[Any, Any]], given: Any) -> dict[str, list[Hashable]]:
    if not isinstance(given, Mapping) or not all(isinstance(ids, list | tuple) and ids for ids in given.values()):
        raise ValueError(f"groups must map each group's name to a list of agent ids, got {given!r}")
    listed = [agent for ids in given.values() for agent in ids]
    for agent in [*listed, *agents]:
        if agent not in agents:
            raise options.unknown("agent", agent, map(str, agents))
        if listed.count(agent) != 1:
            raise ValueError(f"groups must list each agent once, but has {agent!r} {listed.count(agent)} times")
    for name, ids in given.items():
        if not isinstance(name, str) or not name.isidentifier():
            raise ValueError(f"a group's name must be letters, digits and underscores, got {name!r}")
        if odd := [agent for agent in ids if agents[agent] != agents[ids[0]]]:
            raise ValueError(f"{ids[0]!r} and {odd[0]!r} have different spaces, so both cannot be in group {name!r}")
    return {name: list(ids) for name, ids in given.items()}
