"""Training one cell of a sweep, and the record that it leaves in its run's folder."""

import contextlib
import dataclasses
import json
import shutil
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import torch

from covey.api import code
from covey.api.env_resolution import ResolvedEnv, is_safe_name, resolve_env
from covey.api.together import train_together
from covey.api.train_options import TrainOptions, find_algorithm, resolve_keywords
from covey.experiments import scores
from covey.experiments.config import Config, flattened, with_code
from covey.experiments.grid import Cell, label_of
from covey.experiments.scores import Scores
from covey.policy.facade import Policy, mapping_of
from covey.training.evaluation import prefers_greedy
from covey.training.run import CELL, Run
from covey.util import digests, files
from covey.util.members import PartingError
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
        return self.ways.get(prefers_greedy(*(scores.trial_of([self.ways.get(way)]) for way in (True, False))))

    def write(self, run: Run) -> None:
        run.path.mkdir(parents=True, exist_ok=True)
        with files.replacing(run.path / CELL) as partial:
            partial.write_text(json.dumps(dataclasses.asdict(self)) + "\n", encoding="utf-8")


class Outcome(NamedTuple):
    state: Literal["done", "done before", "skipped", "failed", "parted"]
    """One that has parted from its batch is yet to be trained alone."""
    reason: str = ""
    scores: Scores | None = None
    warnings: Sequence[str] = ()
    together: int = 1
    """How many runs were in its batch. If it is done, the `reason` says why there were not more."""


def run_cells(cells: Sequence[Cell], out: Path, peers: int) -> dict[str, Outcome]:
    """In a worker: as one batch, if they can be. `peers` is as for `Choices`."""
    torch.set_num_threads(1)  # Eager torch rounds differently with more, and results must not depend on `jobs`.
    outcomes, begun, arena = dict[str, Outcome](), list[_BegunCell](), None

    @contextlib.contextmanager
    def failing_alone(cell: Cell) -> Iterator[None]:
        try:
            yield
        except PairingError as error:
            if not Run(out / cell.name).saved_steps():
                shutil.rmtree(out / cell.name, ignore_errors=True)
            outcomes[cell.name] = Outcome("skipped", str(error))
        except Exception as error:
            reason = str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            outcomes[cell.name] = note_failure(cell, Run(out / cell.name), reason, traceback.format_exc())

    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        for cell in cells:
            with failing_alone(cell):
                if isinstance(found := _begin(cell, Run(out / cell.name)), Outcome):
                    outcomes[cell.name] = found
                else:
                    begun.append(found)
        runs = [each.options for each in begun]
        for ending in train_together(begun[0].env, runs, peers, hand_back=True) if begun else ():
            own = begun[ending.place]
            if isinstance(ending.outcome, PartingError) and len(runs) > 1:
                outcomes[own.cell.name] = Outcome("parted", str(ending.outcome))
                continue
            with failing_alone(own.cell):
                if isinstance(ending.outcome, Exception):
                    raise ending.outcome
                if ending.together > 1 and arena is None:
                    arena = resolve_env(stack.enter_context(scores.opened(ending.outcome, own.env, scores.EPISODES)))
                outcome = _score(own, ending.outcome, arena or own.env)
                outcomes[own.cell.name] = outcome._replace(together=ending.together, reason=ending.reason or "")
    return {name: each._replace(warnings=[str(x.message) for x in caught]) for name, each in outcomes.items()}


def note_failure(cell: Cell, run: Run, reason: str, details: str | None = None) -> Outcome:
    try:
        replace(Record.of(run), grid=cell.values, error=reason, traceback=details).write(run)
    except (OSError, ValueError) as error:
        reason = reason if str(error) == reason else f"{reason}. That could not be recorded: {error}"
    return Outcome("failed", reason)


class _BegunCell(NamedTuple):
    cell: Cell
    run: Run
    record: Record
    digest: str
    env: ResolvedEnv
    options: TrainOptions


def _begin(cell: Cell, run: Run) -> _BegunCell | Outcome:
    """Write its record; and unless it is done, say how to train it."""
    keywords, earlier = with_code(cell.keywords), Record.of(run)
    settings, digest = flattened(keywords), digest_of(cell, keywords)
    given = [key for key in settings if settings[key] is not None and (key in _FROM_THE_RUN or "algo_args." in key)]
    if run.begun and (gone := [key for key in earlier.given if key not in given]):
        raise ValueError(f"{run.path} holds a different run: it was given {gone[0]}. Choose another folder")
    record = replace(earlier, grid=cell.values, number=cell.number, error=None, traceback=None)
    if record != earlier or not run.begun:
        run.require_own_folder()
        (record := record if run.begun else replace(record, given=given, origin=origin_of(cell, keywords))).write(run)
    if record.digest == digest:
        return Outcome("done before", scores=record.better)
    # If it had ended, `train` refuses other settings, and warns of other code.
    records = resolve_keywords(keywords | {"env": cell.env, "out": run.path, "verbose": False})
    return _BegunCell(cell, run, record, digest, *records)


def _score(begun: _BegunCell, policy: Policy, env: ResolvedEnv) -> Outcome:
    _, run, record, digest, *_ = begun
    if record.steps == (steps := run.saved_steps()):
        return Outcome("done before", scores=record.better)
    ways = scores.score(policy, env, scores.EPISODES, "report")
    record = replace(record, scores=ways.get(True), sampled=ways.get(False))
    replace(record, steps=steps, planned=run.config().steps, digest=digest).write(run)
    return Outcome("done", scores=record.better)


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
