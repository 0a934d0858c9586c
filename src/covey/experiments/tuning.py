"""`tune`."""

import contextlib
import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from covey.api import envs
from covey.api.choices import Choices
from covey.api.env_resolution import ResolvedEnv
from covey.api.progress import PlainConsole
from covey.api.train_options import TrainOptions, resolve_keywords
from covey.core.step import heads_of
from covey.experiments import config, search
from covey.experiments.config import Config
from covey.experiments.grid import Cell, label_of, misfits
from covey.experiments.judging import SearchGoal, metric_of
from covey.experiments.trials import Trials, ended
from covey.policy.config import differences
from covey.render import plots
from covey.training.run import Run
from covey.util import files, options, references, yaml_files
from covey.util.extras import needing

_UNPRUNED = 4  # the first that many trials


def tune(
    env: Any,
    algo: Any = None,
    *,
    out: str | os.PathLike[str],
    trials: int = 30,
    space: Mapping[str, Any] | None = None,
    seeds: int = 1,
    together: int | None = None,
    metric: str | None = None,
    minimize: bool = False,
    seconds: float | None = None,
    deterministic: bool | None = None,
    verbose: bool = True,
    **keywords: Any,
) -> dict[str, Any]:
    """Search for settings with Optuna, and return the best as keywords for `covey.train`. It needs the optuna extra.

    The first trial changes nothing, so the result is never worse than that on the episodes that judge the trials.

    Args:
        env: As in `covey.train`.
        algo: Likewise, by name or class.
        out: A folder for the search, ``best.yaml`` and a plot of score against seconds. The same call resumes it.
        trials: How many in all, with those of earlier calls.
        space: What to vary, such as ``{"algo_args.lr": {"low": 1e-4, "high": 1e-2, "log": True}, "num_envs": [50,
            250]}``; by default, the algorithm's usual settings, but for those in `algo_args`.
        seeds: How many runs a trial has, with the seeds from `seed` up. It is scored and pruned by their mean.
        together: The most runs that train as one batch, as in `covey.sweep`. By default a trial's seeds do; and if
            the space has only float settings, so do up to four trials.
        metric: The figure of an evaluation to raise. By default, as in `covey.report`, it is the team return if the
            env gives one, and otherwise ``return_mean``.
        minimize: Lower it instead.
        seconds: Prune any trial that trains for longer, with all its seeds.
        deterministic: Whether trials are scored with greedy actions, or sampled ones. By default, as in
            `covey.evaluate`, each in the way that suits it.
        verbose: Show each trial, and the best.
        **keywords: For `covey.train`, in every trial.
    """
    with needing("optuna", "tuning"):
        import optuna

        from covey.experiments.journal import Journal
    base = config.load({"env": env, "algo": algo, **keywords, "space": space or {}})
    config.require_one_run(base, but="space")
    trials, folder = options.read("trials", trials, int, least=1), Run(out).path.absolute()
    together = options.read("together", together, int | None, least=1)
    goal, given = SearchGoal(metric, minimize, seconds, deterministic, seeds), base.pop("space")
    source, fixed = resolve_keywords(config.with_code(base))
    if source.is_ready:
        raise ValueError("each trial makes its own envs, so give the env as `covey.make` takes it, with env_args")
    if folder.is_file() or Run(out).begun:
        raise ValueError(f"{folder} is a file or a run, but a search needs a folder of its own")
    ranges, console = _space(given, base, source, fixed), PlainConsole(quiet=not options.read("verbose", verbose, bool))
    folder.mkdir(parents=True, exist_ok=True)
    with files.locked(folder / ".lock", f"another process is searching in {folder}"), contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(
            storage=optuna.storages.JournalStorage(journal := Journal(folder / "optuna.log")),
            study_name="covey",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED),
            load_if_exists=True,
        )
        goal = _agreed(study, base | {"space": given}, goal, folder)
        trial_of = Trials(study, base, search.as_drawn(ranges, study.trials), goal, fixed.seed)
        while (left := trials - len(ended(study))) > 0:
            for line in trial_of.play(left, together):
                journal.save()
                console.say(f"[{len(ended(study))}/{trials}] {line}")
    done = {number: each for number, each in enumerate(ended(study)) if each.state.name == "COMPLETE"}
    if not done:
        late = f" within seconds={goal.seconds:g}: allow more, or give fewer steps" if goal.seconds else None
        raise ValueError(f"no trial finished{late or ': every one failed'}")
    front = _front(done)
    points = {number: (each.user_attrs["seconds"], goal.sign * each.value) for number, each in done.items()}
    with files.replacing(folder / "trials.png") as partial:
        partial.write_bytes(plots.trade_off(points, front, metric_of(study)))
    console.print("The best scores for their seconds:")
    for number in front:
        console.print(f"  trial {number}: {metric_of(study)} {points[number][1]:.4g} in {points[number][0]:.1f} s")
        _write(folder / f"trial-{number}.yaml", trial_of.settings(done[number]))
    _write(folder / "best.yaml", best := trial_of.settings(done[front[-1]]))
    return config.with_code(best)


def _agreed(study: Any, keywords: Config, goal: SearchGoal, folder: Path) -> SearchGoal:
    """Record what is asked. A search goes on as it began, and what it leaves out of its `goal` comes from then."""
    if ended(study):
        earlier = {"deterministic": True, "seeds": 1} | study.user_attrs["asked"]  # as an older search was
        goal = replace(goal, **{key: earlier[key] for key in ("metric", "deterministic") if getattr(goal, key) is None})
        if changed := differences(earlier, label_of(keywords | options.values(goal))):
            raise ValueError(f"{folder} holds a different search: {'; '.join(changed[:3])}. Choose another folder")
    study.set_user_attr("asked", label_of(keywords | options.values(goal)))
    return goal


def _space(given: Mapping[str, Any], base: Config, env: ResolvedEnv, fixed: TrainOptions) -> search.Space:
    """`env` and `fixed` are the records of `base`."""
    if fixed.ray is not None:
        raise ValueError("a trial is scored as it trains, so it cannot use ray")
    if given:
        space = search.read_space(given, base)
        first = {key: each[0] if isinstance(each, list) else each.low for key, each in space.items()}
        misfits([Cell("", {}, config.overridden(base, first))])
        return space
    if not isinstance(fixed.algo, str | type | None):
        raise ValueError("give algo as a name or a class, with any fixed settings in algo_args")
    with envs.opened((choices := Choices(env, fixed)).env, seed=0) as batch:
        has_box = any(head.box is not None for group in batch.groups.values() for head in heads_of(group))
    return search.usual_space(choices.kind, fixed, has_box=has_box)


def _front(trials: Mapping[int, Any]) -> list[int]:
    """The numbers of those that no quicker trial equals, from the quickest to the best."""
    front: list[int] = []
    for number in sorted(trials, key=lambda each: (trials[each].user_attrs["seconds"], -trials[each].value)):
        if not front or trials[number].value > trials[front[-1]].value:
            front.append(number)
    return front


def _write(path: Path, settings: Config) -> None:
    """A class or function is written as its place, which for one from a notebook has to be mended by hand."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [plain(each) for each in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if references.is_data(data := references.to_data(value)):
            return data
        if not hasattr(value, "__name__") or "your_file.py" in references.reference_to(value):
            warnings.warn(f"{path.parent / 'best.yaml'} cannot hold {label_of(value)}: mend that line", stacklevel=1)
            return f"not saved: {label_of(value)}"
        return references.reference_to(value)

    with files.replacing(path) as partial:
        yaml_files.write(partial, plain(settings))
