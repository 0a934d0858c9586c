"""From the ways in which users name another library's env, to a function that makes a batch of them."""

import functools
import inspect
import sys
import typing
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import gymnasium
from gymnasium.envs.registration import EnvSpec

from covey.adapters.copies import Original
from covey.adapters.foreign_spaces import kind_of
from covey.adapters.game_sources import GameList, Source, as_game
from covey.adapters.pymarl import is_pymarl
from covey.adapters.vectors import is_vector
from covey.parallel import process_group
from covey.util import hints, options, references, seeds
from covey.util.extras import needing

PREFIXES = ("gym:", "pettingzoo:")
_CONFIG_NAMES = {"config", "env_config", "cfg", "conf"}

Maker: TypeAlias = Callable[[int], Any]
"""Makes the env of that index."""


class EnvConfig(dict[str, Any]):
    """The one argument of an RLlib-style constructor, with the attributes that such envs read from it."""

    worker_index = vector_index = num_workers = 0


def by_name(name: str, arguments: Mapping[str, Any]) -> Maker:
    library, _, env_id = name.partition(":")
    if library == "gym":
        return functools.partial(_make_gymnasium, env_id, _spec(env_id), _built(name, arguments))
    kind, spec = _pettingzoo_spec(env_id)
    return functools.partial(_make_pettingzoo, kind, spec.id, _built(name, arguments))


def by_factory(factory: Callable[..., Any], arguments: Mapping[str, Any], seed: int) -> Maker:
    """A class or function that takes keywords, or all of them as one config dict. `seed` is the batch's."""
    signature, arguments = inspect.signature(factory), _built(factory, arguments)
    named = {key: p for key, p in signature.parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    first = next(iter(named.values()), None)
    lone = first is not None and len(named) == 1 and first.default is first.empty and "dict" in str(first).lower()
    if first is not None and first.name not in arguments and (first.name in _CONFIG_NAMES or lone):
        own = {key: value for key, value in arguments.items() if key in named}
        config = {key: value for key, value in arguments.items() if key not in named}
        group = process_group.current()
        worker = {"worker_index": group.rank, "num_workers": group.size - 1}
        return functools.partial(_configured, functools.partial(factory, **own), first.default, config, worker)
    wants_seed = "seed" in named and (named["seed"].default is inspect.Parameter.empty or is_pymarl(factory))

    def keywords(index: int) -> Mapping[str, Any]:
        return {"seed": seeds.of_env(seed, index), **arguments} if wants_seed else arguments

    try:
        signature.bind(**keywords(0))
    except TypeError as error:
        name = getattr(factory, "__name__", "the env")
        for key in arguments:
            if key not in signature.parameters and "unexpected" in str(error):
                raise options.unknown(f"{name} option", key, signature.parameters) from None
        raise ValueError(f"{name}: {error}") from None
    return lambda index: factory(**keywords(index))


def hints_of(source: Any) -> hints.Hints | None:
    """For the options of any env, a scenario too. None if it cannot be found, which making it will explain."""
    try:
        if isinstance(source, str):
            spec, entry, kind = registration_of(source)
            found = {name: hints.Default(value) for name, value in spec.kwargs.items()}
            found |= _hints_of(kind) | _hints_of(entry)
        else:
            found = _hints_of(source)
    except (ValueError, ImportError, AttributeError, gymnasium.error.Error):
        return None
    return found | {"env_kwargs": found}


def _hints_of(source: Any) -> hints.Hints:
    if hasattr(source, "make_world") and not options.fields(source):  # VMAS passes the options to that.
        return hints.of(source.make_world)
    if options.fields(source) or not callable(source):
        return hints.of(references.named(source)) if options.fields(source) else {}
    found = hints.of(source)
    for name, parameter in list(inspect.signature(source).parameters.items())[:1]:
        kind = next(iter(typing.get_args(found.get(name))), found.get(name))
        if name in _CONFIG_NAMES and typing.is_typeddict(kind):
            return typing.get_type_hints(kind) | found
        if name in _CONFIG_NAMES and type(parameter.default) is dict:
            return {key: hints.Default(value) for key, value in parameter.default.items()} | found
    return found


def _built(source: Any, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    return hints.built(arguments, hints_of(source) or {}) if arguments else arguments


def _configured(
    factory: "functools.partial[Any]", default: Any, given: dict[str, Any], worker: dict[str, int], index: int
) -> Any:
    """The config's `default` stands, as far as it is not `given` and the env can do with it."""
    is_dict = type(default) is dict
    if not given and not is_dict and default is not inspect.Parameter.empty and not _reads_its_index(factory.func):
        try:
            as_game(env := factory()).reset(0)
            return env
        except (AttributeError, TypeError) as error:
            if "'NoneType'" not in str(error):  # RLlib always gives a config, so many envs never try their default.
                raise
    config = EnvConfig(default | given if is_dict else given)
    vars(config).update(worker, vector_index=index)
    return factory(config)


def _reads_its_index(factory: Any) -> bool:
    functions = [vars(base).get("__init__") for base in factory.__mro__] if isinstance(factory, type) else [factory]
    codes = [function.__code__ for function in functions if inspect.isfunction(function)]
    return any(name in code.co_names + code.co_consts for code in codes for name in ("vector_index", "worker_index"))


def takes(source: Any, keyword: str, *, or_any: bool = False) -> bool:
    """Whether the constructor of an env, or of a Gymnasium id, names `keyword` or takes a config dict.

    With `or_any`, also whether it takes any keyword.
    """
    if isinstance(source, str):
        if not source.startswith("gym:"):
            return False
        source = registration_of(source)[1]
    parameters = inspect.signature(source).parameters
    return any(
        name in (keyword, *_CONFIG_NAMES) or (or_any and p.kind is p.VAR_KEYWORD) for name, p in parameters.items()
    )


def batch_of(make: Maker, indices: range) -> Source:
    envs = [make(indices[0])]
    if is_vector(envs[0]) or "TorchVectorizedObject" in kind_of(envs[0]):  # The latter is VMAS's.
        raise ValueError("pass the vector env itself, or a function that makes a single env")
    envs += map(make, indices[1:])
    if len(envs) > 1 and envs[0] is envs[1]:
        raise ValueError("the function must make a new env on each call, but gave the same one twice")
    return GameList([as_game(env) for env in envs])


def copies_of(original: Original, indices: range) -> Source:
    """The env itself, then copies of it."""
    return GameList([as_game(original.env), *(as_game(original.copy()) for _ in indices[1:])], borrowed=1)


def registered(name: str) -> dict[str, EnvSpec]:
    """The entry of Gymnasium's registry that an env's `name` stands for, if any."""
    return {key: spec for key, spec in gymnasium.registry.items() if name == f"gym:{key}"}


def registration_of(name: str) -> tuple[Any, Any, Any]:
    """Of ``"gym:ID"`` or ``"pettingzoo:ID"``: its spec, its entry point, and what that passes its keywords on to."""
    library, _, env_id = name.partition(":")
    spec = _spec(env_id) if library == "gym" else _pettingzoo_spec(env_id)[1]
    if not isinstance(entry := spec.entry_point, str):
        return spec, entry, entry
    module, entry = entry.partition(":")[0], gymnasium.envs.registration.load_env_creator(entry)
    return spec, entry, entry if library == "gym" else getattr(sys.modules[module], "raw_env", entry)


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


def _make_gymnasium(env_id: str, spec: EnvSpec, arguments: Mapping[str, Any], _index: int) -> Any:
    try:
        return gymnasium.make(spec, **{"disable_env_checker": True, **arguments})
    except (TypeError, gymnasium.error.DependencyNotInstalled) as error:
        if isinstance(error, TypeError) and "argument" not in str(error):
            raise
        raise ValueError(f"gym:{env_id}: {str(error).partition(' was raised from')[0]}") from None


def _pettingzoo_spec(env_id: str) -> tuple[str, Any]:
    with needing("pettingzoo", f"pettingzoo:{env_id}"):
        import pettingzoo
    known = {"parallel": pettingzoo.parallel_registry, "aec": pettingzoo.aec_registry}
    env_id = env_id.replace("_v", "-v") if env_id[-1:].isdigit() else env_id
    kind = next((kind for kind, registry in known.items() if env_id in registry), None)
    if kind is None:
        raise options.unknown("PettingZoo env", env_id, known["parallel"] | known["aec"])
    return kind, known[kind][env_id]


def _make_pettingzoo(kind: str, env_id: str, arguments: Mapping[str, Any], _index: int) -> Any:
    import pettingzoo.env_registry.exceptions

    try:
        return pettingzoo.make(kind, env_id, **arguments)
    except (pettingzoo.env_registry.exceptions.FailedToImport, TypeError) as error:
        raise ValueError(f"pettingzoo:{env_id}: {error}") from None
