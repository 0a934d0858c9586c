"""The scripted enemy: shoot if an ally is in reach, else chase one in sight, else cross the map."""

import torch
from torch import Tensor


def _any_of(allowed: Tensor, dice: Tensor) -> Tensor:
    """``[env, enemy]``: the index of a true entry of `allowed` ``[env, enemy, ally]``, all alike; or else any index."""
    counted = allowed.cumsum(-1)
    return (counted > (dice * counted[..., -1]).long()[..., None]).float().argmax(-1)


def choose_targets(distance: Tensor, in_reach: Tensor, last: Tensor, dice: Tensor | None) -> Tensor:
    """``[env, enemy]``: the ally that each would shoot, or -1 if none is `in_reach` ``[env, enemy, ally]``.

    That is its `last` target for as long as it can be. A new one is the nearest, or with `dice`, a random one.
    """
    new = distance.where(in_reach, torch.inf).argmin(-1) if dice is None else _any_of(in_reach, dice)
    keeps = (last >= 0) & in_reach.gather(2, last.clamp_min(0)[..., None])[..., 0]
    return last.where(keeps, new).where(in_reach.any(-1), -1)


def choose_moves(offsets: Tensor, in_sight: Tensor, to_goal: Tensor, dice: Tensor) -> Tensor:
    """``[env, enemy]``: the move that leads most directly to a random ally `in_sight`, or if none is, to its goal.

    `offsets` to the allies are ``[env, enemy, ally, 2]``, and `to_goal` is ``[env, enemy, 2]``.
    """
    chased = _any_of(in_sight, dice)[..., None, None].expand(-1, -1, 1, 2)
    east, north = offsets.gather(2, chased)[:, :, 0].where(in_sight.any(-1, keepdim=True), to_goal).unbind(-1)
    return torch.stack([north, east, -north, -east], -1).argmax(-1)
