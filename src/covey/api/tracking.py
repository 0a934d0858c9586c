"""Logging a run to Weights & Biases: its settings, every row of metrics, and videos."""

import tempfile
import uuid
import warnings
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from covey.api.env_resolution import resolve_env
from covey.api.recording import record
from covey.training.metrics import Row
from covey.training.run import Run
from covey.training.trainer import Trainer
from covey.util import seeds
from covey.util.extras import needing

_VIDEOS = 4  # in a run, evenly spaced
_VIDEO_STEPS, _VIDEO_PIXELS = 100, 320


class WandbReporter(AbstractContextManager["WandbReporter"]):
    def __init__(self, project: str, trainer: Trainer, run: Run | None) -> None:
        with needing("wandb", "logging to Weights & Biases"):
            import wandb

        self._wandb, self._project, self._config, self._folder = wandb, project, trainer.config, run
        self._trainer, self._can_film = trainer, True
        self._scratch = tempfile.TemporaryDirectory()
        self._run: Any = None
        self._steps = self._filmed_at = 0

    def __exit__(self, kind: object, *_: object) -> None:
        with self._scratch:
            if self._run is not None:
                if kind is None and self._steps > self._filmed_at:  # It reached its target early.
                    self._run.log({"steps": self._steps, **self._video()})
                self._run.finish(exit_code=int(kind is not None))

    def start(self, steps: int, *, finished: bool) -> None:
        self._steps = self._filmed_at = steps
        if finished:
            return
        entity, _, project = self._project.rpartition("/")
        keywords: dict[str, Any] = {"entity": entity or None, "project": project, "config": self._config.to_json()}
        if self._folder is not None:  # A resumed run goes on under the same id.
            path = self._folder.path
            if not (path / "wandb-id").exists():
                (path / "wandb-id").write_text(uuid.uuid4().hex[:12])
            keywords |= {"dir": path, "name": path.name, "id": (path / "wandb-id").read_text(), "resume": "allow"}
        try:
            self._run = self._wandb.init(**keywords, reinit="create_new", allow_val_change=True)
        except self._wandb.Error as error:
            raise ValueError(f"Weights & Biases could not start: {error}") from None
        self._run.define_metric("*", step_metric="steps")

    def report(self, row: Row) -> None:
        self._steps, total = int(row["steps"] or 0), self._config.steps
        due = self._steps * _VIDEOS // total > self._filmed_at * _VIDEOS // total
        self._run.log({key: value for key, value in row.items() if value is not None} | (self._video() if due else {}))

    def _video(self) -> dict[str, Any]:
        self._filmed_at, path = self._steps, Path(self._scratch.name, f"{self._steps}.mp4")
        if not self._can_film:
            return {}
        try:
            with seeds.SeparateStreams(0, "film").in_use():
                env = resolve_env(self._trainer.env).independent()
                record(self._trainer.policy, env, out=path, steps=_VIDEO_STEPS, size=_VIDEO_PIXELS)
        except Exception as error:  # No picture is worth the run.
            warnings.warn(f"no videos will be logged: {error}", stacklevel=1)
            self._can_film = False
            return {}
        return {"video": self._wandb.Video(str(path), format="mp4")}
