"""From the folders of runs to learning curves."""

import json
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.training.run import Run, find_runs
from covey.util import options


def experiments(paths: Sequence[str], x: str, y: str) -> dict[str, list[np.ndarray]]:
    """Curves ``[point, 2]``, under a label for each set of runs that differ only in their seed."""
    runs: dict[str, list[Run]] = {}
    found = [run for run in find_runs(paths) if run.begun] or [Run(paths[0])]
    settings = {run.path: run.config().to_json() | {"seed": None} for run in found}
    curves = {run.path: _curve(run, x, y) for run in found}
    if not any(map(len, curves.values())):
        raise ValueError(f"{found[0].path} has no value of {y} yet")
    for run in found:
        if not len(curves[run.path]):
            warnings.warn(f"{run.path} is left out: it has no value of {y} yet", stacklevel=2)
            continue
        runs.setdefault(json.dumps(settings[run.path], sort_keys=True), []).append(run)
    facts = [_facts(alike[0]) for alike in runs.values()]
    telling = [key for key in dict.fromkeys(k for f in facts for k in f) if len({str(f.get(key)) for f in facts}) > 1]
    if {"env", "algo"} & set(telling):  # Their options differ as a matter of course.
        telling = ["env", "algo"]
    labels = [
        ", ".join(
            str(f[key]) if key in ("env", "algo") else f"{key}={f[key]}"
            for key in telling or ["env", "algo"]
            if key in f
        )
        for f in facts
    ]
    return {
        label if labels.count(label) == 1 else f"{label}: {alike[0].path}": [curves[run.path] for run in alike]
        for label, alike in zip(labels, runs.values(), strict=True)
    }


def _facts(run: Run) -> dict[str, Any]:
    config = run.config()
    names = {"env": config.env, "algo": config.algo_spec.label, "steps": config.steps}
    names |= {"num_envs": config.num_envs, "use_masks": config.use_masks}
    return names | dict(config.env_args) | dict(config.algo_spec.settings)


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
