"""`tune`."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from covey.api import envs
from covey.api.choices import Choices
from covey.api.env_resolution import ResolvedEnv
from covey.api.progress import PlainConsole, format_value
from covey.api.train_options import TrainOptions, resolve_keywords
from covey.api.training import train_with
from covey.core.step import heads_of
from covey.experiments import config, scores, search
from covey.experiments.config import Config
from covey.experiments.grid import Cell, label_of, labels_of, misfits
from covey.policy.config import differences
from covey.policy.facade import Policy, mapping_of
from covey.render import plots
from covey.training.evaluation import way_of
from covey.training.run import Run
from covey.util import files, options, references, seeds, yaml_files
from covey.util.extras import needing

_MOST_REDRAWS = 200  # in one call; a space in which nothing fits then fails, and says why
_CHECKS = (0.2, 0.4, 0.6, 0.8)  # shares of a trial, after which it is scored and may be pruned
_EPISODES_PER_CHECK = 50
_UNPRUNED, _RANDOM_TRIALS = 4, 8  # the first that many


def tune(
    env: Any,
    algo: Any = None,
    *,
    out: str | os.PathLike[str],
    trials: int = 30,
    space: Mapping[str, Any] | None = None,
    metric: str = "return_mean",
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
        metric: The figure of an evaluation to raise, as in `covey.report`.
        minimize: Lower it instead.
        seconds: Prune any trial that trains for longer.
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
    goal, given = _Goal(metric, minimize, seconds, deterministic), base.pop("space")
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
        if _ended(study) and goal.deterministic is None:  # It goes on as it began. An older search was greedy.
            goal = replace(goal, deterministic=study.user_attrs["asked"].get("deterministic", True))
        asked = label_of(base | {"space": given} | options.values(goal))
        if _ended(study) and (changed := differences({"deterministic": True} | study.user_attrs["asked"], asked)):
            raise ValueError(f"{folder} holds a different search: {'; '.join(changed[:3])}. Choose another folder")
        study.set_user_attr("asked", asked)
        trial_of = _Trials(base, search.as_drawn(ranges, study.trials), goal)
        while len(ended := _ended(study)) < trials:
            seed = seeds.derived(fixed.seed, "search", len(study.trials))
            study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
            if (line := trial_of.play(study, untuned=not ended)) is not None:
                journal.save()
                console.say(f"[{len(ended) + 1}/{trials}] {line}")
    done = {number: each for number, each in enumerate(_ended(study)) if each.state.name == "COMPLETE"}
    if not done:
        late = f" within seconds={goal.seconds:g}: allow more, or give fewer steps" if goal.seconds else None
        raise ValueError(f"no trial finished{late or ': every one failed'}")
    front = _front(done)
    points = {number: (each.user_attrs["seconds"], goal.sign * each.value) for number, each in done.items()}
    with files.replacing(folder / "trials.png") as partial:
        partial.write_bytes(plots.trade_off(points, front, goal.metric))
    console.print("The best scores for their seconds:")
    for number in front:
        console.print(f"  trial {number}: {goal.metric} {points[number][1]:.4g} in {points[number][0]:.1f} s")
        _write(folder / f"trial-{number}.yaml", trial_of.settings(done[number]))
    _write(folder / "best.yaml", best := trial_of.settings(done[front[-1]]))
    return config.with_code(best)


@dataclass(frozen=True)
class _Goal(options.Checked):
    """The keywords of `tune` that say how a trial is judged."""

    metric: str
    minimize: bool
    seconds: float | None = options.option(None, "the most that a trial may train for", above=0)
    deterministic: bool | None = None

    @property
    def sign(self) -> int:
        """Optuna always looks for the highest."""
        return -1 if self.minimize else 1


class _Trials:
    def __init__(self, base: Config, space: search.Space, goal: _Goal) -> None:
        self._base, self._space, self._goal, self._redraws = base, space, goal, 0

    def play(self, study: Any, *, untuned: bool) -> str | None:
        """One more trial, and a line that says how it went. Only the untuned one may raise an error.

        Settings that cannot go together, such as a minibatch larger than the rollout, give None and do not count.
        """
        from optuna.trial import TrialState

        trial = study.ask()
        chosen = {} if untuned else search.suggest(trial, self._space, self._base)
        labels = {key.removeprefix("algo_args."): labels_of(self._base, key, [each]) for key, each in chosen.items()}
        shown = " ".join(f"{key}={format_value(label)}" for key, (label,) in labels.items())
        name = f"trial {len(_ended(study))} ({shown or 'untuned'})"
        try:
            env, given = resolve_keywords(config.with_code(config.overridden(self._base, chosen)))
            judge = _Judge(trial, env, self._goal)
            policy = train_with(env, replace(given, callbacks=[*given.callbacks, judge], verbose=False))
            score = None if judge.pruned else judge.score(policy, scores.EPISODES)
        except (ValueError, FloatingPointError, MemoryError) as error:
            if untuned and not isinstance(error, FloatingPointError):
                raise
            if refused := isinstance(error, options.PairingError) and self._redraws < _MOST_REDRAWS:
                self._redraws += 1
                trial.set_user_attr("refused", True)
            study.tell(trial, state=TrialState.FAIL)
            return None if refused else f"{name}: failed, {error}"
        trial.set_user_attr("seconds", seconds := judge.seconds)
        if score is None:
            study.tell(trial, state=TrialState.PRUNED)
            return f"{name}: pruned at {judge.share:.0%}, after {seconds:.1f} s"
        study.tell(trial, self._goal.sign * score)
        way = way_of(trial.user_attrs["deterministic"])
        return f"{name}: {self._goal.metric} {score:.4g} in {seconds:.1f} s, {way}"

    def settings(self, trial: Any) -> Config:
        from optuna.trial import FixedTrial

        varied = {key: each for key, each in self._space.items() if key in trial.params}
        chosen = search.suggest(FixedTrial(trial.params), varied, self._base)
        settings = config.settled(config.overridden(self._base, chosen))
        return {key: value for key, value in settings.items() if value is not None}


class _Judge:
    """A callback that times a trial, scores it now and then, and stops it if it is to be pruned."""

    def __init__(self, trial: Any, env: ResolvedEnv, goal: _Goal) -> None:
        self._trial, self._env, self._goal = trial, env, goal
        self.share, self.pruned = 0.0, False  # The share is of its steps.
        self.seconds = 0.0
        """Of training, without scoring or compiling: the steps before the first row count at the later rate."""
        self._first: Mapping[str, float] | None = None
        self._checks, self._scoring_seconds = 0, 0.0

    def __call__(self, row: dict[str, Any], policy: Policy) -> bool:
        first = self._first = self._first or row
        self.share, start = min(row["steps"] / mapping_of(policy).config.steps, 1), time.perf_counter()
        if row["steps"] > first["steps"]:
            rate = max(row["seconds"] - first["seconds"] - self._scoring_seconds, 0) / (row["steps"] - first["steps"])
            self.seconds = rate * row["steps"]
        elif self.share == 1:  # There is no later rate.
            self.seconds = row["seconds"]
        if (passed := sum(self.share >= share for share in _CHECKS)) > self._checks and self.share < 1:
            self._trial.report(self._goal.sign * self.score(policy, _EPISODES_PER_CHECK), passed)
            self._checks, self.pruned = passed, self._trial.should_prune()
        self._scoring_seconds += time.perf_counter() - start
        self.pruned = self.pruned or self.seconds > (self._goal.seconds or math.inf)
        return self.pruned

    def score(self, policy: Policy, episodes: int) -> float:
        (found,) = scores.score(policy, self._env, episodes, "tuning", [self._goal.deterministic]).values()
        if self._goal.metric not in found.figures:
            raise options.unknown("metric", self._goal.metric, found.figures)
        self._trial.set_user_attr("deterministic", found.deterministic)
        return found.figures[self._goal.metric]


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


def _ended(study: Any) -> list[Any]:
    """An older search may have saved one that a kill cut short."""
    trials = study.get_trials(deepcopy=False)
    return [each for each in trials if each.state.is_finished() and "refused" not in each.user_attrs]


def _front(trials: Mapping[int, Any]) -> list[int]:
    """The numbers of those that no quicker trial equals, from the quickest to the best."""
    front: list[int] = []
    for number in sorted(trials, key=lambda each: trials[each].user_attrs["seconds"]):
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
