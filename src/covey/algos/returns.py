"""Returns and advantages, as pure functions of ``[time, ...]`` tensors."""

import torch
from torch import Tensor


def advantages(
    *,
    value: Tensor,
    reward: Tensor,
    acting: Tensor,
    ended: Tensor,
    end_value: Tensor,
    last_value: Tensor,
    last_acting: Tensor,
    gamma: float,
    gae_lambda: float,
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates (Schulman et al. 2016, eq. 16), along each agent's own turns.

    Rewards add up between one turn and the next, and time is discounted once per turn.

    Args:
        value: Of the observation before each step.
        reward: For each step.
        acting: The agent took a turn in that step.
        ended: Its life ended in that step.
        end_value: Where it did, the value of what would have followed: 0 unless it was truncated.
        last_value: ``[...]``, of the observation after the last step.
        last_acting: ``[...]``, whether that observation is the agent's turn.
        gamma: The discount.
        gae_lambda: The trace decay.

    Returns:
        The advantages, and where they are valid: at turns whose outcome is known. An agent that is still
        waiting after the last step has not seen all the rewards of its latest turn, so that one is left out.
    """
    advantage, valid = torch.zeros_like(value), torch.zeros_like(acting)
    # The lambda return of the agent's next turn, mixed with that turn's value; and the rewards until then.
    ahead, earned, known = last_value, torch.zeros_like(last_value), last_acting
    for t in reversed(range(len(value))):
        ahead = torch.where(ended[t], end_value[t], ahead)
        earned = reward[t] + earned.masked_fill(ended[t], 0.0)
        known = known | ended[t]
        valid[t] = acting[t] & known
        advantage[t] = (earned + gamma * ahead - value[t]).where(valid[t], 0.0)
        ahead = torch.where(acting[t], value[t] + gae_lambda * advantage[t], ahead)
        earned = earned.masked_fill(acting[t], 0.0)
        known = known | acting[t]
    return advantage, valid
