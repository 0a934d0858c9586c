"""A learner's batch, as connectors see it."""

from dataclasses import dataclass

from torch import Tensor

from covey.util.nested import Nested


@dataclass(kw_only=True)
class Experience:
    """Steps that are about to be learned from, ``[time, env, agent, ...]``. A connector may replace `reward`."""

    obs: Nested
    """As the policy saw it; likewise `mask` and `action`."""
    mask: Nested
    action: Nested
    extras: dict[str, Nested]
    """What connectors put aside on the way to the policy."""
    acting: Tensor
    reward: Tensor
    ended: Tensor
    """The agent was terminated or truncated in that step."""
