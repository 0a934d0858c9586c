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


def n_step_return(reward: Tensor, taken: Tensor, alive_after: Tensor, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted rewards of up to n turns in a row, the discount on the value that follows, and the turns.

    All three are ``[n, ...]``. `taken` is whether that turn was played and its outcome is known: the first that was
    not ends the sum. `alive_after` is false if the turn ended the life for good, rather than by a time limit.
    """
    counted = taken.cumprod(0)
    turns, powers = counted.sum(0), gamma ** torch.arange(len(reward), device=reward.device)
    total = (reward * counted).movedim(0, -1) @ powers
    return total, gamma**turns * (alive_after | (counted == 0)).all(0), turns
