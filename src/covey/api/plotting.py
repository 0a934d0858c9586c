"""From the folders of runs to learning curves."""

import contextlib
import json
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from covey.core.infos import TEAM_RETURN
from covey.policy.config import RunConfig
from covey.training.run import CELL, Run, find_runs
from covey.util import options

TEAM_METRIC = f"info/{TEAM_RETURN}"
_IN_WORDS = {"return_mean": "return per agent", "length_mean": "episode length"}


def metric_in_words(metric: str, *, capital: bool = False) -> str:
    """For an axis or a title."""
    name = metric.removeprefix("eval/")
    words = _IN_WORDS.get(name) or name.removeprefix("info/").replace("_", " ").replace("/", ": ")
    return (words[:1].upper() + words[1:] if capital else words) + " in evaluation" * (name != metric)


def usual_metric(paths: Sequence[str]) -> str:
    """The team return, if each run that has logged a return has logged that too."""
    logged = [
        {key for row in run.rows() for key in row if row[key] is not None} for run in find_runs(paths) if run.begun
    ]
    found = [TEAM_METRIC in names for names in logged if "return_mean" in names]
    return TEAM_METRIC if found and all(found) else "return_mean"


def experiments(paths: Sequence[str], x: str, y: str) -> dict[str, list[np.ndarray]]:
    """Curves ``[point, 2]``, under a label for each set of runs that differ only in their seed."""
    alike: dict[str, list[Path]] = {}
    found = [run for run in find_runs(paths) if run.begun] or [Run(paths[0])]
    configs = {run.path: run.config() for run in found}
    curves = {run.path: _curve(run, x, y) for run in found}
    if not any(map(len, curves.values())):
        raise ValueError(f"{found[0].path} has no value of {y} yet")
    for path, config in configs.items():
        if len(curves[path]):
            key = json.dumps([config.to_json() | {"seed": None}, _names(path)], sort_keys=True)
            alike.setdefault(key, []).append(path)
        else:
            warnings.warn(f"{path} is left out: it has no value of {y} yet", stacklevel=2)
    labels = _named_labels({paths[0]: configs[paths[0]] for paths in alike.values()})
    return {
        label if labels.count(label) == 1 else f"{label}: {paths[0]}": [curves[path] for path in paths]
        for label, paths in zip(labels, alike.values(), strict=True)
    }


def _names(path: Path) -> dict[str, str]:
    """Those that a study gave to the run's ``task`` and ``method``, if any."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # A curve can do without.
        place = json.loads((path / CELL).read_bytes())["grid"]
        return {key: options.printable(str(place[key])) for key in ("task", "method") if key in place}
    return {}


def _named_labels(configs: Mapping[Path, RunConfig]) -> list[str]:
    """By a study's names where there are any, and then by the settings that tell namesakes apart."""
    names, every = [_names(path) for path in configs], [*configs.values()]
    if not any(names):
        return _labels(every)
    tasks = [own.get("task", config.env) for own, config in zip(names, every, strict=True)]
    methods = [own.get("method", config.algo_spec.label) for own, config in zip(names, every, strict=True)]
    labels = [f"{task}, {method}" if len({*tasks}) > 1 else method for task, method in zip(tasks, methods, strict=True)]
    for places in [[i for i, each in enumerate(labels) if each == label] for label in dict.fromkeys(labels)]:
        for i, telling in zip(places, _labels([every[i] for i in places]), strict=True):
            labels[i] += f", {telling}" * (len(places) > 1)
    return labels


def _labels(configs: Sequence[RunConfig]) -> list[str]:
    """Each has the settings that tell it from the others."""
    settings = [
        {"env": each.env, "algo": each.algo_spec.label, "steps": each.steps, "num_envs": each.num_envs}
        | {"use_masks": each.use_masks, **each.env_args, **each.algo_spec.settings}
        for each in configs
    ]
    keys = dict.fromkeys(key for own in settings for key in own)
    telling = [key for key in keys if len({str(own.get(key)) for own in settings}) > 1]
    if not telling or {"env", "algo"} & set(telling):  # Their options differ as a matter of course.
        return [f"{own['env']}, {own['algo']}" for own in settings]
    return [", ".join(f"{key}={own[key]}" for key in telling if key in own) for own in settings]


def _curve(run: Run, x: str, y: str) -> np.ndarray:
    rows = run.rows()
    known = dict.fromkeys(key for row in rows for key in row)
    for name in (x, y):
        if rows and name not in known:
            raise options.unknown(f"metric of {run.path}:", name, known)
    try:
        points = [(row[x], row[y]) for row in rows if row.get(x) is not None and row.get(y) is not None]
        return np.array([(float(a), float(b)) for a, b in points])  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"the metrics of {run.path} are damaged: {x} and {y} must be numbers") from None
