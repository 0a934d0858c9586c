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

from covey.adapters.games import looks_like_env
from covey.api.env_resolution import SIM_KEYWORDS, ResolvedEnv, is_safe_name, resolve_env
from covey.api.presets import preset_for
from covey.policy.facade import Policy, mapping_of
from covey.scenarios import built_in
from covey.sim import Scenario
from covey.training import saved_paths
from covey.util import options, references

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
    keywords: Mapping[str, Any] = {}
    """Likewise, its keywords as they were given. The run has only a description of those that are not plain data."""


BACKGROUNDS = weakref.WeakKeyDictionary[Policy, Background]()


def remember(policy: Policy, env: ResolvedEnv) -> Policy:
    """`policy`, which in this process needs no `env` again: unless that is an object, of which there is only one."""
    given, bound = env.origin.given, bound_keywords(env.origin.given)
    source, keywords = None if looks_like_env(given) else given, {**bound, **env.origin.args}
    BACKGROUNDS[policy] = Background(Path(os.path.realpath(".")), references.to_data(bound), source, keywords)
    return policy


def bound_keywords(source: Any) -> dict[str, Any]:
    if not isinstance(source, functools.partial):
        return {}
    names = inspect.signature(source.func).parameters if source.args else ()
    return dict(zip(names, source.args, strict=False)) | source.keywords


def env_for(policy: Any, env: Any, env_args: Any = None, *, keep_fields: bool = False) -> ResolvedEnv:
    """Where `policy` is to play: `env`, or else its own. If it was trained on that, its run fills in the `env_args`.

    With `keep_fields`, those of a scenario that comes as an object count as given.
    """
    config = mapping_of(policy).config if isinstance(policy, Policy) else None
    if (found := resolve_env(_source_of(policy) if env is None else env, env_args)).is_ready:
        return found
    found = found.with_args({key: each for key, each in found.args.items() if key != "max_steps" or each is not None})
    if config is not None and _name_one_env(found.name, config.env):
        found = found.with_defaults(_saved_arguments(policy, found, keep_fields and env is not None))
    if config is not None and config.env_args.get("continuous_actions") is False:
        found = found.preferring_discrete()
    length = preset_for(found.name).max_steps
    return found.with_defaults({"max_steps": length} if length else {}).as_read_by(config)


def name_from_here(policy: Policy) -> str:
    """That of its env, spelled so that its file is found from the current folder."""
    return saved_paths.from_here(mapping_of(policy).config.env, BACKGROUNDS.get(policy, Background()).folder)


def _source_of(policy: Any) -> Any:
    if not isinstance(policy, Policy):
        raise ValueError("only a policy that covey trained can do without env")
    if is_safe_name(name := mapping_of(policy).config.env):
        return name
    if (source := BACKGROUNDS.get(policy, Background()).source) is None:
        raise ValueError(f"this policy was trained on your own code, so give it again: env={name_from_here(policy)!r}")
    return source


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


def _saved_arguments(policy: Policy, env: ResolvedEnv, keep_fields: bool) -> dict[str, Any]:
    """The keywords of its run that are still open in `env`."""
    config, background, found = mapping_of(policy).config, BACKGROUNDS.get(policy, Background()), {}
    if "processes" in config.env_args.keys() - env.args.keys() and not env.is_simulated:  # covey never saves it.
        raise ValueError("this run's config.json is damaged: processes cannot be among its env_args")
    is_object = isinstance(env.target, Scenario) and not built_in(env.name)
    settled = {*env.args, *(options.fields(env.target) if keep_fields and is_object else ())}
    bound = {} if isinstance(env.target, functools.partial) else background.bound
    for name, value in {**bound, **config.env_args}.items():
        if name in settled or not env.can_set(name):
            continue
        if built_in(config.env) and env.is_simulated and not (name in SIM_KEYWORDS or env.has_option(name)):
            continue  # VMAS's task of the same name may have fewer options.
        if references.is_data(value):
            found[name] = saved_paths.with_files_from_here(value, background.folder)
        elif name in background.keywords:
            found[name] = background.keywords[name]
        elif path := saved_paths.file_named(references.description(value), background.folder):
            found[name] = path
        elif value != references.to_data(_default_of(env.target, name)):
            raise ValueError(
                f"{name} could not be saved with the run, as it is not plain data: give it again in env_args"
            )
    return found


def _default_of(source: Any, name: str) -> Any:
    """What a scenario has for an option that it is not given."""
    if (field := options.fields(source).get(name)) is None or field.default_factory is dataclasses.MISSING:
        return getattr(source, name, None)
    return field.default_factory() if isinstance(source, type) else getattr(source, name)
