"""A run's learning curves: ``metrics.jsonl``, and the same figures for TensorBoard."""

import itertools
import json
import math
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

Row: TypeAlias = Mapping[str, float | None]

FILE = "metrics.jsonl"


class MetricsLog:
    """Appends rows after those up to `steps`. Later ones are from a run that was killed, and will be redone."""

    def __init__(self, folder: Path, steps: int) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import, and not needed for loading.

        kept = _bytes_up_to(folder / FILE, steps)
        self._file = (folder / FILE).open("ab")
        self._file.truncate(kept)
        self._board = SummaryWriter(str(folder), purge_step=steps + 1, flush_secs=5)

    def write(self, row: Row) -> None:
        finite = {key: value if value is not None and math.isfinite(value) else None for key, value in row.items()}
        self._file.write(json.dumps(finite).encode() + b"\n")
        self._file.flush()
        for key, value in finite.items():
            if value is not None and key != "steps":
                self._board.add_scalar(key, value, row["steps"])

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._board.flush()

    def close(self) -> None:
        self._board.close()
        self._file.close()


def read_rows(folder: Path) -> list[Row]:
    return [row for row, _ in _rows(folder / FILE)]


def _bytes_up_to(path: Path, steps: int) -> int:
    return sum(size for _, size in itertools.takewhile(lambda each: each[0]["steps"] <= steps, _rows(path)))


def _rows(path: Path) -> Iterator[tuple[Any, int]]:
    """Each finished row, and its size in bytes."""
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.exists() else [], 1):
        if not line.endswith(b"\n"):
            return
        try:
            row = json.loads(line)
            operator.index(row["steps"])
        except (ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is damaged at line {number}. Mend or delete it to go on") from None
        yield row, len(line)
