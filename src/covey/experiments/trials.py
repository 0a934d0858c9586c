"""Asking Optuna for a search's trials, training them, and telling it how they went."""

import functools
import statistics
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from covey.api.env_resolution import ResolvedEnv
from covey.api.progress import format_value
from covey.api.together import train_together
from covey.api.train_options import TrainOptions, resolve_keywords
from covey.experiments import batching, config, search
from covey.experiments.config import Config
from covey.experiments.grid import Cell, labels_of
from covey.experiments.judging import ScoringEnvs, SearchGoal, TrialJudge, metric_of
from covey.policy.facade import Policy, mapping_of
from covey.training.evaluation import way_of
from covey.training.loop import Callback
from covey.util import options, seeds

_MOST_REDRAWS = 200  # in one call; a space in which nothing fits then fails, and says why
_RANDOM_TRIALS = 8  # the first that many
_TRIALS_AT_ONCE = 4  # by default. Each is drawn without the scores of the others, so more would make the search worse.


@dataclass(eq=False)
class _OpenTrial:
    trial: Any
    chosen: Config
    judge: TrialJudge
    work: str | None
    """As `Trials._work_of` gives it."""
    has_company: bool = False
    """Whether its runs shared a batch with another trial's."""
    is_over: bool = False


class Trials:
    """A run is quicker in a larger batch. To keep their seconds comparable, trials share a batch only once another
    with the same work has finished by itself, and they are given its seconds.
    """

    def __init__(self, study: Any, base: Config, space: search.Space, goal: SearchGoal, seed: int) -> None:
        self._study, self._base, self._space, self._goal, self._seed = study, base, space, goal, seed
        self._redraws, self._timings = 0, dict[Any, float]()  # s for all the steps, by work
        for trial in study.get_trials(deepcopy=False):
            if trial.state.name == "RUNNING":  # A kill cut it short.
                _discard(study, trial.number)
            elif "timing" in trial.user_attrs and (work := self._work_of(self._chosen(trial))):
                self._timings.setdefault(work, trial.user_attrs["timing"])
        if not ended(study):
            study.set_user_attr("at_once", self._usual_count())
        self._usual = study.user_attrs.get("at_once", 1)  # An older search goes on one trial at a time.

    def play(self, most: int, together: int | None) -> Iterator[str]:
        """Up to `most` more trials, with a line on each as it ends. Only the untuned one may raise a ValueError.

        Settings that cannot go together, such as a minibatch larger than the rollout, give no line and do not count.
        """
        count = max(together // self._goal.seeds, 1) if together else self._usual
        waiting = [self._ask(has_rivals=bool(at)) for at in range(min(count, most) if self._timings else 1)]
        while waiting:
            work = waiting[0].work
            group = [each for each in waiting if each.work == work] if work in self._timings else waiting[:1]
            waiting = [each for each in waiting if each not in group]
            with ScoringEnvs() as envs:
                for own in group if work else ():
                    own.judge.envs = envs
                for own, env, outcome in self._train(group, together):
                    if not own.is_over and (line := self._take(own, env, outcome)) is not None:
                        yield line

    def settings(self, trial: Any) -> Config:
        settings = config.settled(config.overridden(self._base, self._chosen(trial)))
        return {key: value for key, value in settings.items() if value is not None}

    def _chosen(self, trial: Any) -> Config:
        from optuna.trial import FixedTrial

        varied = {key: each for key, each in self._space.items() if key in trial.params}
        return search.suggest(FixedTrial(trial.params), varied, self._base)

    def _work_of(self, chosen: Config) -> str | None:
        """Equal for trials that can be one batch and take equally long; None for one whose runs must train alone."""
        kind = batching.kind_of(Cell("", {}, config.overridden(self._base, chosen)))
        return kind and f"{kind} {chosen.get('algo_args.updates_per_step')}"  # That float sets how long a round takes.

    def _usual_count(self) -> int:
        """How many trials to ask for at once. It is one, unless the whole space has the same work."""
        ends = {key: each if isinstance(each, list) else [each.low, each.high] for key, each in self._space.items()}
        first, last = ({key: each[end] for key, each in ends.items()} for end in (0, -1))
        if (work := self._work_of(first)) is None or work != self._work_of(last):
            return 1
        return max(1, min(_TRIALS_AT_ONCE, batching.most_together(self._base) // self._goal.seeds))

    def _ask(self, *, has_rivals: bool) -> _OpenTrial:
        """If it `has_rivals` under way, Optuna's constant liar keeps its settings away from theirs."""
        import optuna

        study = self._study
        seed = seeds.derived(self._seed, "search", len(study.get_trials(deepcopy=False)))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed, constant_liar=has_rivals)
        study.sampler = sampler
        trial = study.ask()
        chosen = search.suggest(trial, self._space, self._base) if ended(study) else {}
        return _OpenTrial(trial, chosen, TrialJudge(trial, self._goal), self._work_of(chosen))

    def _train(
        self, group: Sequence[_OpenTrial], together: int | None
    ) -> Iterator[tuple[_OpenTrial, ResolvedEnv | None, Policy | Exception]]:
        """Each run of those trials as it ends. It starts none for a trial that is over."""
        cells, runs = list[Cell](), list[tuple[_OpenTrial, ResolvedEnv, TrainOptions]]()
        for own in group:
            try:
                keywords = config.overridden(self._base, own.chosen)
                env, given = resolve_keywords(config.with_code(keywords))
                for place in range(self._goal.seeds):
                    callbacks: list[Callback] = [*given.callbacks, functools.partial(own.judge.watch, place, env)]
                    runs.append((own, env, replace(given, seed=self._seed + place, callbacks=callbacks, verbose=False)))
                    cells.append(Cell(str(len(cells)), {}, keywords, len(cells)))
            except ValueError as error:
                yield own, None, error
        for batch in batching.batches_of(cells, cells, together, jobs=1):
            if not (joined := [runs[cell.number] for cell in batch.cells if not runs[cell.number][0].is_over]):
                continue
            peers = self._usual * self._goal.seeds if group[0].work else 1
            for ending in train_together(joined[0][1], [given for *_, given in joined], peers):
                own, env, _ = joined[ending.place]
                own.has_company |= ending.together > self._goal.seeds
                yield own, env, ending.outcome
                if all(each.is_over for each, *_ in joined):
                    break

    def _take(self, own: _OpenTrial, env: ResolvedEnv | None, outcome: Policy | Exception) -> str | None:
        """One of its runs has ended. If that ends the trial, and it counts, this gives its line."""
        judge, goal = own.judge, self._goal
        try:
            if isinstance(outcome, Exception):
                raise outcome
            if env is not None and not judge.stopped:
                judge.finish(outcome, env)
        except (ValueError, FloatingPointError, MemoryError) as error:
            if not ended(self._study) and not isinstance(error, FloatingPointError):
                raise
            own.is_over = judge.stopped = True
            if isinstance(error, options.PairingError) and self._redraws < _MOST_REDRAWS:
                self._redraws += 1
                _discard(self._study, own.trial.number)
                return None
            return f"{self._tell(own, 'FAIL')}: failed, {error}"
        if not judge.stopped and len(judge.finals) < goal.seeds:
            return None
        seconds = self._timings[own.work] * judge.share if own.has_company else judge.seconds
        own.trial.set_user_attr("seconds", seconds)
        if judge.stopped:
            return f"{self._tell(own, 'PRUNED')}: pruned at {judge.share:.0%}, after {seconds:.1f} s"
        if own.work and own.work not in self._timings and mapping_of(outcome).config.compiled:  # as a batch must be
            self._timings[own.work] = seconds / judge.share  # A target or a callback may have ended it early.
            own.trial.set_user_attr("timing", self._timings[own.work])
        name = self._tell(own, "COMPLETE", goal.sign * (score := statistics.fmean(judge.finals)))
        spread = f" (seeds from {min(judge.finals):.4g} to {max(judge.finals):.4g})" * (goal.seeds > 1)
        ways = " or ".join(map(way_of, sorted(judge.ways)))
        return f"{name}: {metric_of(self._study)} {score:.4g}{spread} in {seconds:.1f} s, {ways}"

    def _tell(self, own: _OpenTrial, state: str, value: float | None = None) -> str:
        """It gives the trial's name, whose number is its place among those that have ended."""
        from optuna.trial import TrialState

        own.is_over = True
        own.trial.set_user_attr("place", place := len(ended(self._study)))
        self._study.tell(own.trial, value, state=TrialState[state])
        labels = {key: labels_of(self._base, key, [each])[0] for key, each in own.chosen.items()}
        shown = " ".join(f"{key.removeprefix('algo_args.')}={format_value(label)}" for key, label in labels.items())
        return f"trial {place} ({shown or 'untuned'})"


def ended(study: Any) -> list[Any]:
    """The trials that count, in the order in which they ended. Those of an older search have no place."""
    trials = study.get_trials(deepcopy=False)
    counted = [each for each in trials if each.state.is_finished() and "refused" not in each.user_attrs]
    return sorted(counted, key=lambda each: each.user_attrs.get("place", -1))


def _discard(study: Any, number: int) -> None:
    """That trial does not count, and has no bearing on what is drawn."""
    import optuna

    optuna.Trial(study, number).set_user_attr("refused", True)  # With one study in a storage, a number is an id.
    study.tell(number, state=optuna.trial.TrialState.FAIL)
