"""From the ways in which users name another library's env, to a function that makes a batch of them."""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from covey.adapters.games import as_game, layers
from covey.adapters.sources import GameList, Source, Vector
from covey.core import options
from covey.core.extras import needing

PREFIXES = ("gym:", "pettingzoo:")
_CONFIG_NAMES = {"config", "env_config", "cfg", "conf"}


class EnvConfig(dict[str, Any]):
    """The one argument of an RLlib-style constructor, with the attributes that such envs read from it."""

    worker_index = vector_index = num_workers = 0


def by_name(name: str, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    library, _, env_id = name.partition(":")
    return (_gymnasium if library == "gym" else _pettingzoo)(env_id, arguments)


def by_factory(factory: Callable[..., Any], arguments: Mapping[str, Any]) -> Callable[[], Any]:
    """A class or function that takes keywords, or all of them as one config dict."""
    name = getattr(factory, "__name__", "the env")
    signature = inspect.signature(factory)
    named = {key: p for key, p in signature.parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    first = next(iter(named.values()), None)
    lone = first is not None and len(named) == 1 and first.default is first.empty and "dict" in str(first).lower()
    if first is not None and first.name not in arguments and (first.name in _CONFIG_NAMES or lone):
        own = {key: value for key, value in arguments.items() if key in named}
        config = {key: value for key, value in arguments.items() if key not in named}
        if config or first.default is first.empty or first.default is None:
            return lambda: factory(EnvConfig(config), **own)
    _check_arguments(factory, arguments, name)
    return functools.partial(factory, **arguments)


def takes(source: Any, keyword: str) -> bool:
    """Whether the constructor of an env, or of a Gymnasium id, names `keyword` or takes a config dict."""
    if isinstance(source, str):
        if not source.startswith("gym:"):
            return False
        source = _spec(source.removeprefix("gym:")).entry_point
        source = gymnasium.envs.registration.load_env_creator(source) if isinstance(source, str) else source
    return bool({keyword, *_CONFIG_NAMES} & inspect.signature(source).parameters.keys())


def batch_of(make: Callable[[], Any], size: int) -> Source:
    envs = [make()]
    if isinstance(envs[0], VectorEnv):
        raise ValueError("pass the vector env itself, or a function that makes a single env")
    envs += [make() for _ in range(size - 1)]
    if size > 1 and envs[0] is envs[1]:
        raise ValueError("the function must make a new env on each call, but gave the same one twice")
    return GameList([as_game(env) for env in envs])


def copies_of(env: Any, size: int) -> Source:
    """The env itself, then copies of it."""
    return GameList([as_game(env), *(as_game(duplicate(env)) for _ in range(size - 1))], borrowed=1)


def can_duplicate(env: Any) -> bool:
    try:
        duplicate(env)
    except ValueError as error:
        if not isinstance(env, VectorEnv):
            warnings.warn(f"playing one env at a time, which is slow: {error}", stacklevel=1)
        return False
    return True


def duplicate(env: Any) -> Any:
    if isinstance(env, VectorEnv):
        raise ValueError("a vector env cannot be copied: pass a function that makes a single env")
    inner = layers(env)
    for function in (v for layer in inner for v in getattr(layer, "__dict__", {}).values() if inspect.isfunction(v)):
        held = inspect.getclosurevars(function)
        if any(value is layer for value in (*held.nonlocals.values(), *held.globals.values()) for layer in inner):
            raise ValueError(
                f"this env cannot be copied, because {function.__name__} would still refer to the original: "
                "pass a function that makes it, or num_envs=1"
            )
    try:
        return copy.deepcopy(env)
    except Exception as error:
        raise ValueError(f"this env cannot be copied ({error}): pass a function that makes it, or num_envs=1") from None


def from_vector(env: VectorEnv[Any, Any, Any], _size: int) -> Source:
    if type(env) is SyncVectorEnv:  # Its own envs serve better than it does: nothing restarts behind our back.
        return GameList([as_game(single) for single in env.envs], borrowed=env.num_envs)
    source = Vector(env)
    if type(env) is AsyncVectorEnv and source.mode is AutoresetMode.SAME_STEP and source.offers_masks():
        return GameList([as_game(make()) for make in env.env_fns])  # Only so can the last mask be read in time.
    return source


def registered(name: str) -> dict[str, EnvSpec]:
    """The entry of Gymnasium's registry that an env's `name` stands for, if any."""
    return {key: spec for key, spec in gymnasium.registry.items() if name == f"gym:{key}"}


def _spec(env_id: str) -> EnvSpec:
    module, _, plain_id = env_id.rpartition(":")
    try:
        if module:
            __import__(module)
        with warnings.catch_warnings(action="ignore"):
            return gymnasium.envs.registration._find_spec(plain_id)
    except ModuleNotFoundError as error:
        raise ValueError(f"gym:{env_id} needs the module {error.name!r}, which is not installed") from None
    except gymnasium.error.Error as error:
        raise ValueError(f"{error} If a package registers it, name that too: gym:PACKAGE:{plain_id}") from None


def _gymnasium(env_id: str, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    spec = _spec(env_id)

    def make() -> Any:
        try:
            return gymnasium.make(spec, **{"disable_env_checker": True, **arguments})
        except (TypeError, gymnasium.error.DependencyNotInstalled) as error:
            if isinstance(error, TypeError) and "argument" not in str(error):
                raise
            raise ValueError(f"gym:{env_id}: {str(error).partition(' was raised from')[0]}") from None

    return make


def _pettingzoo(env_id: str, arguments: Mapping[str, Any]) -> Callable[[], Any]:
    with needing("pettingzoo", f"pettingzoo:{env_id}"):
        import pettingzoo
    known = {"parallel": pettingzoo.parallel_registry, "aec": pettingzoo.aec_registry}
    env_id = env_id.replace("_v", "-v") if env_id[-1:].isdigit() else env_id
    kind = next((kind for kind, registry in known.items() if env_id in registry), None)
    if kind is None:
        raise options.unknown("PettingZoo env", env_id, known["parallel"] | known["aec"])

    def make() -> Any:
        import pettingzoo.env_registry.exceptions

        try:
            return pettingzoo.make(kind, env_id, **arguments)
        except (pettingzoo.env_registry.exceptions.FailedToImport, TypeError) as error:
            raise ValueError(f"pettingzoo:{env_id}: {error}") from None

    return make


def _check_arguments(factory: Callable[..., Any], arguments: Mapping[str, Any], name: str) -> None:
    signature = inspect.signature(factory)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        for key in arguments:
            if key not in signature.parameters and "unexpected" in str(error):
                raise options.unknown(f"{name} option", key, signature.parameters) from None
        raise ValueError(f"{name}: {error}") from None
