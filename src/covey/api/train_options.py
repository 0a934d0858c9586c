"""The keywords of `train` as one checked record, which workers, sweeps, searches and the command line pass on."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from covey.algos import ALGORITHMS, ALIASES, Algorithm
from covey.api import code
from covey.api.env_resolution import ResolvedEnv, resolve_env
from covey.api.evaluator_setup import evaluates
from covey.api.presets import PresetName
from covey.policy.facade import Policy
from covey.training.curriculum import Stages
from covey.training.loop import Callback
from covey.util import options, references

_NAMES = ALGORITHMS | ALIASES
_CHOICES = f"{', '.join(_NAMES)}; or your own, as my/file.py:Name"


def _checked(default: Any, hint: Any = None, **limits: float) -> Any:
    """A field that `options.read` converts, by its annotation unless a `hint` says what else may be given."""
    return field(default=default, metadata={"hint": hint, "limits": limits})


@dataclass(frozen=True, kw_only=True)
class TrainOptions:
    """Each keyword of `covey.train` but `env` and `env_args`, checked as far as it can be without the env.

    Text is read as its field's type, so equal settings make equal records. `dataclasses.replace` checks its copy.
    """

    algo: str | Algorithm | type[Algorithm] | None = None
    preset: Literal["default", "best", "none"] | None = _checked(None, PresetName)
    steps: int | None = _checked(None, int, least=1)
    seed: int = 0
    num_envs: int | None = _checked(None, least=1)
    out: str | os.PathLike[str] | None = None
    algo_args: Mapping[str, Any] | None = None
    policies: Mapping[str, Any] | None = None
    connectors: Any = None
    encoder: Any = None
    team_encoder: Any = None
    critic_encoder: Any = None
    sides: Sequence[Sequence[str]] | None = None
    self_play: Literal["pool"] | None = _checked(None)
    pool_share: float = _checked(0.5, least=0, most=1)
    curriculum: Stages | None = None
    use_masks: bool = _checked(True)
    init_from: Policy | str | os.PathLike[str] | None = None
    eval_every: int | None = _checked(None, least=1)
    eval_episodes: int = _checked(100, least=1)
    eval_env: Any = None
    eval_opponent: Any = None
    target_return: float | None = _checked(None)
    keep_snapshots: bool = _checked(False)
    callbacks: Sequence[Callback] = ()
    device: str | torch.device | None = None
    workers: int | None = _checked(None, least=1)
    ray: str | None = _checked(None, str)
    wandb: str | None = _checked(None)
    compile: bool | Literal["auto"] = _checked("auto")
    deterministic_kernels: bool = _checked(False)
    checkpoint_seconds: float = _checked(5.0, least=0)
    verbose: bool = _checked(True)

    def __post_init__(self) -> None:
        find_algorithm(self.algo)
        options.assign(self, {"seed": options.read_seed(self.seed)})
        for name, each in options.fields(self).items():
            if (value := getattr(self, name)) is not each.default and each.metadata:
                value = options.read(name, value, each.metadata["hint"] or each.type, **each.metadata["limits"])
                options.assign(self, {name: value})
        if not isinstance(self.algo_args, Mapping | None):
            raise ValueError(f"algo_args must be a dict, got {self.algo_args!r}")
        if self.curriculum is not None and not callable(self.curriculum):
            raise ValueError(f"curriculum must be a function of (progress, row), got {self.curriculum!r}")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise ValueError(f"callbacks must be a list of functions of (metrics, policy), got {self.callbacks!r}")
        if self.keep_snapshots and not (self.out and evaluates(self.plan)):
            raise ValueError("keep_snapshots needs out, and one of eval_every, target_return and self_play")
        self.envs_per_worker(self.workers or 1)

    def envs_per_worker(self, workers: int) -> int | None:
        if self.num_envs and self.num_envs % workers:
            raise ValueError(f"num_envs must be a multiple of workers={workers}, got {self.num_envs}")
        return self.num_envs and self.num_envs // workers

    @property
    def plan(self) -> dict[str, Any]:
        """Its part of `RunConfig.plan`."""
        plan = {
            "init_from": None if self.init_from is None else str(self.init_from),
            "eval_every": self.eval_every,
            "eval_episodes": self.eval_episodes,
            "eval_opponent": references.to_data(self.eval_opponent),
            "target_return": self.target_return,
        }
        if self.curriculum is not None:
            plan["curriculum"] = references.named(self.curriculum).__name__
        return plan | ({"self_play": self.self_play, "pool_share": self.pool_share} if self.self_play else {})


def resolve_keywords(keywords: Mapping[str, Any]) -> tuple[ResolvedEnv, TrainOptions]:
    """The two records of a call of `covey.train`."""
    rest = dict(keywords)
    return resolve_env(rest.pop("env"), rest.pop("env_args", None)), TrainOptions(**rest)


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
        is_undecorated = issubclass(base, Algorithm) and "__dataclass_fields__" not in vars(base)
        if is_undecorated and (lost := [name for name in vars(base) if name in options.fields(base)]):
            raise ValueError(
                f"{base.__name__} sets {lost[0]}, but that has no effect without "
                "@dataclass(frozen=True, kw_only=True) above the class"
            )
    return found  # type: ignore[no-any-return]
