"""What a policy's networks are built for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import nn

from covey.core.heads import Heads
from covey.core.spaces import Space

MakeModule: TypeAlias = Callable[[Space], nn.Module]


@dataclass(frozen=True, kw_only=True)
class Task:
    """The problem that one policy faces."""

    observation_space: Space
    """One agent's, after the connectors."""
    heads: Heads
    """Its action space, as a list of decisions."""
    agents: int
    device: torch.device
    encoder: MakeModule | None = None
    """Makes the user's own first layers; likewise the next two, which read all the agents at once."""
    team_encoder: MakeModule | None = None
    critic_encoder: MakeModule | None = None
    link_range: float | None = None
    """m: how far those two hear."""

    # An actor is built without the rest.
    masked: tuple[bool, ...] = ()
    """For each head, whether it has a mask."""
    state_features: int = 0
    """The width of `Batch.state`."""
    teammates: "Mapping[str, Task]" = field(default_factory=dict)
    """The other policies that learn on its side, by name."""

    @property
    def action_space(self) -> Space:
        return self.heads.space
