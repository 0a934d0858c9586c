"""One policy's network with its connectors."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from covey.connectors import Connector, NormalizeObs
from covey.connectors.base import ignore_stacks
from covey.connectors.identity import AgentIds
from covey.connectors.pipeline import Pipeline
from covey.connectors.shaping import SHAPING
from covey.core import images, sets, spaces
from covey.core.actions import ActionRules
from covey.core.heads import Heads
from covey.core.step import Group
from covey.nn import communication
from covey.nn.actors import Actor
from covey.nn.encoders import Encoder, Image
from covey.nn.task import MakeModule, Task
from covey.nn.team_encoder import TeamEncoder
from covey.policy.centering import Centering
from covey.policy.fitting import ActionFit
from covey.policy.specs import PolicySpec
from covey.util import nested, options, seeds
from covey.util.nested import Nested, Tensors
from covey.util.options import PairingError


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
        if spec.ids:
            self.require_ids(max(map(max, spec.columns.values())), group)
            connectors.append(AgentIds(spec.ids))
        for connector in connectors if spec.stack_scaling == "connectors" else ():
            ignore_stacks(connector)
        self.centering = Centering(group.observation_space, spec.origins)
        self.pipeline = pipeline = _pipeline(connectors, self.centering.space, group.action_space, spec)
        own = [("obs",) * bool(spec.ids) + path for path in sets.paths(group.observation_space)]
        self.pools = bool(own) and own == list(sets.paths(pipeline.observation_space)) and not pipeline.initial
        """Its sets reach the network as sets, so they may be of any size."""
        agents = group.size if spec.whole_group else sum(map(len, spec.columns.values()))
        literal = spec.conventions.action_range == "literal"
        self.fit = ActionFit(pipeline.action_space, algorithm, device, literal=literal)
        inner = Group(group.name, agents, pipeline.observation_space, self.fit.space, parents=group.parents)
        self.rules = ActionRules(inner, device)
        self._unused = set(spec.encoders)
        makers: dict[str, Any] = {key: functools.partial(self._make_encoder, key) for key in spec.encoders}
        if algorithm.communication:
            self._unused.add("team_encoder")
            makers["team_encoder"] = functools.partial(self._make_communication, makers.get("encoder"))
        self.task = Task(
            observation_space=pipeline.observation_space,
            heads=Heads(inner.action_space, inner.parents, literal=literal),
            agents=agents,
            device=device,
            link_range=algorithm.link_range,
            **makers,
        )
        self.actor = algorithm.actor(self.task)
        if not isinstance(self.actor, Actor):
            raise ValueError(f"{type(algorithm).__name__}.actor must return one of the actors in covey.nn")
        self.teamwork = "communication" if algorithm.communication else self.task.team_encoder and "a team_encoder"
        """What makes its agents act together, in words; or None."""
        if self.actor.is_autoregressive:
            self.teamwork = self.teamwork or "an autoregressive actor"
        self.takes_links = takes_links(self.actor)
        if len(spec.columns) > 1 and (self.actor.copies > 1 or self.teamwork):
            what = "share_weights=False" if self.actor.copies > 1 else self.teamwork
            raise PairingError(f"{what} cannot span the groups {list(spec.columns)}: give each its own policy")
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
            what = self.teamwork if key == "team_encoder" else f"a {key}"
            raise PairingError(f"{type(self.spec.algorithm).__name__} has no network that could take {what}")

    def require_ids(self, column: int, group: Group) -> None:
        """Refuse to play that agent, if it has no id for it."""
        if column >= self.spec.ids > 0:
            raise ValueError(
                f"a policy with agent_ids for {self.spec.ids} agents cannot play {column + 1} or more of {group.name!r}"
            )

    def member_for(self, group: Group, column: int) -> int:
        """Which of its actor's `copies` is that agent's."""
        if self.actor.copies == 1:
            return 0
        return column if self.spec.whole_group else list(self.spec.columns[group.name]).index(column)

    def readings(self) -> list[str]:
        """For the user: what covey has decided about its observations."""
        found = self.centering.readings()
        if "encoder" not in self.spec.encoders and "team_encoder" not in self.spec.encoders:
            axes = images.readings(self.pipeline.observation_space)
            found += [f"Image: {each}. The setting image_axes changes that" for each in axes]
        return found

    def values_of(self, action: Nested, acting: Tensor) -> tuple[list[Tensor], Tensor | float]:
        """From an env's action, one value for each of the actor's heads; and the log of that map's Jacobian."""
        action, log_jacobian = self.pipeline.undo_action(action)
        action, log_slope = self.fit.undo_action(action)
        return self.rules.read(action, acting, clamp=False), log_jacobian + log_slope

    def start_from(self, saved: Mapping[str, Tensor], theirs: PolicySpec) -> None:
        """Take another policy's weights, if they mean the same here as they did there."""
        if theirs.conventions != self.spec.conventions:
            with seeds.initializing(0, "comparing"):
                old = PolicyModule(replace(self.spec, conventions=theirs.conventions), self.group, self.task.device)
            for what, ours in self._interface().items():
                if (before := old._interface()[what]) != ours:
                    raise ValueError(
                        f"its weights were trained with other {what}, {before}, than a new run has, {ours}. "
                        "Resume that run, or start from a clone of it that covey.imitate has made"
                    )
        weights = _renumbered(saved, theirs, self.spec)
        for name, origin in self.centering.state_dict().items():
            if f"centering.{name}" not in weights:  # They were not centred, but their running mean can move instead.
                key = f"pipeline.pieces.0.moments.{name.removeprefix('origin_')}.mean"
                if key not in weights or weights[key].shape != origin.shape:
                    raise ValueError("its weights take observations as they are, but these are far from 0, and centred")
                weights |= {f"centering.{name}": origin, key: weights[key].to(origin.device) - origin}
        load_module(self, weights)

    def _interface(self) -> dict[str, Any]:
        """All that its conventions have decided."""
        scales = [head.scale for head in self.task.heads if head.scale]
        return {
            "CNNs": list(dict.fromkeys(each.extra_repr() for each in self.modules() if isinstance(each, Image))),
            "observations": self.task.observation_space,
            "actions": self.fit.space,
            "centres and half ranges of actions": [(each.centre.tolist(), each.half.tolist()) for each in scales],
        }

    def _make_communication(self, own: MakeModule | None, space: spaces.Space) -> nn.Module:
        self._unused.discard("team_encoder")
        algorithm = self.spec.algorithm
        assert algorithm.communication is not None
        known: dict[str, Any] = {"hidden": (64,), "activation": "relu"} | options.values(algorithm)
        encoder = Encoder(space, known["hidden"][:1], known["activation"], own)
        return communication.KINDS[algorithm.communication](encoder, algorithm.message_units)

    def _make_encoder(self, key: str, space: spaces.Space) -> nn.Module:
        self._unused.discard(key)
        encoder: nn.Module = self.spec.encoders[key].encoder(space)
        return encoder


def _pipeline(connectors: list[Connector], space: spaces.Space, actions: spaces.Space, spec: PolicySpec) -> Pipeline:
    """Its images keep their axes from one connector to the next."""
    axes = spec.algorithm.image_axes
    mark = functools.partial(images.with_layouts, axes=axes, conventions=spec.conventions)
    pipeline = Pipeline(connectors, mark(space, None), actions, mark)
    if axes and not images.readings(pipeline.observation_space):
        raise PairingError(f"image_axes needs an observation with three axes or more, got {pipeline.observation_space}")
    return pipeline


def takes_links(network: nn.Module) -> bool:
    return any(isinstance(part, TeamEncoder) and part.wanted for part in network.modules())


def load_module(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    module.load_state_dict(nested.unflatten(saved, like=dict(module.state_dict())))


def _renumbered(saved: Mapping[str, Tensor], theirs: PolicySpec, ours: PolicySpec) -> Tensors:
    """Another policy's weights, for one that may differ in its reward shaping. Connectors are saved by position."""

    def prefixes(spec: PolicySpec) -> list[str]:
        names = [*(each.name for each in spec.connectors), NormalizeObs.__name__]
        return [f"pipeline.pieces.{i}." for i, name in enumerate(names) if name not in SHAPING]

    moved = dict(zip(prefixes(theirs), prefixes(ours), strict=False))
    return {
        next((new + key.removeprefix(old) for old, new in moved.items() if key.startswith(old)), key): value
        for key, value in saved.items()
    }
