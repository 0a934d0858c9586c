"""Where `tune` looks: the usual range of each algorithm's settings, or the ranges that a config's ``space`` gives."""

import json
import math
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from covey.algos import Algorithm
from covey.algos.idle import idle_options
from covey.api.train_options import TrainOptions
from covey.experiments.config import Config, hint_of
from covey.experiments.grid import labels_of
from covey.util import hints, options


@dataclass(frozen=True)
class Interval(options.Checked):
    low: int | float
    high: int | float
    """If both ends are of type int, so is each value."""
    log: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError(f"low must be below high, and with log, above 0; got {self.low} and {self.high}")

    def of_type(self, kind: type) -> "Interval":
        if kind is int and math.ceil(self.low) >= math.floor(self.high):
            raise ValueError(f"it takes whole numbers, and {self.low} to {self.high} holds fewer than two")
        low, high = (math.ceil(self.low), math.floor(self.high)) if kind is int else (float(self.low), float(self.high))
        return Interval(low, high, self.log)

    def rounded(self, value: float) -> float:
        """To three digits, or to more where fewer than ten such values are in the interval."""
        size = max(abs(self.low), abs(self.high)) / (self.high - self.low)
        digits = max(3, 2 + math.ceil(math.log10(size)))
        return min(max(float(f"{value:.{digits}g}"), self.low), self.high)


Space = dict[str, Interval | list[Any]]
"""By the keys that a grid would have."""

_SHARED: Space = {"gamma": [0.9, 0.95, 0.98, 0.99, 0.995], "hidden": [[32, 32], [64, 64], [128, 128]]}
_SIZES = {"rollout_steps": [8, 16, 32, 64, 128], "minibatch_size": [128, 256, 512, 1024, 2048]}
_EPSILON: Space = {"final_epsilon": Interval(0.01, 0.2, log=True), "epsilon_decay_share": Interval(0.05, 0.6)}
_ON_POLICY: Space = _SHARED | {
    "lr": Interval(3e-4, 2e-2, log=True),
    "gae_lambda": Interval(0.5, 1.0),
    "entropy_coef": [0, 0.001, 0.003, 0.01, 0.03, 0.1],
    "initial_std": Interval(0.3, 1.5),
    "rollout_steps": _SIZES["rollout_steps"],
    "epochs": Interval(1, 6),
    "minibatch_size": _SIZES["minibatch_size"],
    "clip": Interval(0.1, 0.4),
    "td_lambda": Interval(0.2, 0.95),
    **_EPSILON,
}
_OFF_POLICY: Space = _SHARED | {
    "lr": Interval(2e-4, 5e-3, log=True),
    "updates_per_step": [1, 2, 4, 8],
    "minibatch_size": [64, 128, 256],
    "n_step": Interval(1, 8),
    "target_rate": Interval(0.005, 0.1, log=True),
    **_EPSILON,
    "temperature": Interval(0.003, 0.3, log=True),
    "exploration_noise": Interval(0.05, 0.6),
}
_MODEL_BASED: Space = {
    "lr": Interval(3e-4, 6e-3, log=True),
    "policy_lr": Interval(1e-4, 3e-3, log=True),
    "updates_per_step": [0.25, 0.5, 1, 2],
    "imagined_steps": Interval(5, 25),
    "entropy_coef": Interval(1e-4, 1e-2, log=True),
}
_FOR_A_BOX = ("initial_std", "exploration_noise")


def usual_space(kind: type[Algorithm], given: TrainOptions, *, has_box: bool) -> Space:
    """Of the settings that it has and that bear on this env and a run so long, those that the user has not fixed."""
    fixed, steps = given.algo_args or {}, given.steps or math.inf
    ranges, known = _MODEL_BASED if kind.models else _OFF_POLICY if kind.replays else _ON_POLICY, options.fields(kind)
    idle = {*fixed, *(() if has_box else _FOR_A_BOX), *idle_options(options.build(kind, fixed))}
    if not kind.replays:
        most = {"rollout_steps": steps / (given.num_envs or 1), "minibatch_size": steps / 2}
        ranges = ranges | {name: [size for size in _SIZES[name] if size <= most[name]] for name in most}
    return {f"algo_args.{name}": each for name, each in ranges.items() if each and name in known and name not in idle}


def read_space(given: Mapping[str, Any], base: Config) -> Space:
    """An interval gets the type of its option."""
    space: Space = {}
    for key, each in given.items():
        if key in ("env", "out", "seed", "verbose"):
            raise ValueError(f"{key} cannot be in a space")
        if not each or not isinstance(each, list | Mapping):
            raise ValueError(f"in a space, {key} must be a list of values, or {{low: 1, high: 9}}; got {each!r}")
        try:
            space[key] = each if isinstance(each, list) else options.build(Interval, each)
            if isinstance(found := space[key], Interval) and (kind := _kind(hint_of(base, key))):
                space[key] = found.of_type(kind)
        except ValueError as error:
            raise ValueError(f"in the space, {key}: {error}") from None
    return space


def as_drawn(space: Space, trials: Sequence[Any]) -> Space:
    """Optuna refuses to go from whole numbers to others, and an older search took the type from an interval's ends.

    It also refuses other choices than before, and an older search drew sizes that outlast the run.
    """
    drawn = {key: type(value) for trial in trials for key, value in trial.params.items()}
    kept: Space = {k: each.of_type(drawn[k]) for k, each in space.items() if k in drawn and isinstance(each, Interval)}
    for key, sizes in ((f"algo_args.{name}", sizes) for name, sizes in _SIZES.items()):
        choices = (getattr(trial.distributions.get(key), "choices", ()) for trial in trials)
        kept |= {key: sizes} if tuple(map(json.dumps, sizes)) in choices else {}
    return space | kept


def suggest(trial: Any, space: Space, base: Config) -> dict[str, Any]:
    """What Optuna's `trial` chooses. A choice is stored as its name, since Optuna keeps only scalars."""
    chosen = {}
    for key, each in space.items():
        if isinstance(each, list):
            named = dict(zip(map(json.dumps, labels_of(base, key, each)), each, strict=True))
            chosen[key] = named[trial.suggest_categorical(key, list(named))]
        elif isinstance(each.low, int) and isinstance(each.high, int):
            chosen[key] = trial.suggest_int(key, each.low, each.high, log=each.log)
        else:
            chosen[key] = each.rounded(trial.suggest_float(key, each.low, each.high, log=each.log))
    return chosen


def _kind(hint: Any) -> type | None:
    """int or float, if an option with that hint takes only the one."""
    if isinstance(hint, hints.Default):
        return float if isinstance(hint.value, float) else None
    kinds = [kind for kind in (int, float) if kind is hint or kind in typing.get_args(hint)]
    return kinds[0] if len(kinds) == 1 else None
