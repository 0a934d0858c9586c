"""Finding VMAS's scenarios, building their worlds, and telling VMAS's own code from the user's."""

import contextlib
import copy
import functools
import importlib
import inspect
import re
import traceback
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from covey.util import options
from covey.util.extras import needing

PREFIX = "vmas:"
KEYWORDS = ("max_steps", "continuous_actions", "multidiscrete_actions", "groups")
"""The keywords of `covey.make` that are the bridge's, and not the scenario's."""

_PACKAGE = "vmas.simulator."
_FOLDERS = {"scenarios": "", "mpe_scenarios": "mpe.", "debug_scenarios": "debug."}
_READS_OPTION = r"kwargs\.(?:pop|get)\(\s*[\"'](\w+)(?=.,\s*([^,()]+)|)"
_UNUSED_OPTIONS = "Scenario kwargs: "  # how VMAS's warning starts


class MadeVmasEnv:
    """What ``vmas.make_env`` returned. It has not kept its scenario's options, so its world is copied as it is."""

    def __init__(self, env: Any) -> None:
        self.env = getattr(env, "_env", env)  # under VMAS's own wrappers
        self.num_envs: int = self.env.num_envs
        self.keywords = {key: value for key in KEYWORDS if (value := getattr(self.env, key, None)) is not None}

    def scenario(self) -> Any:
        # Unlike a deep copy, this gives closures, such as collision filters, the new entities.
        scenario = cloudpickle.loads(cloudpickle.dumps(self.env.scenario))
        file = Path(inspect.getfile(type(scenario).make_world))
        if not type(scenario).__module__ and {"vmas", "scenarios"} <= set(file.parts[-4:]):  # VMAS loads it nameless.
            scenario.__class__ = load(file.stem)
        return scenario


def is_made(source: Any) -> bool:
    return is_stock(type(source)) and "Environment" in lineage(getattr(source, "_env", source).__class__)


def load(name: str) -> type:
    """The class of the scenario ``vmas:NAME``. Only those that VMAS lists can be named, so a name is not code."""
    with needing("vmas", name):
        vmas = importlib.import_module("vmas")
    folders = {each: folder for listing, folder in _FOLDERS.items() for each in getattr(vmas, listing)}
    if (short := name.removeprefix(PREFIX)) not in folders:
        raise options.unknown("VMAS scenario", short, sorted(folders))
    kind: type = importlib.import_module(f"vmas.scenarios.{folders[short]}{short}").Scenario
    return kind


def is_scenario(source: Any) -> bool:
    kind = source if isinstance(source, type) else source.__class__
    return kind is MadeVmasEnv or "BaseScenario" in lineage(kind)


@functools.lru_cache(maxsize=256)
def lineage(kind: type) -> frozenset[str]:
    """The names of VMAS's classes among `kind` and its bases."""
    return frozenset(base.__name__ for base in kind.__mro__ if is_stock(base))


@functools.lru_cache(maxsize=256)
def stock_name(kind: type) -> str | None:
    """The name of a class, if it is VMAS's own."""
    return kind.__name__ if is_stock(kind) else None


def is_stock(code: Any) -> bool:
    """Whether a class, function or method is VMAS's own."""
    return (getattr(code, "__module__", None) or "").startswith(_PACKAGE) and not hasattr(code, "__wrapped__")


def overridden(owner: Any, methods: Iterable[str]) -> str | None:
    """The first of `methods` that `owner`'s class, or the object itself, has replaced."""
    return next((name for name in methods if not is_stock(getattr(owner, name))), None)


def build_scenario(source: Any, num_envs: int, device: torch.device, given: Mapping[str, Any]) -> Any:
    """A scenario for one env alone, with its world."""
    if not isinstance(source, MadeVmasEnv):
        _make_world(scenario := _instance_of(source), num_envs, device, given)
        return scenario
    world = source.env.scenario.world
    if given or (world.batch_dim, torch.device(world.device).type) != (num_envs, device.type):
        raise ValueError(
            f"this VMAS env is already made, with num_envs={world.batch_dim} on {world.device}. "
            "To change that or its options, name the scenario instead, as vmas:NAME"
        )
    return source.scenario()


def _instance_of(source: Any) -> Any:
    """An object is copied, because building a world writes all over it."""
    kind: Any = source if isinstance(source, type) else type(source)
    if inspect.isabstract(kind):
        raise ValueError(f"{kind.__name__} must define {', '.join(sorted(kind.__abstractmethods__))}")
    try:
        return kind() if source is kind else copy.deepcopy(source, {id(getattr(source, "_world", None)): None})
    except (TypeError, RuntimeError) as error:
        cure = "make one, and pass that" if source is kind else "pass its class, with options as keywords"
        raise ValueError(f"cannot get a fresh {kind.__name__} ({error}): {cure}") from error


def _make_world(scenario: Any, num_envs: int, device: torch.device, given: Mapping[str, Any]) -> None:
    """What VMAS would assert or warn about an option becomes a ValueError."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", _UNUSED_OPTIONS)
        try:
            scenario.env_make_world(num_envs, device, **given)
        except (UserWarning, AssertionError, TypeError) as error:
            text = str(error) or traceback.extract_tb(error.__traceback__)[-1].line or ""
            unused = text.startswith(_UNUSED_OPTIONS) or "unexpected keyword" in text
            for name in (name for name in given if unused and repr(name) in text):
                raise options.unknown("scenario option", name, [*options_of(type(scenario)), *KEYWORDS]) from None
            if not given:
                raise
            raise ValueError(f"the scenario refuses the options {dict(given)}: {text}") from error


def options_of(kind: type) -> dict[str, str]:
    """The options that a scenario's source is seen to read, with the text of their defaults. VMAS keeps no list."""
    found: dict[str, str] = {}
    for method in methods_of(kind):
        with contextlib.suppress(OSError):
            for name, default in re.findall(_READS_OPTION, inspect.getsource(method)):
                found[name] = default.strip() or found.get(name, "")
    return found


def methods_of(kind: type) -> list[Any]:
    own = (base for base in kind.__mro__ if not is_stock(base))
    return [member for base in own for member in vars(base).values() if inspect.isfunction(member)]
