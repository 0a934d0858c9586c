"""Who hears whom in a team: the living agents that are within range. Each is linked to itself."""

from dataclasses import dataclass

import torch
from torch import Tensor

from covey.data.batch import Batch

_FEW = 32  # agents. Up to here, trying every pair is quicker than searching.
_CELLS = 2**24  # each way from the origin. Agents beyond share the outermost cells.


@dataclass(frozen=True)
class NeighborLists:
    """The links as a list for each agent, so that a network's cost can be linear in the agents."""

    present: Tensor
    """Bool ``[batch, agent, slot]``: the slot holds an agent that this one hears."""
    index: Tensor | None
    """``[batch, agent, slot]``: which; or None, if slot j holds agent j."""

    def gather(self, values: Tensor) -> Tensor:
        """From ``[batch, agent, feature]``, what broadcasts to ``[batch, agent, slot, feature]``."""
        if self.index is None:
            return values[:, None]
        rows, agents = self.index.shape[:2]
        flat = self.index + agents * torch.arange(rows, device=values.device)[:, None, None]
        return values.flatten(0, 1).index_select(0, flat.flatten()).view(*flat.shape, values.shape[-1])


def links_of(batch: Batch, link_range: float | None) -> Tensor:
    """Bool ``[row, agent, agent]``: the first agent hears the second. `link_range` is in metres between centres."""
    living = batch.alive[:, :, None] & batch.alive[:, None]
    if (given := getattr(batch, "links", None)) is not None:
        return living & torch.eye(given.shape[1], dtype=torch.bool, device=given.device).logical_or(given)
    if link_range is None:
        return living
    position = _position(batch)
    return living & _within(position[:, :, None], position[:, None], link_range)


def neighbors_of(batch: Batch, link_range: float | None) -> NeighborLists:
    """The same links as `links_of` gives."""
    given = getattr(batch, "links", None) is not None
    if link_range is None or given or batch.alive.shape[1] <= _FEW:
        return NeighborLists(links_of(batch, link_range), None)
    return _search(_position(batch), batch.alive, link_range)


def _position(batch: Batch) -> Tensor:
    if batch.position is None:
        raise ValueError(
            "this policy has a link_range, so it must be told who is within it: pass links=, bool [env, agent, agent], "
            "or call the policy with a scenario's Step"
        )
    return batch.position


def _within(a: Tensor, b: Tensor, reach: float) -> Tensor:
    x, y = a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    return x * x + y * y <= reach * reach


def _search(position: Tensor, alive: Tensor, reach: float) -> NeighborLists:
    """Through a grid whose cells are as wide as the range. In sorted order, three cells of a row lie together."""
    (rows, agents), device, width = alive.shape, alive.device, 4 * _CELLS
    x, y = (position.double() / (1.001 * reach)).floor().clamp(-_CELLS, _CELLS).long().unbind(-1)
    cell = y * width + x
    cells, order = cell.where(alive, width * width).sort(dim=1, stable=True)
    middles = (cell[..., None] + width * torch.arange(-1, 2, device=device)).flatten(1)  # [row, agent * 3]
    first, last = torch.searchsorted(cells, middles - 1), torch.searchsorted(cells, middles + 1, right=True)
    ranks = first[..., None] + torch.arange(max(int((last - first).max()), 1), device=device)
    index = order.gather(1, ranks.clamp_max(agents - 1).flatten(1)).view(rows, agents, -1)
    found = NeighborLists((ranks < last[..., None]).view_as(index) & alive[..., None], index)
    present = found.present & _within(position[:, :, None], found.gather(position), reach)
    kept = present.byte().topk(max(int(present.sum(-1).max()), 1)).indices
    return NeighborLists(present.gather(2, kept), index.gather(2, kept))
