"""Returns and advantages, as pure functions of ``[time, ...]`` arrays."""

import numpy as np


@np.errstate(all="ignore")  # What overflows is reported as the loss is descended.
def advantages(
    *,
    value: np.ndarray,
    reward: np.ndarray,
    acting: np.ndarray,
    ended: np.ndarray,
    end_value: np.ndarray,
    last_value: np.ndarray,
    last_acting: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> tuple[np.ndarray, np.ndarray]:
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
    advantage, valid = np.zeros_like(value), np.zeros_like(acting)
    # The lambda return of the agent's next turn, mixed with that turn's value; and the rewards until then.
    ahead, earned, known, zero = last_value, np.zeros_like(last_value), last_acting, value.dtype.type(0)
    for t in reversed(range(len(value))):
        ahead = np.where(ended[t], end_value[t], ahead)
        earned = reward[t] + np.where(ended[t], zero, earned)
        known = known | ended[t]
        valid[t] = acting[t] & known
        advantage[t] = np.where(valid[t], earned + gamma * ahead - value[t], zero)
        ahead = np.where(acting[t], value[t] + gae_lambda * advantage[t], ahead)
        earned = np.where(acting[t], zero, earned)
        known = known | acting[t]
    return advantage, valid


def n_step_return(
    reward: np.ndarray, taken: np.ndarray, alive_after: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The discounted rewards of up to n turns in a row, the discount on the value that follows, and the turns.

    All three are ``[n, ...]``. `taken` is whether that turn was played and its outcome is known: the first that was
    not ends the sum. `alive_after` is false if the turn ended the life for good, rather than by a time limit.
    """
    total, goes_on, counted, turns = reward[0] * taken[0], alive_after[0] | ~taken[0], taken[0], taken[0].astype(int)
    for k in range(1, len(reward)):
        counted = counted & taken[k]
        total += reward[k] * counted * gamma**k
        goes_on, turns = goes_on & (alive_after[k] | ~counted), turns + counted
    return total, (gamma**turns * goes_on).astype(reward.dtype), turns
