"""Keeping envs from ending their episodes all at once, which would make a staircase of every learning curve."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from covey.core.env import Env, can_cut_short
from covey.util import members
from covey.util.nested import Tensors

_CROWD = 0.25  # If more than this share of the envs end their first episodes together, they are spread out.


class Stagger:
    """Cuts one episode short in most envs, so that some episodes end in every rollout from then on.

    It spreads the envs over the time limit, if that is known; and otherwise once many have ended together. The envs
    restart in as few cohorts as will do, since a step in which any restart costs more.
    """

    def __init__(self, env: Env, rollout_steps: int) -> None:
        self._spacing, self._limit = rollout_steps, env.step_limit()
        self.tensors = {
            "first": torch.full((env.num_envs,), can_cut_short(env), device=env.device),  # in its first episode
            "cut_at": torch.zeros(env.num_envs, device=env.device),  # a first time limit, or 0
            "lasted": torch.zeros(env.num_envs, device=env.device),  # a first episode that ended in this rollout, or 0
        }
        self.is_active = True
        """False only if no episode will be cut from now on."""
        self._spread(slice(None), np.arange(env.num_envs * can_cut_short(env)), self._limit or 0)

    def review(self, reads: Sequence[Mapping[str, np.ndarray]]) -> bool:
        """After a rollout, given each member's `tensors`. It says whether it `is_active`."""
        self.is_active = any(read["cut_at"].any() or read["first"].any() for read in reads)
        if any(read["lasted"].any() for read in reads):
            self.tensors["lasted"].zero_()
            for member, lasted in enumerate(read["lasted"] for read in reads):
                lengths, counts = np.unique(lasted[lasted > 0], return_counts=True)
                for period in lengths[(counts > max(_CROWD * len(lasted), 1)) & (lengths != self._limit)]:
                    self._spread(member, np.flatnonzero(lasted == period), int(period))
        return self.is_active

    def state(self) -> Tensors:
        return {name: self.tensors[name] for name in ("first", "cut_at")}

    def restore(self, saved: Tensors) -> None:
        for name, tensor in saved.items():
            self.tensors[name].copy_(tensor)

    def _spread(self, member: int | slice, envs: np.ndarray, period: int) -> None:
        """Over that many steps, if it is longer than a rollout."""
        if (cohorts := min(len(envs), -(-period // self._spacing))) > 1:
            with (batch := members.current()).paused():
                cut_at, self.is_active = batch.whole(self.tensors["cut_at"]), True
                cut_at[member, envs.tolist()] = cut_at.new_tensor(np.arange(len(envs)) % cohorts * period // cohorts)


def due(stagger: Tensors, length: Tensor) -> Tensor:
    """Bool ``[env]``: where to cut at the step that brings each episode to that `length`."""
    return (stagger["cut_at"] > 0) & (length >= stagger["cut_at"])


def logged_for(stagger: Tensors, length: Tensor) -> Tensor:
    """``[env]``: for how many more steps an episode that ends at that `length` may be logged.

    Once a long one would have been cut in its place, it would tip the means towards short ones.
    """
    return (stagger["cut_at"] - length).where(stagger["cut_at"] > 0, math.inf)


def after(stagger: Tensors, length: Tensor, done: Tensor, cut: Tensor) -> Tensors:
    """`Stagger.tensors` after that step."""
    first, lasted = stagger["first"], length.where(stagger["first"] & done & ~cut, stagger["lasted"])
    return {"first": first & ~done, "cut_at": stagger["cut_at"].masked_fill(done, 0.0), "lasted": lasted}
