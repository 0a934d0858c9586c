"""Sorting an env's agents into groups, and packing each group's values into arrays ``[env, agent, ...]``."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from covey.adapters import masks
from covey.adapters.foreign_spaces import convert
from covey.adapters.games import Moment
from covey.adapters.masks import MaskOptions
from covey.adapters.sources import Source
from covey.core import options, spaces
from covey.core.heads import require_binary
from covey.core.nested import Path, label
from covey.core.raw import RawForm
from covey.core.resources import require_memory
from covey.core.step import Group, heads_of

_USUAL_INNER_KEYS = ({"observation"}, {"observations"})
_ARRAY_COPIES = 4  # ours, this step's, the last one's and the final one's

Arrays = dict[str, Any]
"""A group's part of a step: the fields of a `Frame`, with a list of arrays for `obs` and for `mask`."""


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


class Team:
    """One group in a batch of envs. It keeps the latest of everything that the envs have said about it."""

    def __init__(
        self, name: str, ids: Sequence[Hashable], source: Source, first: Moment, mask: MaskOptions, offset: int
    ) -> None:
        self._columns = list(enumerate(ids))
        self._offset = offset  # of this batch's envs within the whole one
        self._places = masks.find_places(source, first, ids[0], mask)
        self._may_appear = mask.where is True and not self._places
        self.mask_source = " and ".join(place.name for place in self._places)
        observation_space, raw = _split_space(source.agents[ids[0]][0], mask)
        action_space = convert(source.agents[ids[0]][1], "the action space")
        examples = (place.read(0, first, agent) for place in self._places for agent in ids if agent in first.acting)
        parents = masks.infer_parents(action_space, next(examples, None)) if mask.parents is None else mask.parents
        self.group = Group(name, len(ids), observation_space, action_space, parents=parents, ids=tuple(ids), raw=raw)
        self._heads = heads_of(self.group)
        self._leaves = list(spaces.leaves(observation_space))
        self._plain = not isinstance(observation_space, gym.Dict | gym.Tuple) and raw == RawForm(inverted=raw.inverted)

        batch = (source.size, len(ids))
        per_agent = sum(np.zeros(leaf.shape or (), leaf.dtype).nbytes for _, leaf in self._leaves)
        require_memory(_ARRAY_COPIES * per_agent * source.size * len(ids), f"{source.size:,} envs")
        self._blanks = [np.zeros(leaf.shape or (), leaf.dtype) + getattr(leaf, "start", 0) for _, leaf in self._leaves]
        self._obs = [np.empty((*batch, *(leaf.shape or ())), _dtype(leaf)) for _, leaf in self._leaves]
        self._masks = [
            np.ones((*batch, *self._heads.mask_shape(head)), np.float32) if head.n and self._places else None
            for head in self._heads
        ]
        self._alive, self._acting, self._terminated, self._truncated, self._gone = np.zeros((5, *batch), bool)
        self._reward = np.zeros(batch, np.float32)

    def forget(self, env: int) -> None:
        """Before a new episode."""
        self._alive[env] = self._gone[env] = False
        for array, blank in zip(self._obs, self._blanks, strict=True):
            array[env] = blank

    def write(self, env: int, moment: Moment) -> None:
        for k, agent in self._columns:
            at = (env, k)
            if agent in moment.obs:
                self._write_obs(at, moment.obs[agent])
                self._write_mask(at, moment, agent)
            if agent in moment.rewards:
                self._reward[at] = self._number(at, moment.rewards[agent])
            self._acting[at] = acting = agent in moment.acting
            if acting:
                self._alive[at], self._gone[at] = True, False
            elif agent in moment.terminated or agent in moment.truncated or moment.done:
                if self._alive[at] or (agent in moment.rewards and not self._gone[at]):
                    (self._terminated if agent in moment.terminated else self._truncated)[at] = True
                    self._alive[at] = self._acting[at] = moment.done  # At an episode's end, as in `final`.
                    self._gone[at] = True
            elif agent in moment.obs and not self._gone[at]:
                self._alive[at] = True

    def actions(self, leaves: Sequence[np.ndarray], into: Sequence[dict[Hashable, Any] | None]) -> None:
        """Add the acting agents' actions to each env's dict, as Gymnasium's own samples would be."""
        space = self.group.action_space
        columns = [
            part.tolist() if isinstance(leaf, gym.Discrete) else part.astype(leaf.dtype)
            for part, (_, leaf) in zip(leaves, spaces.leaves(space), strict=True)
        ]
        nested = isinstance(space, gym.Dict | gym.Tuple)
        for env, k in np.argwhere(self._acting).tolist():
            if (actions := into[env]) is not None:
                parts = [column[env][k] for column in columns]
                action = spaces.assemble(space, lambda *_, parts=parts: parts.pop(0)) if nested else parts[0]
                actions[self._columns[k][1]] = action

    def take(self) -> Arrays:
        """Checked copies of the arrays. Rewards and endings then start from nothing again."""
        self._check()
        outcome = {"reward": self._reward, "terminated": self._terminated, "truncated": self._truncated}
        arrays: Arrays = {name: array.copy() for name, array in outcome.items()}
        for array in outcome.values():
            array.fill(0)
        return arrays | {
            "obs": [array.copy() for array in self._obs],
            "mask": [None if array is None else array != 0 for array in self._masks],
            "alive": self._alive.copy(),
            "acting": self._acting.copy(),
        }

    def _write_obs(self, at: tuple[int, int], obs: Any) -> None:
        try:
            parts = (
                [obs] if self._plain else spaces.split(self.group.observation_space, self.group.raw.strip(obs), "obs")
            )
            for array, part, (path, _) in zip(self._obs, parts, self._leaves):  # noqa: B905 (strict is slow)
                shape = () if type(part) is int else np.shape(part)
                if shape != array.shape[2:] or part is None:
                    found = "None" if part is None else list(shape)
                    raise ValueError(f"{label('obs', path)} must have shape {list(array.shape[2:])}, got {found}")
                array[at] = part
                if (
                    array.dtype.kind != "f"
                    and getattr(part, "dtype", array.dtype) != array.dtype
                    and (array[at] != part).any()
                ):
                    raise ValueError(f"{label('obs', path)} has values that its space's {array.dtype} cannot hold")
        except (ValueError, TypeError, OverflowError) as error:
            raise ValueError(f"{self._locate(at)}: {error}") from None

    def _write_mask(self, at: tuple[int, int], moment: Moment, agent: Hashable) -> None:
        if self._may_appear and isinstance(info := moment.infos.get(agent), dict) and masks.USUAL_KEY in info:
            raise ValueError(
                f"{self._locate(at)}: info has an {masks.USUAL_KEY} now, but had none after reset. "
                "Give it there too, or pass mask=False"
            )
        if not self._places:
            return
        agreed: tuple[str, list[Any]] | None = None
        for place in self._places:
            if (raw := place.read(at[0], moment, agent)) is None:
                continue
            try:
                parts = self._heads.read_masks(raw, (), np.asarray, place.name)
            except ValueError as error:
                raise ValueError(f"{self._locate(at)}: {error}") from None
            if agreed and agent in moment.acting and not all(map(np.array_equal, parts, agreed[1])):
                raise ValueError(
                    f"{self._locate(at)}: the masks in {agreed[0]} and {place.name} disagree. "
                    f"Choose one, such as mask={agreed[0]!r}"
                )
            agreed = agreed or (place.name, parts)
        for i, array in enumerate(self._masks):
            if array is not None:
                part = agreed[1][i] if agreed else None
                array[at] = 1 if part is None else 1.0 - part if self.group.raw.inverted else part

    def _number(self, at: tuple[int, int], reward: Any) -> float:
        try:
            return float(reward.item() if isinstance(reward, np.ndarray) else reward)
        except (TypeError, ValueError):
            raise ValueError(f"{self._locate(at)}: the reward must be one number, got {reward!r}") from None

    def _check(self) -> None:
        faults = [("the reward must be finite", self._reward, ~np.isfinite(self._reward))]
        for array, (path, leaf) in zip(self._obs, self._leaves, strict=True):
            if isinstance(leaf, gym.Discrete | gym.MultiDiscrete):
                index, count = array - leaf.start, leaf.n if isinstance(leaf, gym.Discrete) else leaf.nvec
                faults.append((f"{label('obs', path)} must be in its space", array, (index < 0) | (index >= count)))
            elif array.dtype.kind == "f":
                faults.append((f"{label('obs', path)} must be finite", array, ~np.isfinite(array)))
        for rule, array, bad in faults:
            if bad.any():
                at = tuple(np.argwhere(bad)[0])
                raise ValueError(f"{self._locate(at)}: {rule}, got {array[at]}")
        for mask in self._masks:
            if mask is not None:
                require_binary(mask, f"the mask in {self.mask_source}")

    def _locate(self, at: Sequence[int]) -> str:
        return f"env {self._offset + at[0]}, agent {self.group.name}_{at[1]}"


def _dtype(leaf: spaces.Leaf) -> Any:
    return np.float32 if isinstance(leaf, gym.MultiBinary) else leaf.dtype  # Ready for a network.


def _split_space(space: Any, mask: MaskOptions) -> tuple[spaces.Space, RawForm]:
    """The space of the observation proper, and how to get at it."""
    parts = dict(masks.keys_of(space))
    keys = [key for place, key in mask.places() if place == "obs"] + [masks.USUAL_KEY] * (mask.where is not False)
    mask_key = next((key for key in keys if key in parts), None)
    parts.pop(mask_key or "", None)
    inner_key = next(iter(parts)) if mask_key and set(parts) in _USUAL_INNER_KEYS else None
    dropped: list[Path] = []
    if mask_key:
        space = parts[inner_key] if inner_key else type(space)(list(parts.items()))
    converted = convert(space, "the observation space", dropped)
    return converted, RawForm(
        mask_key=mask_key,
        mask_is_used=mask_key is None or ("obs", mask_key) in mask.places(),
        inner_key=inner_key,
        dropped=tuple(dropped),
        inverted=mask.inverted,
    )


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
