"""Playing some of a group's agents. Training, evaluation and acting all go through here, masks and connectors too."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from covey.connectors import Flow
from covey.connectors.base import Samples, flow_of
from covey.connectors.identity import AGENT_ID
from covey.connectors.pipeline import ReplayInput
from covey.core import spaces
from covey.core.actions import ActionRules
from covey.core.env import locate, scenario_of
from covey.core.step import Frame, Group, Step
from covey.data.batch import Batch
from covey.policy.module import PolicyModule
from covey.util import nested
from covey.util.nested import Nested, Tensors
from covey.util.options import PairingError
from covey.util.tracing import finds


@dataclass(frozen=True, eq=False)
class Partners:
    """A list for some agents of one group. One partner is drawn for each episode, and plays them all."""

    lineups: Sequence[Mapping[int, "Player"]]
    """For each partner, its player by the agent's column."""


Player: TypeAlias = PolicyModule | Partners | Callable[[Frame], Nested] | Literal["heuristic"] | None
"""A network, a list of partners, a script, the scenario's heuristic, or None for random play."""


class View(NamedTuple):
    """What a module makes of a frame. Nothing is remembered of it until the runner replies."""

    flow: Flow
    memory: Tensors
    own_mask: bool
    """A connector made or changed the mask."""
    batch: Batch
    """``[env, agent]``, as the networks take it."""
    replay_input: ReplayInput


class PolicyRunner:
    """A player's agents within one group, and what those agents remember."""

    def __init__(self, group: Group, columns: Sequence[int] | None, player: Player, device: torch.device) -> None:
        """`columns` is None for the whole group, whatever its size."""
        self.group = group
        self.columns = columns
        self.player = player
        self.memory: Tensors = {}
        self.guide: PolicyRunner | None = None
        """For random play: a runner whose connectors may know a mask that the env does not."""
        self.rules = ActionRules(group, device)
        self._device = device
        self.stand_for(columns or range(group.size))

    def stand_for(self, columns: Sequence[int], *, named: bool = False) -> None:
        """Say which of the group's agents its frames hold. If one was `named`, every agent in them is that one."""
        self._places, self._named = torch.tensor(columns, device=self._device), named

    @property
    def module(self) -> PolicyModule:
        assert isinstance(self.player, PolicyModule)
        return self.player

    @property
    def members(self) -> list["PolicyRunner"]:
        """Itself; or for a list, the runners of the partners."""
        return [self]

    def share(self, value: Nested) -> Nested:
        """This runner's agents, of a value ``[env, agent, ...]`` for the whole group."""
        return value if self.columns is None else nested.apply(lambda part: part[:, self.columns], value)

    def share_of(self, frame: Frame) -> Frame:
        if self.columns is None:
            return frame
        frame = copy.copy(frame)
        frame.reward_terms = dict(frame.reward_terms)
        return Frame(**{field.name: self.share(getattr(frame, field.name)) for field in fields(frame)})

    def require_team(self, frame: Frame) -> None:
        copies, agents = self.module.actor.copies, frame.acting.shape[1]
        if copies not in (1, agents):
            raise ValueError(f"group {self.group.name!r} has separate weights for {copies} agents, got {agents}")
        if self.module.teamwork and someone_waits(frame):
            raise turns_error(self.module.teamwork)

    def copy(self) -> "PolicyRunner":
        """One that remembers the same, and whose memory can change without disturbing this one's."""
        other = object.__new__(type(self))  # `copy.copy` takes five times as long.
        other.__dict__ = vars(self) | {"memory": dict(self.memory)}
        return other

    def blank(self, batch: Sequence[int]) -> Tensors:
        """What ``[env, agent]`` remember as their episodes start."""
        blank = self.player.blank if isinstance(self.player, PolicyModule) else {}
        return {name: value.expand((*batch, *value.shape)) for name, value in blank.items()}

    def follow(self, frame: Frame, first: Tensor | None) -> None:
        """Take in the rewards and endings that led to this runner's share of a frame. `first` is `Step.first`."""
        if self.memory:
            self.earn(frame)
            ended, first = frame.terminated | frame.truncated, None if first is None else first.to(self._device)
            self.forget(ended if first is None else ended | first[:, None], first)

    def earn(self, frame: Frame) -> None:
        if "prev_reward" in self.memory and self.memory["prev_reward"].shape == frame.reward.shape:
            self.memory["prev_reward"] = self.memory["prev_reward"] + frame.reward

    def forget(self, where: Tensor, restarted: Tensor | None) -> None:
        """Lives have ended `where` ``[env, agent]`` or ``[env, 1]``, and episodes in the `restarted` ``[env]``."""
        for name, value in self.memory.items():
            if len(value) == len(where):
                self.memory[name] = nested.select(where, self.module.blank[name], value)

    def see(
        self, frame: Frame, *, samples: Samples | None = None, masked: bool = True, previous: Tensors | None = None
    ) -> View:
        """`previous` is what the caller says of this runner's agents: their prev_action, prev_reward or links.

        In training, `samples` gains those of the running moments.
        """
        module, batch = self.module, tuple(frame.acting.shape)
        if module.blank and (not self.memory or next(iter(self.memory.values())).shape[:2] != batch):
            self.memory = self.blank(batch)
        memory = self.memory | (previous or {})
        links = memory.pop("links", None)
        flow = flow_of(module.centering.forward(frame.obs), frame.mask, frame.acting, samples)
        flow.prev_action, flow.prev_reward = memory.get("prev_action"), memory.get("prev_reward")
        if module.spec.ids:
            flow.extras[AGENT_ID] = self._places_in(frame)
        source = module.pipeline.to_policy(flow, memory)
        if not masked:
            flow.mask = None
        elif flow.mask is not frame.mask:
            flow.mask = module.task.heads.conform_mask(flow.mask, batch, self._device, "a connector's mask")
        seen = Batch(obs=flow.obs, mask=flow.mask, alive=frame.alive, acting=frame.acting, extras=flow.extras)
        seen.memory, seen.position, seen.links = memory.get("actor"), None, None
        if links is not None:
            seen.links = links if self.columns is None else links[:, :, self.columns]
        elif module.task.link_range is not None:
            seen.position = frame.position
        return View(flow, memory, masked and flow.mask is not frame.mask, seen, source)

    def _places_in(self, frame: Frame) -> Tensor:
        """``[env, agent]``: each agent's place in its group."""
        if not self._named and (agents := frame.acting.shape[1]) != len(self._places):
            raise ValueError(
                f"group {self.group.name!r} has agent_ids for {len(self._places)} agents, got {agents}. "
                f"For one agent, name it: group={self.group.names[0]!r}"
            )
        return self._places.expand(frame.acting.shape)

    def reply(
        self, view: View, values: Sequence[Tensor], actor_memory: Tensor | None, *, traced: bool = False
    ) -> Nested:
        """The env's action for the module's `values`. The agents that act now remember this step.

        Code that is being `traced` cannot raise an error, and all its agents act.
        """
        module, flow, memory = self.module, view.flow, view.memory
        if not traced and flow.mask is not None and (view.own_mask or not flow.training):  # The env checks its own.
            module.rules.require_choices(values, flow.mask, flow.acting)
        flow.action = module.fit.to_env(module.task.heads.join(module.rules.clamp(values)))
        module.pipeline.to_env(flow, memory)
        if actor_memory is not None:
            memory["actor"] = actor_memory
        if module.pipeline.uses_previous:
            memory["prev_action"] = spaces.features(self.group.action_space, flow.action)
            memory["prev_reward"] = torch.zeros_like(memory["prev_reward"])
        if traced:
            self.memory = {name: memory[name] for name in self.memory}
        else:
            self.memory = {name: nested.select(flow.acting, memory[name], old) for name, old in self.memory.items()}
        return self.rules.clamped(flow.action) if module.pipeline.changes_actions else flow.action

    def play(
        self,
        frame: Frame,
        generator: torch.Generator,
        *,
        deterministic: bool,
        masked: bool = True,
        previous: Tensors | None = None,
        step: Step | None = None,
        training: bool = False,
    ) -> Nested:
        """Actions for this runner's share of a frame. A heuristic needs the whole `step`."""
        if self.player is None:
            key = generator if training else [int(torch.randint(2**62, (), generator=generator, device=self._device))]
            if self.guide is not None and (view := self.guide.see(frame)).own_mask:
                frame = replace(frame, mask=view.flow.mask)
            return self.rules.draw(frame, key)
        if isinstance(self.player, str):
            if step is None:
                raise ValueError(f"a heuristic plays group {self.group.name!r}, so call the policy with a Step")
            action = scenario_of(step, "a heuristic").heuristic()()[self.group.name]
            return self.share(self.rules.checked(action, step[self.group.name].acting.to(self._device)))
        assert not isinstance(self.player, Partners)
        if not isinstance(self.player, PolicyModule):
            return self.rules.checked(self.player(frame), frame.acting)
        view = self.see(frame, masked=masked, previous=previous)
        actor, draws = self.module.actor, None if deterministic else generator
        if self._named and actor.copies > 1 and frame.acting.shape[1] == 1:  # The other networks get the same inputs.
            member = self.module.member_for(self.group, int(self._places[0]))
            chosen = actor.act(view.batch.map(lambda x: x[:, [0] * actor.copies]), draws)
            return self.reply(view, *nested.apply(lambda x: x[:, member : member + 1], chosen))
        if self.columns is None or actor.copies != self.group.size or self.module.teamwork:
            self.require_team(frame)
            return self.reply(view, *actor.act(view.batch, draws))
        # Each agent of the group has its own weights. Those of the agents that others play get stand-in inputs.
        sources = [list(self.columns).index(i) if i in self.columns else 0 for i in range(self.group.size)]
        return self.reply(view, *self.share(actor.act(view.batch.map(lambda x: x[:, sources]), draws)))


def locate_for(runners: Sequence[PolicyRunner], step: Step) -> None:
    """Give `step` its agents' positions, if any of the `runners` acts by them."""
    if any(module.takes_links and module.task.link_range is not None for module in modules_of(runners)):
        locate(step)


def modules_of(runners: Sequence[PolicyRunner]) -> list[PolicyModule]:
    return [each.player for runner in runners for each in runner.members if isinstance(each.player, PolicyModule)]


def someone_waits(agents: Frame) -> bool:
    """Compiled code takes it that none does, and is refused if one did."""
    return agents.alive is not agents.acting and finds(agents.alive & ~agents.acting)


def turns_error(what: str, advice: str = "") -> PairingError:
    return PairingError(f"{what} needs agents that act at once, but these take turns{advice}")


def gather(runners: Sequence[PolicyRunner], parts: Sequence[Any]) -> Nested:
    """A whole group's value from each of its runners' `parts`."""
    if len(runners) == 1:
        return parts[0]
    columns = [column for runner in runners for column in runner.columns or ()]
    order = sorted(range(len(columns)), key=columns.__getitem__)
    return nested.apply(lambda *each: torch.cat(each, 1)[:, order], *parts)
