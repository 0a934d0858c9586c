"""What a policy makes of an observation: its probabilities and its values."""

import copy
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from covey.core import spaces
from covey.core.env import locate
from covey.core.heads import Heads, part_at
from covey.core.step import Step, moved
from covey.policy.critics import is_central
from covey.policy.mapping import PolicyMapping
from covey.policy.module import PolicyModule
from covey.policy.runner import PolicyRunner, View
from covey.util import nested
from covey.util.nested import Nested


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What `Policy.inspect` returns. Tensors lead with ``[env, agent]``, or with nothing for a single observation.

    All but `value` are nested like the action space, with None for the parts that they do not apply to.
    """

    probs: Nested = None
    """Shaped like the mask: the chance of each choice with ``deterministic=False``. It is 0 for an illegal one.

    A conditional head gives the chance of each pair of its parent's choice and its own.
    """
    mean: Nested = None
    """A Box's deterministic action, before it is clamped to its range."""
    std: Nested = None
    """Its deviation with ``deterministic=False``, likewise."""
    value: Tensor | None = None
    """The discounted return that the critic expects, in units of reward."""
    q: Nested = None
    """Shaped like the mask: the value of the best legal action that makes each choice; minus infinity if illegal."""


def each_tensor(change: Any, *inspections: Inspection) -> Inspection:
    """`change` of each tensor and its counterparts. A field that any of them lacks is None."""
    columns = {field.name: [getattr(each, field.name) for each in inspections] for field in fields(Inspection)}
    whole = {name: parts for name, parts in columns.items() if all(part is not None for part in parts)}
    return Inspection(**{name: nested.apply(change, *parts) for name, parts in whole.items()})


def inspect_view(mapping: PolicyMapping, module: PolicyModule, view: View) -> Inspection:
    """It has a value only if the critic needs no more than this view."""
    name = _learner_name(mapping, module)
    critics = None if name is None or is_central(module) else mapping.critics()
    return inspection_of(module, view, critics.estimate({name: view.batch}, name) if critics and name else {})


def inspection_of(module: PolicyModule, view: View, estimate: Mapping[str, Any]) -> Inspection:
    found, heads = module.actor.inspect(view.batch) | dict(estimate), module.task.heads
    for i, (head, mask) in enumerate(zip(heads, heads.masks(view.batch.mask), strict=True)):
        for key, illegal in {"probs": 0.0, "q": -math.inf}.items():  # An agent that waits may have no legal choice.
            if key in found and mask is not None and not head.may_be_empty:
                found[key][i] = found[key][i].where(mask, illegal)
    nests: dict[str, Nested] = {key: heads.join_masks(found[key]) for key in ("probs", "q") if key in found}
    if "mean" in found:
        nests["mean"], nests["std"] = _moments(module, view, found["mean"], found["std"])
    values = {"value": found.get("value"), "q": nests.get("q")}
    return Inspection(**nests | {key: nested.apply(module.pipeline.undo_value, each) for key, each in values.items()})


def inspect_step(mapping: PolicyMapping, step: Step, wanted: PolicyRunner, *, allow_unmasked: bool) -> Inspection:
    """For the agents of one of `all_runners`, as if the policy were now called with `step`."""
    if any(module.task.link_range is not None for module in mapping.modules.values()):
        locate(step)
    step, runners = moved(replace(step, info={}, final=None), mapping.device), {}
    frames = {
        name: mapping.read(mapping.runners_of(name), frame.obs, frame.mask, allow_unmasked, frame)
        for name, frame in step.items()
    }
    for runner in mapping.all_runners:
        runners[runner] = copied = runner.copy()
        if runner.group.name in frames:
            copied.follow(copied.share_of(frames[runner.group.name]), step.first)
    module, frame = wanted.module, wanted.share_of(replace(step, frames=frames)[wanted.group.name])
    wanted.require_team(frame)
    view = runners[wanted].see(frame)
    name = _learner_name(mapping, module)
    if name is None or not is_central(module) or (critics := mapping.critics(step.state)) is None:
        return inspect_view(mapping, module, view)
    groups, nets = mapping.config.groups, next(nets for nets in critics.networks if name in nets.names)
    resized = any(group not in frames or frames[group].alive.shape[1] != groups[group].size for group in groups)
    if resized and (len(groups) > 1 or critics.algorithm.joint or nets.tasks[0].state_features):
        return inspect_view(mapping, module, view)  # This critic's inputs depend on the sizes of the groups.
    batches, _ = critics.observer.observe(replace(step, frames=frames), list(runners.values()))
    own = [runner for runner in runners if runner.player is module]
    sizes = [runner.share(frames[runner.group.name].alive).shape[1] for runner in own]
    estimate = nested.apply(lambda x: x.split(sizes, 1)[own.index(wanted)], critics.estimate(batches, name))
    return inspection_of(module, view, estimate)


def _learner_name(mapping: PolicyMapping, module: PolicyModule) -> str | None:
    """None for a frozen opponent."""
    return next((name for name, each in mapping.learning.items() if each is module), None)


def _moments(module: PolicyModule, view: View, mean: list[Any], std: list[Any]) -> tuple[Nested, Nested]:
    """Nested, from the actor's for each of its heads."""
    heads, like = module.task.heads, view.flow.acting
    if heads.space is not module.pipeline.action_space:
        inner = {head.path: (m, s) for head, m, s in zip(heads, mean, std, strict=True)}
        heads = Heads(module.pipeline.action_space, module.group.parents)
        pairs = [module.fit.moments(head.path, *inner.get(head.path, (None, None)), like) for head in heads]
        mean, std = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if any(each is not None for each in mean):
        mean, std = _in_env_units(module, view, heads, mean, std)
    return heads.join_masks(mean), heads.join_masks(std)


def _in_env_units(
    module: PolicyModule, view: View, heads: Heads, mean: list[Any], std: list[Any]
) -> tuple[list[Any], list[Any]]:
    """As far as connectors only rescale the actions. If they change their form, these stay as the actor has them."""
    outer = module.group.action_space
    forms = [[(path, type(leaf), leaf.shape) for path, leaf in spaces.leaves(space)] for space in (heads.space, outer)]
    if heads.space is outer or forms[0] != forms[1]:
        return mean, std

    def through_connectors(deviations: int) -> list[Any]:
        flow, shape = copy.copy(view.flow), view.flow.acting.shape
        values = [
            torch.zeros(*shape, *head.shape, dtype=torch.long, device=flow.acting.device)
            if m is None
            else m + deviations * s
            for head, m, s in zip(heads, mean, std, strict=True)
        ]
        flow.action = heads.join(values)
        module.pipeline.to_env(flow, dict(view.memory))
        return [None if m is None else part_at(flow.action, head.path) for head, m in zip(heads, mean, strict=True)]

    centres, above = through_connectors(0), through_connectors(1)
    return centres, [None if at is None else (end - at).abs() for at, end in zip(centres, above, strict=True)]
