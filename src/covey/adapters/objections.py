"""Why results on an env would be wrong. Each function says that, with what to do about it; or gives None."""

import contextlib
import functools
import inspect
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from covey.adapters import masks
from covey.adapters.foreign_spaces import convert, kind_of
from covey.adapters.game_sources import Source, arguments_needed
from covey.adapters.games import GameStep, layers, looks_like_env
from covey.core.heads import Heads
from covey.core.spaces import Space

_LIKELY = re.compile(r"mask|legal|(valid|avail|allowed|feasible|possible|forbidden).*(action|move)", re.IGNORECASE)
_SURE = re.compile(r"(action|legal|valid).*mask|mask.*action", re.IGNORECASE)
_COMMAND = re.compile(r"_*(set|reset|update|apply|enable|disable|toggle|clear|use|add|remove|play|take|do|show|print)_")
_INVERTED = re.compile(r"illegal|invalid|forbidden|unavail|disallowed|infeasible|impossible", re.IGNORECASE)
_OBSERVATIONS = (
    "scales observations by running statistics that are not saved with the policy, so evaluation would see other "
    "values than training did. Remove it: covey normalises observations itself (normalize_obs=True)"
)
_REWARDS = (
    "scales rewards by running statistics, so the returns that are logged and scored would not be the env's. "
    "Remove it, and pass connectors=[covey.connectors.NormalizeRewards()]"
)


def to_running_statistics(env: Any) -> str | None:
    """A policy cannot take with it a wrapper that scales by them. One that is frozen is a fixed map."""
    for layer in layers(env):
        own, kinds = getattr(layer, "__dict__", {}), kind_of(layer)
        if not own.get("training" if "VecNormalize" in kinds else "_update_running_mean", True):
            continue
        observations = "obs_rms" in own and own.get("norm_obs", True)
        rewards = own.keys() & {"return_rms", "ret_rms"} and own.get("norm_reward", True)
        if faults := [_OBSERVATIONS] * bool(observations) + [_REWARDS] * bool(rewards):
            usual = "NormalizeObservation" if observations else "NormalizeReward"  # Only its attributes are at hand.
            return f"{type(layer).__name__ if looks_like_env(layer) else usual} {'. It also '.join(faults)}"
    return None


def to_unlike_copies(source: Source) -> str | None:
    """All the envs get the actions of the first one's space."""

    def actions(agents: Mapping[Hashable, tuple[Any, Any]]) -> dict[Hashable, Space]:
        return {agent: convert(space, "the action space") for agent, (_, space) in agents.items()}

    first = actions(source.agents)
    for game in source.games[1:]:
        if (own := actions(game.agents)) != first:
            return (
                f"this env's copies have different action spaces, {first} and {own}. Give them all the widest, and "
                "mask the actions that one lacks"
            )
    return None


def to_unread_mask(source: Source, first: GameStep, agent: Hashable, heads: Heads) -> str | None:
    """To what looks like a mask, in an env where none was found. `first` is what the first env's reset returned."""
    if not any(head.n for head in heads):
        return None
    for holder, values in (("obs", first.obs.get(agent)), ("info", first.infos.get(agent))):
        for key, value in _entries(values):
            if _LIKELY.search(key) and (_fits(value, heads) or _SURE.search(key)):
                return _advice(f"{holder}.{key}", heads, value)
            if _LIKELY.search(key) and holder == "info" and _lists_choices(value, heads):
                return _unread(f"{holder}.{key}", "mask=function, which makes a flag for each action from the env")
    return source.of_single(functools.partial(_in_env, source, first, agent, heads))


def _in_env(source: Source, first: GameStep, agent: Hashable, heads: Heads, env: Any) -> str | None:
    for layer in layers(env):
        space = getattr(layer, "observation_space", None)
        if layer is not env and masks.USUAL_KEY in masks.keys_of(_of_agent(space, agent)):
            return (
                f"{type(layer).__name__} has obs.{masks.USUAL_KEY}, but a wrapper hides it, so illegal actions could "
                "be chosen. Remove that wrapper, since covey flattens observations itself; or give the env's option "
                "mask=function, or to do without, mask=False"
            )
        for name in (name for name in dir(layer) if _LIKELY.search(name) and not _COMMAND.match(name)):
            value = None
            with contextlib.suppress(Exception):  # Only its name says that it is a mask.
                value = getattr(layer, name)
                if callable(value) and arguments_needed(value) and _SURE.search(name) and len(source.agents) == 1:
                    return _unread(f"env.{name}", f"mask=lambda env: env.unwrapped.{name}(...)")
                if (read := masks.in_env(source, name, explicit=True)) is not None:
                    value = read(0, first, agent)
            if _fits(value, heads) or _lists_choices(value, heads):
                return _advice(f"env.{name}", heads, value)
    return None


def _of_agent(space: Any, agent: Hashable) -> Any:
    with contextlib.suppress(LookupError, NotImplementedError):
        return space(agent) if inspect.isroutine(space) or hasattr(space, "cache_info") else space
    return None


def _entries(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items() if isinstance(values, Mapping) else ():
        yield f"{prefix}{key}", value
        yield from _entries(value, f"{prefix}{key}.")


def _fits(value: Any, heads: Heads) -> bool:
    with contextlib.suppress(ValueError, TypeError):
        parts = [part for part in heads.read_masks(value, (), np.asarray, "") if part is not None]
        return bool(parts) and all(np.isin(part, (0, 1)).all() for part in parts)
    return False


def _lists_choices(value: Any, heads: Heads) -> bool:
    head, *others = heads
    listed = list(value) if isinstance(value, list | tuple | set | np.ndarray) and np.iterable(value) else []
    whole = bool(listed) and all(isinstance(each, int | np.integer) and 0 <= each < head.n for each in listed)
    return whole and head.is_single_choice and not others


def _advice(where: str, heads: Heads, value: Any) -> str:
    if where.startswith("env.") and not _fits(value, heads):
        size, name = next(iter(heads)).n, where.removeprefix("env.")
        return _unread(where, f"mask=lambda env: [a in env.unwrapped.{name}() for a in range({size})]")
    return _unread(where, f"mask={where!r}" + ", invert_mask=True" * bool(_INVERTED.search(where)))


def _unread(where: str, option: str) -> str:
    return (
        f"{where} looks like an action mask, but is not read, so illegal actions could be chosen. "
        f"To use it, give the env's option {option}; if it is none, or a connector reads it, mask=False"
    )
