"""A few copies of a policy, into which snapshots are drawn on the device. So one trace serves every snapshot."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from covey.policy.config import RunConfig
from covey.policy.mapping import PolicyMapping
from covey.training.league import MOST_KEPT
from covey.util import nested
from covey.util.nested import Tensors

_ALIGNMENT = 16  # numbers


class SnapshotSlots:
    """Each snapshot is a row of a table. A slot's weights and buffers stay where they are, and a row is copied there.

    The first rows have what the slots held when the rest were written, since a snapshot may leave the pool in mid-game.
    """

    def __init__(self, config: RunConfig, device: torch.device, count: int) -> None:
        self.mappings = [PolicyMapping(config, device) for _ in range(count)]
        self._held = _laid_out([nn.ModuleList(each.learning.values()) for each in self.mappings])
        self._tables = [each.new_empty(count + MOST_KEPT, each.shape[1]) for each in self._held]
        self._slots = torch.arange(count, device=device)
        self._rows = self._slots.clone()  # [slot]: what it holds
        self._bounds = torch.ones(MOST_KEPT, device=device)  # [snapshot]: the chance of it or an earlier one
        self._offered: dict[int, float] = {}
        self._weights: list[Tensors] = []  # of each row
        self.has_snapshots = torch.zeros((), dtype=torch.bool, device=device)
        self.tensors = [self._rows, self._held]
        """All that `draw` changes."""
        has_extra_state = any(name.endswith("_extra_state") for name in self.mappings[0].weights())
        self.reason = "a snapshot has a module with extra state" if has_extra_state else None
        """Why `draw` needs Python, if it does."""
        self._keep_held()

    def offer(self, snapshots: Mapping[int, Tensors], priorities: Mapping[int, float]) -> None:
        """From now on, draw among those, in proportion to their `priorities`. A number always means the same one."""
        if priorities == self._offered:
            return
        self._keep_held()
        for member in priorities:
            self.mappings[0].load_weights(snapshots[member], {})
            nested.assign([table[len(self._weights)] for table in self._tables], [each[0] for each in self._held])
            self._weights.append(snapshots[member])
        self.mappings[0].load_weights(self._weights[0], {})
        sums = torch.tensor([*priorities.values()], dtype=torch.float64).cumsum(0)
        self._bounds.fill_(1)[: len(sums)] = sums / sums[-1]
        self.has_snapshots.fill_(True)
        self._offered = dict(priorities)

    def draw(self, slot: Tensor, wanted: Tensor, generator: torch.Generator) -> None:
        """Put a snapshot in that `slot`, if one is `wanted`. Both are scalars."""
        chance = torch.rand(1, generator=generator, device=slot.device)
        row = len(self._slots) + (self._bounds <= chance).sum()
        self._rows.copy_(row.where(wanted & (self._slots == slot), self._rows))
        for table, held in zip(self._tables, self._held, strict=True):
            torch.index_select(table, 0, self._rows.to(table.device), out=held)
        if self.reason and wanted:
            self.mappings[int(slot)].load_weights(self._weights[int(row)], {})

    def restore(self, weights: Sequence[Tensors]) -> None:
        """Those of each slot."""
        for mapping, own in zip(self.mappings, weights, strict=True):
            mapping.load_weights(own, {})
        self._keep_held()

    def _keep_held(self) -> None:
        """In the first rows. The others are then free."""
        nested.assign([table[: len(self._slots)] for table in self._tables], self._held)
        self._rows.copy_(self._slots)
        self._weights, self._offered = [nested.apply(torch.clone, each.weights()) for each in self.mappings], {}


def _laid_out(modules: Sequence[nn.Module]) -> list[Tensor]:
    """``[module, number]`` for each dtype and device. The weights and buffers of the `modules` move there."""
    every, found = [[*module.parameters(), *module.buffers()] for module in modules], []
    for kind in dict.fromkeys((tensor.dtype, tensor.device) for tensor in every[0]):
        rows = [[tensor for tensor in own if (tensor.dtype, tensor.device) == kind] for own in every]
        sizes = [-(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT for tensor in rows[0]]
        found.append(rows[0][0].new_zeros(len(modules), sum(sizes)))
        for tensors, row in zip(rows, found[-1], strict=True):
            for tensor, place in zip(tensors, row.split(sizes), strict=True):
                tensor.data = place[: tensor.numel()].view(tensor.shape).copy_(tensor.detach())
    return found
