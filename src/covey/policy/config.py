"""A run's configuration: all that is needed to rebuild its policy, and to tell it from another run."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from covey.algos import Algorithm
from covey.core import saved_spaces
from covey.core.raw import RawForm
from covey.core.sides import Sides, read_sides
from covey.core.spaces import Space
from covey.core.step import Group
from covey.policy.specs import AlgorithmSpec, ComponentSpec, MissingCodeError, PolicySpec
from covey.util import options, references

FORMAT = 3
"""The version of the files in a run directory."""

_COUNTS = ("steps", "num_envs", "workers")
_FLAGS = ("use_masks", "compiled", "critics_see_opponents", "refuses_unfit_env")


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
    policies: Mapping[str, PolicySpec]
    sides: Sides
    critics_see_opponents: bool = True
    refuses_unfit_env: bool = True
    """Otherwise, an objection to another library's env is only a warning."""
    state_space: Space | Literal["unknown"] | None = None
    """The env's, if it has one."""
    plan: Mapping[str, Any] = field(default_factory=dict)
    """Options of `covey.train` that bear on how a run starts and ends, but not on what its policy is."""
    export_metadata: Mapping[str, Any] = field(default_factory=dict)
    """What `Env.export_metadata` gave as the run began."""
    compiled: bool = False
    """Whether its training is compiled, as far as it can be. Like `steps`, it may change on resuming."""

    @property
    def algo_spec(self) -> AlgorithmSpec:
        return next(spec.algo for spec in self.policies.values() if spec.learns and spec.algo)

    @property
    def algo(self) -> Algorithm:
        return next(spec.algorithm for spec in self.policies.values() if spec.learns)

    def own_code(self, *, needed: bool = False) -> list[ComponentSpec]:
        """The user's own components; with `needed`, only those that the policy cannot be built without."""
        return [each for spec in self.policies.values() for each in spec.components(needed=needed) if each.code]

    def require_code(self) -> None:
        if missing := [each for each in self.own_code(needed=True) if each.source is None]:
            raise MissingCodeError(missing)

    def to_json(self) -> dict[str, Any]:
        state, plain = self.state_space, {key: getattr(self, key) for key in (*_COUNTS, *_FLAGS)}
        data = {"format": FORMAT, "env": self.env, "env_args": self.env_args, "seed": self.seed, **plain} | {
            "plan": self.plan,
            "facts": self.export_metadata,
            "sides": self.sides,
            "state_space": state if state is None or isinstance(state, str) else saved_spaces.to_json(state),
            "policies": {name: spec.to_json() for name, spec in self.policies.items()},
            "groups": {name: _group_to_json(group, name in self.masked) for name, group in self.groups.items()},
        }
        return dict(references.to_data(data))

    @classmethod
    def from_json(cls, data: Mapping[str, Any], code: Mapping[str, Any]) -> "RunConfig":
        groups = {name: _group(name, group) for name, group in data["groups"].items()}
        policies = {name: PolicySpec.from_json(spec, code) for name, spec in data["policies"].items()}
        _require_all_played(groups, policies)
        state = data["state_space"]
        return cls(
            env=options.read("env", data["env"], str),
            env_args=dict(data["env_args"]),
            seed=options.read_seed(data["seed"]),
            **{key: options.read(key, data[key], int, least=1) for key in _COUNTS},
            **{key: options.read(key, data[key], bool) for key in _FLAGS if key in data},
            groups=groups,
            masked=tuple(name for name, group in data["groups"].items() if group["masked"]),
            policies=policies,
            sides=read_sides(data["sides"], groups),
            state_space=state if state in (None, "unknown") else saved_spaces.from_json(state),
            plan=dict(data["plan"]),
            export_metadata=dict(data.get("facts", {})),
        )


def fingerprint(data: Mapping[str, Any]) -> str:
    """Identifies a saved configuration, but for what may change on resuming, and where it was typed."""
    lasting = {key: data[key] for key in data.keys() - {"compiled", "masks_gained", "started_in"}} | {"steps": None}
    return hashlib.sha256(json.dumps(lasting, sort_keys=True).encode()).hexdigest()


def differences(old: Any, new: Any, path: str = "") -> list[str]:
    """Each setting in which two saved configurations differ, in words."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            found
            for key in old | new
            for found in differences(old.get(key), new.get(key), f"{path}.{key}" if path else key)
        ]
    return [] if old == new or json.dumps(old) == json.dumps(new) else [f"{path} is {old!r} there but {new!r} here"]


def _require_all_played(groups: Mapping[str, Group], policies: Mapping[str, PolicySpec]) -> None:
    """Each agent has one policy, or one list. The agents are listed one by one, so no group is larger than its file."""
    played: dict[str, list[int]] = {name: [] for name in groups}
    listed: dict[tuple[str, int], list[str]] = {}  # each partner's agents
    for spec in policies.values():
        for name, columns in spec.columns.items():
            played[name] += columns if spec.partner is None or spec.partner[1] == 0 else ()
            if spec.partner is not None:
                listed.setdefault(spec.partner, []).extend(f"{name}_{column}" for column in columns)
    for (first, place), agents in listed.items():
        if sorted(agents) != sorted(listed.get((first, 0), ())):
            raise ValueError(f"partner {place} of {first!r} plays other agents than the first of its list")
    for name, group in groups.items():
        if group.size != len(played[name]) or sorted(played[name]) != list(range(group.size)):
            raise ValueError(f"group {name!r} has the size {group.size}, but its policies play other agents than those")
    if not any(spec.learns for spec in policies.values()):
        raise ValueError("it has no policy that learns")


def _group_to_json(group: Group, masked: bool) -> dict[str, Any]:
    both = {key: saved_spaces.to_json(getattr(group, key)) for key in ("observation_space", "action_space")}
    rest = {"parents": list(group.parents.items()), "masked": masked, "raw": group.raw.to_json()}
    return {"size": group.size, "ids": group.ids} | both | rest


def _group(name: str, data: Mapping[str, Any]) -> Group:
    return Group(
        name,
        data["size"],
        saved_spaces.from_json(data["observation_space"]),
        saved_spaces.from_json(data["action_space"]),
        parents={tuple(child): tuple(parent) for child, parent in data["parents"]},
        ids=tuple(data["ids"]),
        raw=RawForm.from_json(data["raw"]),
    )
