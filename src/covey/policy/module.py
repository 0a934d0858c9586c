"""One policy's network with its connectors."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from covey.connectors import NormalizeObs
from covey.connectors.base import ignore_stacks
from covey.connectors.pipeline import Pipeline
from covey.core import nested, sets, spaces
from covey.core.actions import ActionRules
from covey.core.heads import Heads
from covey.core.nested import Tensors
from covey.core.step import Group
from covey.nn.actors import Actor
from covey.nn.task import Task
from covey.policy.fitting import ActionFit
from covey.policy.specs import PolicySpec


class PolicyModule(nn.Module):
    """A policy's weights. They are reached through a `PolicyRunner`."""

    def __init__(self, spec: PolicySpec, group: Group, device: torch.device) -> None:
        super().__init__()
        self.spec, algorithm = spec, spec.algorithm
        self.group = group
        """One of those that it plays. They all have the same spaces."""
        connectors = [component.connector() for component in spec.connectors]
        if algorithm.normalize_obs and not any(isinstance(connector, NormalizeObs) for connector in connectors):
            connectors.append(NormalizeObs())
        for connector in () if spec.raw_stacks else connectors:
            ignore_stacks(connector)
        self.pipeline = pipeline = Pipeline(connectors, group.observation_space, group.action_space)
        own = list(sets.paths(group.observation_space))
        self.pools = bool(own) and own == list(sets.paths(pipeline.observation_space)) and not pipeline.initial
        """Its sets reach the network as sets, so they may be of any size."""
        agents = sum(map(len, spec.columns.values()))
        self.fit = ActionFit(pipeline.action_space, algorithm, device, legacy=spec.legacy)
        inner = Group(group.name, agents, pipeline.observation_space, self.fit.space, parents=group.parents)
        self.rules = ActionRules(inner, device)
        self._unused = set(spec.encoders)
        makers: dict[str, Any] = {key: functools.partial(self._make_encoder, key) for key in spec.encoders}
        self.task = Task(
            observation_space=pipeline.observation_space,
            heads=Heads(inner.action_space, inner.parents, legacy=spec.legacy),
            agents=agents,
            device=device,
            stacks=not spec.legacy,
            **makers,
        )
        self.actor = algorithm.actor(self.task)
        if not isinstance(self.actor, Actor):
            raise ValueError(f"{type(algorithm).__name__}.actor must return one of the actors in covey.nn")
        if len(spec.columns) > 1 and (self.actor.copies > 1 or "team_encoder" in spec.encoders):
            what = "share_weights=False" if self.actor.copies > 1 else "a team_encoder"
            raise ValueError(f"{what} cannot span the groups {list(spec.columns)}: give each its own policy")
        self.require_used("team_encoder")
        self.to(device).eval()

        self.blank: Tensors = dict(pipeline.initial)
        """One agent's memory as its episode starts."""
        if self.actor.memory_size:
            self.blank["actor"] = torch.zeros(self.actor.memory_size)
        if pipeline.uses_previous:
            self.blank["prev_action"] = torch.zeros(spaces.feature_count(group.action_space))
            self.blank["prev_reward"] = torch.zeros(())
        self.blank = {name: value.to(device) for name, value in self.blank.items()}

    def require_used(self, *encoders: str) -> None:
        """Refuse any of those encoders that was given, but that no network has been built with."""
        for key in self._unused.intersection(encoders):
            raise ValueError(f"{type(self.spec.algorithm).__name__} has no network that could take a {key}")

    def _make_encoder(self, key: str, space: spaces.Space) -> nn.Module:
        self._unused.discard(key)
        encoder: nn.Module = self.spec.encoders[key].encoder(space)
        return encoder


def load_module(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    module.load_state_dict(nested.unflatten(saved, like=dict(module.state_dict())))
