"""Filling in what a call of `train` leaves out: from the run that it resumes, or else from the preset."""

from dataclasses import replace
from typing import Any

import torch

from covey.adapters.env import AdaptedEnv
from covey.algos import ALGORITHMS, Algorithm, settings
from covey.algos.base import keywords_of
from covey.algos.off_policy import OffPolicy
from covey.algos.policy_gradient import PPO
from covey.algos.sizes import Sizes
from covey.api import envs
from covey.api.env_resolution import ResolvedEnv, resolve_env
from covey.api.presets import other_envs, preset_for, tuned_for
from covey.api.presets.preset import FOR_EVERY_ALGORITHM
from covey.api.progress import format_value
from covey.api.train_options import TrainOptions, find_algorithm
from covey.core.env import Env
from covey.core.step import Step
from covey.policy.assignment import plan_policies, resuming, starting_from
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.policy.specs import ENCODERS, PolicySpec
from covey.training.curriculum import Stages
from covey.training.run import Run
from covey.util import options, references, shell

_STOCK = (*ALGORITHMS.values(), OffPolicy, Algorithm)
_STEPS_WORTH_COMPILING = 2000  # gradient steps
_NETWORK_SETTINGS = (
    "hidden",
    "activation",
    "normalize_obs",
    "share_weights",
    "agent_ids",
    "communication",
    "message_units",
)


class Choices:
    def __init__(self, env: ResolvedEnv, given: TrainOptions, resumed: RunConfig | None = None, peers: int = 1) -> None:
        """`peers` is how many runs, with this one, could be one batch and so share the cost of compiling."""
        self.given, self.resumed, self._peers = given, resumed, peers
        self._record: dict[str, Any] = dict(resumed.plan.get("preset", {})) if resumed else {}
        self._record |= {} if resumed else {"name": given.preset or "default"}
        """What the run keeps of its preset. An older run has nothing."""
        name = self._record.get("name", "default")
        if given.preset not in (None, name):
            raise ValueError(f"this run was begun with preset={name!r}, not {given.preset!r}. Choose another folder")
        self._preset = preset = preset_for(env.name, name)
        self.env = env
        is_whole = resumed is None and not (given.algo or given.algo_args or given.steps or given.num_envs)
        if is_whole and self._is_tuned_for_env and str(given.device).startswith("cuda"):
            self._preset = preset = preset.for_gpu()
        self.parent: RunConfig | None = None
        """The run whose weights a new one starts from."""
        if resumed is None and (start := given.init_from) is not None:
            self.parent = mapping_of(start).config if isinstance(start, Policy) else Run(start).config()
        self.overridden: set[str] = set()
        """The algorithm's options that the user set, also as the defaults of a subclass."""
        self._arguments: dict[str, Any] = {}  # the env's, before any curriculum
        self._room: dict[str, tuple[int, str]] = {}  # as `Sizes.changes`
        algo = find_algorithm(given.algo)
        self._configured = algo if isinstance(algo, Algorithm) else None  # It takes nothing from a preset.
        if algo is None and resumed is not None:
            if (own := resumed.algo_spec.own) is not None and own.code != "?":
                raise ValueError(
                    f"this run has its own algorithm, so name it again: algo={own.name} or "
                    + shell.command_line("--algo", own.code)
                )
            algo = ALGORITHMS[resumed.algo_spec.name]
        self.kind = algo if isinstance(algo, type) else ALGORITHMS[preset.algo] if algo is None else type(algo)
        steps, self.num_envs = (resumed.steps, (resumed.num_envs,) * 2) if resumed else preset.budget(self.kind)
        """The usual number of envs, for a scenario and for another library's env."""
        self.steps = given.steps or steps
        self.env = env if self.kind.continuous else env.preferring_discrete()
        """With the kind of action that the algorithm needs, and the preset's length of an episode."""
        if not env.is_ready and env.args.get("max_steps") is None:
            if resumed is None and preset.max_steps:
                self._record["max_steps"] = preset.max_steps
            saved = resumed.env_args.get("max_steps") if resumed and self._is_built_in else None
            if length := self._record.get("max_steps", saved):
                self.env = resolve_env(self.env, {"max_steps": length})

    def algorithm(self, env: Env) -> Algorithm:
        """The first choice once the env is made, since another library's env gets a preset for its kind."""
        self._arguments, overrides = envs.arguments_of(env), self.given.algo_args or {}
        if isinstance(env, AdaptedEnv) and self._record.get("name") != "none":
            if self.given.self_play and issubclass(self.kind, PPO) and other_envs.is_board_game(env):
                self._preset = other_envs.preset_for_board_game(self.parent)
            else:
                self._preset = other_envs.preset_for_adapted(env.groups.values())
        known, saved = options.fields(self.kind), dict[str, Any]()
        if self.resumed is not None and self.resumed.algo_spec.name == self.kind.name:
            saved = {k: v for k, v in self.resumed.algo_spec.settings.items() if k in known and references.is_data(v)}
        stock = options.fields(next(base for base in self.kind.__mro__ if base in _STOCK))
        self.overridden = {name for name, field in stock.items() if field.default != known[name].default}
        if (configured := self._configured) is None:
            self.overridden |= set(overrides)
            usual = saved or self._tuned_settings()
            if self.resumed is None and usual.keys() - {*FOR_EVERY_ALGORITHM, *overrides}:
                self._record["tuned"] = True
            return options.build(self.kind, {**usual, **overrides})
        if overrides:
            raise ValueError(f"algo_args go with an algorithm's name: put them in {self.kind.__name__}(...)")
        self.overridden |= keywords_of(configured)
        left_out = {k for k in saved.keys() - keywords_of(configured) if getattr(configured, k) == known[k].default}
        changed = {k: saved[k] for k in left_out if saved[k] != references.to_data(known[k].default)}
        return replace(configured, **changed) if changed else configured

    def with_room(self, algorithm: Algorithm, num_envs: int, steps_per_turn: int, workers: int) -> Algorithm:
        """With its default sizes changed as far as the given ones need. A saved run keeps its own."""
        if self.resumed is not None:
            saved = self.resumed.algo_spec.settings.get("rollout_steps")
            return replace(algorithm, rollout_steps=saved) if saved and not algorithm.rollout_steps else algorithm
        self._room = Sizes(algorithm, self.overridden, self.steps, num_envs, steps_per_turn, workers).fit()
        values: dict[str, Any] = {name: value for name, (value, _) in self._room.items()}
        return replace(algorithm, **values) if values else algorithm

    def _tuned_settings(self) -> dict[str, Any]:
        """Weights that are started from keep their networks, even if the preset has others by now."""
        tuned = self._preset.settings_for(self.kind, self._arguments)
        if any(getattr(self.given, name) is not None for name in ENCODERS):  # It may be built for the env's space.
            tuned.pop("agent_ids", None)
        theirs = self.parent.algo_spec.settings if self.parent else {}
        return tuned | {key: theirs[key] for key in _NETWORK_SETTINGS if key in tuned and key in theirs}

    def compiles(self, algorithm: Algorithm, num_envs: int, device: torch.device) -> bool:
        """It follows from the settings alone, since compiled code rounds differently."""
        asked, steps = self.given.compile, self.steps
        if asked is True and device.type == "mps":
            raise ValueError(f"compile=True needs a CPU or CUDA: on {device}, training is not compiled. Use 'auto'")
        if isinstance(asked, bool):
            return asked
        if device.type == "mps" or (algorithm.models and device.type == "cpu"):
            return False
        if device.type == "cuda":  # A graph pays within a few rounds.
            return True
        if self.resumed is not None and steps == self.resumed.steps:
            return self.resumed.compiled
        is_preset = self._is_tuned_for_env and steps >= self._preset.steps
        return is_preset or self._peers * settings.gradient_steps(algorithm, steps, num_envs) >= _STEPS_WORTH_COMPILING

    def policies(self, env: Env, algorithm: Algorithm, players: Any, has_heuristic: bool) -> dict[str, PolicySpec]:
        """`players` is as `policies` in `covey.train`, with its runs loaded."""
        connectors, encoders = self.given.connectors, {name: getattr(self.given, name) for name in ENCODERS}
        from_preset = connectors is None and self._configured is None
        if from_preset and self.resumed is None:
            connectors = self._preset.connectors
        specs = plan_policies(env.groups, algorithm, players, connectors, encoders, has_heuristic=has_heuristic)
        # A preset's connectors are all stock ones, so a run can give them back.
        for name, saved in self.resumed.policies.items() if from_preset and self.resumed else ():
            is_stock = all(not each.code and each.class_is_enough for each in saved.connectors)
            if is_stock and saved.learns and name in specs and specs[name].learns:
                specs[name] = replace(specs[name], connectors=saved.connectors)
        return specs

    def curriculum(self) -> Stages | None:
        """The user's; or else one that fades those of the preset's options that the user has not set."""
        if self.resumed is None and self.given.curriculum is None:
            fading = {key: value for key, value in self._preset.fading.items() if key not in self.env.origin.args}
            self._record |= {"fading": fading} if fading else {}
        if self.given.curriculum is not None or not (fading := self._record.get("fading", {})):
            return self.given.curriculum
        return lambda progress, _: {key: first * max(0.0, 1 - 2 * progress) for key, first in fading.items()}

    def config(self, env: Env, first: Step, plan: dict[str, Any], **rest: Any) -> RunConfig:
        """Once all is chosen. `first` is what `env` gave as it was reset, and `rest` are the other fields."""
        run, arguments = self.resumed, self._arguments
        config = RunConfig(
            env=self.env.name,
            env_args=arguments if run is None else envs.without_newer_options(env, arguments, run.env_args),
            seed=self.given.seed,
            groups=env.groups,
            masked=tuple(name for name, frame in first.items() if frame.mask is not None),
            use_masks=self.given.use_masks,
            plan=plan | ({"preset": self._record} if self._record else {}),
            export_metadata=env.export_metadata() if run is None else run.export_metadata,
            **rest,
        )
        return resuming(config, run) if run else starting_from(config, self.parent) if self.parent else config

    @property
    def source(self) -> str | None:
        """Where the settings that were not given come from, if not from the defaults."""
        return "the run" if self.resumed else "its preset" if self._is_tuned_for_env and not self._configured else None

    def notes(self) -> list[str]:
        """What a user should know of the preset, beside the settings."""
        found = [f"{name} is {value:,}, to suit {wanted}" for name, (value, wanted) in self._room.items()]
        if "max_steps" in self._record:
            own = self.env.target.max_steps
            found.append(f"Episodes: {self._record['max_steps']} steps, from its preset; the scenario's own have {own}")
        for key, first in self._record.get("fading", {}).items():
            found.append(f"{key} falls from {first:g} to 0 over the first half of training, from its preset")
        if (best := self._preset.best) is not None:
            changed = {key: value for key, value in best.settings.items() if key in _NETWORK_SETTINGS}
            how = "".join(f", {key}={format_value(value)}" for key, value in changed.items())
            found.append(f'It learns more with --preset best, or preset="best": {best.algo}, {best.steps:,} steps{how}')
        return found

    @property
    def _is_tuned_for_env(self) -> bool:
        return self._is_built_in and self._record.get("name") != "none"

    @property
    def _is_built_in(self) -> bool:
        return tuned_for(self.env.name) is not None
