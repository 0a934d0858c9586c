"""Which robots get to move, when they queue up, meet, or want one cell."""

import torch
from torch import Tensor


def who_moves(cell: Tensor, target: Tensor, precedence: Tensor) -> Tensor:
    """Bool ``[env, robot]``, from the numbers of the cell that each stands on and of the one that it wants.

    A ring of three or more turns, and two cannot swap. Of the queues that lead to one empty cell, only the longest
    moves. Between equally long ones, the higher `precedence` of the last robot decides: those are distinct whole
    numbers, from 0 to below twice the number of robots.
    """
    count = cell.shape[1]
    robots = torch.arange(count, device=cell.device)
    itself = robots[:, None] == robots
    follows = target[:, :, None] == cell[:, None]  # [env, robot, other]. One that stands still follows itself.
    has_room = ~follows.any(-1)
    ahead = torch.where(has_room, robots, (follows * robots).sum(-1))
    waits_for = follows | itself
    for _ in range((count - 1).bit_length()):  # Each round looks twice as far up the queue.
        waits_for = waits_for | waits_for.gather(1, ahead[..., None].expand(-1, -1, count))
        ahead = ahead.gather(1, ahead)
    in_ring = (waits_for & waits_for.transpose(1, 2)).sum(-1) >= 3
    leads_to = target.gather(1, ahead)
    rank = waits_for.sum(-1) * 2 * count + precedence
    outranked = ((leads_to[:, :, None] == leads_to[:, None]) & (rank[:, :, None] < rank[:, None])).any(-1)
    ends_longest = has_room.gather(1, ahead) & ~outranked
    return in_ring | (ends_longest[..., None] & waits_for).any(1)
