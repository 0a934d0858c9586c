"""Filling in what a call of `train` leaves out: from the run that it resumes, or else from the preset."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from covey.adapters.env import AdaptedEnv
from covey.algos import ALGORITHMS, ALIASES, Algorithm, settings
from covey.algos.base import keywords_of
from covey.algos.policy_gradient import PPO
from covey.api import code, presets
from covey.api.presets import PRESETS, Preset, Settings
from covey.core import options, references
from covey.core.env import Env
from covey.policy.assignment import origin_of
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.policy.specs import PolicySpec
from covey.training.run import Run

_NAMES = ALGORITHMS | ALIASES
ALGO_HELP = f"{', '.join(_NAMES)}; or your own, as my/file.py:Name"
_STEPS_WORTH_COMPILING = 2000  # gradient steps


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
            f"algo must be a subclass of covey.Algorithm, an object of one, or one of {ALGO_HELP}; got {algo!r}"
        )
    for base in kind.__mro__:
        if lost := _fields_without_dataclass(base):
            warnings.warn(
                f"{base.__name__} sets {lost[0]}, but that is no option of it without "
                "@dataclass(frozen=True, kw_only=True) above the class",
                stacklevel=1,
            )
    return found  # type: ignore[no-any-return]


class Choices:
    def __init__(self, algo: Algorithm | type[Algorithm] | None, preset: Preset, run: RunConfig | None) -> None:
        """`run` is the one that is being resumed."""
        self._preset, self._run = preset, run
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

    def meet(self, env: Env, *, self_play: bool = False, init_from: Any = None) -> None:
        """Another library's env has no preset of its own, but gets one for its kind."""
        if not isinstance(env, AdaptedEnv):
            return
        if self_play and issubclass(self.kind, PPO) and presets.is_board_game(env):
            self._preset = presets.preset_for_board_game(None if self._run else _config_of(init_from))
        else:
            self._preset = presets.preset_for_adapted(env.groups.values())

    def algorithm(self, env_args: Settings, overrides: Any) -> Algorithm:
        if not isinstance(overrides, Mapping | None):
            raise ValueError(f"algo_args must be a dict, got {overrides!r}")
        known, saved = options.fields(self.kind), dict[str, Any]()
        if self._run is not None and self._run.algo_spec.name == self.kind.name:
            saved = {k: v for k, v in self._run.algo_spec.settings.items() if k in known and references.is_data(v)}
        if (configured := self._configured) is None:
            usual = saved or self._preset.settings_for(self.kind, env_args)
            return options.build(self.kind, {**usual, **(overrides or {})})
        if overrides:
            raise ValueError(f"algo_args go with an algorithm's name: put them in {self.kind.__name__}(...)")
        left_out = {k for k in saved.keys() - keywords_of(configured) if getattr(configured, k) == known[k].default}
        changed = {k: saved[k] for k in left_out if saved[k] != references.to_data(known[k].default)}
        return replace(configured, **changed) if changed else configured

    def compiles(
        self, asked: bool | str, algorithm: Algorithm, steps: int, num_envs: int, device: torch.device
    ) -> bool:
        """It follows from the settings alone, since compiled code rounds differently."""
        if asked is True and device.type != "cpu":
            raise ValueError(f"compile=True needs device='cpu': on {device}, training is not compiled. Use 'auto'")
        if isinstance(asked, bool):
            return asked
        if device.type != "cpu" or algorithm.models:
            return False
        if self._run is not None and steps == self._run.steps:
            return self._run.compiled
        is_preset = any(self._preset is each for each in PRESETS.values()) and steps >= self._preset.steps
        return is_preset or settings.gradient_steps(algorithm, steps, num_envs) >= _STEPS_WORTH_COMPILING

    def connectors(self, given: Any) -> Any:
        return self._preset.connectors if given is None and self.takes_preset and self._run is None else given

    def with_saved_connectors(
        self, policies: dict[str, PolicySpec], given: Any, init_from: Any = None
    ) -> dict[str, PolicySpec]:
        """A preset's connectors are all stock ones, so a run can give them back. Saved weights keep their inputs."""
        policies = self._fit_for_saved_weights(policies, init_from)
        if given is not None or not self.takes_preset or self._run is None:
            return policies
        saved = {name: spec.connectors for name, spec in self._run.policies.items() if spec.learns}
        stock = {name: own for name, own in saved.items() if all(not c.code and c.class_is_enough for c in own)}
        return {
            name: replace(spec, connectors=stock[name]) if name in stock and spec.learns else spec
            for name, spec in policies.items()
        }

    def _fit_for_saved_weights(self, policies: dict[str, PolicySpec], init_from: Any) -> dict[str, PolicySpec]:
        """Weights mean what they did only in the networks that they were trained in."""
        if self._run is not None:
            saved = self._run.policies
            return {name: _built_like(spec, saved.get(name, spec)) for name, spec in policies.items()}
        if (source := _config_of(init_from)) is None:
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
    return replace(spec, legacy=saved.legacy, raw_stacks=saved.raw_stacks)


def _fields_without_dataclass(kind: type) -> list[str]:
    if not issubclass(kind, Algorithm) or "__dataclass_fields__" in vars(kind):
        return []
    annotated = [name for name, hint in inspect.get_annotations(kind).items() if "ClassVar" not in str(hint)]
    return [name for name in vars(kind) if name in annotated or name in options.fields(kind)]
