"""The env that a policy was trained on, and the options with which to make it again."""

import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec

from covey.adapters import makers
from covey.adapters.games import looks_like_env
from covey.adapters.vmas import library as vmas
from covey.api import envs
from covey.api.presets import preset_for
from covey.core.env import Env
from covey.policy.facade import Policy, mapping_of
from covey.training import saved_paths
from covey.util import options, references

ADAPTER_DEFAULTS: dict[str, Any] = {"mask": True, "invert_mask": False, "empty_mask": "raise"}
ADAPTER_DEFAULTS |= dict.fromkeys(("max_steps", "groups", "mask_parents", "max_items", "turn_rewards"))
"""The keywords of `make` for another library's env that are covey's, and not the env's."""
BOUND = "|bound"
"""The name of `Background.bound` in a run's provenance."""


class Background(NamedTuple):
    """What a policy's configuration does not say of its env."""

    folder: Path = Path()
    """Its paths are relative to this."""
    bound: Mapping[str, Any] = {}
    """The keywords of a `functools.partial` that made it, as `references.to_data` gives them."""
    source: Any = None
    """In the process that trained it: what made the env, unless that was an object, of which there is only one."""
    unsaved: Mapping[str, Any] = {}
    """Likewise, its keywords that are not plain data."""


BACKGROUNDS = weakref.WeakKeyDictionary[Policy, Background]()


def remember(policy: Policy, env: Any, env_args: Mapping[str, Any] | None) -> None:
    source, keywords = envs.origin_of(env) or (env, env_args or {})
    bound = bound_keywords(source)
    unsaved = {key: value for key, value in (bound | dict(keywords)).items() if not _is_data(value)}
    source = None if isinstance(source, Env) or looks_like_env(source) else source
    BACKGROUNDS[policy] = Background(Path(os.path.realpath(".")), references.to_data(bound), source, unsaved)


def bound_keywords(source: Any) -> dict[str, Any]:
    if not isinstance(source, functools.partial):
        return {}
    names = inspect.signature(source.func).parameters if source.args else ()
    return dict(zip(names, source.args, strict=False)) | source.keywords


def source_of(policy: Policy) -> Any:
    if envs.is_safe_name(name := mapping_of(policy).config.env):
        return name
    if (source := BACKGROUNDS.get(policy, Background()).source) is None:
        raise ValueError(f"this policy was trained on your own code, so give it again: env={name!r}")
    return source


def arguments(policy: Any, env: Any, given: Any, *, keep_fields: bool = False) -> Any:
    """The keywords for `env`: those `given`, and if `policy` was trained on it, the rest of its run's.

    With `keep_fields`, those of a scenario that comes as an object count as given.
    """
    if isinstance(env, Env) or not isinstance(given, Mapping | None):
        return given
    given = {key: value for key, value in (given or {}).items() if key != "max_steps" or value is not None}
    if isinstance(policy, Policy):
        config = mapping_of(policy).config
        if _name_one_env(envs.name_of(env), config.env):
            given = _as_trained(policy, env, given, keep_fields)
        if config.env_args.get("continuous_actions") is False:
            given = envs.preferring_choices(env, given)
    length = preset_for(envs.name_of(env)).max_steps
    return {"max_steps": length, **given} if length else given


def _name_one_env(*names: str) -> bool:
    """An id of Gymnasium's stands for its latest version, and for its class where the other name is no id."""
    specs = [_registered(name) for name in names]
    if specs[0] and specs[1]:
        return specs[0].id == specs[1].id
    if names[0].rpartition(":")[2] == names[1].rpartition(":")[2]:
        return True
    entries = (spec.entry_point if spec else name for spec, name in zip(specs, names, strict=True))
    return len({str(getattr(each, "__name__", each)).rpartition(":")[2] for each in entries}) == 1


def _registered(name: str) -> EnvSpec | None:
    last = name.rpartition(":")[2]
    found = [spec for id_, spec in gymnasium.registry.items() if last in (id_, id_.removesuffix(f"-v{spec.version}"))]
    return max(found, key=lambda spec: spec.version or 0) if found and name.startswith("gym:") else None


def _as_trained(policy: Policy, env: Any, given: dict[str, Any], keep_fields: bool) -> dict[str, Any]:
    config, source = mapping_of(policy).config, envs.resolve(env)
    background, saved = BACKGROUNDS.get(policy, Background()), {}
    if "processes" in config.env_args.keys() - given.keys() and not envs.is_simulated(source):  # covey never saves it.
        raise ValueError("this run's config.json is damaged: processes cannot be among its env_args")
    bound = {} if isinstance(source, functools.partial) else background.bound
    for name, value in {**bound, **config.env_args}.items():
        if name in given or not _is_open(source, name, keep_fields):
            continue
        if references.is_data(value):
            saved[name] = saved_paths.with_files_from_here(value, background.folder)
        elif name in background.unsaved:
            given = {name: background.unsaved[name], **given}
        elif path := saved_paths.file_named(references.description(value), background.folder):
            given = {name: path, **given}
        elif value != references.to_data(_default_of(source, name)):
            raise ValueError(
                f"{name} could not be saved with the run, as it is not plain data: give it again in env_args"
            )
    return envs.arguments_again(env, dataclasses.replace(config, env_args=saved), given)


def _is_open(source: Any, name: str, keep_fields: bool) -> bool:
    """Whether `source` takes that option, and has not settled it already."""
    if envs.is_scenario(source):
        if name in options.fields(source):
            return isinstance(source, type) or not keep_fields
        return name in ("max_steps", "continuous_actions")
    if isinstance(source, vmas.MadeVmasEnv):
        return name in vmas.KEYWORDS and name not in source.keywords
    if isinstance(source, str) or vmas.is_scenario(source) or name in ADAPTER_DEFAULTS:
        return True
    if looks_like_env(source) or not callable(source):
        return False
    return name == "env_kwargs" or makers.takes(source, name, or_any=True) or _takes_a_dict(source)


def _takes_a_dict(source: Any) -> bool:
    return "dict" in str(next(iter(inspect.signature(source).parameters.values()), "")).lower()


def _default_of(source: Any, name: str) -> Any:
    """What a scenario has for an option that it is not given."""
    if (field := options.fields(source).get(name)) is None or field.default_factory is dataclasses.MISSING:
        return getattr(source, name, None)
    return field.default_factory() if isinstance(source, type) else getattr(source, name)


def _is_data(value: Any) -> bool:
    return references.is_data(references.to_data(value))
