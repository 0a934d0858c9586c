"""Keeping envs from ending their episodes all at once, which would make a staircase of every learning curve."""

from collections.abc import Callable

import torch
from torch import Tensor

from covey.core.env import Env, can_cut_short, step_limit
from covey.core.nested import Tensors

_CROWD = 0.25  # If more than this share of the envs end their first episodes together, they are spread out.


class Stagger:
    """Cuts one episode short in most envs, so that some episodes end in every rollout from then on.

    It spreads the envs over the time limit, if that is known; and otherwise once many have ended together. The envs
    restart in as few cohorts as will do, since a step in which any restart costs more.
    """

    def __init__(self, env: Env, rollout_steps: int) -> None:
        self._spacing, self._limit = rollout_steps, step_limit(env)
        self._first = torch.full((env.num_envs,), can_cut_short(env), device=env.device)  # in its first episode
        self._cut_at = torch.zeros(env.num_envs, device=env.device)  # the length at which to cut it, or 0
        self._spread(self._first, self._limit or 0)

    def due(self, done: Tensor, lengths: Callable[[], Tensor]) -> Tensor | None:
        """Bool ``[env]``: where to cut, if anywhere. `lengths` gives that of each env's episode, this step included."""
        if self._over:
            return None
        length = lengths()
        cut = (self._cut_at == length) & (length > 0) & ~done
        if not (ending := cut | done).any():
            return None
        together = done & self._first
        self._first, self._cut_at = self._first & ~ending, self._cut_at.masked_fill(ending, 0)
        crowd = (
            int(together.sum()) > max(_CROWD * len(done), 1) and (period := int(length[together].min())) != self._limit
        )
        self._spread(together, period if crowd else 0)
        return cut if cut.any() else None

    def state(self) -> Tensors:
        return {"first": self._first, "cut_at": self._cut_at}

    def restore(self, saved: Tensors) -> None:
        if saved:
            self._first, self._cut_at = saved["first"], saved["cut_at"]
            self._spread(self._first, 0)

    def _spread(self, envs: Tensor, period: int) -> None:
        """Over that many steps, if it is longer than a rollout."""
        count = int(envs.sum())
        if (cohorts := min(count, -(-period // self._spacing))) > 1:
            self._cut_at[envs] = (torch.arange(count, device=envs.device) % cohorts * period // cohorts).float()
        self._over = not (self._first.any() or self._cut_at.any())
