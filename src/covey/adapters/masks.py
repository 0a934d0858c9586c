"""Finding an env's action masks, wherever its library keeps them."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from covey.adapters.game_sources import Getter, Source, arguments_needed, owner_of
from covey.adapters.games import MAPPINGS, SOLO, GameStep, TurnGame, layers
from covey.adapters.pymarl import MASK_METHOD, PyMarlGame
from covey.core.heads import Heads
from covey.core.spaces import Space
from covey.util.nested import Path, label

USUAL_KEY = "action_mask"
_USUAL_CANDIDATES = (("obs", USUAL_KEY), ("info", USUAL_KEY), ("env", "action_masks"), ("env", USUAL_KEY))
_AGENT_PARAMETER = re.compile("agent|player")

Reader: TypeAlias = Callable[[int, GameStep, Hashable], Any]
"""The mask of an agent in the env of that index, or None if it was given none."""


@dataclass(frozen=True, kw_only=True)
class MaskOptions:
    """See `covey.make`."""

    where: str | Callable[[Any], Any] | bool = True
    inverted: bool = False
    parents: Mapping[Path, Path] | None = None
    if_empty: Literal["raise", "end"] = "raise"

    def candidates(self) -> list[tuple[str, Any]]:
        """Where to look: in "obs", "info" or "env", and under what key."""
        if callable(self.where):
            return [("env", self.where)]
        if not isinstance(self.where, str):
            return list(_USUAL_CANDIDATES) if self.where else []
        holder, dot, key = self.where.partition(".")
        if dot and holder in ("obs", "info", "env"):
            return [(holder, key)]
        return [(holder, self.where) for holder in ("obs", "info", "env")]


def find_readers(source: Source, first: GameStep, ids: Sequence[Hashable], options: MaskOptions) -> dict[str, Reader]:
    """For each mask of these agents, by the name that the `mask` option would give it.

    An info may come from any agent that has joined.
    """
    is_own = options.where in (True, MASK_METHOD, f"env.{MASK_METHOD}")
    if is_own and source.games and isinstance(source.games[0], PyMarlGame):
        return {f"env.{MASK_METHOD}": partial(_from_step, "infos", MASK_METHOD)}
    readers: dict[str, Reader] = {}
    for holder, key in options.candidates():
        name = f"{holder}.{getattr(key, '__name__', key)}"
        if holder == "obs":
            if key in keys_of(source.agents[ids[0]][0]) or any(_entry(first.obs.get(i), key) is not None for i in ids):
                readers[name] = partial(_from_step, "obs", key)
        elif holder == "info":
            if any(_entry(info, key) is not None for info in first.infos.values()):
                readers[name] = partial(_from_step, "infos", key)
        elif read := in_env(source, key, explicit=options.where is not True):
            readers[name] = read
    return readers


def in_env(source: Source, key: str | Callable[[Any], Any], *, explicit: bool) -> Reader | None:
    """An attribute, a function of the env, or a method, which may take the agent.

    Unless the user was `explicit`, a method's parameter must be named for that: Taxi's takes a state.
    """
    get = source.getter(key)
    if get and (entries := source.entries):
        return partial(_from_env, lambda env: entries.by_agent(masks := get(env)) or masks)
    if not source.games or SOLO in source.agents:
        return get and partial(_from_env, get)
    game, owners = source.games[0], [] if callable(key) else [owner_of(each.env, key) for each in source.games]
    if get is None:
        needed = [] if owners[0] is None else arguments_needed(getattr(owners[0], str(key)))
        takes_agent = len(needed) == 1 and (explicit or _AGENT_PARAMETER.search(needed[0]))
        return partial(_by_asking, [getattr(owner, str(key)) for owner in owners]) if takes_agent else None
    if owners and hasattr(owners[0], "agent_selection") and not isinstance(game, TurnGame):
        # Set on a wrapper that only passes it on, it would hide the env's own from then on.
        selectors = [[x for x in layers(each) if "agent_selection" in vars(x)] or [each] for each in owners]
        return partial(_in_turn, get, [found[0] for found in selectors])
    return partial(_from_env, get)


def keys_of(space: Any) -> Mapping[str, Any]:
    parts = getattr(space, "spaces", None)
    return parts if isinstance(parts, Mapping) else {}


def infer_parents(action_space: Space, mask: Any) -> dict[Path, Path]:
    """A head whose mask is a table depends on the one other head that has as many choices as it has rows."""
    choices = [head for head in Heads(action_space, {}) if head.is_single_choice]
    parents = {}
    for head in choices:
        part = mask
        for key in head.path:
            if isinstance(part, Mapping):
                part = part.get(key)
            elif isinstance(part, tuple | list) and isinstance(key, int) and key < len(part):
                part = part[key]
            else:
                part = None
        if head.path and part is not None and np.ndim(part) == 2:
            fitting = [other.path for other in choices if other is not head and other.n == len(part)]
            if len(fitting) != 1:
                raise ValueError(
                    f"the mask of {label('action', head.path)} is a table of {len(part)} rows, and "
                    f"{len(fitting)} other "
                    f"heads have that many choices. Say which picks the row: mask_parents={{{head.path}: (...,)}}"
                )
            parents[head.path] = fitting[0]
    return parents


def _from_step(field: str, key: str, _env: int, step: GameStep, agent: Hashable) -> Any:
    return _entry(getattr(step, field).get(agent), key)


def _entry(values: Any, key: str) -> Any:
    """Dots lead into nested dicts."""
    if not isinstance(values, MAPPINGS):
        return None
    if (found := values.get(key)) is not None or "." not in key:
        return found
    outer, _, rest = key.partition(".")
    return _entry(values.get(outer), rest)


def _by_asking(methods: Sequence[Callable[[Hashable], Any]], env: int, step: GameStep, agent: Hashable) -> Any:
    return methods[env](agent) if agent in step.acting else None


def _in_turn(get: Getter, owners: Sequence[Any], env: int, step: GameStep, agent: Hashable) -> Any:
    """A turn-based env that a wrapper has made parallel gives the mask of whoever it has selected."""
    selected, owners[env].agent_selection = owners[env].agent_selection, agent
    try:
        return _from_env(get, env, step, agent) if agent in step.acting else None
    finally:
        owners[env].agent_selection = selected


def _from_env(get: Getter, env: int, step: GameStep, agent: Hashable) -> Any:
    """What the env itself offers is keyed by agent, or else is the mask of whoever is acting."""
    masks = get(env)
    if agent == SOLO and SOLO in step.obs:
        return masks
    if isinstance(masks, Mapping) and (not masks or any(key in step.obs for key in masks)):
        return masks.get(agent)
    return masks if agent in step.acting else None
