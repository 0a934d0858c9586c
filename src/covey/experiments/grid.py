"""From a study to its cells: one run for each combination of its tasks, its methods and its grid's values."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.api.choices import Choices
from covey.api.env_resolution import ResolvedEnv, resolve_env
from covey.api.train_options import TrainOptions
from covey.connectors import Connector
from covey.connectors.base import arguments_of
from covey.experiments.config import NAMED, Config, flattened, hint_of, overridden
from covey.util import hints, options, references, written

_FIRST, _LAST = ("task", "env", "method", "algo"), ("seed",)
_LONGEST_NAME = 100  # bytes


@dataclass(frozen=True)
class Cell:
    name: str
    """Of its folder. It follows from its own values alone, so a grid may gain values later."""
    values: Mapping[str, Any]
    """Its place in the grid, as JSON, with the names of its ``task`` and its ``method`` if the study gives any."""
    keywords: Config
    number: int = 0
    """In the order of the grid, which a report keeps."""

    @functools.cached_property
    def env(self) -> ResolvedEnv:
        """Without its `env_args`. Once it is resolved, it travels to a worker with the cell."""
        return resolve_env(self.keywords["env"])


def cells_of(study: Config) -> list[Cell]:
    grid = study.get("grid", {})
    for key, values in grid.items():
        if key in ("out", "verbose"):
            raise ValueError(f"{key} cannot be in a grid")
        if not isinstance(values, list) or not values:
            raise ValueError(f"in a grid, {key} must be a list of values in brackets, such as [1, 2]; got {values!r}")
    _require_no_clash(study)
    base = {key: value for key, value in study.items() if key not in ("grid", "out", "verbose", *NAMED)}
    owners = {key: _labelled(base, {key: grid[key]})[0] for key in _FIRST if key in grid}
    for section, key in NAMED.items():
        owners |= {key: [(key, each, name) for name, each in study[section].items()]} if section in study else {}
    others = sorted(grid.keys() - {*_FIRST, *_LAST}) + [key for key in _LAST if key in grid]
    cells: list[Cell] = []
    for named in itertools.product(*(owners[key] for key in _FIRST if key in owners)):
        if "env" not in (own := functools.reduce(overridden, (changes for _, changes, _ in named), base)):
            which = f"the task {named[0][2]!r} has none" if "tasks" in study else "this one has none"
            raise ValueError(f"a study needs env, in its tasks, in its grid or beside it, but {which}")
        for rest in itertools.product(*_labelled(own, {key: grid[key] for key in others})):
            values = {key: label for key, _, label in (*named, *rest)}
            keywords = functools.reduce(overridden, (changes for _, changes, _ in rest), dict(own))
            cells.append(Cell(_folder_name(values), values, keywords, len(cells)))
    return cells


def misfits(cells: Sequence[Cell]) -> dict[str, str]:
    """By the cell's name, why `train` would refuse an option that is for another cell's algorithm or env.

    A name that no cell knows is a mistake, and raises an error before any time is spent. So is one that leaves a
    method or a task of the study with no cell.
    """
    refusals: dict[str, list[tuple[str, ValueError]]] = {}  # by option
    accepted = set()
    for cell in cells:
        kind = Choices(cell.env, TrainOptions(algo=cell.keywords.get("algo"), preset=cell.keywords.get("preset"))).kind
        for table, owner, known in (
            ("env_args", cell.env.name, cell.env.keywords()),  # Another library's env does not say.
            ("algo_args", kind.__name__, list(options.fields(kind))),
        ):
            for name in cell.keywords.get(table) or ():
                if known is None or name in known:
                    accepted.add(f"{table}.{name}")
                else:
                    refusal = cell.name, options.unknown(f"{owner} option", name, known)
                    refusals.setdefault(f"{table}.{name}", []).append(refusal)
    for option, refused in refusals.items():
        if option not in accepted:
            raise refused[0][1]
    lacking = {cell: option for option, refused in refusals.items() for cell, _ in refused}
    for section, key in NAMED.items():
        kept = {cell.values.get(key) for cell in cells if cell.name not in lacking}
        for cell in (cell for cell in cells if key in cell.values and cell.values[key] not in kept):
            raise ValueError(
                f"the {key} {cell.values[key]!r} would have no runs, since it has no option {lacking[cell.name]}. "
                f"Set that only in the {section} or cells that have it"
            )
    return {cell: f"it has no option {option}" for cell, option in lacking.items()}


def labels_of(keywords: Config, key: str, values: Sequence[Any]) -> list[Any]:
    """For the values that `key` may have beside those `keywords`. One that its option reads as text stays text."""
    hint, labels = hint_of(keywords, key) if "." in key and written.is_in(values) else Any, []
    for value in values:
        with contextlib.suppress(ValueError):  # Its run will say what is wrong.
            if '"' in json.dumps(label_of(read := hints.settle(key, value, hint))):
                value = read
        labels.append(label_of(value))
    return labels


def label_of(value: Any) -> Any:
    """`value` as JSON. An object is named by its class, and the options in which it differs from the defaults."""
    value = options.guess(value)
    if isinstance(value, list | tuple):
        return [label_of(each) for each in value]
    if isinstance(value, Mapping):
        return {str(key): label_of(each) for key, each in value.items()}
    if references.is_data(data := references.to_data(value)):
        return data
    if isinstance(value, Connector):
        given = arguments_of(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        given = {k: v for k, v in options.values(value).items() if v != options.fields(value)[k].default}
    else:
        given = getattr(value, "keywords", {})  # of a partial
    name = references.named(value).__name__ if callable(value) or dataclasses.is_dataclass(value) else str(value)
    return f"{name}({', '.join(f'{key}={text_of(label_of(each))}' for key, each in given.items())})" if given else name


def text_of(label: Any) -> str:
    return label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)


def _require_no_clash(study: Config) -> None:
    """A method, a task and the grid each override the rest of the study, but none of them overrides another."""
    setters = dict[str, str]()  # by keyword
    for key, values in study.get("grid", {}).items():
        setters |= {name: "the grid" for value in values for name in flattened({key: value})}
    for section, kind in NAMED.items():
        own = {key: f"the {kind} {name!r}" for name, each in study.get(section, {}).items() for key in flattened(each)}
        for key in sorted(own.keys() & setters.keys()):
            raise ValueError(f"{key} is set both by {own[key]} and by {setters[key]}. Leave it to one of them")
        setters |= own


def _labelled(keywords: Config, grid: Mapping[str, list[Any]]) -> list[list[tuple[str, Config, Any]]]:
    """For each axis, ``(key, keywords, label)`` for each of its values."""
    axes = []
    for key, values in grid.items():
        labels = labels_of(keywords, key, values)
        [(label, count)] = collections.Counter(json.dumps(each, sort_keys=True) for each in labels).most_common(1)
        if count > 1:
            raise ValueError(f"in the grid, {key} has two values called {label}")
        axes.append([(key, {key: value}, label) for value, label in zip(values, labels, strict=True)])
    return axes


def _folder_name(values: Mapping[str, Any]) -> str:
    """Readable where it can be. Any value that a file system might change or mistake is made unique by a hash."""
    texts = {key: text_of(value) for key, value in values.items()}
    parts = [text if key in _FIRST else f"{key.rpartition('.')[2]}={text}" for key, text in texts.items()]
    keeps_letters = texts.keys() & NAMED.values() and sys.getfilesystemencoding() == "utf-8"
    alphabet = re.UNICODE if keeps_letters else re.ASCII
    safe = ",".join(re.sub(r"[^\w.=+-]+", "_", part, flags=alphabet).strip("._-") for part in parts)
    short = safe.encode()[:_LONGEST_NAME].decode(errors="ignore")
    if short == ",".join(parts).lower() and safe.isascii() and safe != "report" and all(parts):
        return safe or "run"
    return f"{short}-{hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:8]}".lstrip(",-")
