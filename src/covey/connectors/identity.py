"""Showing each agent which one it is, for the algorithms' option `agent_ids`."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, MultiBinary

from covey.connectors.base import Connector, Flow
from covey.core.spaces import Space
from covey.util.resources import require_memory

AGENT_ID = "agent_id"
"""The key of the one-hot in an observation. In `Flow.extras`, that of each agent's place in its group."""


class AgentIds(Connector):
    """A policy's last connector, so that no other changes the one-hot. A `PolicyRunner` tells it the places.

    A flat Box gains `count` entries. Any other observation becomes ``{"obs": ..., "agent_id": ...}``.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        require_memory(64 * count, f"agent_ids for {count:,} agents")
        self.register_buffer("_places", torch.arange(count), persistent=False)

    def observation_space(self, space: Space, action_space: Space) -> Space:
        count, self._is_flat = len(self.get_buffer("_places")), False
        if isinstance(space, Box) and len(space.shape) == 1:
            self._is_flat = True
            low, high = np.append(space.low, np.zeros(count)), np.append(space.high, np.ones(count))
            with np.errstate(over="ignore"):  # A bound beyond float32 is none.
                return Box(low.astype(np.float32), high.astype(np.float32))
        return Dict([("obs", space), (AGENT_ID, MultiBinary(count))])

    def to_policy(self, flow: Flow) -> None:
        one_hot = (flow.extras.pop(AGENT_ID)[..., None] == self._places).float()  # [env, agent, id]
        flow.obs = torch.cat([flow.obs.float(), one_hot], -1) if self._is_flat else {"obs": flow.obs, AGENT_ID: one_hot}
