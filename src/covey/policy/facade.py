"""A trained policy: a player for every agent, behind one small interface."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from covey.core import spaces
from covey.core.actions import as_members
from covey.core.step import Frame, Group, Step, heads_of
from covey.policy.inspection import Inspection, each_tensor, inspect_step, inspect_view
from covey.policy.mapping import PolicyMapping, find_agent, space_for
from covey.policy.module import PolicyModule
from covey.policy.runner import PolicyRunner, View, gather
from covey.util import nested
from covey.util.nested import Nested, Tensors
from covey.util.torch_mode import standard_mode


class Policy:
    """What `covey.train` and `covey.load` return.

    It takes raw observations and gives actions that are ready for the env, and never illegal. Acting is
    deterministic unless ``deterministic=False``. `group` names a group or one agent, and may be left out when
    there is only one group. Memory and stacked frames advance with each call, for the agents that act.
    """

    def __init__(self, mapping: PolicyMapping) -> None:
        self._mapping = mapping
        self.device = mapping.device

    @property
    def groups(self) -> Mapping[str, Group]:
        """The groups it was trained for. With shared weights, it also serves teams of other sizes."""
        return self._mapping.config.groups

    @standard_mode()
    def __call__(self, step: Step, *, deterministic: bool = True, allow_unmasked: bool = False) -> dict[str, Nested]:
        """Every group's actions, ready for `Env.step`. It follows turns, rewards and restarts by itself."""
        if not isinstance(step, Step):
            raise ValueError(f"a policy is called with a Step, got a {type(step).__name__}. For tensors, use act")
        return self._mapping(step, deterministic=deterministic, allow_unmasked=allow_unmasked)

    @standard_mode()
    @torch.no_grad()
    def act(
        self,
        obs: Nested,
        mask: Nested = None,
        *,
        group: str | None = None,
        deterministic: bool = True,
        alive: Any = None,
        links: Any = None,
        prev_action: Nested = None,
        prev_reward: Any = None,
        allow_unmasked: bool = False,
    ) -> Nested:
        """Actions ``[env, agent, ...]`` for observations and masks of that shape.

        A policy trained with masks refuses to act without one, unless `allow_unmasked`. For one that takes
        `prev_action` and `prev_reward` as inputs, they default to its own last action, and to 0. A team encoder is
        told who is `alive`: bool ``[env, agent]``, and by default everyone. With a `link_range`, it needs the `links`
        too: bool ``[env, agent, agent]``, true where the first agent hears the second.
        """
        runners, frame, previous = self._read(group, obs, mask, allow_unmasked, alive, links, prev_action, prev_reward)
        parts = [self._mapping.play(r, r.share_of(frame), deterministic, r.share(previous)) for r in runners]
        return runners[0].rules.narrowed(gather(runners, parts))

    @standard_mode()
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
        batch = self._batch_of_one(group, obs, mask, prev_action, prev_reward)
        action = self.act(**batch, group=group, deterministic=deterministic, allow_unmasked=allow_unmasked)
        return spaces.map_parts(self._mapping.runners_of(group)[0].group.action_space, action, "action", _member)

    @standard_mode()
    @torch.no_grad()
    def log_prob(
        self,
        obs: Nested,
        action: Nested,
        mask: Nested = None,
        *,
        group: str | None = None,
        alive: Any = None,
        links: Any = None,
        prev_action: Nested = None,
        prev_reward: Any = None,
        allow_unmasked: bool = False,
    ) -> Tensor:
        """How likely ``act(..., deterministic=False)`` would be to choose `action` now. Memory does not advance.

        It is ``[env, agent]``, or one number for a single observation as `act_single` takes it. It is minus infinity
        for an illegal action. For a Box it is the density, before clamping to the range.
        """
        space = self._mapping.runners_of(group)[0].group.action_space
        if self._is_single(group, obs):
            batch = self._batch_of_one(group, obs, mask, prev_action, prev_reward)
            batch["action"] = nested.apply(_lone, spaces.conform(space, action, (), self.device, "action"))
            return self.log_prob(**batch, group=group, allow_unmasked=allow_unmasked)[0, 0]
        runners, frame, previous = self._read(group, obs, mask, allow_unmasked, alive, links, prev_action, prev_reward)
        action, parts = spaces.conform(space, action, tuple(frame.acting.shape), self.device, "action"), []
        for runner in runners:
            view = _look(runner, frame, previous)
            values, log_jacobian = runner.module.values_of(runner.share(action), view.flow.acting)
            parts.append(runner.module.actor.log_prob(view.batch, values).float() + log_jacobian)
        result: Tensor = gather(runners, parts)
        return result

    @standard_mode()
    @torch.no_grad()
    def inspect(
        self,
        obs: Nested | Step,
        mask: Nested = None,
        *,
        group: str | None = None,
        alive: Any = None,
        links: Any = None,
        prev_action: Nested = None,
        prev_reward: Any = None,
        allow_unmasked: bool = False,
    ) -> Inspection:
        """The probabilities and values behind the action that would be taken now. Memory does not advance.

        `obs` is as for `act` or `act_single`, or is a `Step`, which a central critic needs in order to give a value.
        """
        if isinstance(obs, Step):
            if any(each is not None for each in (mask, alive, links, prev_action, prev_reward)):
                raise ValueError("a Step has its own masks, lives and rewards, so inspect takes only group beside it")
            return self._inspect_step(obs, group, allow_unmasked)
        if self._is_single(group, obs):
            batch = self._batch_of_one(group, obs, mask, prev_action, prev_reward)
            return each_tensor(lambda x: x[0, 0], self.inspect(**batch, group=group, allow_unmasked=allow_unmasked))
        runners, frame, previous = self._read(group, obs, mask, allow_unmasked, alive, links, prev_action, prev_reward)
        views = [_look(runner, frame, previous) for runner in runners]
        parts = [inspect_view(self._mapping, runner.module, view) for runner, view in zip(runners, views, strict=True)]
        return each_tensor(lambda *each: gather(runners, each), *parts)

    def reset(self, where: Any = None) -> None:
        """Clear memory and stacked frames: in every env, or in those `where` (bool ``[env]``) is true."""
        for runner in (runner for runners in self._mapping.runners.values() for runner in runners if runner.memory):
            if where is None:
                runner.memory = {}
            else:
                envs = len(next(iter(runner.memory.values())))
                restarted = spaces.as_tensor(where, (envs,), self.device, "where").bool()
                runner.forget(restarted[:, None], restarted)

    def __repr__(self) -> str:
        config = self._mapping.config
        return f"<covey.Policy: {config.algo_spec.name} on {config.env}>"

    def _inspect_step(self, step: Step, name: str | None, allow_unmasked: bool) -> Inspection:
        runners, column = self._mapping.runners_of(name), None
        if name is not None and name not in self.groups:
            group, column = find_agent(self.groups, name)
            runners = [each for each in self._mapping.runners[group] if column in (each.columns or [column])]
        _require_networks(runners)
        parts = [inspect_step(self._mapping, step, runner, allow_unmasked=allow_unmasked) for runner in runners]
        if column is None:
            return each_tensor(lambda *each: gather(runners, each), *parts)
        index = list(runners[0].columns).index(column) if runners[0].columns else column
        return each_tensor(lambda x: x[:, index : index + 1], *parts)

    def _read(
        self, name: str | None, obs: Nested, mask: Nested, unmasked: bool, *given: Any
    ) -> tuple[list[PolicyRunner], Frame, Tensors]:
        """The runners of a group or agent, a frame for them, and what was given of their previous step."""
        runners, (alive, links, action, reward) = self._mapping.runners_of(name), given
        if name is not None and name not in self.groups:
            _require_no_team_encoder(runners[0])
        frame, space = self._mapping.read(runners, obs, mask, unmasked), runners[0].group.action_space
        batch, previous = tuple(frame.acting.shape), {}
        if alive is not None:
            frame.alive = frame.acting = spaces.as_tensor(alive, batch, self.device, "alive").bool()
        if links is not None:
            if not any(isinstance(each.player, PolicyModule) and each.player.takes_links for each in runners):
                raise ValueError("links are for a policy with communication, or whose team_encoder takes them")
            previous["links"] = spaces.as_tensor(links, (*batch, batch[1]), self.device, "links").bool()
        if action is not None:
            action = spaces.conform(space, action, batch, self.device, "prev_action")
            previous["prev_action"] = spaces.features(space, action)
        if reward is not None:
            previous["prev_reward"] = spaces.as_tensor(reward, batch, self.device, "prev_reward").float()
        return runners, frame, previous

    def _is_single(self, name: str | None, obs: Nested) -> bool:
        """Whether `obs` is one agent's, as its env gives it."""
        group = self._mapping.runners_of(name)[0].group
        with contextlib.suppress(ValueError, KeyError, IndexError, TypeError):
            part = spaces.split(group.observation_space, group.raw.strip(obs), "obs")[0]
            axes = part.ndim if isinstance(part, Tensor) else np.ndim(part)
            return axes == len(next(spaces.leaves(group.observation_space))[1].shape or ())
        return False

    def _batch_of_one(self, name: str | None, obs: Nested, mask: Nested, action: Nested, reward: Any) -> dict[str, Any]:
        """Keywords for `act`, from one agent's inputs."""
        runners, device = self._mapping.runners_of(name), self.device
        group = runners[0].group
        if len(runners) > 1:
            raise ValueError(f"several policies play this group, so name the agent: group={group.names[0]!r}")
        _require_no_team_encoder(runners[0])
        mask = heads_of(group).conform_mask(group.raw.mask_in(obs) if mask is None else mask, (), device, "mask")
        inputs = {
            "obs": spaces.conform(space_for(runners, group.raw.strip(obs)), group.raw.strip(obs), (), device, "obs"),
            "mask": nested.apply(torch.logical_not, mask) if group.raw.inverted else mask,
        }
        if action is not None:
            inputs["prev_action"] = spaces.conform(group.action_space, action, (), device, "prev_action")
        if reward is not None:
            inputs["prev_reward"] = spaces.as_tensor(reward, (), device, "prev_reward")
        batch: dict[str, Any] = nested.apply(_lone, inputs)
        return batch


def mapping_of(policy: Policy) -> PolicyMapping:
    return policy._mapping


def _lone(part: Tensor) -> Tensor:
    return part[None, None]


def _member(leaf: spaces.Leaf, part: Tensor) -> Any:
    """The one item of ``[1, 1, ...]``. As in Gymnasium's samples, only a Discrete's is not an array."""
    array = part.cpu().numpy()
    array = as_members(leaf, array) if array.dtype == leaf.dtype else array
    return array[0, 0] if isinstance(leaf, Discrete) else array[0, 0, ...]


def _look(runner: PolicyRunner, frame: Frame, previous: Tensors) -> View:
    """Even a batch of another size must not disturb an episode."""
    _require_networks([runner])
    runner.require_team(share := runner.share_of(frame))
    return runner.copy().see(share, previous=runner.share(previous))


def _require_networks(runners: Sequence[PolicyRunner]) -> None:
    if not all(isinstance(runner.player, PolicyModule) for runner in runners):
        raise ValueError("there is no figure for a random or scripted agent: name another with group=")


def _require_no_team_encoder(runner: PolicyRunner) -> None:
    if isinstance(runner.player, PolicyModule) and runner.player.teamwork:
        raise ValueError(
            f"this policy has {runner.player.teamwork}, so one agent cannot act alone: "
            "give act the whole team's observations, [env, agent, ...], or call the policy with a Step"
        )
