"""A search's trials on disk, in the format of Optuna's journal. Import this only once Optuna is known to be there."""

import contextlib
import json
from pathlib import Path
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from covey.util import files


class Journal(BaseJournalBackend):
    """It is kept in memory, and saved whole between trials, so neither a kill nor a full disk can leave half of one.

    Optuna's own backend appends in place, under a lock that is a symbolic link, and that outlives a kill.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._lines = path, list[str]()
        for line in path.read_text("utf-8", "replace").splitlines() if path.exists() else ():
            with contextlib.suppress(ValueError):  # Optuna's backend may have left half a line.
                self.append_logs([json.loads(line)])

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self._lines[log_number_from:]]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self._lines += [json.dumps(log, separators=(",", ":")) + "\n" for log in logs]

    def save(self) -> None:
        with files.replacing(self._path) as partial:
            partial.write_bytes("".join(self._lines).encode())
