"""What every host needs of an auto-resetting env: resets that it asks for itself, and masks that are never empty."""

import os
import secrets
import warnings
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete
from torch import Tensor

from covey.core import spaces
from covey.core.env import Env
from covey.core.heads import Head
from covey.core.step import Frame, Group, Step, heads_of
from covey.util import nested
from covey.util.copying import Copyable, PickledState
from covey.util.nested import Nested


class HostedEnvSpec(NamedTuple):
    """An env on its way to a host."""

    env: Env
    seeded: bool
    """Whether the user chose its seed."""


class HostedEnv(Copyable):
    """An env has restarted by the time that its host asks for that. So the host gets the episode that is waiting.

    A copy plays on as the original would. But hosts multiply an env by copying it, and then reset the copies and expect
    them to differ. So a copy whose first call is a reset draws a seed of its own, unless the user chose one.
    """

    def __init__(self, spec: HostedEnvSpec) -> None:
        env, self._seeded = spec
        if not env.auto_reset:
            raise ValueError("another library's trainer needs an env with auto_reset=True, and resets as it likes")
        for name, group in env.groups.items():
            if group.parents:
                raise ValueError(f"group {name!r} has conditional action heads, which only covey's trainers can mask")
        self.env = env
        self.now = env.reset()
        self._unplayed: Tensor | None = torch.ones_like(self.now.done)
        self._user: int | None = os.getpid()  # the process that last used it, so a fork counts as a copy too
        self._rebuilt: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (PickledState(self),)

    def reset(self, where: Tensor | None = None, seed: int | None = None) -> Step:
        if seed is not None:
            self._seeded, self._rebuilt = True, None
        elif self._user != os.getpid() and (where is None or where.all()):
            seed, self._rebuilt = self._seed_for_copy(), None
        self._take_over()
        played = torch.ones_like(self.now.done) if self._unplayed is None else ~self._unplayed
        if seed is not None:
            self.now = self.env.reset(seed=seed)
        elif (due := played if where is None else where & played).any():
            self.now = self.env.reset(due)
        self._unplayed = None  # A second reset in a row gives another episode.
        return self.now

    def step(self, actions: Mapping[str, Nested]) -> Step:
        self._take_over()
        self.now = self.env.step(actions)
        self._unplayed = self.now.done if self.env.auto_reset else None
        return self.now

    def _take_over(self) -> None:
        if self._rebuilt:
            raise ValueError(f"{self._rebuilt} cannot be copied in mid-episode: reset the whole of this copy first")
        self._user = os.getpid()

    def _seed_for_copy(self) -> int | None:
        if self._seeded and self._rebuilt:
            warnings.warn(f"a copy of {self._rebuilt} loses its seed: give the copy's reset one", stacklevel=1)
        elif self._seeded and not self.now.done.any():
            warnings.warn(
                "this is a copy of a seeded env, so it plays the same episodes as the original and every other copy. "
                "For different ones, give each copy's reset a seed, or copy a host that was never given one",
                stacklevel=1,
            )
        return None if self._seeded and not self._rebuilt else secrets.randbits(32)


Hosted = TypeVar("Hosted", bound=HostedEnv)


class Host(Generic[Hosted]):
    """A base for the classes that show one env to another library. It goes before that library's own."""

    render_mode: str | None = "rgb_array"
    _hosted: Hosted

    def render(self) -> Any:
        return self._hosted.env.render()

    def close(self) -> None:
        self._hosted.env.close()


def _opened(pickled: PickledState) -> HostedEnv:
    hosted: HostedEnv = pickled.open()
    hosted._user, hosted._rebuilt = None, hosted._rebuilt or pickled.rebuilt
    return hosted


def endings(step: Step) -> tuple[Tensor, Tensor]:
    """``[env]``: the episode is over for good; and it was cut short for some agent."""
    cut = torch.cat([frame.truncated for frame in step.values()], 1).any(1) & step.done
    return step.done & ~cut, cut


def legal_choices(group: Group, frame: Frame) -> list[Tensor | None]:
    """For each head, bool ``[env, agent, ..., n]``, or None for a Box. An agent that is ignored may choose anything."""
    heads, found = heads_of(group), []
    for head, mask in zip(heads, heads.masks(frame.mask), strict=True):
        ignored = ~frame.acting.reshape(*frame.acting.shape, *[1] * (len(head.shape) + 1))
        if mask is None:
            found.append(frame.acting.new_ones(*frame.acting.shape, *head.shape, head.n) if head.n else None)
        else:
            found.append(Head.fall_back(mask | ignored))
    return found


def flat_mask(group: Group, frame: Frame) -> Tensor:
    """``[env, agent, choice]``: the heads' masks end to end, as sb3-contrib and RLlib take them."""
    tables = [table.flatten(2) for table in legal_choices(group, frame) if table is not None]
    return torch.cat(tables, -1) if tables else frame.acting.new_ones(*frame.acting.shape, 0)


def sampling_mask(space: spaces.Space, flat: np.ndarray) -> Any:
    """What ``space.sample(mask=...)`` takes, from a `flat_mask` ``[..., choice]``."""
    rest = flat.astype(np.int8)

    def take(count: int) -> np.ndarray:
        nonlocal rest
        taken, rest = rest[..., :count], rest[..., count:]
        return taken

    def grid(sizes: Any) -> Any:
        return tuple(map(grid, sizes)) if np.ndim(sizes) else take(int(sizes))

    def make(_: nested.Path, leaf: Any) -> Any:
        if isinstance(leaf, Box):
            return None
        if isinstance(leaf, MultiDiscrete):
            return grid(leaf.nvec)
        if not leaf.shape:
            return take(leaf.n)
        pairs = take(2 * spaces.feature_count(leaf)).reshape(*flat.shape[:-1], *leaf.shape, 2)
        return np.where(pairs.all(-1), 2, pairs[..., 1]).astype(np.int8)  # For MultiBinary, 2 means either.

    return spaces.assemble(space, make)


def arrays(space: spaces.Space, value: Nested) -> Nested:
    """`value` as numpy, with the dtypes of `space`. The host may keep it, and write to it."""
    return spaces.map_parts(space, value, "obs", lambda leaf, part: part.numpy(force=True).astype(leaf.dtype))


def stacked(space: spaces.Space, values: list[Any]) -> Nested:
    """One value nested like `space`, from several, along a new first axis."""
    columns = zip(*(spaces.split(space, value, "action") for value in values), strict=True)
    return spaces.assemble(space, lambda *_: np.stack(next(columns)))


def row(value: Nested, *index: int) -> Nested:
    return nested.apply(lambda part: part[index], value)


def plain_info(step: Step) -> dict[str, np.ndarray]:
    """The entries of `step.info` that are one tensor ``[env, ...]``."""
    return {key: value.numpy(force=True) for key, value in step.info.items() if isinstance(value, Tensor)}
