"""Returns and advantages, as pure functions of ``[time, ...]`` tensors."""

import torch
from torch import Tensor

from covey.data.sequences import discounted_sums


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
    next_turn, next_value = torch.cat([acting[1:], last_acting[None]]), torch.cat([value[1:], last_value[None]])
    valid = acting & ((ended | next_turn).flip(0).cumsum(0, dtype=torch.int32).flip(0) > 0)
    # A lambda return takes that share of the next turn's own, if it has one, and the rest from that turn's value.
    traced = gae_lambda * torch.cat([valid[1:], torch.zeros_like(valid[:1])])
    ahead = end_value.where(ended, ((1 - traced) * next_value).where(next_turn, 0.0))
    discount = (gamma * traced).where(next_turn, 1.0).masked_fill(ended, 0.0)
    return (discounted_sums(reward + gamma * ahead, discount) - value).where(valid, 0.0), valid


def n_step_return(reward: Tensor, taken: Tensor, alive_after: Tensor, gamma: float) -> tuple[Tensor, Tensor, Tensor]:
    """The discounted rewards of up to n turns in a row, the discount on the value that follows, and the turns.

    All three are ``[n, ...]``. `taken` is whether that turn was played and its outcome is known: the first that was
    not ends the sum. `alive_after` is false if the turn ended the life for good, rather than by a time limit.
    """
    counted, turns = taken[0], taken[0].long()
    total, discount = reward[0].where(counted, 0.0), torch.where(counted, gamma * alive_after[0], 1.0)
    for k in range(1, len(reward)):
        counted = counted & taken[k]
        total, turns = total + reward[k].where(counted, 0.0) * gamma**k, turns + counted
        discount = torch.where(counted, discount * gamma * alive_after[k], discount)
    return total, discount, turns
