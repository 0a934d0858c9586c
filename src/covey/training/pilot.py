"""A network with its connectors, and the seat from which it plays some of a group's agents."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from covey.algos.base import Task
from covey.connectors import Flow, NormalizeObs
from covey.connectors.pipeline import Pipeline, Source
from covey.core import nested, sets, spaces
from covey.core.actions import ActionRules
from covey.core.nested import Nested, Tensors
from covey.core.step import Frame, Group, heads_of
from covey.training.roles import Role


class Pilot(nn.Module):
    """One role's weights. Training, evaluation and acting all reach them through a `Seat`."""

    def __init__(self, role: Role, group: Group, device: torch.device) -> None:
        super().__init__()
        assert role.algo is not None
        self.role = role
        self.group = group
        """One of those that it plays. They all have the same spaces."""
        connectors = [piece.connector() for piece in role.connectors]
        if role.algo.normalize_obs and not any(isinstance(connector, NormalizeObs) for connector in connectors):
            connectors.append(NormalizeObs())
        self.pipeline = pipeline = Pipeline(connectors, group.observation_space, group.action_space)
        own = list(sets.paths(group.observation_space))
        self.pools = bool(own) and own == list(sets.paths(pipeline.observation_space)) and not pipeline.initial
        """Its sets reach the network as sets, so they may be of any size."""
        agents = sum(map(len, role.seats.values()))
        inner = Group(group.name, agents, pipeline.observation_space, pipeline.action_space, parents=group.parents)
        self.rules = ActionRules(inner, device)
        encoder = role.encoder.encoder if role.encoder else None
        learning = pipeline.to_learner if pipeline.reviews else None, pipeline.replay, pipeline.history
        self.task = Task(pipeline.observation_space, heads_of(inner), agents, device, encoder, *learning)
        self.actor = role.algo.actor(self.task)
        if self.actor.copies > 1 and len(role.seats) > 1:
            raise ValueError(f"share_weights=False cannot span the groups {list(role.seats)}: give each its own policy")
        self.to(device).eval()

        self.blank: Tensors = dict(pipeline.initial)
        """One agent's memory as its episode starts."""
        if self.actor.memory_size:
            self.blank["actor"] = torch.zeros(self.actor.memory_size)
        if pipeline.uses_previous:
            self.blank["prev_action"] = torch.zeros(spaces.feature_count(group.action_space))
            self.blank["prev_reward"] = torch.zeros(())
        self.blank = {name: value.to(device) for name, value in self.blank.items()}


Player: TypeAlias = Pilot | Callable[[Frame], Nested] | None
"""A pilot, a script, or None for random play."""


class View(NamedTuple):
    """What a pilot makes of a frame. Nothing is remembered of it until the seat replies."""

    flow: Flow
    memory: Tensors
    own_mask: bool
    """A connector made or changed the mask."""
    source: Source


class Seat:
    """A player's agents within one group, and what those agents remember."""

    def __init__(self, group: Group, columns: Sequence[int] | None, player: Player, device: torch.device) -> None:
        """`columns` is None for the whole group, whatever its size."""
        self.group = group
        self.columns = columns
        self.player = player
        self.memory: Tensors = {}
        self.guide: Seat | None = None
        """For random play: a seat whose connectors may know a mask that the env does not."""
        self._rules = ActionRules(group, device)
        self._device = device

    @property
    def pilot(self) -> Pilot:
        assert isinstance(self.player, Pilot)
        return self.player

    def share(self, value: Nested) -> Nested:
        """This seat's agents, of a value ``[env, agent, ...]`` for the whole group."""
        return value if self.columns is None else nested.apply(lambda part: part[:, self.columns], value)

    def share_of(self, frame: Frame) -> Frame:
        if self.columns is None:
            return frame
        frame = copy.copy(frame)
        frame.reward_terms = dict(frame.reward_terms)
        return Frame(**{field.name: self.share(getattr(frame, field.name)) for field in fields(frame)})

    def require_team(self, frame: Frame) -> None:
        copies, agents = self.pilot.actor.copies, frame.acting.shape[1]
        if copies not in (1, agents):
            raise ValueError(f"group {self.group.name!r} has separate weights for {copies} agents, got {agents}")

    def earn(self, frame: Frame) -> None:
        if "prev_reward" in self.memory and self.memory["prev_reward"].shape == frame.reward.shape:
            self.memory["prev_reward"] = self.memory["prev_reward"] + frame.reward

    def forget(self, where: Tensor) -> None:
        """`where` is ``[env, agent]`` or ``[env, 1]``."""
        for name, value in self.memory.items():
            if len(value) == len(where):
                self.memory[name] = nested.select(where, self.pilot.blank[name], value)

    def see(
        self, frame: Frame, *, training: bool = False, masked: bool = True, previous: Tensors | None = None
    ) -> View:
        pilot, batch = self.pilot, tuple(frame.acting.shape)
        if pilot.blank and (not self.memory or next(iter(self.memory.values())).shape[:2] != batch):
            self.memory = {name: value.expand((*batch, *value.shape)) for name, value in pilot.blank.items()}
        memory = self.memory | (previous or {})
        flow = Flow(obs=frame.obs, mask=frame.mask, acting=frame.acting, training=training)
        flow.prev_action, flow.prev_reward = memory.get("prev_action"), memory.get("prev_reward")
        source = pilot.pipeline.to_policy(flow, memory)
        if not masked:
            flow.mask = None
        elif flow.mask is not frame.mask:
            flow.mask = pilot.task.heads.conform_mask(flow.mask, batch, self._device, "a connector's mask")
        return View(flow, memory, masked and flow.mask is not frame.mask, source)

    def reply(
        self, view: View, values: Sequence[Tensor], actor_memory: Tensor | None, *, traced: bool = False
    ) -> Nested:
        """The env's action for the pilot's `values`. The agents that act now remember this step.

        Code that is being `traced` cannot raise an error, and all its agents act.
        """
        pilot, flow, memory = self.pilot, view.flow, view.memory
        if not traced and flow.mask is not None and (view.own_mask or not flow.training):  # The env checks its own.
            pilot.rules.require_choices(values, flow.mask, flow.acting)
        flow.action = pilot.task.heads.join(pilot.rules.clamp(values))
        pilot.pipeline.to_env(flow, memory)
        if actor_memory is not None:
            memory["actor"] = actor_memory
        if pilot.pipeline.uses_previous:
            memory["prev_action"] = spaces.features(self.group.action_space, flow.action)
            memory["prev_reward"] = torch.zeros_like(memory["prev_reward"])
        if self.memory and (traced or flow.acting.all()):
            self.memory = {name: memory[name] for name in self.memory}
        else:
            self.memory = {name: nested.select(flow.acting, memory[name], old) for name, old in self.memory.items()}
        return flow.action

    def play(
        self,
        frame: Frame,
        generator: torch.Generator,
        *,
        deterministic: bool,
        masked: bool = True,
        previous: Tensors | None = None,
    ) -> Nested:
        """Actions for this seat's share of a frame."""
        if self.player is None:
            key = int(torch.randint(2**62, (), generator=generator, device=self._device))
            if self.guide is not None and (view := self.guide.see(frame)).own_mask:
                frame = replace(frame, mask=view.flow.mask)
            return self._rules.sample(frame, [key])
        if not isinstance(self.player, Pilot):
            return self._rules.heads.join(self._rules.read(self.player(frame), frame.acting))
        view = self.see(frame, masked=masked, previous=previous)
        self.require_team(frame)
        draws = None if deterministic else generator
        return self.reply(view, *self.pilot.actor.act(view.flow.obs, view.flow.mask, view.memory.get("actor"), draws))


def seats_for(group: Group, players: Sequence[Player], device: torch.device) -> list[Seat]:
    """One for each distinct player, given the player of each agent."""
    distinct = list({id(player): player for player in players}.values())
    if len(distinct) == 1:
        return [Seat(group, None, distinct[0], device)]
    seats = [Seat(group, [i for i, p in enumerate(players) if p is player], player, device) for player in distinct]
    guides = [player for player in distinct if isinstance(player, Pilot) and player.role.connectors]
    for seat in seats:
        if seat.player is None and guides:
            seat.guide = Seat(group, seat.columns, guides[0], device)
    return seats


def gather(seats: Sequence[Seat], parts: Sequence[Any]) -> Nested:
    """A whole group's value from each of its seats' `parts`."""
    if len(seats) == 1:
        return parts[0]
    order = torch.tensor([column for seat in seats for column in seat.columns or ()]).argsort()
    return nested.apply(lambda *each: torch.cat(each, 1)[:, order], *parts)
