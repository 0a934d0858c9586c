"""What a run's task is, in a form that does not depend on how it was spelled.

The user's code, the maps and a scenario's version belong to it too. `provenance` has those.
"""

import ast
import contextlib
import functools
import hashlib
import importlib
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gymnasium.envs import registration
from gymnasium.vector import SyncVectorEnv

from covey.adapters.games import looks_like_env
from covey.adapters.vmas import library as vmas
from covey.api.env_resolution import ADAPTER_DEFAULTS, name_of, resolve_env
from covey.core.env import Env
from covey.policy.config import RunConfig
from covey.scenarios import BUILT_IN
from covey.sim import World
from covey.sim.shapes import Map
from covey.training import saved_paths
from covey.util import data_files, digests, options, references

TASK = "|task"
"""The name of a `description` in a run's provenance."""

NOT_THE_TASK = ("continuous_actions", "multidiscrete_actions", "compile", "processes", "timeout", "render_mode")
_LONGEST = 200  # characters of an option that is kept as it is
_USUAL_WRAPPERS = ("gymnasium.wrappers.common", "gymnasium.vector.sync", "pettingzoo.utils")  # They change no episode.


def description(config: RunConfig, batch: Env) -> dict[str, Any]:
    """As JSON. Options at their defaults are left out, as an env may gain more."""
    given = dict(config.env_args)
    given |= given.pop("env_kwargs") if isinstance(given.get("env_kwargs"), dict) else {}
    if (scenario := getattr(batch, "scenario", None)) is not None:
        maker, bound, wrappers = references.named(scenario), dict[str, Any](), list[Any]()
    else:
        maker, bound, wrappers = _unspelled(resolve_env(batch).origin.target)
    usual = references.to_data(ADAPTER_DEFAULTS | _defaults(maker))
    chosen = {name: comparable(value) for name, value in (usual | references.to_data(bound) | given).items()}
    if _name(maker) in BUILT_IN and maps_of(batch):  # They are known by their cells, whatever file those came from.
        chosen = {name: "a file" if any(files_in(value)) else value for name, value in chosen.items()}
    limits = [batch.step_limit(), *(chosen.pop(name, None) for name in ("max_steps", "max_episode_steps"))]
    chosen = {name: value for name, value in chosen.items() if name not in usual or value != _plain(usual[name])}
    chosen = {name: _short(value) for name, value in chosen.items() if name not in NOT_THE_TASK}
    return {
        "env": [_name(maker), *wrappers],
        "agents": sum(group.size for group in batch.groups.values()),
        "options": chosen | {"max_steps": min((n for n in limits if isinstance(n, int) and n > 0), default=None)},
    }


def maps_of(env: Env) -> dict[str, Map]:
    """By their teams."""
    shapes = {t: world[t].shape for t in world.teams} if isinstance(world := getattr(env, "world", None), World) else {}
    return {team: shape for team, shape in shapes.items() if isinstance(shape, Map)}


def comparable(saved: Any, folder: Path | None = None) -> Any:
    """An option as `references.to_data` gives it, with a digest of each file that it names.

    If it was typed earlier, in a `folder`, the file may have changed since. It is then known by its place.
    """
    if path := saved_paths.file_named(references.description(saved) or saved, folder or Path()):
        return {"file": digest} if folder is None and (digest := data_files.digest_of(path)) else str(path)
    if references.description(saved) is not None:
        return _plain(saved)
    if isinstance(saved, dict):
        return {key: comparable(each, folder) for key, each in saved.items()}
    return [comparable(each, folder) for each in saved] if isinstance(saved, list) else _plain(saved)


def files_in(option: Any) -> Iterator[str]:
    """The digests in what `comparable` gave."""
    if isinstance(option, dict) and option.keys() == {"file"}:
        yield str(option["file"])
    elif isinstance(option, dict | list):
        for each in option.values() if isinstance(option, dict) else option:
            yield from files_in(each)


def _short(option: Any) -> Any:
    if len(text := json.dumps(option, sort_keys=True)) <= _LONGEST or any(files_in(option)):
        return option
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _plain(saved: Any) -> Any:
    """With whole numbers as ints, and an array as a list."""
    if isinstance(saved, dict) and not isinstance(references.description(saved), list):
        return {key: _plain(each) for key, each in saved.items()}
    if isinstance(saved, dict | list):
        return [_plain(each) for each in references.description(saved) or saved]
    return int(saved) if isinstance(saved, float) and saved.is_integer() else saved


def _unspelled(source: Any) -> tuple[Any, dict[str, Any], list[Any]]:
    """Of another library's env: its class or function, the keywords that `source` gives that, and its wrappers."""
    if isinstance(source, functools.partial):
        maker, bound, wrappers = _unspelled(source.func)
        return maker, bound | _by_name(maker, source.args) | source.keywords, wrappers
    if isinstance(source, str) and source.startswith("pettingzoo:"):
        import pettingzoo

        registry = pettingzoo.aec_registry | pettingzoo.parallel_registry
        spec = registry[re.sub(r"_v(?=\d+$)", "-v", source.removeprefix("pettingzoo:"))]
        module = importlib.import_module(spec.entry_point.partition(":")[0]) if ":" in str(spec.entry_point) else None
        return getattr(module, "raw_env", spec.entry_point), dict(spec.kwargs), []
    if isinstance(source, str):
        space, name, version = registration.parse_env_id(source.rpartition(":")[2])
        version = registration.find_highest_version(space, name) if version is None else version
        spec = registration.registry[registration.get_env_id(space, name, version)]
        entry = spec.entry_point
        maker = registration.load_env_creator(entry) if isinstance(entry, str) else entry
        return (
            maker,
            dict(spec.kwargs),
            [[each.entry_point, _plain(references.to_data(each.kwargs))] for each in spec.additional_wrappers[::-1]],
        )
    if not looks_like_env(source):
        return source, {}, []
    wrappers = []
    while looks_like_env(inner := _inside(source)):
        if not type(source).__module__.startswith(_USUAL_WRAPPERS):
            wrappers.append([_name(type(source)), _plain(references.to_data(_kept_arguments(source)))])
        source = inner
    return type(source), _kept_arguments(source), wrappers


def _inside(env: Any) -> Any:
    """What it wraps; or for a vector env, its first."""
    own = getattr(env, "__dict__", {})
    if isinstance(env, SyncVectorEnv):
        return env.envs[0]
    return own.get("env", own.get("aec_env")) if getattr(env, "unwrapped", env) is not env else None


def _kept_arguments(env: Any) -> dict[str, Any]:
    """Those of its constructor, as far as an object shows them."""
    own = getattr(env, "__dict__", {})
    if (spec := own.get("spec")) is not None and hasattr(spec, "kwargs"):
        return dict(spec.kwargs)
    if "_saved_kwargs" in own:  # a wrapper of Gymnasium's
        return dict(own["_saved_kwargs"])
    if "_ezpickle_kwargs" in own:
        return _by_name(type(env), own["_ezpickle_args"]) | dict(own["_ezpickle_kwargs"])
    kept = {name: own.get(name, own.get(f"_{name}")) for name in _parameters(type(env)) if {name, f"_{name}"} & {*own}}
    return {name: value for name, value in kept.items() if references.is_data(references.to_data(value))}


def _by_name(maker: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(_parameters(maker), arguments, strict=False))


def _parameters(maker: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(maker).parameters
    except (TypeError, ValueError):
        return {}


def _defaults(maker: Any) -> dict[str, Any]:
    if known := options.fields(maker):
        return {name: getattr(maker, name) for name in known if hasattr(maker, name)}
    found = {name: each.default for name, each in _parameters(maker).items() if each.default is not each.empty}
    for method in vmas.methods_of(maker) if vmas.is_scenario(maker) else ():  # VMAS keeps no list of its options.
        with contextlib.suppress(OSError):
            for name, text in re.findall(r"kwargs\.(?:pop|get)\(\s*.(\w+).,\s*([^,()]+)", inspect.getsource(method)):
                with contextlib.suppress(ValueError, SyntaxError):
                    found[name] = ast.literal_eval(text.strip())
    return found


def _name(maker: Any) -> str:
    """The user's own code has no place in its name. A library's function is also named by those that it wraps."""
    if (name := name_of(maker := references.named(maker))) in BUILT_IN:
        return name
    if digests.digests(maker):
        return str(maker.__name__)
    wrapped = inspect.getclosurevars(maker).nonlocals.values() if inspect.isfunction(maker) else ()
    return " of ".join(references.reference_to(each) for each in (maker, *wrapped) if callable(each))
