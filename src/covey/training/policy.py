"""A trained policy: a player for every agent, behind one small interface."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from covey.core import nested, options, seeds, sets, spaces
from covey.core.nested import Nested, Tensors
from covey.core.step import Frame, Group, Step, heads_of
from covey.training.config import RunConfig
from covey.training.pilot import Pilot, Player, Seat, gather, seats_for


class Policy:
    """What `covey.train` and `covey.load` return.

    It takes raw observations and gives actions that are ready for the env, and never illegal. Acting is
    deterministic unless ``deterministic=False``. `group` names a group or one agent, and may be left out when
    there is only one group. Memory and stacked frames advance with each call, for the agents that act.
    """

    def __init__(self, config: RunConfig, device: torch.device) -> None:
        self._config = config
        self.device = device
        self._pilots: dict[str, Pilot] = {}
        self._players: dict[str, list[Player]] = {name: [None] * group.size for name, group in config.groups.items()}
        with seeds.initializing(config.seed, "actors"):
            for name, role in config.roles.items():
                player: Player = role.script.source if role.script else None
                if role.algo is not None:
                    player = self._pilots[name] = Pilot(role, config.groups[next(iter(role.seats))], device)
                    if role.weights is not None:
                        load_module(player, role.weights)
                for group, columns in role.seats.items():
                    for column in columns:
                        self._players[group][column] = player
        self._modules = nn.ModuleList(self._pilots.values())
        self._sit(config.seed)

    @property
    def groups(self) -> Mapping[str, Group]:
        """The groups it was trained for. With shared weights, it also serves teams of other sizes."""
        return self._config.groups

    @torch.no_grad()
    def __call__(self, step: Step, *, deterministic: bool = True, allow_unmasked: bool = False) -> dict[str, Nested]:
        """Every group's actions, ready for `Env.step`. It follows turns, rewards and restarts by itself."""
        if not isinstance(step, Step):
            raise ValueError(f"a policy is called with a Step, got a {type(step).__name__}. For tensors, use act")
        actions = {}
        for name, given in step.items():
            seats = self._seats_of(name)
            frame = self._read(seats, given.obs, given.mask, allow_unmasked, given)
            parts = []
            for seat in seats:
                share = seat.share_of(frame)
                if seat.memory:
                    seat.earn(share)
                    ended = share.terminated | share.truncated
                    seat.forget(ended if step.first is None else ended | step.first.to(self.device)[:, None])
                parts.append(self._play(seat, share, deterministic))
            actions[name] = nested.apply(lambda part: part.to(step.done.device), gather(seats, parts))
        return actions

    @torch.no_grad()
    def act(
        self,
        obs: Nested,
        mask: Nested = None,
        *,
        group: str | None = None,
        deterministic: bool = True,
        prev_action: Nested = None,
        prev_reward: Any = None,
        allow_unmasked: bool = False,
    ) -> Nested:
        """Actions ``[env, agent, ...]`` for observations and masks of that shape.

        A policy trained with masks refuses to act without one, unless `allow_unmasked`. For one that takes
        `prev_action` and `prev_reward` as inputs, they default to its own last action, and to 0.
        """
        seats = self._seats_of(group)
        frame = self._read(seats, obs, mask, allow_unmasked)
        previous = self._previous(seats[0].group, frame, prev_action, prev_reward)
        return gather(seats, [self._play(s, s.share_of(frame), deterministic, s.share(previous)) for s in seats])

    def act_single(
        self,
        obs: Nested,
        mask: Nested = None,
        *,
        group: str | None = None,
        deterministic: bool = True,
        prev_action: Nested = None,
        prev_reward: Any = None,
        allow_unmasked: bool = False,
    ) -> Nested:
        """`act` for one agent's observation and mask, as its env gives them. The action comes back as numpy."""
        seats = self._seats_of(group)
        if len(seats) > 1:
            raise ValueError(f"several policies play this group, so name the agent: group={seats[0].group.names[0]!r}")
        team = seats[0].group
        given = team.raw.mask_in(obs) if mask is None else mask
        mask = heads_of(team).conform_mask(given, (), self.device, "mask")
        inputs = {
            "obs": spaces.conform(_space_for(seats, team.raw.strip(obs)), team.raw.strip(obs), (), self.device, "obs"),
            "mask": nested.apply(torch.logical_not, mask) if team.raw.inverted else mask,
            "prev_action": None
            if prev_action is None
            else spaces.conform(team.action_space, prev_action, (), self.device, "prev_action"),
            "prev_reward": None
            if prev_reward is None
            else spaces.as_tensor(prev_reward, (), self.device, "prev_reward"),
        }
        batch = nested.apply(lambda x: x[None, None], inputs)
        action = self.act(**batch, group=group, deterministic=deterministic, allow_unmasked=allow_unmasked)
        return nested.apply(lambda x: x.cpu().numpy()[0, 0], action)

    @torch.no_grad()
    def log_prob(
        self,
        obs: Nested,
        action: Nested,
        mask: Nested = None,
        *,
        group: str | None = None,
        prev_action: Nested = None,
        prev_reward: Any = None,
        allow_unmasked: bool = False,
    ) -> Tensor:
        """``[env, agent]``: how likely ``act(..., deterministic=False)`` would be to choose `action` now.

        It is minus infinity for an illegal action. For a Box it is the density, before clamping to the range.
        """
        seats = self._seats_of(group)
        frame, space = self._read(seats, obs, mask, allow_unmasked), seats[0].group.action_space
        previous = self._previous(seats[0].group, frame, prev_action, prev_reward)
        action, parts = spaces.conform(space, action, tuple(frame.acting.shape), self.device, "action"), []
        for seat in seats:
            if not isinstance(seat.player, Pilot):
                raise ValueError("log_prob has no figure for a random or scripted agent: name another with group=")
            seat.require_team(seat.share_of(frame))
            kept = seat.memory
            flow, memory, *_ = seat.see(seat.share_of(frame), previous=seat.share(previous))
            seat.memory = kept  # Even a batch of another size must not disturb an episode.
            own, log_jacobian = seat.pilot.pipeline.undo_action(seat.share(action))
            values = seat.pilot.rules.read(own, flow.acting, clamp=False)
            parts.append(seat.pilot.actor.log_prob(flow.obs, flow.mask, memory.get("actor"), values) + log_jacobian)
        result: Tensor = gather(seats, parts)
        return result

    def reset(self, where: Any = None) -> None:
        """Clear memory and stacked frames: in every env, or in those `where` (bool ``[env]``) is true."""
        for seat in (seat for seats in self._seats.values() for seat in seats if seat.memory):
            if where is None:
                seat.memory = {}
            else:
                envs = len(next(iter(seat.memory.values())))
                seat.forget(spaces.as_tensor(where, (envs,), self.device, "where").bool()[:, None])

    def __repr__(self) -> str:
        return f"<covey.Policy: {self._config.algo.name} on {self._config.env}>"

    def _sit(self, seed: int) -> None:
        self._generator = seeds.generator(seed, "acting", self.device)
        self._masked = True
        self._seats = {name: seats_for(self.groups[name], each, self.device) for name, each in self._players.items()}

    def _fork(self, seed: int, players: Mapping[str, list[Player]] | None = None, *, masked: bool = True) -> "Policy":
        """The same weights, with memories and random draws of their own."""
        fork = copy.copy(self)
        fork._players = dict(players or self._players)
        fork._sit(seed)
        fork._masked = masked
        return fork

    def _play(self, seat: Seat, frame: Frame, deterministic: bool, previous: Tensors | None = None) -> Nested:
        own = isinstance(seat.player, Pilot) and seat.player.role.learns and seat.player in self._pilots.values()
        masked = self._masked or not own
        return seat.play(frame, self._generator, deterministic=deterministic, masked=masked, previous=previous)

    def _seats_of(self, name: str | None) -> list[Seat]:
        if name is None:
            if len(self.groups) > 1:
                raise ValueError(f"this policy has several groups, so pass group=: one of {list(self.groups)}")
            name = next(iter(self.groups))
        if name not in self._seats:
            group, column = find_agent(self.groups, name)
            self._seats[name] = [Seat(self.groups[group], None, self._players[group][column], self.device)]
        return self._seats[name]

    def _read(self, seats: list[Seat], obs: Nested, mask: Nested, unmasked: bool, given: Frame | None = None) -> Frame:
        """A checked frame on our device. Without a `given` one, every agent is acting."""
        group, name = seats[0].group, f"group {seats[0].group.name!r}"
        space = _space_for(seats, obs)
        batch = spaces.batch_shape(space, obs, f"{name}: obs")
        if len(seats) > 1 and batch[1] != group.size:
            raise ValueError(f"several policies share the {group.size} agents of {name}, but obs has {batch[1]}")
        if mask is None and group.name in self._config.masked and self._config.use_masks and not unmasked:
            raise ValueError(f"{name} was trained with action masks: pass mask=, or allow_unmasked=True")
        obs = spaces.conform(space, obs, batch, self.device, f"{name}: obs")
        obs = nested.apply(lambda part: part.float() if part.is_floating_point() else part, obs)
        require_finite(obs, f"{name}: obs")
        spaces.require_choices_within(group.observation_space, obs, f"{name}: obs")
        everyone = torch.ones(batch, dtype=torch.bool, device=self.device)
        frame = Frame.start(
            obs, heads_of(group).conform_mask(mask, batch, self.device, f"{name}: mask"), everyone, everyone
        )
        for field in ("alive", "acting", "reward", "terminated", "truncated") if given else ():
            setattr(frame, field, getattr(given, field).to(self.device))
        return frame

    def _previous(self, group: Group, frame: Frame, action: Nested, reward: Any) -> Tensors:
        batch, previous = tuple(frame.acting.shape), {}
        if action is not None:
            action = spaces.conform(group.action_space, action, batch, self.device, "prev_action")
            previous["prev_action"] = spaces.features(group.action_space, action)
        if reward is not None:
            previous["prev_reward"] = spaces.as_tensor(reward, batch, self.device, "prev_reward").float()
        return previous


def _space_for(seats: list[Seat], obs: Nested) -> spaces.Space:
    space = seats[0].group.observation_space
    return sets.fitted(space, obs, "obs") if pools_sets(seats) else space


def pools_sets(seats: list[Seat]) -> bool:
    pilots = [seat.player for seat in seats if isinstance(seat.player, Pilot)]
    return bool(pilots) and all(pilot.pools for pilot in pilots)


def find_agent(groups: Mapping[str, Group], name: Any) -> tuple[str, int]:
    """The group and column of an agent, by covey's name for it or else its own library's."""
    for names in ("names", "ids"):
        for key, group in groups.items():
            if name in getattr(group, names):
                return key, getattr(group, names).index(name)
    agents = [str(agent) for group in groups.values() for agent in (*group.names[:8], *group.ids[:8])]
    raise options.unknown("group or agent", name, [*groups, *agents])


def require_finite(obs: Nested, name: str, where: Tensor | None = None) -> None:
    """`where` is ``[env, agent]``; by default everywhere."""
    for part in nested.tensors(obs):
        if part.is_floating_point() and not math.isfinite(part.sum()):
            bad = (~part.isfinite()).nonzero()
            if len(bad := bad if where is None else bad[where[bad[:, 0], bad[:, 1]]]):
                raise ValueError(f"{name} must be finite, not NaN or infinity, but is not at {bad[0].tolist()}")


def load_module(module: nn.Module, saved: Mapping[str, Tensor]) -> None:
    module.load_state_dict(nested.unflatten(saved, like=dict(module.state_dict())))
