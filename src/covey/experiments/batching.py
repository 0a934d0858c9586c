"""Which cells of a study train as one batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from covey.api.choices import Choices
from covey.api.together import can_join
from covey.api.train_options import TrainOptions
from covey.experiments.cells import digest_of
from covey.experiments.config import with_code
from covey.experiments.grid import Cell, label_of
from covey.util import options

_MOST_ON_A_CPU = 16  # More gain little, and are slower to stop or to part.
_MOST_ON_A_GPU = 256  # Each keeps three files open.
_GROUPS_PER_JOB = 4  # With so many, no core waits long for the last.
_JOINING = ("algo", "preset", "self_play", "wandb", "ray", "workers", "compile", "use_masks")


class CellBatch(NamedTuple):
    cells: Sequence[Cell]
    peers: int
    """How many cells of the whole study could be one batch with these. It does not depend on how that is run."""


def batches_of(every: Sequence[Cell], wanted: Sequence[Cell], together: int | None, jobs: int) -> Iterator[CellBatch]:
    """Of the `wanted` cells, which are among `every` one of the study, for that many `jobs` at once."""
    groups, names = dict[Any, list[Cell]](), {cell.name for cell in wanted}
    for cell in every:
        groups.setdefault(_kind_of(cell), []).append(cell)
    for group in groups.values():
        if not (cells := [cell for cell in group if cell.name in names]):
            continue
        on_gpu = str(cells[0].keywords.get("device")).startswith("cuda")
        count = -(-len(cells) // (together or (_MOST_ON_A_GPU if on_gpu else _MOST_ON_A_CPU)))
        if not (together or on_gpu) and len(groups) < _GROUPS_PER_JOB * jobs:
            count = min(-(-count // jobs) * jobs, len(cells))
        edges = (len(cells) * part // count for part in range(count + 1))
        yield from (CellBatch(cells[start:stop], len(group)) for start, stop in itertools.pairwise(edges))


def _kind_of(cell: Cell) -> Any:
    """Equal for cells that differ only in their seeds, and in the numbers that they give to float options."""
    try:
        keywords = with_code(cell.keywords)
        given = TrainOptions(**{key: keywords[key] for key in _JOINING if key in keywords})
        if not can_join(cell.env, given):
            return cell.name
        known = options.fields(Choices(cell.env, given).kind)
        floats = {name for name, field in known.items() if "float" in str(field.type)}
        settings = (keywords.get("algo_args") or {}).items()
        rest = {name: x for name, x in settings if name not in floats or type(label_of(x)) not in (int, float)}
        return digest_of(cell, keywords | {"seed": None, "algo_args": rest or None})
    except ValueError:  # Its run will say what is wrong.
        return cell.name
