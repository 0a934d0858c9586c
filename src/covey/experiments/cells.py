"""Training one cell of a sweep, and the record that it leaves in its run's folder."""

import dataclasses
import json
import shutil
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch

from covey.api import code
from covey.api.env_resolution import is_safe_name
from covey.api.train_options import find_algorithm, resolve_keywords
from covey.api.training import train_with
from covey.experiments import scores
from covey.experiments.config import Config, flattened, with_code
from covey.experiments.grid import Cell, label_of
from covey.experiments.scores import Scores
from covey.policy.facade import Policy, mapping_of
from covey.training.run import CELL, Run
from covey.util import digests, files
from covey.util.options import PairingError

_FROM_THE_RUN = ("algo", "preset", "steps", "num_envs", "connectors", "sides", "env_args.max_steps")


@dataclass(frozen=True, kw_only=True)
class Record:
    """``cell.json``."""

    grid: Mapping[str, Any] = field(default_factory=dict)
    number: int = 0
    """As in `Cell`."""
    given: Sequence[str] = ()
    """The settings that the study gave as the run began, of those that `train` would otherwise take from the run."""
    origin: str | None = None
    """The `digest_of` its cell as the run began, but for the steps. A cell that is renamed finds its run by this."""
    steps: int | None = None
    """Where training ended, once it has. The next four are of that checkpoint."""
    planned: int | None = None
    digest: str | None = None
    """Of the keywords, and of the user's code that they name."""
    scores: Scores | None = None
    """With greedy actions."""
    sampled: Scores | None = None
    """An older sweep has none."""
    error: str | None = None
    traceback: str | None = None

    @classmethod
    def of(cls, run: Run) -> Self:
        """Without the results, if the run has been given more steps since."""
        if not (path := run.path / CELL).is_file():
            return cls()
        try:
            data = json.loads(path.read_bytes())
            scored = {key: Scores(**data[key]) if data.get(key) else None for key in ("scores", "sampled")}
            record = cls(**data | {"grid": dict(data["grid"])} | scored)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"{path} is damaged ({error}). Delete it, and run the sweep again") from None
        if record.steps is not None and record.steps == run.saved_steps() and record.planned == run.config().steps:
            return record
        return replace(record, steps=None, planned=None, digest=None, scores=None, sampled=None)

    @property
    def ways(self) -> dict[bool, Scores]:
        """Its scores, by whether they are deterministic."""
        return {each.deterministic: each for each in (self.scores, self.sampled) if each}

    @property
    def better(self) -> Scores | None:
        return max(self.ways.values(), key=lambda each: each.trial_return or 0, default=None)

    def write(self, run: Run) -> None:
        run.path.mkdir(parents=True, exist_ok=True)
        with files.replacing(run.path / CELL) as partial:
            partial.write_text(json.dumps(dataclasses.asdict(self)) + "\n", encoding="utf-8")


class Outcome(NamedTuple):
    state: Literal["done", "done before", "skipped", "failed"]
    reason: str = ""
    scores: Scores | None = None
    warnings: Sequence[str] = ()


def run_cell(cell: Cell, folder: Path) -> Outcome:
    """In a worker."""
    torch.set_num_threads(1)  # Eager torch rounds differently with more, and results must not depend on `jobs`.
    run = Run(folder)
    with warnings.catch_warnings(record=True) as caught:
        try:
            outcome = _train(cell, run)
        except PairingError as error:
            if not run.saved_steps():
                shutil.rmtree(folder, ignore_errors=True)
            outcome = Outcome("skipped", str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            outcome = note_failure(cell, run, reason, traceback.format_exc())
    return outcome._replace(warnings=[str(each.message) for each in caught])


def note_failure(cell: Cell, run: Run, reason: str, details: str | None = None) -> Outcome:
    try:
        replace(Record.of(run), grid=cell.values, error=reason, traceback=details).write(run)
    except (OSError, ValueError) as error:
        reason = reason if str(error) == reason else f"{reason}. That could not be recorded: {error}"
    return Outcome("failed", reason)


def _train(cell: Cell, run: Run) -> Outcome:
    keywords, earlier = with_code(cell.keywords), Record.of(run)
    settings, digest = flattened(keywords), digest_of(cell, keywords)
    given = [key for key in settings if settings[key] is not None and (key in _FROM_THE_RUN or "algo_args." in key)]
    if run.begun and (gone := [key for key in earlier.given if key not in given]):
        raise ValueError(f"{run.path} holds a different run: it was given {gone[0]}. Choose another folder")
    record = replace(earlier, grid=cell.values, number=cell.number, error=None, traceback=None)
    if record != earlier or not run.begun:
        run.require_own_folder()
        (record := record if run.begun else replace(record, given=given, origin=origin_of(cell, keywords))).write(run)
    if record.digest != digest:  # If it had ended, `train` refuses other settings, and warns of other code.
        env, train_options = resolve_keywords(keywords | {"env": cell.env, "out": run.path, "verbose": False})
        policy = train_with(env, train_options)
        if record.steps != (steps := run.saved_steps()):
            ways = scores.score(policy, env, scores.EPISODES, "report")
            record = replace(record, scores=ways.get(True), sampled=ways.get(False))
            replace(record, steps=steps, planned=run.config().steps, digest=digest).write(run)
            return Outcome("done", scores=record.better)
    return Outcome("done before", scores=record.better)


def origin_of(cell: Cell, keywords: Config) -> str:
    return digest_of(cell, keywords | {"steps": None})


def digest_of(cell: Cell, keywords: Config) -> str:
    """Of its `keywords`, `with_code`, and of the user's code that they name."""
    env = keywords["env"]
    is_own = isinstance(env, str) and code.is_reference(env) and not is_safe_name(env)
    loaded = {"env": cell.env.target if is_own else env, "algo": find_algorithm(keywords.get("algo"))}
    parts = tuple(sorted(flattened(keywords | loaded).items()))
    weights = [files.checksum(mapping_of(each).weights()) for _, each in parts if isinstance(each, Policy)]
    return digests.summary((parts, json.dumps(label_of(parts)), *weights, *sorted(digests.digests(parts).items())))
