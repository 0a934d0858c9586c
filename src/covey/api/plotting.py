"""From the folders of runs to learning curves."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from covey.policy.config import RunConfig
from covey.training.run import Run, find_runs
from covey.util import options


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
            alike.setdefault(json.dumps(config.to_json() | {"seed": None}, sort_keys=True), []).append(path)
        else:
            warnings.warn(f"{path} is left out: it has no value of {y} yet", stacklevel=2)
    labels = _labels([configs[paths[0]] for paths in alike.values()])
    return {
        label if labels.count(label) == 1 else f"{label}: {paths[0]}": [curves[path] for path in paths]
        for label, paths in zip(labels, alike.values(), strict=True)
    }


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
