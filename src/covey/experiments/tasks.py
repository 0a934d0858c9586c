"""Sorting runs by their task: the env, its options, the length of an episode and the data files."""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from covey.api.env_resolution import is_safe_name
from covey.api.provenance import NOT_THE_TASK, TASK, VERSION, comparable
from covey.experiments.gathering import Trained
from covey.scenarios import built_in
from covey.training import saved_paths
from covey.util import options, references

T = TypeVar("T")


@dataclass
class ReportTask:
    runs: list[Trained]
    env: str
    values: dict[str, Any] = field(default_factory=dict)
    """As many settings as tell it from the other tasks of its `name`, or without one, on its env."""

    @property
    def name(self) -> str:
        """The one that a study gave it, if any."""
        return next((each.grid["task"] for each in self.runs if "task" in each.grid), "")


def tasks_of(runs: Sequence[Trained], notes: list[str]) -> list[ReportTask]:
    described: dict[str, set[str]] = {}  # by how they were written
    for each in runs:
        if TASK in each.provenance:
            described.setdefault(_as_written(each), set()).add(_description(each))

    def key(trained: Trained) -> str:
        """An older run has no description. It takes that of the runs that were written as it was, if they agree."""
        if TASK in trained.provenance:
            return _description(trained)
        candidates = described.get(written := _as_written(trained), set())
        return next(iter(candidates)) if len(candidates) == 1 else written

    parts = split(runs, key)
    for trait in (*_TRAITS.values(), lambda each: ("named" * ("task" in each.grid), each.grid.get("task"))):
        parts = [part for alike in parts for part in _parted(alike, trait)]
    found, names = [], dict[Any, str]()
    for part in parts:  # The user's env has one name in all of its tasks, wherever its file lay.
        env = part[0].config.env
        is_own = _saved(part[0], "the code of ") and not env.startswith("gym:")
        found.append(
            ReportTask(part, names.setdefault((env.rpartition(":")[2], _code(part[0])), env) if is_own else env)
        )
    for task in found:
        if len(kinds := {_code(each) for each in task.runs}) > 1 and any(python for python, _ in kinds):
            notes.append(
                f"The code of {task.env} is taken to be the same in all of its runs. It cannot be compared, since "
                "they were trained with different versions of Python or covey"
            )
    labellers: list[Callable[[ReportTask], dict[str, Any]]] = [lambda task: {"env": task.env}, _options]
    labellers += [lambda task, name=name: {name: _TRAITS[name](task.runs[0])[1]} for name in _TRAITS]
    labellers.append(lambda task: {"data": _digest(key(task.runs[0]))})
    for labeller in labellers:
        for alike in split(found, lambda task: (task.name or [task.env], task.values)):
            known = [labeller(task) for task in alike]
            for name in dict.fromkeys(name for each in known for name in each):
                if len(split(known, lambda each: each.get(name))) > 1:  # noqa: B023
                    for task, own in zip(alike, known, strict=True):
                        task.values |= {name: own[name]} if name in own else {}
    return found


def split(items: Iterable[T], key: Callable[[T], Any]) -> list[list[T]]:
    """Into lists of those whose `key`, as JSON, is equal. The order is kept."""
    parts: dict[str, list[T]] = {}
    for item in items:
        parts.setdefault(json.dumps(key(item), sort_keys=True), []).append(item)
    return list(parts.values())


def _parted(alike: list[Trained], trait: Callable[[Trained], tuple[str, Any]]) -> list[list[Trained]]:
    """`trait` gives how it was measured, and its value. Runs are parted only if two that were measured alike differ."""
    parts = split(alike, trait)
    return parts if len(parts) > len(split(alike, lambda each: trait(each)[0])) else [alike]


def _description(trained: Trained) -> str:
    return json.dumps(json.loads(trained.provenance[TASK]), sort_keys=True)


def _as_written(trained: Trained) -> str:
    library, *_, name = ["", *parts] if len(parts := trained.config.env.split(":")) == 1 else parts
    env = [library if library in ("gym", "pettingzoo", "vmas") else "", name]
    bound = _saved(trained, "the arguments of ")
    chosen = comparable(_env_args(trained), trained.run.started_in())
    return json.dumps([env, bound, chosen], sort_keys=True)


def _env_args(trained: Trained) -> dict[str, Any]:
    """Those of its task, with the options that a built-in scenario has gained since."""
    known = options.fields(built_in(trained.config.env))
    given = {name: references.to_data(each.default) for name, each in known.items()} | dict(trained.config.env_args)
    return {name: value for name, value in given.items() if name not in NOT_THE_TASK}


def _options(task: ReportTask) -> dict[str, Any]:
    first = task.runs[0]
    found = json.loads(first.provenance.get(TASK, "{}")).get("options", {}) | _env_args(first)
    return {f"env_args.{name}": references.description(value) or value for name, value in found.items()}


def _saved(trained: Trained, start: str) -> Mapping[str, str]:
    """The entries of its provenance that are about the env."""
    return {name: each for name, each in trained.provenance.items() if name.startswith(start) and " in the env" in name}


def _code(trained: Trained) -> tuple[str, str]:
    """The version of Python, and a digest. The oldest runs have none, and are known by their module's name."""
    if found := _saved(trained, "the code of "):
        return next(iter(found)).rpartition("|")[2], _digest(found)
    known = trained.provenance or is_safe_name(name := trained.config.env) or name.startswith("gym:")
    return "", "" if known else saved_paths.module_name(trained.config.env)


def _maps(trained: Trained) -> tuple[str, str]:
    found = {name: each for name, each in trained.provenance.items() if name.startswith("the map ")}
    return "saved" if trained.provenance else "", _digest(found)


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:6]


_TRAITS: dict[str, Callable[[Trained], tuple[str, Any]]] = {
    "version": lambda trained: ("", trained.provenance.get(VERSION, "1")),
    "code": _code,
    "map": _maps,
    "files": lambda trained: ("saved" * (TASK in trained.provenance), _digest(_saved(trained, "the file '"))),
}
