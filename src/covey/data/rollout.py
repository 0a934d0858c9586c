"""The steps of one round, in tables that are allocated once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from covey.util import nested
from covey.util.nested import Nested

_ALIGNMENT = 64  # bytes


class _PackedRows(NamedTuple):
    """A step's tensors lie together in a row, so one operator stores them all, wherever the cursor is."""

    form: Any
    rows: Tensor
    """``[time, word]``"""
    row: Tensor
    """``[1, word]``: where they are put together."""
    targets: list[Tensor]
    """Their places in that."""
    columns: Nested
    """Their places in the `rows`, ``[time, ...]``."""
    views: dict[Any, Nested]
    """Of those, for the steps that have been read."""


class Rollout:
    def __init__(self, steps: int, device: torch.device, on_allocation: Callable[[], None]) -> None:
        self.steps, self._tables, self._on_allocation = steps, dict[str, _PackedRows](), on_allocation
        self.cursor = torch.zeros(1, dtype=torch.int64, device=device)
        """The step that is being written."""

    def write(self, part: str, value: Nested) -> None:
        """If its form has changed, that `part` is allocated anew. What is new is then zero in the earlier steps."""
        leaves, structure = nested.leaves_and_structure(value)
        form = structure, [(x.dtype, x.shape) if isinstance(x, Tensor) else x for x in leaves]
        if (table := self._tables.get(part)) is None or table.form != form:
            table = self._tables[part] = self._allocated(form, table)
        nested.copy_leaves(table.targets, [leaf for leaf in leaves if isinstance(leaf, Tensor)])
        table.rows.index_copy_(0, self.cursor, table.row)

    def read(self, part: str, steps: slice | int) -> Nested:
        """Views, which the next round overwrites."""
        table, key = self._tables[part], (steps.start, steps.stop) if isinstance(steps, slice) else steps
        if key not in table.views:
            table.views[key] = nested.apply(lambda x: x[steps] if isinstance(x, Tensor) else x, table.columns)
        return table.views[key]

    def _allocated(self, form: Any, old: _PackedRows | None) -> _PackedRows:
        structure, kinds = form
        sizes = [kind[0].itemsize * kind[1].numel() if isinstance(kind, tuple) else 0 for kind in kinds]
        padded = [-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes]

        def laid_out(steps: int) -> tuple[Tensor, list[Any]]:
            data = self.cursor.new_zeros(steps, sum(padded), dtype=torch.uint8)
            parts = zip(data.split(padded, 1), sizes, kinds, strict=True)
            views = [x[:, :n].view(k[0]).view(steps, *k[1]) if isinstance(k, tuple) else k for x, n, k in parts]
            return data.view(torch.int64), views

        (rows, columns), (row, targets) = laid_out(self.steps), laid_out(1)
        columns, earlier = structure.unflatten(columns), nested.flatten(old and old.columns)
        for name, column in nested.flatten(columns).items():
            if isinstance(column, Tensor) and getattr(earlier.get(name), "shape", None) == column.shape:
                column.copy_(earlier[name])
        self._on_allocation()
        return _PackedRows(form, rows, row, [x[0] for x in targets if isinstance(x, Tensor)], columns, {})
