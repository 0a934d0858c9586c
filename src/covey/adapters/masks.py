"""Finding an env's action masks, wherever its library keeps them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from covey.adapters.games import MAPPINGS, SOLO, Moment
from covey.adapters.sources import Getter, Source
from covey.core.heads import Heads
from covey.core.nested import Path, label
from covey.core.spaces import Space

USUAL_KEY = "action_mask"
_USUAL_PLACES = (("obs", USUAL_KEY), ("info", USUAL_KEY), ("env", "action_masks"), ("env", USUAL_KEY))


@dataclass(frozen=True, kw_only=True)
class MaskOptions:
    """See `covey.make`."""

    where: str | Callable[[Any], Any] | bool = True
    inverted: bool = False
    parents: Mapping[Path, Path] | None = None

    def places(self) -> list[tuple[str, Any]]:
        if callable(self.where):
            return [("env", self.where)]
        if not isinstance(self.where, str):
            return list(_USUAL_PLACES) if self.where else []
        place, dot, key = self.where.partition(".")
        if dot and place in ("obs", "info", "env"):
            return [(place, key)]
        return [(place, self.where) for place in ("obs", "info", "env")]


class Place(NamedTuple):
    name: str
    """As the `mask` option would name it."""
    read: Callable[[int, Moment, Hashable], Any]
    """The mask of an agent in the env of that index, or None if it was given none."""


def find_places(source: Source, first: Moment, agent: Hashable, options: MaskOptions) -> list[Place]:
    """Every place in which this agent has a mask. An info may come from any agent that has joined."""
    places = []
    for place, key in options.places():
        name = f"{place}.{getattr(key, '__name__', key)}"
        if place == "obs" and key in keys_of(source.agents[agent][0]):
            places.append(Place(name, partial(_from_obs, key)))
        elif place == "info" and any(_from_info(key, 0, first, other) is not None for other in first.infos):
            places.append(Place(name, partial(_from_info, key)))
        elif place == "env" and (get := source.getter(key)):
            places.append(Place(name, partial(_from_env, get)))
    return places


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
            else:
                part = (
                    part[key] if isinstance(part, tuple | list) and isinstance(key, int) and key < len(part) else None
                )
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


def _from_obs(key: str, _env: int, moment: Moment, agent: Hashable) -> Any:
    obs = moment.obs.get(agent)
    return obs.get(key) if isinstance(obs, MAPPINGS) else None


def _from_info(key: str, _env: int, moment: Moment, agent: Hashable) -> Any:
    info = moment.infos.get(agent)
    return info.get(key) if isinstance(info, MAPPINGS) else None


def _from_env(get: Getter, env: int, moment: Moment, agent: Hashable) -> Any:
    """What the env itself offers is keyed by agent, or else is the mask of whoever is acting."""
    masks = get(env)
    if agent == SOLO and SOLO in moment.obs:
        return masks
    if isinstance(masks, Mapping) and (not masks or any(key in moment.obs for key in masks)):
        return masks.get(agent)
    return masks if agent in moment.acting else None
