"""A run's learning curves: ``metrics.jsonl``, and the same figures for TensorBoard."""

import contextlib
import itertools
import json
import math
import operator
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from covey.util.resources import require_readable

Row: TypeAlias = Mapping[str, float | None]

FILE = "metrics.jsonl"


class MetricsLog:
    """Appends rows after those up to `steps`. Later ones are from a run that was killed, and will be redone."""

    def __init__(self, folder: Path, steps: int) -> None:
        # Slow to import, and not needed for loading.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        kept = sum(size for _, size in itertools.takewhile(lambda at: at[0]["steps"] <= steps, _rows(folder / FILE)))
        self._file = (folder / FILE).open("ab")
        self._file.truncate(kept)
        # TensorBoard's own writer has a thread, in which a full disk would be a traceback and not our error.
        self._events = (folder / f"events.out.tfevents.{time.time():.6f}.covey").open("ab")
        self._board, self._event = RecordWriter(self._events), Event
        self._announce(file_version="brain.Event:2")
        self._announce(step=steps + 1, session_log=SessionLog(status=SessionLog.START))  # It drops the later ones.

    def write(self, row: Row) -> None:
        finite = {key: value if value is not None and math.isfinite(value) else None for key, value in row.items()}
        self._file.write(json.dumps(finite).encode() + b"\n")
        self._file.flush()
        scalars = [{"tag": k, "simple_value": v} for k, v in finite.items() if v is not None and k != "steps"]
        self._announce(step=row["steps"], summary={"value": scalars})

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        for file in (self._file, self._events):
            with contextlib.suppress(OSError):  # Each write was flushed, so this has been raised already.
                file.close()

    def _announce(self, **fields: Any) -> None:
        self._board.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()


def read_rows(folder: Path) -> list[Row]:
    return [row for row, _ in _rows(folder / FILE)]


def _rows(path: Path) -> Iterator[tuple[Any, int]]:
    """Each finished row, and its size in bytes."""
    if not path.is_file():
        return
    require_readable(path)
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        if not line.endswith(b"\n"):
            return
        try:
            row = json.loads(line)
            operator.index(row["steps"])
        except (ValueError, KeyError, TypeError, RecursionError):
            raise ValueError(f"{path} is damaged at line {number}. Mend or delete it to go on") from None
        yield row, len(line)
