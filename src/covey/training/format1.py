"""The first step of a `migration`: reading the files of format 1 as those of format 2."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from covey.algos import ALGORITHMS
from covey.data.replay import ACTED, ALIVE
from covey.policy.config import RunConfig
from covey.util import nested, options
from covey.util.nested import Tensors

CONVENTIONS = {"image_sides": "longest", "image_stacks": "flat", "cnn_padding": "none", "action_range": "literal"}

_TWO_PHASES = {"sac": ("critic", "actor"), "masac": ("critic", "actor"), "dreamer": ("model", "actor")}
_RENAMED = (
    (r"^training/state\.", "training/observer.state."),
    (r"^(training/learners\.\d+)\.target\.networks\.1\.", r"\1.target_mixer.network."),
    (r"^(training/learners\.\d+\.(?:mixer|target_mixer\.network))\.hyper\.", r"\1.hypers.0."),
    (r"^(training/learners\.\d+\.decoder)\.painters\.", r"\1.images."),
    (r"^training/learners\.(\d+)\.optimizer\.(mean|square|steps)$", r"optimizers/\1/phases/loss/\2"),
)


def config(data: Mapping[str, Any]) -> dict[str, Any]:
    """It did not record sides, a state space, or which subclass of an algorithm it had."""
    policies = {}
    for name, policy in data["policies"].items():
        settings = dict(policy["algo"] or {})
        known = ALGORITHMS.get(settings.pop("name", ""))
        subclassed = known is not None and not settings.keys() <= options.fields(known).keys()
        own = (
            {"name": f"a subclass of {known.__name__}", "code": "?", "needed": False} if known and subclassed else None
        )
        policies[name] = {**policy, "own_algo": own, "team_encoder": None, "critic_encoder": None}
        policies[name] |= {"conventions": CONVENTIONS} if policy["algo"] else {}
    return {**data, "policies": policies, "sides": None, "state_space": "unknown"}


def sides(data: Mapping[str, Any]) -> dict[str, Any]:
    """Each policy learned apart from the others, and no critic saw an opponent."""
    played = (policy["seats"].items() for policy in data["policies"].values())
    each = [[f"{group}_{column}" for group, columns in own for column in columns] for own in played]
    return {"sides": each, "critics_see_opponents": False}


def comparable(data: Mapping[str, Any]) -> dict[str, Any]:
    """A configuration, without what format 1 did not record."""
    policies = {name: {**policy, "own_algo": None} for name, policy in data["policies"].items()}
    return {**data, "policies": policies, "groups": _without_choice_dtypes(data["groups"]), "state_space": None}


def _without_choice_dtypes(data: Any) -> Any:
    if isinstance(data, dict):
        is_choice = data.get("type") in ("Discrete", "MultiDiscrete")
        return {key: _without_choice_dtypes(part) for key, part in data.items() if not is_choice or key != "dtype"}
    return [*map(_without_choice_dtypes, data)] if isinstance(data, list | tuple) else data


def weights(saved: Mapping[str, Tensor], run: RunConfig) -> Tensors:
    """A checkpoint, but for its replay buffers."""
    phases = _TWO_PHASES.get(run.algo_spec.name, ())
    target = "target_critic" if phases else "target_actors.0"
    rules = [*_RENAMED, (r"^(training/learners\.\d+)\.target\.networks\.0\.", rf"\1.{target}.network.")]
    rules += [
        (rf"^training/learners\.(\d+)\.optimizer\.{i}\.", rf"optimizers/\1/phases/{p}/") for i, p in enumerate(phases)
    ]
    upgraded = {}
    for name, tensor in saved.items():
        for old, new in rules:
            name = re.sub(old, new, name)
        if run.algo_spec.name != "pg" or ".return_moments." not in name:  # It had them, but never used them.
            upgraded[name] = tensor
    for i in range(sum(spec.learns for spec in run.policies.values())):
        upgraded[f"optimizers/{i}/steps"] = upgraded[f"optimizers/{i}/phases/{(*phases, 'loss')[0]}/steps"].long()
    best = nested.under("best", saved)
    if best and all(torch.equal(tensor, saved[f"policy/{name}"]) for name, tensor in best.items()):
        upgraded |= nested.flatten({"best_training": nested.under("training", upgraded)})  # Only the last was kept.
    return upgraded


def replay(saved: Mapping[str, Tensor], run: RunConfig) -> Tensors:
    """A checkpoint in which each worker's replay buffers, one for each policy, have become one."""
    upgraded = {name: tensor for name, tensor in saved.items() if not re.match(r"workers/\d+/experience/", name)}
    for rank in range(run.workers) if run.algo.replays else ():
        count = sum(spec.learns for spec in run.policies.values())
        buffers = [nested.under(f"workers/{rank}/experience/{i}", saved) for i in range(count)]
        upgraded |= nested.flatten({f"workers/{rank}/replay": _merged(buffers, central=run.algo.centralized)})
    return upgraded


def _merged(buffers: Sequence[Tensors], *, central: bool) -> Tensors:
    """Each agent had a ring of its own turns. They are shifted so that the newest rows lie side by side."""
    counts = torch.cat([buffer["cursors/0"] for buffer in buffers], 1)  # [env, agent]
    count = counts.amax(1, keepdim=True)
    rows = max(len(buffer["rings/agents/facts"]) // buffer["cursors/0"].numel() for buffer in buffers)
    slots = torch.arange(rows)[:, None, None]
    turn = count - 1 - (count - 1 - slots) % max(rows, 1)  # [row, env, 1]: the turn that each row now holds
    merged, summaries = {}, []
    for i, buffer in enumerate(buffers):
        own = buffer["cursors/0"]
        old_turn = turn - (count - own)  # [row, env, agent]
        index = old_turn.clamp_min(0) % max(rows, 1) * own.numel() + torch.arange(own.numel()).view_as(own)

        def shifted(ring: Tensor, index: Tensor = index) -> Tensor:
            if not len(ring):
                return ring.new_zeros(index[..., 0].numel(), index.shape[-1], *ring.shape[1:])
            return ring[index].flatten(0, 1)

        for name, ring in nested.under("rings/agents", buffer).items():
            if name != "facts":
                name = re.sub("^seen/1", "mask", re.sub("^seen/0", "input", name))
                merged[f"rings/parts/{i}/{name}"] = shifted(ring)
        summaries.append(shifted(buffer["rings/agents/facts"]) * (old_turn >= 0).flatten(0, 1)[..., None])
        if i == 0 and "rings/envs" in buffer:
            merged["rings/state"] = shifted(buffer["rings/envs"], index[..., :1] // own.shape[1])[:, 0]
    merged["rings/facts"] = joined = torch.cat(summaries, 1)
    joined[..., ACTED] *= joined[..., ALIVE]  # It had marked every member of a team that acted.
    if central and (apart := (counts != count).any(1)).any():
        joined.view(rows, len(count), *joined.shape[1:])[:, apart] = 0
        warnings.warn(
            "in this run's replay buffers, the steps of different policies cannot be matched up, as some were absent "
            f"at times. A central critic needs that, so the old steps of {int(apart.sum())} envs will not be replayed",
            stacklevel=1,
        )
    age = torch.cat([buffer["cursors/1"] for buffer in buffers], 1)
    cursors = {"count": count, "age": age, "by_turn": torch.tensor(False)}
    return merged | cursors | {"clock": buffers[0]["clock"][:2]}
