"""Reading older runs as today's. Only this and `format1` know one format from another. Nothing on disk is rewritten.

Where an older release built a policy in another way, the configuration is given settings that say so.
"""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from covey.algos import Algorithm
from covey.connectors.shaping import RemovedRoute
from covey.policy.config import RunConfig
from covey.training import format1
from covey.training.metrics import Row
from covey.util.nested import Tensors
from covey.util.tensor_files import Stream

_OF_EPISODES = re.compile(r"return_mean|length_mean|success_rate|info/.*|(?!eval/).*/(return|reward/.*)")


def config(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """A saved configuration."""
    data = _as_format_3(data)
    removed: dict[str, Any] = {"name": RemovedRoute.__name__, "arguments": {}, "code": None}
    policies = {
        name: policy | {"connectors": [removed if _is_route(each) else each for each in policy["connectors"]]}
        for name, policy in data["policies"].items()
    }
    return {**data, "policies": policies}


def _is_route(connector: Mapping[str, Any]) -> bool:
    """Presets once had a stock connector that rewarded progress along a scripted route."""
    return bool(connector["name"] == "RewardRoute" and connector["code"] is None)


def warn_of_routes(resumed: RunConfig) -> None:
    """If a run that is about to go on learning had one."""
    learning = (spec for spec in resumed.policies.values() if spec.learns)
    if any(each.source is RemovedRoute for spec in learning for each in spec.connectors):
        warnings.warn(
            "this run began with rewards for progress along a scripted route, which covey no longer has. "
            "From here on, it learns from the scenario's own reward",
            stacklevel=1,
        )


def _as_format_3(data: Mapping[str, Any]) -> Mapping[str, Any]:
    if data["format"] > 2:
        return data
    data, policies = format1.config(data) if data["format"] == 1 else data, {}
    for name, policy in data["policies"].items():
        # These are format 2's own keys. The first marks weights that began in format 1.
        conventions = format1.CONVENTIONS if policy.get("legacy") else {"image_sides": "longest"}
        built = {"conventions": conventions, "stack_scaling": "cnn" if policy.get("raw_stacks") else "connectors"}
        policies[name] = built | policy if policy["algo"] else policy
    gained = data.get("masks_gained", ())
    groups = {name: group | {"masked": group["masked"] or name in gained} for name, group in data["groups"].items()}
    sides = format1.sides(data) if data["sides"] is None else {}
    return {**data, **sides, "policies": policies, "groups": groups, "refuses_unfit_env": False}


def comparable(data: dict[str, Any], version: int, saved: RunConfig) -> dict[str, Any]:
    """A configuration, without what the `saved` run did not record, or may have missed."""
    if version > 2:
        return data
    groups = {name: g | {"masked": g["masked"] and name in saved.masked} for name, g in data["groups"].items()}
    return format1.comparable(data | {"groups": groups}) if version == 1 else data | {"groups": groups}


def masks_gained(data: Mapping[str, Any], resumed: RunConfig) -> dict[str, Any]:
    """What to add to a saved configuration, if it is `resumed` on an env in which more masks are found now."""
    if not (gained := [name for name in resumed.masked if not config(data)["groups"][name]["masked"]]):
        return {}
    warnings.warn(f"this run began without the action masks of {gained}. From here on, it has them", stacklevel=1)
    return {"masks_gained": [*data.get("masks_gained", ()), *gained]}


def room_for_masks(saved: Tensors, fresh: Tensors) -> Tensors:
    """One worker's checkpoint, with what a `fresh` trainer has only because of the masks that the run has gained.

    All was legal in the steps that it stored. A Dreamer learns to predict masks, with the last weights of its model.
    """
    added = {}
    for name in fresh.keys() - saved.keys():
        if found := re.match(r"(replay/(?:rings|spare))/parts/\d+/(mask|input/1)\b", name):
            if (rows := saved.get(f"{found[1]}/facts")) is not None:
                added[name] = fresh[name].new_ones(len(rows), *fresh[name].shape[1:])
        elif found := re.match(r"training/learners\.(\d+)\.legal\.", name):
            added[name] = fresh[name]
            for moment in (f"optimizers/{found[1]}/phases/model/{each}" for each in ("mean", "square")):
                added[moment] = torch.nn.functional.pad(saved[moment], (0, len(fresh[moment]) - len(saved[moment])))
    return saved | added


def unrecorded_code(code: Mapping[str, Any], version: int) -> list[str]:
    """The names of what the run may have used, though it does not say so. That is algorithms, in format 1."""
    return [name for name, it in code.items() if version == 1 and isinstance(it, type) and issubclass(it, Algorithm)]


def weights(saved: Tensors, version: int, run: Callable[[], RunConfig]) -> Tensors:
    """A checkpoint, but for the workers' own state."""
    return format1.weights(saved, run()) if version == 1 else saved


def checkpoint(streams: dict[str, Stream], version: int, run: Callable[[], RunConfig]) -> dict[str, Stream]:
    """Before format 3, a scenario's snapshot does not say who has taken part in the episode: so the living have."""
    if version == 1:
        tensors = format1.weights({name: stream.read() for name, stream in streams.items()}, run())
        streams = {name: Stream.of(tensor) for name, tensor in format1.replay(tensors, run()).items()}
    alive = [name for name in streams if version <= 2 and re.fullmatch(r"workers/\d+/env/inner/alive", name)]
    return {name.removesuffix("alive") + "joined": streams[name] for name in alive} | streams


def rows(logged: list[Row], version: int, run: Callable[[], RunConfig]) -> list[Row]:
    """Before format 3, means were over the first episodes to end. So they start once there is one for each env."""
    if version > 2:
        return logged
    num_envs = run().num_envs
    start = next((i for i, row in enumerate(logged) if (row.get("episodes") or 0) >= num_envs), 0)
    early = [{key: None if _OF_EPISODES.fullmatch(key) else x for key, x in row.items()} for row in logged[:start]]
    return [*early, *logged[start:]]
