"""`resolve_env`: from any way of giving an env to one record, which builds it and knows what it takes.

Each kind of source is a subclass of `ResolvedEnv`. A new kind needs its class, and a place in `_KINDS`.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

import gymnasium

from covey.adapters import copies, makers, vectors
from covey.adapters.env import AdaptedEnv
from covey.adapters.game_batch import GameBatchSpec
from covey.adapters.games import looks_like_env
from covey.adapters.masks import MaskOptions
from covey.adapters.vmas import library as vmas
from covey.adapters.vmas.env import BridgedEnv
from covey.api import code
from covey.core.env import Env
from covey.core.step import Group
from covey.policy.config import RunConfig
from covey.scenarios import BUILT_IN, FAMILIES, built_in
from covey.sim import Scenario
from covey.sim.env import SimEnv
from covey.util import hints, options, references
from covey.util.extras import needing
from covey.util.nested import Path

SIM_KEYWORDS = ("max_steps", "continuous_actions")
ADAPTER_DEFAULTS: dict[str, Any] = {"mask": True, "invert_mask": False, "empty_mask": "raise"}
ADAPTER_DEFAULTS |= dict.fromkeys(("max_steps", "groups", "mask_parents", "max_items", "turn_rewards"))
"""The keywords of `make` for another library's env that are covey's, and not the env's."""

_COMMON_KEYWORDS = ("num_envs", "seed", "device", "auto_reset", "illegal", "differentiable")
_MOST_ADAPTED_ENVS = 100_000
_VMAS_CLASS = "Scenario"  # what VMAS looks for in a file


class ResolvedEnv:
    """An env as the user gave it, with its keywords for `covey.make`. `api.envs.opened` makes a batch of it.

    It can be sent to another process. A name travels as a name, and is looked up there when it is first needed.
    """

    is_simulated: ClassVar[bool] = False
    """Whether it is a scenario, covey's or VMAS's, which steps all its envs as one."""
    is_compilable: ClassVar[bool] = False
    is_object: ClassVar[bool] = False
    """Whether it is an env itself, of which there is only one."""
    is_ready: ClassVar[bool] = False
    """Whether `covey.make` has made it already."""

    args: Mapping[str, Any] = {}
    saved_groups: Mapping[str, Group] | None = None
    """Of the saved run that is to play it. Another library's env is read as that run read it."""
    checked = True
    """False for a saved run that may have begun on an env that is refused now."""

    def __init__(self, given: Any, found: Any) -> None:
        """`found` is the object at the place that `given` names; or else `given` itself."""
        self.given, self.target = given, self._target_of(found)

    @staticmethod
    def accepts(found: Any) -> bool:
        """Whether that name or object is of this kind. It imports nothing."""
        raise NotImplementedError

    @staticmethod
    def _target_of(found: Any) -> Any:
        return found

    @functools.cached_property
    def target(self) -> Any:
        """The class, function or object that it stands for. The name of another library's env stays as it is."""
        return self._target_of(_loaded(self.given))

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Another process has not run the user's script, so it lacks any id that the script gave to Gymnasium."""
        return {key: value for key, value in vars(self).items() if key != "target"}, makers.registered(self.name)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        vars(self).update(state[0])
        gymnasium.registry.update(state[1])

    @property
    def name(self) -> str:
        return name_of(self.given)

    @property
    def origin(self) -> "ResolvedEnv":
        """For an env that is ready, what it was made from."""
        return self

    @property
    def own_size(self) -> int | None:
        """The number of envs, if it comes with one."""
        return None

    def with_args(self, args: Mapping[str, Any]) -> Self:
        """In place of those that it has."""
        return self._changed(args=dict(args))

    def with_defaults(self, args: Mapping[str, Any]) -> Self:
        return self.with_args({**args, **self.args})

    def as_read_by(self, run: RunConfig | None) -> Self:
        return self if run is None else self._changed(saved_groups=run.groups, checked=run.refuses_unfit_env)

    def preferring_discrete(self) -> Self:
        """With discrete actions, if it is a scenario and its keywords do not say otherwise."""
        return self.with_defaults({"continuous_actions": False}) if self.is_simulated else self

    def drawable(self) -> Self:
        """With the keywords that it needs in order to give images."""
        return self

    def independent(self) -> "ResolvedEnv":
        """What makes another env like it, that shares nothing with the first."""
        return self

    def batch_size(self, for_scenario: int, for_other: int) -> int:
        """How many to step together, given the usual numbers for a scenario and for another library's env."""
        return self.own_size or (for_scenario if self.is_simulated else for_other)

    def keywords(self) -> list[str] | None:
        """All that `make` takes for it; None if those cannot be listed."""
        return None

    def hints(self) -> hints.Hints | None:
        """The types of its options. None if it cannot be found, which making it will explain."""
        return makers.hints_of(self.target)

    def has_option(self, name: str) -> bool:
        """Whether the env itself takes that keyword."""
        return False

    def can_set(self, name: str) -> bool:
        """Whether `make` takes that keyword for it, which it has not settled already."""
        raise NotImplementedError

    def code(self) -> Any:
        """What to digest, in order to tell later that it has been edited."""
        return self.target

    def build(self, *, compile: Any, differentiable: bool, **batch: Any) -> Env:
        """With the keywords of `make` that are not in `args`, which it has checked."""
        raise NotImplementedError

    def _changed(self, **changes: Any) -> Self:
        vars(other := object.__new__(type(self))).update(vars(self) | changes)
        return other


class _CoveyScenario(ResolvedEnv):
    """A built-in scenario's name, or a `Scenario` as a class or an object."""

    is_simulated = is_compilable = True

    @staticmethod
    def accepts(found: Any) -> bool:
        if isinstance(found, str):
            return built_in(found) is not None
        return issubclass(found if isinstance(found, type) else type(found), Scenario)

    @staticmethod
    def _target_of(found: Any) -> Any:
        return built_in(found) if isinstance(found, str) else found

    def keywords(self) -> list[str]:
        return [*options.fields(self.target), *SIM_KEYWORDS, *_COMMON_KEYWORDS, "compile"]

    def has_option(self, name: str) -> bool:
        return name in options.fields(self.target)

    def can_set(self, name: str) -> bool:
        return name in SIM_KEYWORDS or self.has_option(name)

    def build(self, *, compile: Any, differentiable: bool, **batch: Any) -> Env:
        scenario = self.target
        kind = scenario if isinstance(scenario, type) else type(scenario)
        known = options.fields(kind)
        if taken := known.keys() & {"continuous_actions", *_COMMON_KEYWORDS}:
            raise ValueError(
                f"{kind.__name__} cannot have an option called {taken.pop()!r}, which is a keyword of make"
            )
        own = {name: value for name, value in self.args.items() if name in known or name not in SIM_KEYWORDS}
        for name in own.keys() - known.keys():
            raise options.unknown(f"{kind.__name__} option", name, [*known, *SIM_KEYWORDS, *_COMMON_KEYWORDS])
        if scenario is kind or own:
            scenario = options.build(kind, ({} if scenario is kind else options.values(scenario)) | own)
        else:
            options.validate(scenario)
        batch |= {name: self.args[name] for name in SIM_KEYWORDS if name in self.args}
        return SimEnv(scenario, compile=compile, differentiable=differentiable, **batch)


class _VmasScenario(ResolvedEnv):
    """``"vmas:NAME"``, a VMAS scenario as a class or an object, or what ``vmas.make_env`` returned."""

    is_simulated = True

    @staticmethod
    def accepts(found: Any) -> bool:
        if isinstance(found, str):
            return found.startswith(vmas.PREFIX)
        return vmas.is_made(found) or vmas.is_scenario(found)

    @staticmethod
    def _target_of(found: Any) -> Any:
        return vmas.load(found) if isinstance(found, str) else vmas.MadeVmasEnv(found) if vmas.is_made(found) else found

    @property
    def own_size(self) -> int | None:
        return self.target.num_envs if isinstance(self.target, vmas.MadeVmasEnv) else None

    def has_option(self, name: str) -> bool:
        return name in vmas.options_of(references.named(self.target))

    def can_set(self, name: str) -> bool:
        return not self.own_size or (name in vmas.KEYWORDS and name not in self.target.keywords)

    def build(self, *, compile: Any, differentiable: bool, **batch: Any) -> Env:
        own = hints.built(self.args, self.hints() or {})
        batch |= self.target.keywords if self.own_size else {}
        batch |= {name: own.pop(name) for name in vmas.KEYWORDS if name in own}
        return BridgedEnv(self.target, own, differentiable=differentiable, **batch)


class _OtherLibrary(ResolvedEnv):
    """An env that is stepped one by one, through an adapter."""

    def can_set(self, name: str) -> bool:
        return name in ADAPTER_DEFAULTS

    def build(self, *, compile: Any, differentiable: bool, **batch: Any) -> Env:
        own = dict(self.args)
        given = {name: own.pop(name, default) for name, default in ADAPTER_DEFAULTS.items()}
        where = given["mask"]
        mask = MaskOptions(
            where=where if callable(where) else options.read("mask", where or False, bool | str),
            inverted=options.read("invert_mask", given["invert_mask"], bool),
            parents=options.read("mask_parents", given["mask_parents"], dict[Path, Path] | None),
            if_empty=options.read("empty_mask", given["empty_mask"], Literal["raise", "end"]),
        )
        max_steps = options.read("max_steps", given["max_steps"], int | None, least=1)
        processes = options.read("processes", own.pop("processes", 0), int, least=0, most=1024)
        timeout = options.read("timeout", own.pop("timeout", 300), float, above=0)
        turn_rewards = options.read("turn_rewards", given["turn_rewards"], Literal["rewards", "last"] | None)
        own |= options.read("env_kwargs", own.pop("env_kwargs", {}), dict[str, Any])
        if max_steps and not self.is_object and makers.takes(self.target, "max_steps"):
            own.setdefault("max_steps", max_steps)  # Its rewards may depend on its own limit.
        if given["max_items"] is not None and self.has_option("max_items"):
            own.setdefault("max_items", given["max_items"])
        options.read("num_envs, for another library's env,", batch["num_envs"], int, most=_MOST_ADAPTED_ENVS)
        if self.own_size and (batch["num_envs"] != self.own_size or processes):
            raise ValueError(f"this vector env has {self.own_size} envs: num_envs and processes cannot change that")
        spec = GameBatchSpec(
            source=self._games(own, batch["seed"]),
            mask=mask,
            groups=given["groups"],
            max_steps=max_steps,
            max_items=given["max_items"],
            turn_rewards=turn_rewards or (None if self.checked else "rewards"),
            saved=self.saved_groups,
            has_float64=batch["device"].type != "mps",
        )
        return AdaptedEnv(spec, processes=processes, timeout=timeout, checked=self.checked, **batch)

    def _games(self, own: Mapping[str, Any], seed: int) -> Callable[[range], Any]:
        """What makes the envs of some indices, with the env's `own` keywords and the batch's `seed`."""
        raise NotImplementedError


class _EnvFactory(_OtherLibrary):
    """A class or function that makes one env."""

    @staticmethod
    def accepts(found: Any) -> bool:
        return callable(found)

    def has_option(self, name: str) -> bool:
        return makers.takes(self.target, name, or_any=True)

    def can_set(self, name: str) -> bool:
        if name in (*ADAPTER_DEFAULTS, "env_kwargs") or self.has_option(name):
            return True
        return "dict" in str(next(iter(inspect.signature(self.target).parameters.values()), "")).lower()

    def _games(self, own: Mapping[str, Any], seed: int) -> Callable[[range], Any]:
        return functools.partial(makers.batch_of, makers.by_factory(self.target, own, seed))


class _RegisteredEnv(_EnvFactory):
    """``"gym:ID"`` or ``"pettingzoo:ID"``."""

    @staticmethod
    def accepts(found: Any) -> bool:
        return isinstance(found, str) and found.startswith(makers.PREFIXES)

    def drawable(self) -> Self:
        return self.with_defaults({"render_mode": "rgb_array"})

    def can_set(self, name: str) -> bool:
        return True

    def code(self) -> Any:
        name, load = self.target, gymnasium.envs.registration.load_env_creator
        name = f"gym:{name.rpartition(':')[2]}" if name.startswith("gym:") else name  # without a module to import
        entries = [(spec.entry_point, *sorted(spec.kwargs.items())) for spec in makers.registered(name).values()]
        return name, *((load(entry) if isinstance(entry, str) else entry, *rest) for entry, *rest in entries)

    def _games(self, own: Mapping[str, Any], seed: int) -> Callable[[range], Any]:
        return functools.partial(makers.batch_of, makers.by_name(self.target, own))


class _EnvObject(_OtherLibrary):
    """Another library's env or vector env, which the user has made."""

    is_object = True

    @staticmethod
    def accepts(found: Any) -> bool:
        return looks_like_env(found)

    @property
    def own_size(self) -> int | None:
        return self.target.num_envs if vectors.is_vector(self.target) else None

    def independent(self) -> ResolvedEnv:
        return self._changed(given=(copy := copies.duplicate(self.target)), target=copy)

    def batch_size(self, for_scenario: int, for_other: int) -> int:
        return self.own_size or (for_other if copies.can_duplicate(self.target) else 1)

    def _games(self, own: Mapping[str, Any], seed: int) -> Callable[[range], Any]:
        if own or isinstance(self.target, Env):
            raise ValueError(f"this env is already made, so it cannot take {list(own) or 'any more options'}")
        if self.own_size:
            return functools.partial(vectors.source_for, self.target)
        return functools.partial(makers.copies_of, copies.Original(self.target))


class _ReadyEnv(_EnvObject):
    """An `Env` of covey's."""

    is_ready = True

    @property
    def origin(self) -> ResolvedEnv:
        origin: ResolvedEnv = vars(self.target).get("_origin", self)
        return origin

    def independent(self) -> ResolvedEnv:
        if self.origin is self:
            raise ValueError(
                "evaluating during training needs a second env, and this one cannot be copied: pass eval_env"
            )
        return self.origin.independent()

    def code(self) -> Any:
        try:
            return self.independent().code()
        except ValueError:
            return self.target


_KINDS = (_CoveyScenario, _VmasScenario, _RegisteredEnv, _EnvObject, _EnvFactory)  # The first that accepts it counts.


def resolve_env(env: Any, env_args: Mapping[str, Any] | None = None) -> ResolvedEnv:
    """`env` is anything that `covey.make` takes or made; or a record already, whose keywords `env_args` add to."""
    if not isinstance(env_args, Mapping | None):
        raise ValueError(f"env_args must be a dict, got {env_args!r}")
    if not isinstance(env, ResolvedEnv):
        found = _loaded(env)
        kind = _ReadyEnv if isinstance(env, Env) else _kind_of(found)
        if kind is None and isinstance(found, str):
            raise unknown_env(found)
        if kind is None:
            raise ValueError(
                f"expected a scenario's name, a Scenario, an env, or a function that makes one; got {found!r}"
            )
        env = kind(env, found)
    resolved: ResolvedEnv = env
    return resolved.with_args({**resolved.args, **(env_args or {})})


def unknown_env(name: str) -> options.UnknownNameError:
    family = name.partition("/")[0]
    if family in FAMILIES:
        return options.unknown("task", name, (f"{family}/{task}" for task in FAMILIES[family].tasks))
    if tasks := [f"{key}/{name}" for key, each in FAMILIES.items() if each.find(name)]:
        return options.unknown("scenario", name, tasks)
    hint = f". For Gymnasium's, write gym:{name}" if "-v" in name else ""
    known = [*BUILT_IN, *(f"{key}/TASK" for key in FAMILIES)]
    return options.UnknownNameError(f"{options.unknown('scenario', name, known)}{hint}")


def name_of(env: Any) -> str:
    """A built-in scenario's name, or else how the command line would name `env`. It imports nothing."""
    if isinstance(env, ResolvedEnv | Env):
        env = resolve_env(env).origin.given
    if isinstance(env, str):
        return f"{env}:{_VMAS_CLASS}" if env.endswith(".py") and _kind_of(env) is None else env
    kind = references.named(getattr(env, "unwrapped", env) if looks_like_env(env) else env)
    return next((name for name, each in BUILT_IN.items() if kind is each), references.reference_to(kind))


def is_safe_name(name: str) -> bool:
    """Whether `name` is an env that can be made without importing anything that the name chooses."""
    return _kind_of(name) is not None and name.count(":") <= 1


def _kind_of(found: Any) -> type[ResolvedEnv] | None:
    return next((kind for kind in _KINDS if kind.accepts(found)), None)


def _loaded(env: Any) -> Any:
    """The user's own code, if `env` gives its place. A bare file stands for the VMAS scenario in it."""
    if not isinstance(env, str) or _kind_of(env) or not code.is_reference(env):
        return env
    with needing("vmas", env):
        found = code.find_in_file(env, _VMAS_CLASS) if env.endswith(".py") else None
        return found if vmas.is_scenario(found) else code.load_reference(env)
