"""A lidar's scan as a few numbers that a small network can learn from."""

import math

import torch
from gymnasium.spaces import Box, Dict

from covey.connectors.base import Connector, Flow
from covey.core.safety import sector_minima
from covey.core.spaces import Space
from covey.util import options


class PoolScan(Connector):
    """Turns the distances under `key` of a Dict observation into one closeness for each of so many `sectors`.

    That is `nearest` metres over the least distance in the sector, up to 1. It is 1 if most of the sector is unknown,
    which a reading of 0 stands for.
    """

    def __init__(self, key: str = "scan", sectors: int = 36, *, nearest: float = 0.1) -> None:
        super().__init__()
        self._key = key
        self._sectors: int = options.read("sectors", sectors, int, least=1)
        self._nearest: float = options.read("nearest", nearest, float, above=0)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        if not isinstance(space, Dict) or self._key not in space.spaces:
            raise options.unknown("key of the observation", self._key, getattr(space, "spaces", ()))
        if not isinstance(scan := space[self._key], Box) or len(scan.shape) != 1:
            raise ValueError(f"PoolScan needs a flat Box of distances under {self._key!r}, got {scan}")
        pooled = Box(-math.inf, math.inf, (self._sectors,))
        return Dict([(key, pooled if key == self._key else part) for key, part in space.items()])

    def to_policy(self, flow: Flow) -> None:
        least = sector_minima(flow.obs[self._key].to(torch.float32), self._sectors)
        flow.obs = {**flow.obs, self._key: self._nearest / least.clamp_min(self._nearest)}
