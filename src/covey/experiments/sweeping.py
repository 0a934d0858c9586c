"""`sweep`."""

import functools
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from covey.api.progress import DESCRIPTION, PlainConsole, progress_bar
from covey.api.train_options import TrainOptions
from covey.experiments import config
from covey.experiments.batching import CellBatch, batches_of
from covey.experiments.cells import Outcome, note_failure, run_cells
from covey.experiments.grid import cells_of, misfits
from covey.experiments.renaming import follow_renames
from covey.experiments.scores import TEAM_METRIC
from covey.parallel import executors
from covey.parallel.process_group import pickled_job
from covey.training.evaluation import way_of
from covey.training.run import Run
from covey.util import options, resources

_POLL_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """What `covey.sweep` returns. The dicts give the reason for each cell, by the name of its folder."""

    runs: list[Path]
    """Those that have finished."""
    failed: dict[str, str]
    """The error of each cell that failed."""
    skipped: dict[str, str]
    """Why `covey.train` refused each of these combinations."""


def sweep(
    study: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    together: int | None = None,
    shard: str | tuple[int, int] | None = None,
    ray: str | None = None,
    verbose: bool = True,
) -> Sweep:
    """Train a run for each cell of a grid. The same call resumes it, and tries again those that failed.

    Args:
        study: A YAML file or a dict. It has keywords of `covey.train`, and a ``grid`` with a list of values for some.
            Its ``methods`` and ``tasks`` give names to sets of keywords, and are crossed with the grid.
        out: A folder, which gets one for each run; by default the study's ``out``.
        jobs: How many processes train at once, each on one thread; by default, one for each core.
        together: The most runs that train as one batch, of those that differ only in their seeds and in float
            settings. By default a GPU takes as many as fit, and a CPU what is quickest.
        shard: ``"I/N"`` or ``(I, N)``: train only every Nth cell, from the Ith. I may count from 0 or from 1.
        ray: The address of a Ray cluster, or ``"auto"``, on which each batch is a task. Its machines must reach `out`.
        verbose: Show the progress.
    """
    settings = config.load(study)
    config.require_one_run(settings, but="grid")
    if (out := settings.get("out") if out is None else out) is None:
        raise ValueError("a sweep needs out, a folder for its runs")
    if (folder := Run(out)).begun or folder.path.is_file():
        raise ValueError(f"{folder.path} is a file or a run, but a sweep needs a folder for its runs")
    jobs, ray = options.read("jobs", jobs, int | None, least=1), options.read("ray", ray, str | None)
    together = options.read("together", together, int | None, least=1)
    if jobs and ray:
        raise ValueError("jobs has no effect with ray, which runs as many as the cluster has cores")
    every = cells_of(settings)
    if any(cell.env.is_ready for cell in every):
        raise ValueError("each run makes its own envs, so give the env as `covey.make` takes it, with env_args")
    refused, cells = misfits(every), every[_share(shard)]
    wanted = [cell for cell in cells if cell.name not in refused]
    cpus = max((TrainOptions(workers=cell.keywords.get("workers")).workers or 1 for cell in wanted), default=1)
    gpus = cpus * any(str(cell.keywords.get("device")).startswith("cuda") for cell in wanted)
    jobs = max(1, min(jobs or resources.cores() // cpus, len(wanted)))
    batches = [*batches_of(every, wanted, together, len(wanted) if ray else jobs)]
    console = PlainConsole(quiet=not options.read("verbose", verbose, bool))
    where = f"on the Ray cluster at {ray}" if ray else f"{jobs} at a time"
    for old, new in follow_renames(every, folder.path).items():
        console.say(f"Renamed {old} to {new}")
    console.say(f"Sweeping {len(cells)} of {len(every)} runs, {where}, into {folder.path}")
    with progress_bar(console, MofNCompleteColumn(), TimeElapsedColumn(), DESCRIPTION) as bar:
        task, outcomes = bar.add_task("", total=len(cells)), dict[str, Outcome]()

        def show(name: str, outcome: Outcome) -> None:
            outcomes[name] = outcome
            bar.advance(task)
            console.say(f"[{len(outcomes)}/{len(cells)}] {name}: {_in_words(outcome)}")

        for name in (cell.name for cell in cells if cell.name in refused):
            show(name, Outcome("skipped", refused[name]))
        with executors.ray_tasks(ray, cpus, gpus) if ray else executors.processes(jobs) as submit:
            for name, outcome in _run(batches, folder.path.resolve(), submit, bar):
                show(name, outcome)
    ordered = {cell.name: outcomes[cell.name] for cell in cells}
    for message in dict.fromkeys(message for outcome in ordered.values() for message in outcome.warnings):
        warnings.warn(message, stacklevel=2)
    failed, skipped = ({k: v.reason for k, v in ordered.items() if v.state == each} for each in ("failed", "skipped"))
    if failed and not verbose:
        warnings.warn(f"{len(failed)} of {len(cells)} runs failed: see the result's `failed`", stacklevel=2)
    runs = [folder.path / name for name in ordered if name not in failed and name not in skipped]
    return Sweep(runs=runs, failed=failed, skipped=skipped)


def _run(
    batches: Sequence[CellBatch], out: Path, submit: executors.Submit, bar: Progress
) -> Iterator[tuple[str, Outcome]]:
    """Each cell's name and outcome, as its batch ends. The `bar` shows two of those that are under way."""

    def job_of(batch: CellBatch) -> bytes:
        return pickled_job(functools.partial(run_cells, batch.cells, out, batch.peers))

    pending = {submit(job): batch for job, batch in zip([*map(job_of, batches)], batches, strict=True)}
    parted = dict[str, Outcome]()
    while pending:
        runs = [Run(out / batch.cells[0].name) for future, batch in pending.items() if future.running()][:2]
        bar.update(bar.task_ids[0], description="  ".join(f"{r.path.name}: {r.saved_steps() or 0:,}" for r in runs))
        for future in wait(pending, _POLL_SECONDS, FIRST_COMPLETED).done:
            (cells, peers), error = pending.pop(future), future.exception()
            if error is None:
                outcomes = future.result()
            elif len(cells) == 1:
                outcomes = {cells[0].name: note_failure(cells[0], Run(out / cells[0].name), str(error))}
            else:  # One of them may have ended the process.
                outcomes = {cell.name: Outcome("parted", str(error)) for cell in cells}
            for cell in cells:
                outcome, earlier = outcomes[cell.name], parted.get(cell.name, Outcome("parted"))
                if outcome.state == "parted":  # A job has its own copies of the user's objects.
                    parted[cell.name], lone = outcome, CellBatch([cell], peers)
                    pending[submit(job_of(lone))] = lone
                else:
                    said = [*earlier.warnings, *outcome.warnings]
                    yield cell.name, outcome._replace(reason=outcome.reason or earlier.reason, warnings=said)


def _share(shard: Any) -> slice:
    if shard is None:
        return slice(None)
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    found = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not found or not int(found[1]) <= int(found[2]) > 0:
        raise ValueError(f"shard must be I/N, with I from 0 to N-1 or from 1 to N; got {shard!r}")
    return slice(int(found[1]) % int(found[2]), None, int(found[2]))


def _in_words(outcome: Outcome) -> str:
    figures = outcome.scores.figures if outcome.scores else {}
    parts = [outcome.state, f"return {figures['return_mean']:.4g}" if figures else outcome.reason]
    parts += [f"team return {figures[TEAM_METRIC]:.4g}"] if TEAM_METRIC in figures else []
    parts += [f"success {figures['success_rate']:.1%}"] if "success_rate" in figures else []
    parts += [way_of(outcome.scores.deterministic)] if outcome.scores else []
    parts += [f"in a batch of {outcome.together}"] * (outcome.together > 1)
    return ", ".join(parts) + f". Its batch parted: {outcome.reason}" * bool(figures and outcome.reason)
