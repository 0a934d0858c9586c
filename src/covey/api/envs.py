"""`make`: from any way of naming an environment to an `Env`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch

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
from covey.render.camera import Camera
from covey.scenarios import BUILT_IN
from covey.sim import Scenario
from covey.sim.env import SimEnv
from covey.util import hints, options, references, written
from covey.util.extras import needing
from covey.util.nested import Path
from covey.util.resources import find_device, fit_threads
from covey.util.torch_mode import standard_mode

_SIM_KEYWORDS = ("max_steps", "continuous_actions")
_COMMON_KEYWORDS = ("num_envs", "seed", "device", "auto_reset", "illegal", "differentiable")
_SAVED = "_saved"  # the keyword by which `opened` hands `make` a `_Reading`
_PLACEMENT_KEYWORDS = ("processes", "timeout", _SAVED)  # They do not change what the env is.
_MOST_ADAPTED_ENVS = 100_000
_VMAS_CLASS = "Scenario"  # what VMAS looks for in a file


class Origin(NamedTuple):
    """What an env was made from."""

    source: Any
    keywords: dict[str, Any]


class _Reading(NamedTuple):
    """How a saved run read another library's env."""

    groups: Mapping[str, Group] | None = None
    checked: bool = True
    """False for one from before format 3, which may have begun on an env that is refused now."""

    @classmethod
    def of(cls, run: RunConfig) -> "_Reading":
        return cls(run.groups, all(spec.since_format_3 for spec in run.policies.values() if spec.learns))


def origin_of(env: Any) -> Origin | None:
    """It is kept on the env, so that a copy has it too."""
    return vars(env).get("_origin") if isinstance(env, Env) else None


@standard_mode()
def make(
    env: Any,
    /,
    num_envs: int | None = None,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    max_steps: int | None = None,
    continuous_actions: bool | None = None,
    differentiable: bool = False,
    auto_reset: bool = True,
    illegal: Literal["raise", "pass"] = "raise",
    compile: bool | Literal["auto"] = "auto",
    **env_args: Any,
) -> Env:
    """Build a batch of environments. Call `reset` on it first.

    Args:
        env: A built-in scenario's name, or a `Scenario`. Another library's env, as ``"gym:Taxi-v4"`` or
            ``"pettingzoo:classic/tictactoe-v3"``, as an object, or as a class or function that makes one.
            A VMAS scenario, as ``"vmas:football"``, as an object or class, or as the ``"my/file.py"`` that has it;
            or what ``vmas.make_env`` returns.
            Or the place of any of those: ``"my/file.py:Name"``, ``"my.module:Name"``.
        num_envs: How many to step together; by default 1, or all of a vector env's.
        seed: Env i plays the same episodes for a seed, whatever `num_envs` is; but not in a VMAS scenario.
        device: Where its tensors live.
        max_steps: Episodes are truncated after this many steps; by default the env's own limit.
        continuous_actions: For a scenario: Box actions, the default, or discrete ones.
        differentiable: For a scenario: let autograd through, from rewards and observations to actions and state.
        auto_reset: Restart a finished env within the same step.
        illegal: Whether an action that its mask forbids raises an error, or is passed on and counted.
        compile: For a scenario: whether to compile its step, as it first runs. ``"auto"`` leaves eager what
            cannot be compiled. With True, that is an error. See docs/compiling.md.
        **env_args: The env's own options. Another library's env also takes `groups`, `mask`, `invert_mask`,
            `mask_parents`, `empty_mask`, `max_items`, `turn_rewards`, `processes`, `timeout` and `env_kwargs`: see
            docs/your-own-env.md. A VMAS scenario takes `groups` and `multidiscrete_actions`: see docs/from-vmas.md.
    """
    fit_threads()
    source = resolve(env)
    given = {"max_steps": max_steps, "continuous_actions": continuous_actions}
    keywords = env_args | {name: value for name, value in given.items() if value is not None}
    keywords = hints.settled(keywords, makers.hints_of(source) or {}) if written.is_in(keywords) else keywords
    if compile != "auto" and _takes_compile(source):
        keywords, compile = keywords | {"compile": compile}, "auto"
    if options.read("compile", compile, bool | Literal["auto"]) is True and not is_scenario(source):
        raise ValueError("only a covey scenario can be compiled: leave compile out")
    count = (source.num_envs if _has_own_size(source) else 1) if num_envs is None else num_envs
    if options.read("differentiable", differentiable, bool) and not _is_batched(source):
        raise ValueError("only a covey scenario, or a VMAS one, can be differentiable")
    build: Callable[..., Env] = _adapt
    if is_scenario(source):
        build = functools.partial(_simulate, differentiable=differentiable, compile=compile)
    elif vmas.is_scenario(source):
        build = functools.partial(_bridge, differentiable=differentiable)
    made = build(
        source,
        dict(keywords),
        num_envs=options.read("num_envs", count, int, least=1, most=2**31 - 1),
        seed=options.read_seed(seed),
        device=find_device(device),
        auto_reset=auto_reset,
        illegal=illegal,
    )
    made.camera = Camera()
    vars(made)["_origin"] = Origin(env, keywords)
    return made


@contextlib.contextmanager
def opened(
    env: Any,
    env_args: Mapping[str, Any] | None,
    *,
    num_envs: int | None,
    usual_num_envs: tuple[int, int],
    seed: int,
    device: str | torch.device | None,
    eager: bool = False,
    saved: RunConfig | None = None,
) -> Iterator[Env]:
    """An auto-resetting env to train or evaluate on: `env` if it is one already, or else made and closed.

    `usual_num_envs` is for a scenario, covey's or VMAS's, and for another library's env. If it is made here and
    `eager`, it is compiled only if `env_args` ask for that. Another library's env is read as it was by
    the `saved` run that is to play it.
    """
    if not isinstance(env_args, Mapping | None):
        raise ValueError(f"env_args must be a dict, got {env_args!r}")
    if isinstance(env, Env):
        moved = device is not None and find_device(device) != env.device
        if env_args or moved or num_envs not in (None, env.num_envs):
            raise ValueError("env_args, num_envs and device cannot change an env that is already made")
        if not env.auto_reset:
            raise ValueError("training and evaluation need an env with auto_reset=True")
        yield env
        return
    for name in env_args or {}:
        if name in ("num_envs", "seed", "device", "auto_reset"):
            reason = "it is always on" if name == "auto_reset" else "it is an option of its own"
            raise ValueError(f"{name} cannot be among the env's arguments here: {reason}")
    source = resolve(env)
    if num_envs is None and not _has_own_size(source) and (not looks_like_env(source) or copies.can_duplicate(source)):
        num_envs = usual_num_envs[0 if _is_batched(source) else 1]
    if saved is not None and not _is_batched(source):
        env_args = {**(env_args or {}), _SAVED: _Reading.of(saved)}
    with make(env, num_envs, seed=seed, device=device or "cpu", **(env_args or {})) as made:
        if eager:
            made.prefer_eager()
        yield made


def preferring_choices(env: Any, env_args: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """`env_args`, asking for discrete actions if `env` is a scenario and they do not say otherwise."""
    if isinstance(env, Env) or not isinstance(env_args, Mapping | None) or not is_simulated(env):
        return env_args
    return {"continuous_actions": False, **(env_args or {})}


def twin_of(env: Env) -> Origin:
    """What makes another env like `env`, that shares nothing with it."""
    if (origin := origin_of(env)) is None:
        raise ValueError("evaluating during training needs a second env, and this one cannot be copied: pass eval_env")
    source, keywords = origin
    return Origin(copies.duplicate(source) if looks_like_env(resolve(source)) else source, keywords)


def is_scenario(source: Any) -> bool:
    return issubclass(source if isinstance(source, type) else type(source), Scenario)


def is_simulated(env: Any) -> bool:
    """Whether `env`, in any form, is a scenario of covey's or of VMAS's."""
    return _is_batched(resolve(env))


def is_safe_name(name: str) -> bool:
    """Whether `name` is an env that can be made without importing anything that the name chooses."""
    return name in BUILT_IN or (name.startswith((*makers.PREFIXES, vmas.PREFIX)) and name.count(":") == 1)


def name_of(env: Any) -> str:
    """A built-in scenario's name, or else how the command line would name `env`."""
    env = origin.source if (origin := origin_of(env)) else env
    if isinstance(env, str):
        return f"{env}:{_VMAS_CLASS}" if _is_bare_file(env) else env
    kind = references.named(getattr(env, "unwrapped", env) if looks_like_env(env) else env)
    return next((name for name, built_in in BUILT_IN.items() if kind is built_in), references.reference_to(kind))


def keywords_of(env: Any) -> list[str] | None:
    """Those that `make` takes for `env`; None unless it is a covey scenario."""
    source = resolve(env)
    return [*options.fields(source), *_SIM_KEYWORDS, *_COMMON_KEYWORDS, "compile"] if is_scenario(source) else None


def arguments_of(env: Env) -> dict[str, Any]:
    """Every keyword that `make` needs to build `env` again, beside the batch's size, seed and device."""
    given = origin.keywords if (origin := origin_of(env)) else {}
    if isinstance(env, SimEnv):
        own = options.values(env.scenario) or {k: v for k, v in vars(env.scenario).items() if not k.startswith("_")}
        own = {name: hints.as_data(value) if isinstance(given.get(name), str) else value for name, value in own.items()}
        keywords = own | {name: getattr(env, name) for name in _SIM_KEYWORDS}
    else:
        keywords = {name: value for name, value in given.items() if name not in _PLACEMENT_KEYWORDS}
    saved: dict[str, Any] = references.to_data(keywords)
    return saved


def without_newer_options(env: Env, arguments: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments`, less the options that its scenario has gained since a run `saved` its own, if they are not set."""
    known = options.fields(env.scenario) if isinstance(env, SimEnv) else {}
    unset = {name for name, field in known.items() if arguments.get(name) == references.to_data(field.default)}
    return {name: value for name, value in arguments.items() if name in saved or name not in unset}


def arguments_again(env: Any, config: RunConfig, given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The keywords that `env` had in that run; then those `given`.

    One that is not plain data was saved only as a description, so it keeps the value that the code gives it.
    """
    lost = [
        name for name, value in config.env_args.items() if not references.is_data(value) and name not in (given or {})
    ]
    if lost and is_safe_name(config.env):
        raise ValueError(
            f"{lost[0]} could not be saved with the run, as it is not plain data: give it again in env_args"
        )
    source = resolve(env)
    known = [*options.fields(source), *_SIM_KEYWORDS] if is_scenario(source) else config.env_args
    if vmas.is_scenario(source) and config.env in BUILT_IN:  # VMAS's task of the same name may have fewer options.
        known = [*vmas.options_of(references.named(source)), *_SIM_KEYWORDS]
    kept = {name: value for name, value in config.env_args.items() if name in known and references.is_data(value)}
    return kept | dict(given or {})


def _is_batched(source: Any) -> bool:
    return is_scenario(source) or vmas.is_scenario(source)


def _takes_compile(source: Any) -> bool:
    """Whether the env has an option of that name, which then is its own."""
    if is_scenario(source):
        return "compile" in options.fields(source)
    if vmas.is_scenario(source):
        return "compile" in vmas.options_of(references.named(source))
    maker = isinstance(source, str) or (callable(source) and not looks_like_env(source))
    return maker and makers.takes(source, "compile", or_any=True)


def _has_own_size(source: Any) -> bool:
    return vectors.is_vector(source) or isinstance(source, vmas.MadeVmasEnv)


def _is_bare_file(name: str) -> bool:
    return name.endswith(".py") and not name.startswith((*makers.PREFIXES, vmas.PREFIX))


def resolve(env: Any) -> Any:
    """What a name stands for. That of another library's env stays as it is."""
    if vmas.is_made(env):
        return vmas.MadeVmasEnv(env)
    if not isinstance(env, str) or env.startswith(makers.PREFIXES):
        return env
    if env.startswith(vmas.PREFIX):
        return vmas.load(env)
    if code.is_reference(env):
        with needing("vmas", env):
            found = code.find_in_file(env, _VMAS_CLASS) if _is_bare_file(env) else None
            found = found if vmas.is_scenario(found) else code.load_reference(env)
            return vmas.MadeVmasEnv(found) if vmas.is_made(found) else found
    if env not in BUILT_IN:
        hint = "" if "-v" not in env else f" For Gymnasium's, write gym:{env}"
        raise options.UnknownNameError(f"{options.unknown('scenario', env, BUILT_IN)}{hint and '.'}{hint}")
    return BUILT_IN[env]


def _simulate(source: Any, given: dict[str, Any], **batch: Any) -> Env:
    kind = source if isinstance(source, type) else type(source)
    known = options.fields(kind)
    if taken := known.keys() & {"continuous_actions", *_COMMON_KEYWORDS}:
        raise ValueError(f"{kind.__name__} cannot have an option called {taken.pop()!r}, which is a keyword of make")
    own = {name: value for name, value in given.items() if name in known or name not in _SIM_KEYWORDS}
    for name in own.keys() - known.keys():
        raise options.unknown(f"{kind.__name__} option", name, [*known, *_SIM_KEYWORDS, *_COMMON_KEYWORDS])
    if source is kind or own:
        source = options.build(kind, ({} if source is kind else options.values(source)) | own)
    else:
        options.validate(source)
    return SimEnv(source, **batch, **{name: given[name] for name in _SIM_KEYWORDS if name in given})


def _bridge(source: Any, given: dict[str, Any], **batch: Any) -> Env:
    own = hints.built(given, makers.hints_of(source) or {})
    keywords = {name: own.pop(name) for name in vmas.KEYWORDS if name in own}
    if isinstance(source, vmas.MadeVmasEnv):
        keywords = source.keywords | keywords
    return BridgedEnv(source, own, **keywords, **batch)


def _adapt(source: Any, given: dict[str, Any], *, num_envs: int, **batch: Any) -> Env:
    where = given.pop("mask", True)
    mask = MaskOptions(
        where=where if callable(where) else options.read("mask", where or False, bool | str),
        inverted=options.read("invert_mask", given.pop("invert_mask", False), bool),
        parents=options.read("mask_parents", given.pop("mask_parents", None), dict[Path, Path] | None),
        if_empty=options.read("empty_mask", given.pop("empty_mask", "raise"), Literal["raise", "end"]),
    )
    groups, max_items = given.pop("groups", None), given.pop("max_items", None)
    max_steps = options.read("max_steps", given.pop("max_steps", None), int | None, least=1)
    processes = options.read("processes", given.pop("processes", 0), int, least=0, most=1024)
    timeout = options.read("timeout", given.pop("timeout", 300), float, above=0)
    turn_rewards = options.read("turn_rewards", given.pop("turn_rewards", None), Literal["rewards", "last"] | None)
    saved: _Reading = given.pop(_SAVED, _Reading())
    given |= options.read("env_kwargs", given.pop("env_kwargs", {}), dict[str, Any])
    if not looks_like_env(source) and (callable(source) or isinstance(source, str)):
        if max_steps and makers.takes(source, "max_steps"):
            given.setdefault("max_steps", max_steps)  # Its rewards may depend on its own limit.
        if max_items is not None and makers.takes(source, "max_items", or_any=True):
            given.setdefault("max_items", max_items)
    options.read("num_envs, for another library's env,", num_envs, int, most=_MOST_ADAPTED_ENVS)

    if looks_like_env(source):
        if given or isinstance(source, Env):
            raise ValueError(f"this env is already made, so it cannot take {list(given) or 'any more options'}")
        if vectors.is_vector(source) and (num_envs != source.num_envs or processes):
            raise ValueError(f"this vector env has {source.num_envs} envs: num_envs and processes cannot change that")
        if vectors.is_vector(source):
            build = functools.partial(vectors.source_for, source)
        else:
            build = functools.partial(makers.copies_of, copies.Original(source))
    elif isinstance(source, str) or callable(source):
        build = functools.partial(
            makers.batch_of, (makers.by_name if isinstance(source, str) else makers.by_factory)(source, given)
        )
    else:
        raise ValueError(
            f"expected a scenario's name, a Scenario, an env, or a function that makes one; got {source!r}"
        )
    recipe = GameBatchSpec(
        source=build,
        mask=mask,
        groups=groups,
        max_steps=max_steps,
        max_items=max_items,
        turn_rewards=turn_rewards or (None if saved.checked else "rewards"),
        saved=saved.groups,
        has_float64=batch["device"].type != "mps",
    )
    return AdaptedEnv(recipe, num_envs=num_envs, processes=processes, timeout=timeout, checked=saved.checked, **batch)
