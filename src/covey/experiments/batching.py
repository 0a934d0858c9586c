"""Which cells of a study, or runs of a search, train as one batch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from covey.api.choices import Choices
from covey.api.together import can_join
from covey.api.train_options import TrainOptions
from covey.experiments.cells import digest_of
from covey.experiments.config import Config, with_code
from covey.experiments.grid import Cell, label_of
from covey.policy.facade import Policy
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
        groups.setdefault(kind_of(cell) or cell.name, []).append(cell)
    for group in groups.values():
        if not (cells := [cell for cell in group if cell.name in names]):
            continue
        count = -(-len(cells) // (together or most_together(cells[0].keywords)))
        if not (together or _is_on_gpu(cells[0].keywords)) and len(groups) < _GROUPS_PER_JOB * jobs:
            count = min(-(-count // jobs) * jobs, len(cells))
        edges = (len(cells) * part // count for part in range(count + 1))
        yield from (CellBatch(cells[start:stop], len(group)) for start, stop in itertools.pairwise(edges))


def most_together(keywords: Config) -> int:
    """How many runs with those keywords of `train` a batch has at most, by default."""
    return _MOST_ON_A_GPU if _is_on_gpu(keywords) else _MOST_ON_A_CPU


def _is_on_gpu(keywords: Config) -> bool:
    return str(keywords.get("device")).startswith("cuda")


def _calls_back(keywords: Config) -> bool:
    """Whether a run calls the user's functions between rounds. Those may keep state, which runs must not share."""
    opponent = keywords.get("eval_opponent")
    is_script = callable(opponent) and not isinstance(opponent, Policy)
    return is_script or bool(keywords.get("callbacks")) or keywords.get("curriculum") is not None


def kind_of(cell: Cell) -> str | None:
    """Equal for cells that differ only in their seeds, and in the numbers that they give to float options.

    It is None for one that must train alone.
    """
    try:
        keywords = with_code(cell.keywords)
        given = TrainOptions(**{key: keywords[key] for key in _JOINING if key in keywords})
        if not can_join(cell.env, given) or _calls_back(keywords):
            return None
        known = options.fields(Choices(cell.env, given).kind)
        floats = {name for name, field in known.items() if "float" in str(field.type)}
        settings = (keywords.get("algo_args") or {}).items()
        rest = {name: x for name, x in settings if name not in floats or type(label_of(x)) not in (int, float)}
        return digest_of(cell, keywords | {"seed": None, "algo_args": rest or None})
    except ValueError:  # Its run will say what is wrong.
        return None
