"""Config files: the keywords of `covey.train`, in YAML. A study and a search also have sections of their own."""

import contextlib
import inspect
import math
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from covey.algos import ALGORITHMS
from covey.api import code
from covey.api.env_resolution import resolve_env
from covey.api.train_options import find_algorithm
from covey.api.training import train
from covey.connectors import STOCK
from covey.policy.specs import ENCODERS
from covey.util import hints, options, references, written, yaml_files

Config: TypeAlias = dict[str, Any]

KEYWORDS = tuple(inspect.signature(train).parameters)
TABLES = ("env_args", "algo_args", "policies")
"""The keywords that are dicts. One entry of theirs may be named as ``algo_args.lr``."""
MOST_CELLS = 100_000
"""Of a grid."""
NAMED = {"tasks": "task", "methods": "method"}
"""The sections of a study that give names to sets of keywords, and the key of such a name in a cell's place."""
_SECTIONS = {"grid": "sweep", "methods": "sweep", "tasks": "sweep", "space": "tune"}  # with the command for each
_TEXT = ("env", "algo", "preset", "out", "init_from", "eval_env", "eval_opponent", "device", "ray", "wandb")


def read_config(file: str | os.PathLike[str]) -> Config:
    """The keywords in a YAML file, ready for ``covey.train(**keywords)``. It imports the code that the file names."""
    return with_code(load(file))


def load(source: str | os.PathLike[str] | Mapping[str, Any]) -> Config:
    """A file or a dict, with its keys checked. Code stays as it was named."""
    if isinstance(source, Mapping):
        return _checked(source)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a config is the path of a YAML file, or a dict; got {source!r}")
    if not (path := Path(source).expanduser()).is_file():
        raise ValueError(f"there is no file {path}")
    try:
        if not isinstance(data := yaml_files.read(path), dict):
            raise ValueError("it must have lines such as 'env: navigation' and 'steps: 300k'")
        return _checked(data)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def overridden(config: Mapping[str, Any], changes: Mapping[str, Any]) -> Config:
    """`config`, with `changes`. Each of the `TABLES` keeps the entries that they do not name."""
    result = dict(config)
    for key, value in changes.items():
        table, dot, entry = key.partition(".")
        if table in TABLES and (dot or isinstance(value, Mapping)):
            result[table] = {**(result.get(table) or {}), **({entry: value} if dot else value)}
        else:
            result[key] = value
    return result


def require_one_run(config: Mapping[str, Any], but: str = "") -> None:
    """It may have the sections of the command that takes the section `but`."""
    for section, command in _SECTIONS.items():
        if section in config and command != _SECTIONS.get(but):
            raise ValueError(f"a config with {'a ' * (section not in NAMED)}{section} is for covey {command}")


def hints_of(config: Mapping[str, Any], table: str) -> hints.Hints | None:
    """For its `env_args` or its `algo_args`. None if it does not name their owner, or that cannot be found yet."""
    owner = "env" if table == "env_args" else "algo"
    with contextlib.suppress(ValueError):
        named = [keywords for section in NAMED for keywords in config.get(section, {}).values()]
        if any(owner in each for each in (config.get("grid", ()), config.get("space", ()), *named)):
            return None
        if owner == "env":
            return None if config.get("env") is None else resolve_env(config["env"]).hints()
        if config.get("algo") is not None:
            return hints.of(references.named(find_algorithm(config["algo"])))
        every = [hints.of(kind) for kind in ALGORITHMS.values()]  # The preset will choose one.
        names = dict.fromkeys(name for own in every for name in own)
        return {name: typing.Union[tuple(own[name] for own in every if name in own)] for name in names}  # noqa: UP007
    return None


def hint_of(config: Mapping[str, Any], key: str) -> Any:
    """For a key of a grid, such as ``steps`` or ``env_args.map``."""
    table, _, name = key.partition(".")
    known = hints.of(train) if not name else hints_of(config, table) if table != "policies" else None
    return (known or {}).get(name or key, Any)


def settled(config: Mapping[str, Any]) -> Config:
    """`config`, with what was written for its env and its algorithm read by the types of their options."""
    result = dict(config)
    for table in ("env_args", "algo_args"):
        if written.is_in(result.get(table)) and (known := hints_of(config, table)) is not None:
            result[table] = hints.settled(result[table], known)
    return result


def with_code(config: Mapping[str, Any]) -> Config:
    """`config`, `settled`, and with objects in place of the names that `train` does not look up by itself."""
    result = settled(config)
    for key in result.keys() & {"curriculum", "callbacks", *ENCODERS}:
        result[key] = _each(result[key], lambda name: code.load_reference(name) if isinstance(name, str) else name)
    for key in result.keys() & {"policies", "eval_opponent"}:
        result[key] = _with_scripts(result[key])
    if isinstance(given := result.get("connectors"), Mapping):
        result["connectors"] = {policy: _connectors(listed) for policy, listed in given.items()}
    elif given is not None:
        result["connectors"] = _connectors(given)
    return result


def _checked(data: Mapping[Any, Any]) -> Config:
    config = _keywords({key: value for key, value in data.items() if key not in _SECTIONS})
    config |= {section: _named(section, data[section]) for section in NAMED if section in data}
    for section in data.keys() & _SECTIONS.keys() - NAMED.keys():
        if not isinstance(data[section], Mapping):
            raise ValueError(f"{section} must be a dict, such as {{algo_args.lr: [1e-3, 3e-3]}}; got {data[section]!r}")
        axes = flattened(data[section])
        lists = {key: values for key, values in axes.items() if isinstance(values, list | tuple | range)}
        sizes = {key: len(values[: 10**18]) for key, values in lists.items()}
        _require_few(section, sizes | {key: len(config[key]) for key in NAMED if key in config})
        config[section] = axes | {key: [_value(key, each) for each in values] for key, values in lists.items()}
    return config


def _keywords(data: Mapping[Any, Any]) -> Config:
    return overridden({}, {key: _value(key, value) for key, value in flattened(data).items()})


def _named(section: str, data: Any) -> dict[str, Config]:
    """The keywords of each method, or of each task. A name is text, exactly as it was written."""
    kind, example = NAMED[section], "MAPPO: {algo: mappo}" if section == "methods" else "Easy: {env: navigation}"
    if not isinstance(data, Mapping) or not data:
        raise ValueError(f"{section} must give names with their keywords, such as {example}; got {data!r}")
    found = {}
    for key, given in data.items():
        name = key.text if isinstance(key, written.Written) else str(key) if isinstance(key, str | int | float) else ""
        if not name.strip():
            raise ValueError(f"the name of a {kind} must be text that is not blank, got {key!r}")
        if name in found:
            raise ValueError(f"two {section} are called {name!r}")
        if not isinstance(keywords := {} if written.meant(given) is None else given, Mapping):
            raise ValueError(f"the {kind} {name!r} must be a dict of keywords, as in {example}; got {given!r}")
        foreign = {"env": "tasks or the grid"} if section == "methods" else {"algo": "methods or the grid"}
        for word, place in (foreign | dict.fromkeys((*_SECTIONS, "out", "verbose"), "the top of the study")).items():
            if word in keywords:
                raise ValueError(f"the {kind} {name!r} cannot set {word}: move that to {place}")
        try:
            found[name] = _keywords(keywords)
        except ValueError as error:
            raise ValueError(f"in the {kind} {name!r}: {error}") from None
    return found


def _require_few(section: str, sizes: Mapping[str, int]) -> None:
    if section == "grid" and (cells := math.prod(sizes.values())) > MOST_CELLS:
        raise ValueError(
            f"the grid has {cells:,} cells, and the limit is {MOST_CELLS:,}. "
            "Split it into several studies, or search those settings with covey tune"
        )
    for key, size in sizes.items():
        if size > MOST_CELLS:
            raise ValueError(f"in the {section}, {key} has {size:,} values, and the limit is {MOST_CELLS:,}")


def flattened(data: Mapping[Any, Any]) -> Config:
    """With a dotted key for each entry of the `TABLES`."""
    flat: Config = {}
    for given, value in data.items():
        key = _key(given)
        nested = key in TABLES and isinstance(value, Mapping)
        for name, each in [(_key(f"{key}.{k}"), v) for k, v in value.items()] if nested else [(key, value)]:
            if name in flat:
                raise ValueError(f"{name} is given twice")
            flat[name] = each
    return {key: value for key, value in flat.items() if not (key in TABLES and written.meant(value) is None)}


def _key(given: Any) -> str:
    """Dashes are as good as underscores, as in a flag."""
    table, dot, entry = str(given).partition(".")
    if (table := table.replace("-", "_")) not in (TABLES if dot else KEYWORDS):
        if not dot and any(table in options.fields(kind) for kind in ALGORITHMS.values()):
            raise ValueError(f"{table} is a setting of the algorithm: write algo_args.{table}")
        if not dot and table in ("max_steps", "continuous_actions", "n_agents"):
            raise ValueError(f"{table} is an option of the env: write env_args.{table}")
        raise options.unknown("key", table, TABLES if dot else (*KEYWORDS, *_SECTIONS))
    return table + dot + (entry if table == "policies" else entry.replace("-", "_"))


def _value(key: str, value: Any) -> Any:
    if key in TABLES:
        if not isinstance(value, Mapping):
            raise ValueError(f"{key} must be a dict, with a space after each colon; got {value!r}")
        return overridden({key: {}}, {name: _value(name, each) for name, each in flattened({key: value}).items()})[key]
    if key.startswith("policies.") and isinstance(value, list) and not any(isinstance(each, list) for each in value):
        return [_value(key, each) for each in value]  # of partners
    if key in _TEXT or key.startswith("policies."):
        if isinstance(value, written.Written):
            if key == "preset" and value.meaning is not None:
                return value.text.lower()
            return None if options.guess(value) is None else value.text
        if isinstance(value, int | float | list | dict):
            advice = "A list of values belongs in a grid" if isinstance(value, list) else "Put it in quotes"
            raise ValueError(f"{key} must be text, got {written.meant(value)!r}. {advice}")
        return value
    if key == "callbacks" and isinstance(value, str) and options.guess(value) is not None:
        return [str(value)]
    if key == "sides" and written.is_in(value) and isinstance(value, list):
        return options.read(key, value, list[list[str]])
    if key == "connectors" and isinstance(value, list | dict):
        return value
    if key == "algo_args.hidden" and type(written.meant(value)) is int:
        return [value]
    return value if "." in key else options.guess(value)  # An env, an algorithm or a connector knows its own types.


def _each(value: Any, change: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: change(each) for key, each in value.items()}
    return [change(each) for each in value] if isinstance(value, list | tuple) else change(value)


def _with_scripts(players: Any) -> Any:
    if isinstance(players, Mapping | list | tuple):
        return _each(players, _with_scripts)
    return code.load_reference(players) if isinstance(players, str) and ".py:" in players else players


def _connectors(listed: Any) -> Any:
    return [_connector(each) for each in listed] if isinstance(listed, list | tuple) else options.guess(listed)


def _connector(entry: Any) -> Any:
    """From ``Flatten``, ``{FrameStack: 4}`` or ``{my/file.py:Mine: {option: 1}}``."""
    if isinstance(entry, Mapping) and len(entry) != 1:
        raise ValueError(f"a connector is a name, or one name with its options, as in {{FrameStack: 4}}; got {entry!r}")
    name, given = next(iter(entry.items())) if isinstance(entry, Mapping) else (entry, None)
    if not isinstance(name, str):
        return entry
    if name not in STOCK and not code.is_reference(name):
        raise options.unknown("connector", name, STOCK)
    make = STOCK.get(name) or code.load_reference(name)
    known, is_lone = hints.of(make), not isinstance(given, Mapping) and written.meant(given) is not None
    given = {next(iter(known), name): given} if is_lone else given if isinstance(given, Mapping) else {}
    keywords = hints.built(hints.settled(given, known), known)
    try:
        return make(*keywords.values()) if is_lone else make(**keywords)
    except TypeError as error:
        raise ValueError(f"cannot make the connector {name}: {error}") from None
