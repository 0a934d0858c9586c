"""Recorded episodes as an env that plays them back, whatever it is told to do."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.core import nested, options, seeds, spaces
from covey.core.env import Env
from covey.core.nested import Nested
from covey.core.step import Frame, Group, Step, heads_of

_FIELDS = ("obs", "action", "mask", "alive", "acting", "reward", "position")
_FORM = (
    "a list of episodes, each a dict with obs and action that lead with [time, agent], or such a dict for each group"
)


class Playback(Env):
    """Each of its envs goes through episodes that are drawn at random. `actions` gives what was done."""

    def __init__(self, like: Env, episodes: Sequence[Any], num_envs: int, seed: int) -> None:
        super().__init__(like.groups, num_envs=num_envs, seed=seed, device=like.device)
        self._restarts_singly = False
        read = [self._read(episode, f"episode {i}") for i, episode in enumerate(episodes)]
        if not read:
            raise ValueError(f"a recording is {_FORM}, but this one is empty")
        try:
            self._rows: dict[str, dict[str, Nested]] = nested.apply(lambda *each: torch.cat(each), *read)
        except ValueError:
            raise ValueError("every episode must have masks and positions, or else none") from None
        lengths = torch.tensor([len(next(iter(each.values()))["alive"]) for each in read], device=self.device)
        self._starts, self._lasts = lengths.cumsum(0) - lengths, lengths.cumsum(0) - 1
        self._episode = self._row = torch.zeros(num_envs, dtype=torch.long, device=self.device)
        self._reseed(seed)

    def actions(self) -> dict[str, Nested]:
        return {name: nested.apply(lambda x: x[self._row], rows["action"]) for name, rows in self._rows.items()}

    def _advance(self, actions: Mapping[str, Nested]) -> tuple[Step, bool]:
        before, done = self._row, self._row == self._lasts[self._episode]
        self._row = before + ~done
        step = self._look()
        for name, frame in step.items():
            frame.reward = self._rows[name]["reward"][before]
            frame.terminated = self._rows[name]["alive"][before] & (done[:, None] | ~frame.alive)
        step.done = done
        return step, bool(done.any())

    def _restart(self, where: Tensor, *, asked: bool) -> Step:
        drawn = torch.randint(len(self._starts), where.shape, generator=self._generator, device=self.device)
        self._episode, self._row = drawn.where(where, self._episode), self._starts[drawn].where(where, self._row)
        return self._look()

    def _look(self) -> Step:
        frames = {}
        for name, rows in self._rows.items():
            now = nested.apply(lambda x: x[self._row], rows)
            frames[name] = Frame.start(now["obs"], now["mask"], now["alive"], now["acting"])
            frames[name].position = now["position"]
        return Step(frames, torch.zeros(self.num_envs, dtype=torch.bool, device=self.device))

    def _reseed(self, seed: int) -> None:
        self._generator = seeds.generator(seed, "playback", self.device)

    def _read(self, episode: Any, name: str) -> dict[str, dict[str, Nested]]:
        if isinstance(episode, Mapping) and len(self.groups) == 1 and episode.keys() != self.groups.keys():
            episode = dict.fromkeys(self.groups, episode)
        if not isinstance(episode, Mapping) or episode.keys() != self.groups.keys():
            raise ValueError(f"a recording is {_FORM}: {list(self.groups)}. But {name} is not")
        parts = {key: self._read_group(group, episode[key], f"{name} of {key!r}") for key, group in self.groups.items()}
        if len({len(part["alive"]) for part in parts.values()}) > 1:
            raise ValueError(f"the groups of {name} have different numbers of steps")
        return parts

    def _read_group(self, group: Group, given: Any, name: str) -> dict[str, Nested]:
        """``[time, agent, ...]``. A lone agent's axis may be left out, and `obs` may have the last observation too."""
        for key in given if isinstance(given, Mapping) else ():
            if key not in _FIELDS:
                raise options.unknown(f"field of {name}:", key, _FIELDS)
        if not isinstance(given, Mapping) or not {"obs", "action"} <= given.keys():
            raise ValueError(f"a recording is {_FORM}. But {name} is not")

        def lead(space: spaces.Space, key: str) -> tuple[int, ...]:
            part = spaces.as_tensor(spaces.split(space, given[key], f"{name}: {key}")[0], None, self.device, name)
            return tuple(part.shape[: part.ndim - len(next(spaces.leaves(space))[1].shape or ())])

        batch, seen = lead(group.action_space, "action"), lead(group.observation_space, "obs")
        if not batch or not batch[0] or batch[1:] not in ((group.size,), () if group.size == 1 else None):
            raise ValueError(f"{name}: action must lead with [time, {group.size}], got {list(batch)}")
        seen = seen if seen == (batch[0] + 1, *batch[1:]) else batch

        def plain(key: str, default: Tensor, *shape: int) -> Tensor:
            found = given.get(key)
            return (
                default if found is None else spaces.as_tensor(found, (*batch, *shape), self.device, f"{name}: {key}")
            )

        heads, alive = heads_of(group), plain("alive", torch.ones(batch, device=self.device)).bool()
        obs = spaces.conform(group.observation_space, given["obs"], seen, self.device, f"{name}: obs")
        fields = {
            "obs": nested.apply(lambda x: x[: batch[0]], spaces.rounded(group.observation_space, obs)),
            "action": heads.join(heads.read(given["action"], batch, self.device, f"{name}: action")),
            "mask": heads.conform_mask(given.get("mask"), batch, self.device, f"{name}: mask"),
            "alive": alive,
            "acting": plain("acting", alive).bool() & alive,
            "reward": plain("reward", torch.zeros(batch, device=self.device)).float(),
            "position": None if given.get("position") is None else plain("position", alive, 2).float(),
        }
        rows: dict[str, Nested] = nested.apply(lambda x: x.detach() if len(batch) == 2 else x.detach()[:, None], fields)
        rules = self._rules[group.name]
        try:  # Now, while it is known which episode is at fault.
            frame = Frame.start(rows["obs"], rows["mask"], rows["alive"], rows["acting"])
            spaces.require_choices_within(group.observation_space, frame.obs, "obs")
            values = rules.read(rows["action"], frame.acting)
            if frame.mask is not None:
                rules.count_illegal(values, frame, refuse=True)
        except ValueError as error:
            raise ValueError(f"{name}, where each step is called an env: {error}") from None
        return rows
