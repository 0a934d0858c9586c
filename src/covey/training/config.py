"""A run's configuration: all that is needed to rebuild its policy, and to tell it from another run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from covey.algos import ALGORITHMS, Algorithm
from covey.core import options, spaces
from covey.core.step import Group

FORMAT = 1
"""The version of the files in a run directory."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    env: str
    """Its name. Reading a run never imports what this names."""
    env_args: Mapping[str, Any]
    algo: Algorithm
    steps: int
    seed: int
    num_envs: int
    groups: Mapping[str, Group]
    masked: tuple[str, ...]
    """The groups that have action masks."""

    def to_json(self) -> dict[str, Any]:
        data = {
            "format": FORMAT,
            "env": self.env,
            "env_args": dict(self.env_args),
            "algo": {"name": self.algo.name, **options.values(self.algo)},
            "steps": self.steps,
            "seed": self.seed,
            "num_envs": self.num_envs,
            "groups": {
                name: {
                    "size": group.size,
                    "observation_space": spaces.to_json(group.observation_space),
                    "action_space": spaces.to_json(group.action_space),
                    "parents": list(group.parents.items()),
                    "masked": name in self.masked,
                }
                for name, group in self.groups.items()
            },
        }
        plain: dict[str, Any] = json.loads(json.dumps(data, default=_describe))
        return plain

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "RunConfig":
        settings = dict(data["algo"])
        name = settings.pop("name")
        if name not in ALGORITHMS:
            raise options.unknown("algorithm", name, ALGORITHMS)
        return cls(
            env=options.read("env", data["env"], str),
            env_args=dict(data["env_args"]),
            algo=options.build(ALGORITHMS[name], settings),
            steps=options.read("steps", data["steps"], int, least=1),
            seed=options.read_seed(data["seed"]),
            num_envs=options.read("num_envs", data["num_envs"], int, least=1),
            groups={
                name: Group(
                    name,
                    group["size"],
                    spaces.from_json(group["observation_space"]),
                    spaces.from_json(group["action_space"]),
                    parents={tuple(child): tuple(parent) for child, parent in group["parents"]},
                )
                for name, group in data["groups"].items()
            },
            masked=tuple(name for name, group in data["groups"].items() if group["masked"]),
        )


def fingerprint(data: Mapping[str, Any]) -> str:
    """Identifies a saved configuration, but for `steps`, which may be raised."""
    return hashlib.sha256(json.dumps({**data, "steps": None}, sort_keys=True).encode()).hexdigest()


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """Each setting in which two saved configurations differ, in words."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            found
            for key in old | new
            for found in differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
        ]
    return [] if json.dumps(old) == json.dumps(new) else [f"{path} is {old!r} there but {new!r} here"]


def _describe(value: Any) -> Any:
    """JSON for an option that is not plain data. It must come out the same in every process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if options.fields(value):
        return {"type": type(value).__name__, **options.values(value)}
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return getattr(value, "__qualname__", None) or (str(value) if " at 0x" not in str(value) else type(value).__name__)
