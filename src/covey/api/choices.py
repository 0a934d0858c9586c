"""Filling in what a call of `train` leaves out: from the run that it resumes, or else from the preset."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from covey.adapters.env import AdaptedEnv
from covey.algos import ALGORITHMS, ALIASES, Algorithm, settings
from covey.algos.base import keywords_of
from covey.algos.idle import OVERRULED, idle_options
from covey.algos.off_policy import OffPolicy
from covey.algos.policy_gradient import PPO
from covey.algos.sizes import Sizes
from covey.api import code, envs
from covey.api.env_resolution import ResolvedEnv, resolve_env
from covey.api.presets import PRESETS, PresetName, Settings, other_envs, preset_for
from covey.api.presets.preset import FOR_EVERY_ALGORITHM
from covey.api.progress import format_value
from covey.core.env import Env
from covey.nn.task import Task
from covey.policy.assignment import origin_of
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.policy.specs import PolicySpec
from covey.scenarios import BUILT_IN
from covey.training.run import Run
from covey.util import options, references
from covey.util.options import PairingError

_NAMES = ALGORITHMS | ALIASES
_STOCK = (*ALGORITHMS.values(), OffPolicy, Algorithm)
_CHOICES = f"{', '.join(_NAMES)}; or your own, as my/file.py:Name"
_STEPS_WORTH_COMPILING = 2000  # gradient steps
_NETWORK_SETTINGS = ("hidden", "activation", "normalize_obs", "share_weights", "communication", "message_units")


def find_algorithm(algo: Any) -> Algorithm | type[Algorithm] | None:
    """What a name or a reference stands for."""
    if isinstance(algo, str) and algo.lower() in _NAMES:
        return _NAMES[algo.lower()]
    if isinstance(algo, str) and not code.is_reference(algo):
        raise options.unknown("algorithm", algo, _NAMES)
    found = code.load_reference(algo) if isinstance(algo, str) else algo
    kind = found if isinstance(found, type) else type(found)
    if found is not None and (not issubclass(kind, Algorithm) or kind is Algorithm):
        raise ValueError(
            f"algo must be a subclass of covey.Algorithm, an object of one, or one of {_CHOICES}; got {algo!r}"
        )
    for base in kind.__mro__:
        if lost := _fields_without_dataclass(base):
            raise ValueError(
                f"{base.__name__} sets {lost[0]}, but that has no effect without "
                "@dataclass(frozen=True, kw_only=True) above the class"
            )
    return found  # type: ignore[no-any-return]


class Choices:
    def __init__(
        self,
        algo: Algorithm | type[Algorithm] | None,
        env_name: str,
        run: RunConfig | None,
        asked: PresetName | None = None,
        init_from: Any = None,
    ) -> None:
        """`run` is the one that is being resumed, and `asked` is the preset that the user named."""
        self._record: dict[str, Any] = dict(run.plan.get("preset", {})) if run else {"name": asked or "default"}
        """What the run keeps of its preset. A run of format 1 has nothing."""
        name = self._record.get("name", "default")
        if asked not in (None, name):
            raise ValueError(f"this run was begun with preset={name!r}, not {asked!r}. Choose another folder")
        self._preset = preset = preset_for(env_name, name)
        self._env_name, self._run, self._source = env_name, run, None if run else _config_of(init_from)
        self._shapes = False
        self._given: set[str] = set()  # the algorithm's options that the user set
        self._room: dict[str, tuple[int, str]] = {}  # as `Sizes.changes`
        self._configured = algo if isinstance(algo, Algorithm) else None
        if algo is None and run is not None:
            if (own := run.algo_spec.own) is not None and own.code != "?":
                raise ValueError(
                    f"this run has its own algorithm, so name it again: algo={own.name} or --algo {own.code}"
                )
            algo = ALGORITHMS[run.algo_spec.name]
        self.kind = algo if isinstance(algo, type) else ALGORITHMS[preset.algo] if algo is None else type(algo)
        self.steps, self.num_envs = preset.budget(self.kind) if run is None else (run.steps, (run.num_envs,) * 2)
        """The usual steps; and the usual number of envs, for a scenario and for another library's env."""

    @property
    def takes_preset(self) -> bool:
        """An algorithm that comes with its settings takes nothing from a preset."""
        return self._configured is None

    @property
    def plan(self) -> dict[str, Any]:
        """For the run's configuration, once all is chosen."""
        return {"preset": self._record} if self._record else {}

    def env_args(self, env: ResolvedEnv) -> ResolvedEnv:
        """With the kind of action that the algorithm needs, and the preset's length of an episode."""
        env = env if self.kind.continuous else env.preferring_discrete()
        if env.is_ready or env.args.get("max_steps") is not None:
            return env
        if self._run is None and self._preset.max_steps:
            self._record["max_steps"] = self._preset.max_steps
        return resolve_env(env, {"max_steps": self._record["max_steps"]}) if "max_steps" in self._record else env

    def meet(self, env: Env, *, self_play: bool = False, recast: bool = False) -> None:
        """Another library's env gets a preset for its kind. A task is `recast` by policies, sides or a curriculum."""
        if self._env_name in BUILT_IN:
            arguments, known = envs.arguments_of(env), options.fields(BUILT_IN[self._env_name])
            unchanged = all(arguments[key] == references.to_data(field.default) for key, field in known.items())
            self._shapes = unchanged and not recast and not self.kind.replays
        if not isinstance(env, AdaptedEnv) or self._record.get("name") == "none":
            return
        if self_play and issubclass(self.kind, PPO) and other_envs.is_board_game(env):
            self._preset = other_envs.preset_for_board_game(self._source)
        else:
            self._preset = other_envs.preset_for_adapted(env.groups.values())

    def algorithm(self, env_args: Settings, overrides: Any) -> Algorithm:
        if not isinstance(overrides, Mapping | None):
            raise ValueError(f"algo_args must be a dict, got {overrides!r}")
        known, saved = options.fields(self.kind), dict[str, Any]()
        if self._run is not None and self._run.algo_spec.name == self.kind.name:
            saved = {k: v for k, v in self._run.algo_spec.settings.items() if k in known and references.is_data(v)}
        stock = options.fields(next(base for base in self.kind.__mro__ if base in _STOCK))
        self._given = {name for name, field in stock.items() if field.default != known[name].default}  # by a subclass
        if (configured := self._configured) is None:
            self._given |= set(overrides or ())
            usual = saved or self._tuned_settings(env_args)
            if self._run is None and usual.keys() - {*FOR_EVERY_ALGORITHM, *(overrides or {})}:
                self._record["tuned"] = True
            return options.build(self.kind, {**usual, **(overrides or {})})
        if overrides:
            raise ValueError(f"algo_args go with an algorithm's name: put them in {self.kind.__name__}(...)")
        self._given |= keywords_of(configured)
        left_out = {k for k in saved.keys() - keywords_of(configured) if getattr(configured, k) == known[k].default}
        changed = {k: saved[k] for k in left_out if saved[k] != references.to_data(known[k].default)}
        return replace(configured, **changed) if changed else configured

    def with_room(
        self, algorithm: Algorithm, steps: int, num_envs: int, steps_per_turn: int, workers: int
    ) -> Algorithm:
        """With its default sizes changed as far as the given ones need. A saved run keeps its own."""
        if self._run is not None:
            saved = self._run.algo_spec.settings.get("rollout_steps")
            return replace(algorithm, rollout_steps=saved) if saved and not algorithm.rollout_steps else algorithm
        self._room = Sizes(algorithm, self._given, steps, num_envs, steps_per_turn, workers).fit()
        values: dict[str, Any] = {name: value for name, (value, _) in self._room.items()}
        return replace(algorithm, **values) if values else algorithm

    def require_effect(self, config: RunConfig, tasks: Sequence[Task], rollout_size: int) -> None:
        """Refuse an option that was given for a new run, but would do nothing. `rollout_size` is in env steps."""
        algorithm, known = config.algo, options.fields(config.algo)
        one_step = isinstance(algorithm, PPO) and algorithm.epochs == 1 and not algorithm.sequential
        one_step = one_step and round(rollout_size / vars(algorithm)["minibatch_size"]) <= 1
        idle = idle_options(algorithm, tasks, one_step=one_step)
        if self._source is not None:
            theirs = self._source.algo_spec.settings
            learned = {"initial_std": True, "temperature": getattr(algorithm, "learn_temperature", False)}
            for name in (name for name in learned if learned[name] and name in known and name in theirs):
                if getattr(algorithm, name) != theirs[name]:
                    idle.setdefault(name, "with init_from, whose weights have what it has become in that run")
        for name, why in idle.items() if self._run is None else ():
            if name in self._given and (name in OVERRULED or getattr(algorithm, name) != known[name].default):
                raise PairingError(f"{name} has no effect {why}. Change that, or leave {name} out")

    def _tuned_settings(self, env_args: Settings) -> dict[str, Any]:
        """Weights that are started from keep their networks, even if the preset has others by now."""
        tuned = self._preset.settings_for(self.kind, env_args)
        theirs = self._source.algo_spec.settings if self._source else {}
        return tuned | {key: theirs[key] for key in _NETWORK_SETTINGS if key in tuned and key in theirs}

    def compiles(
        self, asked: bool | str, algorithm: Algorithm, steps: int, num_envs: int, device: torch.device
    ) -> bool:
        """It follows from the settings alone, since compiled code rounds differently."""
        if asked is True and device.type == "mps":
            raise ValueError(f"compile=True needs a CPU or CUDA: on {device}, training is not compiled. Use 'auto'")
        if isinstance(asked, bool):
            return asked
        if device.type == "mps" or (algorithm.models and device.type == "cpu"):
            return False
        if device.type == "cuda":  # A graph pays within a few rounds.
            return True
        if self._run is not None and steps == self._run.steps:
            return self._run.compiled
        is_preset = self._is_tuned_for_env and steps >= self._preset.steps
        return is_preset or settings.gradient_steps(algorithm, steps, num_envs) >= _STEPS_WORTH_COMPILING

    def connectors(self, given: Any) -> Any:
        if given is not None or not self.takes_preset or self._run is not None:
            return given
        return [*self._preset.connectors, *(self._preset.shaping if self._shapes else ())]

    @property
    def source(self) -> str | None:
        """Where the settings that were not given come from, if not from the defaults."""
        return "the run" if self._run else "its preset" if self._is_tuned_for_env and self.takes_preset else None

    def notes(self) -> list[str]:
        """What a user should know of the preset, beside the settings."""
        found = [f"{name} is {value:,}, to suit {wanted}" for name, (value, wanted) in self._room.items()]
        if "max_steps" in self._record:
            own = BUILT_IN[self._env_name].max_steps
            found.append(f"Episodes: {self._record['max_steps']} steps, from its preset; the scenario's own have {own}")
        if (best := self._preset.best) is not None:
            changed = {key: value for key, value in best.settings.items() if key in _NETWORK_SETTINGS}
            how = "".join(f", {key}={format_value(value)}" for key, value in changed.items())
            found.append(f'It learns more with --preset best, or preset="best": {best.algo}, {best.steps:,} steps{how}')
        return found

    @property
    def _is_tuned_for_env(self) -> bool:
        return self._env_name in PRESETS and self._record.get("name") != "none"

    def with_saved_connectors(self, policies: dict[str, PolicySpec], given: Any) -> dict[str, PolicySpec]:
        """A preset's connectors are all stock ones, so a run can give them back. Saved weights keep their inputs."""
        policies = self._fit_for_saved_weights(policies)
        if given is not None or not self.takes_preset or self._run is None:
            return policies
        saved = {name: spec.connectors for name, spec in self._run.policies.items() if spec.learns}
        stock = {name: own for name, own in saved.items() if all(not c.code and c.class_is_enough for c in own)}
        return {
            name: replace(spec, connectors=stock[name]) if name in stock and spec.learns else spec
            for name, spec in policies.items()
        }

    def _fit_for_saved_weights(self, policies: dict[str, PolicySpec]) -> dict[str, PolicySpec]:
        """Weights mean what they did only in the networks that they were trained in."""
        if self._run is not None:
            saved = self._run.policies
            return {name: _built_like(spec, saved.get(name, spec)) for name, spec in policies.items()}
        if (source := self._source) is None:
            return policies
        return {
            name: _built_like(spec, source.policies[origin_of(name, spec, source)]) if spec.learns else spec
            for name, spec in policies.items()
        }


def _config_of(init_from: Any) -> RunConfig | None:
    if init_from is None:
        return None
    return mapping_of(init_from).config if isinstance(init_from, Policy) else Run(init_from).config()


def _built_like(spec: PolicySpec, saved: PolicySpec) -> PolicySpec:
    kept = ("legacy", "raw_stacks", "since_format_3", "origins")
    return replace(spec, **{name: getattr(saved, name) for name in kept})


def _fields_without_dataclass(kind: type) -> list[str]:
    if not issubclass(kind, Algorithm) or "__dataclass_fields__" in vars(kind):
        return []
    return [name for name in vars(kind) if name in options.fields(kind)]
