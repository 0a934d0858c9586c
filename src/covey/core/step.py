"""What an environment hands out: groups of agents, and a frame for each group at every step."""

import math
import weakref
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from covey.core.heads import Heads
from covey.core.raw import RawForm
from covey.core.spaces import Space
from covey.util import nested, options
from covey.util.nested import Nested, Path
from covey.util.tracing import avoids_reads, finds


@dataclass(frozen=True)
class Group:
    """A team of agents that share spaces. The spaces describe one agent."""

    name: str
    """Its key in a `Step`, and in a dict of actions."""
    size: int
    """How many agents it has."""
    observation_space: Space
    """One agent's, as a Gymnasium space."""
    action_space: Space
    """One agent's, as a Gymnasium space."""
    parents: Mapping[Path, Path] = field(default_factory=dict, kw_only=True)
    """For each conditional action head, the earlier head whose choice picks the row of its mask.

    Heads are named by their path in the action: ``{(1,): (0,)}``, or ``{("order",): ("unit",)}``.
    """

    ids: tuple[Hashable, ...] = field(default=(), kw_only=True)
    """What another library's env calls these agents."""
    raw: RawForm = field(default=RawForm(), kw_only=True, repr=False)

    def __post_init__(self) -> None:
        options.read(f"the size of group {self.name!r}", self.size, int, least=1)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of its agents: ``<group>_<i>``."""
        return tuple(f"{self.name}_{i}" for i in range(self.size))

    @cached_property
    def _heads(self) -> Heads:
        return Heads(self.action_space, self.parents)


def heads_of(group: Group) -> Heads:
    return group._heads


@dataclass(slots=True, eq=False, kw_only=True)
class Frame:
    """One group's part of a step. Every tensor leads with ``[env, agent]``."""

    obs: Nested
    """Nested like the observation space."""
    mask: Nested
    """True where an action is legal, mirroring the action space; None if all are."""
    alive: Tensor
    """False for an agent that has not joined yet, or has left."""
    acting: Tensor
    """True for a living agent whose turn it is. The actions of the others are ignored."""
    reward: Tensor
    """For the step just taken."""
    terminated: Tensor
    """The agent's episode really ended in this step, so no value is bootstrapped."""
    truncated: Tensor
    """The agent's episode was cut short in this step, by a time limit for example."""
    reward_terms: Mapping[str, Tensor] = field(default_factory=dict)
    """The named parts of `reward`, if it has any."""
    position: Tensor | None = None
    """m: ``[env, agent, 2]``. A scenario gives it only once a policy with a `link_range` has asked."""

    @classmethod
    def start(cls, obs: Nested, mask: Nested, alive: Tensor, acting: Tensor) -> "Frame":
        """A frame that no action led to: it has no reward and no endings."""
        return cls(
            obs=obs,
            mask=mask,
            alive=alive,
            acting=acting,
            reward=torch.zeros_like(alive, dtype=torch.float32),
            terminated=torch.zeros_like(alive),
            truncated=torch.zeros_like(alive),
        )


def seeing(frame: Frame, obs: Nested, mask: Nested, alive: Tensor, acting: Tensor, position: Tensor | None) -> Frame:
    """`frame`'s rewards and endings, with what the agents see after a restart."""
    return Frame(
        obs=obs,
        mask=mask,
        alive=alive,
        acting=acting,
        reward=frame.reward,
        terminated=frame.terminated,
        truncated=frame.truncated,
        reward_terms=frame.reward_terms,
        position=position,
    )


class EnvRef(weakref.ref[Any]):
    """From a `Step` to its env. A step stays plain data: it keeps no env alive, and a copy or a pickle has None."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


@dataclass(slots=True, eq=False)
class Step(Mapping[str, Frame]):
    """A batch of envs at one moment: a mapping from each group's name to its `Frame`."""

    frames: Mapping[str, Frame]
    done: Tensor
    """``[env]``: the episode is over."""
    state: Nested = field(default=None, kw_only=True)
    """``[env, ...]``: the whole env as a critic may see it, or None."""
    info: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """About the step just taken. ``info["success"]``, if present, is ``[env]`` and set where `done`."""
    final: "Step | None" = field(default=None, kw_only=True)
    """The full batch as it was before finished envs restarted, valid where `done`; None if none did."""

    first: Tensor | None = field(default=None, kw_only=True)
    """``[env]``: true where the observation is the first of an episode. None when no env is at a start."""
    source: EnvRef | None = field(default=None, init=False, repr=False)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, group: str) -> Frame:
        try:
            return self.frames[group]
        except KeyError:
            raise options.unknown("group", group, self.frames) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self.frames)

    def __len__(self) -> int:
        return len(self.frames)


def require_finite(value: Nested, name: str, where: Tensor | None = None) -> None:
    """`where` is ``[env, agent]``; by default everywhere."""
    for part in nested.tensors(value):
        if part.is_floating_point() and (avoids_reads() or not math.isfinite(part.sum())):
            bad = (0 * part).isnan()
            if finds(bad := bad if where is None else nested.select(where, bad, torch.zeros_like(bad))):
                at = bad.nonzero()[0].tolist()
                raise ValueError(f"{name} must be finite, not NaN or infinity, but is not at {at}")


def moved(step: Step, device: torch.device, *, detached: bool = False) -> Step:
    """`step` with every tensor on `device`, and perhaps with no autograd history."""

    def move(value: Any) -> Any:
        if isinstance(value, Frame | Step):
            return type(value)(**{part.name: move(getattr(value, part.name)) for part in fields(value) if part.init})
        if isinstance(value, Mapping):
            return {key: move(part) for key, part in value.items()}
        return nested.apply(lambda tensor: (tensor.detach() if detached else tensor).to(device), value)

    result: Step = move(step)
    return result
