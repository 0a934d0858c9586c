"""Moving the runs of a study's methods and tasks to the folders of their new names."""

import collections
import contextlib
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import filelock

from covey.experiments.cells import Record, digest_of, origin_of
from covey.experiments.config import NAMED, with_code
from covey.experiments.grid import Cell
from covey.training.run import CELL, Run


def follow_renames(cells: Sequence[Cell], out: Path) -> dict[str, str]:
    """Give each cell the run in `out` that was begun with its settings and code under another name.

    `cells` are all of a study's, and not only a shard's. Returns the new folder of each run that moved, by its old one.
    """
    if not out.is_dir() or not cells[0].values.keys() & NAMED.values():
        return {}
    with filelock.FileLock(out / ".lock"):  # Shards start at the same moment.
        records = dict(_records(out))
        moves = _matches(cells, records)
        while blocked := [old for old, cell in moves.items() if cell.name not in moves and (out / cell.name).exists()]:
            del moves[blocked[0]]
        aside = {}
        for old in moves:  # Two may have swapped names. After a kill, a run that was set aside is found like any other.
            (place := Path(tempfile.mkdtemp(prefix="renamed-", dir=out))).rmdir()
            aside[old] = (out / old).rename(place)
        for old, cell in moves.items():
            replace(records[old], grid=cell.values, number=cell.number).write(Run(aside[old]))
            aside[old].rename(out / cell.name)
    _warn_of_the_rest(cells, [record for old, record in records.items() if old not in moves], out)
    return {old: cell.name for old, cell in moves.items()}


def _records(out: Path) -> Iterator[tuple[str, Record]]:
    """By the names of their folders."""
    for path in sorted(out.glob(f"*/{CELL}")):
        with contextlib.suppress(ValueError):  # Its own cell, or a report, will say that it is damaged.
            yield path.parent.name, Record.of(Run(path.parent))


def _matches(cells: Sequence[Cell], records: dict[str, Record]) -> dict[str, Cell]:
    """The cell of each run that lies in another folder. A match counts only if it is the only one on both sides."""
    free_cells, free_runs, found = {cell.name: cell for cell in cells}, dict(records), {}
    for field, measure in (("digest", digest_of), ("origin", origin_of)):  # Only the first tells their steps apart.
        wanting, offered = collections.defaultdict(list), collections.defaultdict(list)
        for name, record in free_runs.items():
            offered[getattr(record, field)].append(name)
        for name, cell in free_cells.items() if free_runs else ():
            with contextlib.suppress(Exception):  # Its code may fail to load in any way, which its run will report.
                wanting[measure(cell, with_code(cell.keywords))].append(name)
        for key in wanting.keys() & offered.keys():
            settled = {*wanting[key]} & {*offered[key]}
            new, old = ([name for name in names if name not in settled] for names in (wanting[key], offered[key]))
            for name in settled:
                del free_cells[name], free_runs[name]
            if len(new) == len(old) == 1:
                found[old[0]] = free_cells.pop(new[0])
                del free_runs[old[0]]
    return dict(sorted(found.items()))


def _warn_of_the_rest(cells: Sequence[Cell], records: Sequence[Record], out: Path) -> None:
    """If one name has gone and another has come, the user may have meant to rename it."""
    for key in NAMED.values():
        named = {cell.values.get(key) for cell in cells}
        begun = {cell.values.get(key) for cell in cells if (out / cell.name).exists()}
        gone = {record.grid[key] for record in records if key in record.grid} - named
        if gone and (new := named - begun - {None}):
            warnings.warn(
                f"{out} has runs of the {key} {_listed(gone)}, whose settings or code are not those of {_listed(new)}. "
                "So that is trained anew, and a report will show both",
                stacklevel=4,
            )


def _listed(names: Iterable[object]) -> str:
    return ", ".join(sorted(map(repr, names)))
