"""A report as one HTML page, which holds its plots and videos and loads nothing."""

import base64
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from covey.api.recording import record
from covey.experiments import gathering
from covey.experiments.grouping import Condition
from covey.experiments.tables import one_line
from covey.experiments.tasks import split
from covey.policy.specs import RANDOM

_PIXELS, _MOST_STEPS = 256, 300
_TEMPLATE = Path(__file__).with_name("page.html")


def render(**parts: Any) -> str:
    """See the template for its `parts`."""
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters |= {"base64": lambda data: base64.b64encode(data).decode(), "line": one_line}
    return templates.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(**parts)


def videos(conditions: Sequence[Condition], most: int, code: Mapping[str, Any]) -> tuple[dict[str, bytes], list[str]]:
    """MP4s by their captions, and notes. Each task's best methods go first, and each shows its median seed."""
    tasks = split(conditions, lambda each: each.task)
    ranked = [sorted(rivals, key=lambda each: -np.median(each.merits())) for rivals in tasks]
    chosen = sorted((rank, task) for task, rivals in enumerate(ranked) for rank in range(len(rivals)))[:most]
    found, notes = {}, []
    for rank, task in sorted(chosen, key=lambda each: each[::-1]):
        condition = ranked[task][rank]
        trained = condition.runs[np.argsort(condition.scores())[(len(condition.runs) - 1) // 2]]
        try:
            found[f"{condition.task}: {condition.method}, seed {trained.config.seed}"] = _video(trained, code)
        except Exception as error:  # An env may fail to draw itself in any way, and the scores stand without it.
            notes.append(f"There is no video of {condition.task}: {error}")
    return found, list(dict.fromkeys(notes))


def _video(trained: gathering.Trained, code: Mapping[str, Any]) -> bytes:
    policy, env = gathering.reopened(trained.run, trained.config, code)
    steps = min(trained.config.env_args.get("max_steps") or _MOST_STEPS // 3, _MOST_STEPS)
    with tempfile.TemporaryDirectory() as folder:
        shot: dict[str, Any] = {"opponent": RANDOM if trained.scores.contest else None, "steps": steps, "size": _PIXELS}
        video = record(policy, env, out=Path(folder, "video.mp4"), deterministic=trained.scores.deterministic, **shot)
        return video.path.read_bytes()
