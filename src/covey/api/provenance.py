"""What a run depends on that its configuration cannot hold: its task, the user's code, and where it is evaluated.

The task is in a form that does not depend on how it was written. The maps and a scenario's version belong to it.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gymnasium.vector import SyncVectorEnv

from covey import scenarios
from covey.adapters import makers
from covey.adapters.games import looks_like_env
from covey.adapters.vmas import library as vmas
from covey.api import envs, trained_on
from covey.api.env_resolution import ADAPTER_DEFAULTS, ResolvedEnv, name_of, resolve_env
from covey.core.env import Env
from covey.policy.config import RunConfig
from covey.policy.facade import Policy, mapping_of
from covey.scenarios import BUILT_IN
from covey.sim import Scenario, World
from covey.sim.shapes import Map
from covey.sim.world import maps_in
from covey.training import saved_paths
from covey.util import data_files, digests, files, options, references

VERSION = "the scenario's version"
TASK = "|task"
"""The name of the task's description in a run's provenance."""

NOT_THE_TASK = ("continuous_actions", "multidiscrete_actions", "compile", "processes", "timeout", "render_mode")
_LONGEST = 200  # characters of an option that is kept as it is
_USUAL_WRAPPERS = ("gymnasium.wrappers.common", "gymnasium.vector.sync", "pettingzoo.utils")  # They change no episode.


def provenance(
    config: RunConfig, env: ResolvedEnv, batch: Env, eval_env: Any, arena: Env | None, opponent: Any, curriculum: Any
) -> dict[str, str]:
    """Digests, by what to call each if it changes. `batch` and `arena` were made from `env` and `eval_env`."""
    sources = [("eval_opponent", None if isinstance(opponent, Policy) else opponent)]
    sources += [("curriculum", curriculum)] * (curriculum is not None)
    for name, spec in config.policies.items():
        sources += [(f"policy {name!r}", each.source) for each in spec.components() if each.code]
    found = {"eval_env": ""}
    if eval_env is not None and arena is not None:
        sources.append(("eval_env", source := _source(resolve_env(eval_env), arena)))
        settings = sorted(map(repr, envs.arguments_of(arena).items()))
        found["eval_env"] = digests.summary((source, arena.step_limit(), *settings))
    if isinstance(opponent, Policy):
        found["eval_opponent"] = files.checksum(mapping_of(opponent).weights())
    return of_env(config, env, batch) | found | _of_code(sources)


def of_env(config: RunConfig, env: ResolvedEnv, batch: Env) -> dict[str, str]:
    """The part that tells the run's task."""
    origin, scenario = resolve_env(batch).origin, getattr(batch, "scenario", None)
    task, bound = _task(config, batch), references.to_data(trained_on.bound_keywords(origin.given))
    found = {TASK: json.dumps(task), trained_on.BOUND: json.dumps(bound)}
    for name, option in task["options"].items():
        found |= {f"the file in {name}": digest} if (digest := " ".join(_files_in(option))) else {}
    if isinstance(scenario, Scenario) and "version" not in options.fields(scenario):
        found[VERSION] = str(scenario.version)
    found |= {f"the map {team!r}": repr(shape) for team, shape in _maps_of(batch).items()}
    functions = tuple(filter(callable, {**options.values(scenario), **origin.args}.values()))
    named = data_files.named_in(made_by := _source(env, batch))
    found |= {f"the file {name!r} in the env": digest for name, digest in named.items()}
    return found | _of_code([("the env", made_by), ("the env's options", functions)])


def _of_code(sources: Sequence[tuple[str, Any]]) -> dict[str, str]:
    found, python = {}, "{}.{}".format(*sys.version_info)
    for role, source in sources:
        if isinstance(source, functools.partial):
            found[f"the arguments of {references.named(source).__name__} in {role}"] = digests.summary(source)
        found |= {f"the code of {name} in {role}|{python}": each for name, each in digests.digests(source).items()}
    return found


def _source(env: ResolvedEnv, made: Env) -> Any:
    """The class, function or object behind the env that was `made`."""
    scenario = getattr(made, "scenario", None)
    return env.code() if scenario is None else references.named(scenario)


def _task(config: RunConfig, batch: Env) -> dict[str, Any]:
    """As JSON. Options at their defaults are left out, as an env may gain more."""
    given = dict(config.env_args)
    given |= given.pop("env_kwargs") if isinstance(given.get("env_kwargs"), dict) else {}
    if (scenario := getattr(batch, "scenario", None)) is not None:
        maker, bound, wrappers = references.named(scenario), dict[str, Any](), list[Any]()
    else:
        maker, bound, wrappers = _constructor_of(resolve_env(batch).origin.target)
    usual = references.to_data(ADAPTER_DEFAULTS | _defaults(maker))
    chosen = {name: comparable(value) for name, value in (usual | references.to_data(bound) | given).items()}
    if _name(maker) in BUILT_IN and _maps_of(batch):  # They are known by their cells, whatever file those came from.
        chosen = {name: "a file" if any(_files_in(value)) else value for name, value in chosen.items()}
    limits = [batch.step_limit(), *(chosen.pop(name, None) for name in ("max_steps", "max_episode_steps"))]
    chosen = {name: value for name, value in chosen.items() if name not in usual or value != _plain(usual[name])}
    chosen = {name: _short(value) for name, value in chosen.items() if name not in NOT_THE_TASK}
    return {
        "env": [_name(maker), *wrappers],
        "agents": sum(group.size for group in batch.groups.values()),
        "options": chosen | {"max_steps": min((n for n in limits if isinstance(n, int) and n > 0), default=None)},
    }


def _maps_of(env: Env) -> dict[str, Map]:
    """By their teams."""
    return maps_in(world) if isinstance(world := getattr(env, "world", None), World) else {}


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


def _files_in(option: Any) -> Iterator[str]:
    """The digests in what `comparable` gave."""
    if isinstance(option, dict) and option.keys() == {"file"}:
        yield str(option["file"])
    elif isinstance(option, dict | list):
        for each in option.values() if isinstance(option, dict) else option:
            yield from _files_in(each)


def _short(option: Any) -> Any:
    if len(text := json.dumps(option, sort_keys=True)) <= _LONGEST or any(_files_in(option)):
        return option
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _plain(saved: Any) -> Any:
    """With whole numbers as ints, and an array as a list."""
    if isinstance(saved, dict) and not isinstance(references.description(saved), list):
        return {key: _plain(each) for key, each in saved.items()}
    if isinstance(saved, dict | list):
        return [_plain(each) for each in references.description(saved) or saved]
    return int(saved) if isinstance(saved, float) and saved.is_integer() else saved


def _constructor_of(source: Any) -> tuple[Any, dict[str, Any], list[Any]]:
    """Of another library's env: its class or function, the keywords that `source` gives that, and its wrappers."""
    if isinstance(source, functools.partial):
        maker, bound, wrappers = _constructor_of(source.func)
        return maker, bound | trained_on.bound_keywords(source), wrappers
    if isinstance(source, str):
        spec, _, maker = makers.registration_of(source)
        added = getattr(spec, "additional_wrappers", ())[::-1]
        return (
            maker,
            dict(spec.kwargs),
            [[each.entry_point, _plain(references.to_data(each.kwargs))] for each in added],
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
        return dict(zip(_parameters(type(env)), own["_ezpickle_args"], strict=False)) | dict(own["_ezpickle_kwargs"])
    kept = {name: own.get(name, own.get(f"_{name}")) for name in _parameters(type(env)) if {name, f"_{name}"} & {*own}}
    return {name: value for name, value in kept.items() if references.is_data(references.to_data(value))}


def _parameters(maker: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(maker).parameters
    except (TypeError, ValueError):
        return {}


def _defaults(maker: Any) -> dict[str, Any]:
    if known := options.fields(maker):
        return {name: getattr(maker, name) for name in known if hasattr(maker, name)}
    found = {name: each.default for name, each in _parameters(maker).items() if each.default is not each.empty}
    for name, text in vmas.options_of(maker).items() if vmas.is_scenario(maker) else ():
        with contextlib.suppress(ValueError, SyntaxError):
            found[name] = ast.literal_eval(text)
    return found


def _name(maker: Any) -> str:
    """A game, or the user's own code, has no place in its name.

    A library's function is also named by those that it wraps.
    """
    if (name := name_of(maker := references.named(maker))) in BUILT_IN:
        return name
    if digests.digests(maker) or maker.__module__.startswith(f"{scenarios.__name__}."):
        return str(maker.__name__)
    wrapped = inspect.getclosurevars(maker).nonlocals.values() if inspect.isfunction(maker) else ()
    return " of ".join(references.reference_to(each) for each in (maker, *wrapped) if callable(each))
