"""Sorting runs into conditions, which are one method on one task, and naming those by what sets them apart."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from covey.api.provenance import NOT_THE_TASK
from covey.experiments.config import TABLES
from covey.experiments.gathering import Trained
from covey.experiments.grid import text_of
from covey.experiments.scores import TEAM_METRIC
from covey.experiments.tasks import split, tasks_of
from covey.policy.config import RunConfig
from covey.policy.specs import ENCODERS

_BARE = ("task", "env", "method", "algo")  # in a name, which has no ``env=`` before them
_MOST_TELLING = 3  # settings in a name


@dataclass
class Condition:
    """Runs that differ only in their seed."""

    runs: list[Trained]
    values: dict[str, Any] = field(default_factory=dict)
    """Its place in a grid, and as many more settings as tell it from the others."""
    task: str = ""
    method: str = ""
    metric: str = "return_mean"
    """What its runs are scored by. It is the same throughout a task."""
    sign: int = 1
    """-1 if a lower score is better."""

    @property
    def name(self) -> str:
        return f"{self.method} on {self.task}"

    @property
    def config(self) -> RunConfig:
        return self.runs[0].config

    @property
    def deterministic(self) -> bool:
        return self.runs[0].scores.deterministic

    def scores(self) -> np.ndarray:
        return np.array([each.figure(self.metric) for each in self.runs], float)

    def merits(self) -> np.ndarray:
        """Its scores, turned so that higher is better."""
        return np.asarray(self.sign * self.scores())


def conditions_of(runs: Sequence[Trained], notes: list[str]) -> list[Condition]:
    found, task_of, place = [], {}, {each.run.path: i for i, each in enumerate(runs)}
    for task in tasks_of(runs, notes):
        # However the grids spelled the task, all of its conditions spell it alike.
        spelled = {k: v for each in reversed(task.runs) for k, v in _parts_of(each.grid)[0].items()}
        for method in split(task.runs, _identity):
            for part in (part for placed in _by_place(method) for part in _with_distinct_seeds(placed, notes)):
                grid = spelled | {k: v for each in part for k, v in _parts_of(each.grid)[1].items()}
                values = {key: grid[key] for key in sorted(grid, key=lambda key: (key != "env", key != "algo", key))}
                found.append(Condition(sorted(part, key=lambda each: each.config.seed), values))
                task_of[id(found[-1])] = task
    found.sort(key=lambda each: min(place[trained.run.path] for trained in each.runs))
    settings = {id(each): _settings(each) | {"env": task_of[id(each)].env} for each in found}

    def add_telling(among: Sequence[Condition], keys: Iterable[str], most: int | None = None) -> None:
        telling = [key for key in keys if len(split(among, lambda it: settings[id(it)].get(key))) > 1]  # noqa: B023
        for each in among:
            own = settings[id(each)]
            named = _named(each.values)
            each.values |= {key: own[key] for key in telling[:most] if key in own and key not in named}

    every_key = list(dict.fromkeys(key for each in settings.values() for key in each))
    for each in found:
        owners = [key for key, name in (("env", "task"), ("algo", "method")) if name in each.values or not each.values]
        each.values = {key: settings[id(each)][key] for key in owners} | each.values
    add_telling(found, ["env"])
    for each in found:
        each.values |= {k: v for k, v in task_of[id(each)].values.items() if k not in _named(each.values)}
    for on_env in split(found, lambda it: task_of[id(it)].env):
        add_telling(on_env, ["algo"])
    others = [key for key in every_key if key not in ("env", "algo", "preset", "folder")]
    for keys in (["preset"], others, ["folder"]):
        for alike in split(found, lambda it: it.values):
            add_telling(alike, keys, _MOST_TELLING)
    for each in found:
        task = task_of[id(each)]
        each.task = _name(({"task": task.name} if task.name else {"env": task.env}) | task.values)
    _name_methods(found, {id(each): task_of[id(each)].values for each in found})
    _drop_files_from_names(found)
    for namesakes in split(found, lambda it: (it.task, it.method)):
        for each in namesakes if len(namesakes) > 1 else ():
            each.method += f", folder={each.values.setdefault('folder', settings[id(each)]['folder'])}"
    return found


def with_metrics(conditions: Sequence[Condition], metric: str | None, *, minimize: bool) -> list[Condition]:
    """By default, a task is scored by its team return if all of its runs have one, and otherwise by the return."""
    lacking = {each.task for each in conditions if not all(run.has_team_return for run in each.runs)}
    usual = {each.task: "return_mean" if each.task in lacking else TEAM_METRIC for each in conditions}
    return [replace(each, metric=metric or usual[each.task], sign=-1 if minimize else 1) for each in conditions]


def metrics_of(conditions: Sequence[Condition]) -> list[str]:
    return list(dict.fromkeys(each.metric for each in conditions))


def _name_methods(conditions: Sequence[Condition], of_task: Mapping[int, Mapping[str, Any]]) -> None:
    """A study's name for a method gains only the settings that tell apart two of that name on one task."""
    own = {id(it): {k: v for k, v in _parts_of(it.values)[1].items() if k not in of_task[id(it)]} for it in conditions}
    for namesakes in split(conditions, lambda it: it.values.get("method")):
        telling = {"method"}
        for rivals in split(namesakes, lambda it: it.task):
            keys = {key for each in rivals for key in own[id(each)]}
            telling |= {key for key in keys if len(split(rivals, lambda it: own[id(it)].get(key))) > 1}  # noqa: B023
        for each in namesakes:
            shown = {k: v for k, v in own[id(each)].items() if k in telling or "method" not in each.values}
            each.method = _name(shown) or each.config.algo_spec.label


def _drop_files_from_names(conditions: Sequence[Condition]) -> None:
    """``my/file.py:Name`` becomes ``Name``, unless two tasks, or two methods, would then have one name."""
    for label in ("task", "method"):
        names = {getattr(each, label) for each in conditions}
        short = {name: re.sub(r"^[^,]*\.py:(?=\w)", "", name) for name in names}
        for each in conditions if len(set(short.values())) == len(names) else ():
            if label not in each.values:
                setattr(each, label, short[getattr(each, label)])


def _named(values: Mapping[str, Any]) -> set[str]:
    return {*values, *(f"{table}.{key}" for table in TABLES for key in values.get(table, ()))}


def _parts_of(grid: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a place in a grid says of the task, and what it says of the method."""
    task, method = dict[str, Any](), dict[str, Any]()
    for key, value in grid.items():
        table, _, name = key.partition(".")
        if key == "env_args" and isinstance(value, dict):
            task[key] = {name: each for name, each in value.items() if name not in NOT_THE_TASK}
            method |= {f"env_args.{name}": each for name, each in value.items() if name in NOT_THE_TASK}
        else:
            (task if table in ("task", "env", "env_args") and name not in NOT_THE_TASK else method)[key] = value
    return task, method


def _identity(trained: Trained) -> Any:
    """Of its method. The kind of action is in its groups."""
    data = trained.config.to_json()
    plan = data["plan"] | {"init_from": data["plan"].get("init_from") is not None}  # Each seed may have its own.
    policies = {
        name: spec | dict.fromkeys(("conventions", "origins")) | {"algo": {"image_axes": None, **(spec["algo"] or {})}}
        for name, spec in data["policies"].items()
    }
    unsaid = dict.fromkeys(("format", "seed", "compiled", "facts", "refuses_unfit_env", "env", "env_args"))
    return data | unsaid | {"plan": plan | {"preset": None}, "policies": policies}


def _by_place(alike: list[Trained]) -> list[list[Trained]]:
    """A grid may vary what a run does not record, such as its callbacks. Otherwise, seeds may come from anywhere."""
    places = split([item for each in alike for item in _parts_of(each.grid)[1].items()], lambda item: item)
    agree = len(places) == len({key for (key, _), *_ in places})
    distinct = len({each.config.seed for each in alike}) == len(alike)
    return [alike] if agree and distinct else split(alike, lambda each: _parts_of(each.grid)[1])


def _with_distinct_seeds(alike: list[Trained], notes: list[str]) -> list[list[Trained]]:
    """A copy counts once. Runs with one seed and two results differ in what a run cannot save, such as a callback."""
    kept = []
    for first, *copies in split(alike, lambda it: (it.config.seed, it.scores.returns)):
        kept.append(first)
        notes += [f"{copy.run.path} is left out: it repeats {first.run.path}" for copy in copies]
    for parts in ([kept], split(kept, lambda it: str(it.run.path.parent))):
        if all(len({each.config.seed for each in part}) == len(part) for part in parts):
            return parts
    return [[each] for each in kept]


def _settings(condition: Condition) -> dict[str, Any]:
    """Flat, under the names that they have in a config file."""
    config, preset = condition.config, condition.config.plan.get("preset", {})
    learning = [spec for spec in config.policies.values() if spec.learns]
    found = {"env": config.env, "algo": config.algo_spec.label}
    found |= {"preset": preset["name"] if preset.get("tuned") else "none"} if preset else {}
    found |= {f"env_args.{key}": value for key, value in config.env_args.items() if key in NOT_THE_TASK}
    found |= {key: getattr(config, key) for key in ("steps", "num_envs", "workers", "use_masks")}
    found |= {f"algo_args.{key}": value for key, value in config.algo_spec.settings.items()}
    found |= {key: value for key, value in config.plan.items() if key != "preset"}
    lists = {key: [spec.encoders[key].name for spec in learning if key in spec.encoders] for key in ENCODERS}
    lists["connectors"] = [each.name for spec in learning for each in spec.connectors]
    lists["policies"] = list(config.policies)
    found |= {key: "+".join(dict.fromkeys(names)) or "none" for key, names in lists.items()}
    return found | {"folder": str(condition.runs[0].run.path)}


def _name(values: Mapping[str, Any]) -> str:
    first = [text_of(values[key]) for key in _BARE if key in values]
    return ", ".join([*first, *_spelled({key: value for key, value in values.items() if key not in _BARE})])


def _spelled(values: Mapping[str, Any]) -> Iterator[str]:
    """Such as ``size=6``. A dict gives its entries, and no text has quotes."""

    def text(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"({', '.join(_spelled(value))})"
        return f"[{', '.join(map(text, value))}]" if isinstance(value, list | tuple) else text_of(value)

    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _spelled(value) if value else [f"default {key.rpartition('.')[2]}"]
        else:
            yield f"{key.partition('.')[2] or key}={text(value)}"
