"""A run's configuration: all that is needed to rebuild its policy, and to tell it from another run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from covey.algos import Algorithm
from covey.core import options, references, saved_spaces
from covey.core.raw import RawForm
from covey.core.step import Group
from covey.training.roles import MissingCodeError, Role

FORMAT = 1
"""The version of the files in a run directory."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    env: str
    """Its name. Reading a run never imports what this names."""
    env_args: Mapping[str, Any]
    """As `references.to_data` gives them."""
    steps: int
    seed: int
    num_envs: int
    """Over all the workers."""
    workers: int = 1
    groups: Mapping[str, Group]
    masked: tuple[str, ...]
    """The groups for which the env gives action masks."""
    use_masks: bool = True
    roles: Mapping[str, Role]
    plan: Mapping[str, Any] = field(default_factory=dict)
    """Options of `covey.train` that bear on how a run starts and ends, but not on what its policy is."""

    @property
    def algo(self) -> Algorithm:
        return next(role.algo for role in self.roles.values() if role.learns and role.algo)

    def require_code(self) -> None:
        pieces = [piece for role in self.roles.values() for piece in role.pieces()]
        if missing := [piece for piece in pieces if piece.source is None]:
            raise MissingCodeError(missing)

    def to_json(self) -> dict[str, Any]:
        data = {
            "format": FORMAT,
            "env": self.env,
            "env_args": self.env_args,
            "steps": self.steps,
            "seed": self.seed,
            "num_envs": self.num_envs,
            "workers": self.workers,
            "use_masks": self.use_masks,
            "plan": self.plan,
            "policies": {name: role.to_json() for name, role in self.roles.items()},
            "groups": {
                name: {
                    "size": group.size,
                    "ids": group.ids,
                    "observation_space": saved_spaces.to_json(group.observation_space),
                    "action_space": saved_spaces.to_json(group.action_space),
                    "parents": list(group.parents.items()),
                    "masked": name in self.masked,
                    "raw": asdict(group.raw),
                }
                for name, group in self.groups.items()
            },
        }
        plain: dict[str, Any] = references.to_data(data)
        return plain

    @classmethod
    def from_json(cls, data: Mapping[str, Any], code: Mapping[str, Any]) -> "RunConfig":
        return cls(
            env=options.read("env", data["env"], str),
            env_args=dict(data["env_args"]),
            steps=options.read("steps", data["steps"], int, least=1),
            seed=options.read_seed(data["seed"]),
            num_envs=options.read("num_envs", data["num_envs"], int, least=1),
            workers=options.read("workers", data["workers"], int, least=1),
            groups={name: _group(name, group) for name, group in data["groups"].items()},
            masked=tuple(name for name, group in data["groups"].items() if group["masked"]),
            use_masks=options.read("use_masks", data["use_masks"], bool),
            roles={name: Role.from_json(role, code) for name, role in data["policies"].items()},
            plan=dict(data["plan"]),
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


def _group(name: str, data: Mapping[str, Any]) -> Group:
    return Group(
        name,
        data["size"],
        saved_spaces.from_json(data["observation_space"]),
        saved_spaces.from_json(data["action_space"]),
        parents={tuple(child): tuple(parent) for child, parent in data["parents"]},
        ids=tuple(data["ids"]),
        raw=RawForm(**{**data["raw"], "dropped": tuple(map(tuple, data["raw"]["dropped"]))}),
    )
