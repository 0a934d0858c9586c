"""Help for a task whose own reward is too rare to learn from."""

import torch
from gymnasium.spaces import Box

from covey.connectors.base import Connector, Experience, Flow
from covey.core.spaces import Space
from covey.util import options


class RewardApproach(Connector):
    """Adds `weight` to the rewards that are learned from, for each unit by which an observed offset shrinks.

    `entries` are that offset's places in the observation. The bonus needs the next step, so the last step of each
    batch and of each life gets none. Logged and evaluated returns stay as the env gives them.
    """

    def __init__(self, entries: tuple[int, ...], weight: float = 1.0) -> None:
        super().__init__()
        self._entries = list(options.read("entries", entries, tuple[int, ...], least=0))
        self._weight: float = options.read("weight", weight, float)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        if not isinstance(space, Box) or len(space.shape) != 1 or max(self._entries, default=2**63) >= space.shape[0]:
            raise ValueError(f"RewardApproach needs a flat Box with the entries {self._entries}, got {space}")
        return space

    def to_policy(self, flow: Flow) -> None:
        flow.extras[f"length of {self._entries}"] = flow.obs[..., self._entries].float().norm(dim=-1)

    def to_learner(self, batch: Experience) -> None:
        length = batch.extras[f"length of {self._entries}"]
        fall = (length[:-1] - length[1:]).where(batch.acting[:-1] & batch.acting[1:] & ~batch.ended[:-1], 0.0)
        batch.reward = batch.reward + self._weight * torch.cat([fall, torch.zeros_like(length[:1])])


class RemovedRoute(Connector):
    """It does nothing. In a run whose preset rewarded progress along a scripted route, it has that connector's place.

    Weights and memories are saved by their connector's position, so the later ones must keep theirs.
    """


SHAPING = (RewardApproach.__name__, RemovedRoute.__name__)
"""The stock connectors that change only what is learned from, or once did, and have no state."""
