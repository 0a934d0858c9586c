"""An expert's steps: read from the user's episodes, or recorded as it plays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.core import spaces
from covey.core.actions import ActionRules
from covey.core.env import Env, locate
from covey.core.step import Group, Step, heads_of
from covey.util import nested, options
from covey.util.nested import Nested
from covey.util.resources import require_memory

_FIELDS = ("obs", "action", "mask", "alive", "acting", "reward", "position")
_FORM = (
    "a list of episodes, each a dict with obs and action that lead with [time, agent], or such a dict for each group"
)


class RecordedEpisodes(NamedTuple):
    """Episodes, one after another."""

    rows: dict[str, dict[str, Nested]]
    """For each group, the `_FIELDS` as ``[step, agent, ...]``. The reward is the one that follows the action."""
    is_last: Tensor
    """``[step]``: it ends its episode."""


def read(env: Env, episodes: Sequence[Any]) -> RecordedEpisodes:
    found = [_read_episode(env, episode, f"episode {i}") for i, episode in enumerate(episodes)]
    if not found:
        raise ValueError(f"a recording is {_FORM}, but this one is empty")
    try:
        rows = nested.apply(lambda *each: torch.cat(each), *found)
    except ValueError:
        raise ValueError("every episode must have masks and positions, or else none") from None
    ends = torch.tensor([len(next(iter(each.values()))["alive"]) for each in found], device=env.device).cumsum(0)
    return RecordedEpisodes(rows, torch.isin(torch.arange(1, int(ends[-1]) + 1, device=env.device), ends))


@torch.no_grad()
def record(env: Env, step: Step, act: Callable[[Step], Any], steps: int, *, positions: bool) -> RecordedEpisodes:
    """That many `steps` in all, from the env's latest `step` on."""
    length, rules = -(-steps // env.num_envs), {name: ActionRules(g, env.device) for name, g in env.groups.items()}
    kept: Nested = None  # [env, time, ...]
    for time in range(length):
        if positions:
            locate(step)
        given = act(step)
        given = dict.fromkeys(step, given) if len(step) == 1 and not isinstance(given, Mapping) else given
        if not isinstance(given, Mapping) or not given.keys() >= step.keys():
            raise ValueError(f"the expert must give a dict of actions with the keys {list(step)}")
        actions = {name: own.checked(given[name], step[name].acting) for name, own in rules.items()}
        before, step = step, env.step(actions)
        rows = {
            name: {field: getattr(frame, field) for field in ("obs", "mask", "alive", "acting")}
            | {"action": actions[name], "reward": step[name].reward, "position": frame.position if positions else None}
            for name, frame in before.items()
        }
        now = [rows, step.done | (time == length - 1)]
        if kept is None:
            require_memory(length * nested.size_in_bytes(now), f"a recording of steps={steps:,}", env.device)
            kept = nested.apply(lambda x: x.new_empty(len(x), length, *x.shape[1:]), now)
        nested.apply(lambda whole, x, time=time: whole[:, time].copy_(x), kept, now)
    return RecordedEpisodes(*nested.apply(lambda x: x.flatten(0, 1), kept))


def _read_episode(env: Env, episode: Any, name: str) -> dict[str, dict[str, Nested]]:
    if isinstance(episode, Mapping) and len(env.groups) == 1 and episode.keys() != env.groups.keys():
        episode = dict.fromkeys(env.groups, episode)
    if not isinstance(episode, Mapping) or episode.keys() != env.groups.keys():
        raise ValueError(f"a recording is {_FORM}: {list(env.groups)}. But {name} is not")
    parts = {key: _read_group(env, group, episode[key], f"{name} of {key!r}") for key, group in env.groups.items()}
    if len({len(part["alive"]) for part in parts.values()}) > 1:
        raise ValueError(f"the groups of {name} have different numbers of steps")
    return parts


def _read_group(env: Env, group: Group, given: Any, name: str) -> dict[str, Nested]:
    """``[time, agent, ...]``. A lone agent's axis may be left out, and `obs` may have the last observation too."""
    for key in given if isinstance(given, Mapping) else ():
        if key not in _FIELDS:
            raise options.unknown(f"field of {name}:", key, _FIELDS)
    if not isinstance(given, Mapping) or not {"obs", "action"} <= given.keys():
        raise ValueError(f"a recording is {_FORM}. But {name} is not")

    def lead(space: spaces.Space, key: str) -> tuple[int, ...]:
        part = spaces.as_tensor(spaces.split(space, given[key], f"{name}: {key}")[0], None, env.device, name)
        return tuple(part.shape[: part.ndim - len(next(spaces.leaves(space))[1].shape or ())])

    batch, seen = lead(group.action_space, "action"), lead(group.observation_space, "obs")
    if not batch or not batch[0] or batch[1:] not in ((group.size,), () if group.size == 1 else None):
        raise ValueError(f"{name}: action must lead with [time, {group.size}], got {list(batch)}")
    seen = seen if seen == (batch[0] + 1, *batch[1:]) else batch

    def plain(key: str, default: Tensor, *shape: int) -> Tensor:
        found = given.get(key)
        return default if found is None else spaces.as_tensor(found, (*batch, *shape), env.device, f"{name}: {key}")

    heads, alive = heads_of(group), plain("alive", torch.ones(batch, device=env.device)).bool()
    obs = spaces.conform(group.observation_space, given["obs"], seen, env.device, f"{name}: obs")
    fields = {
        "obs": nested.apply(lambda x: x[: batch[0]], spaces.rounded(group.observation_space, obs)),
        "action": heads.join(heads.read(given["action"], batch, env.device, f"{name}: action")),
        "mask": heads.conform_mask(given.get("mask"), batch, env.device, f"{name}: mask"),
        "alive": alive,
        "acting": plain("acting", alive).bool() & alive,
        "reward": plain("reward", torch.zeros(batch, device=env.device)).float(),
        "position": None if given.get("position") is None else plain("position", alive, 2).float(),
    }
    rows: dict[str, Nested] = nested.apply(lambda x: x.detach() if len(batch) == 2 else x.detach()[:, None], fields)
    try:  # Now, while it is known which episode is at fault.
        spaces.require_choices_within(group.observation_space, rows["obs"], "obs")
        ActionRules(group, env.device).checked(rows["action"], rows["acting"], rows["mask"])
    except ValueError as error:
        raise ValueError(f"{name}, where each step is called an env: {error}") from None
    return rows
