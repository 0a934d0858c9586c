"""A multi-agent batch, as the single-agent envs that Gymnasium and Stable-Baselines3 know: its sub-envs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from torch import Tensor

from covey.adapters.hosts import hosted_env
from covey.core import spaces
from covey.core.env import Env, can_cut_short
from covey.core.step import Step, heads_of
from covey.util import nested
from covey.util.nested import Nested


class SubEnvs(hosted_env.HostedEnv):
    """Each agent of each env is a sub-env; or if `joint`, each env is, with all its agents and their mean reward.

    An agent's sub-env lasts as long as its env's episode. While it is not acting, its actions are ignored.
    """

    def __init__(self, spec: hosted_env.HostedEnvSpec, *, joint: bool) -> None:
        super().__init__(spec)
        env = self.env
        groups, agents = list(env.groups.values()), sum(group.size for group in env.groups.values())
        self._joint, self.per_env = joint and agents > 1, 1 if joint else agents
        self.count = env.num_envs * self.per_env
        self.masked = any(frame.mask is not None for frame in self.now.values())
        self.observation_space, self.action_space = groups[0].observation_space, groups[0].action_space
        if self._joint:
            self.observation_space = _by_group(env, [_together(g.observation_space, g.size) for g in groups])
            self.action_space = _by_group(env, [_together(g.action_space, g.size) for g in groups])
        elif any((g.observation_space, g.action_space) != (self.observation_space, self.action_space) for g in groups):
            raise ValueError(
                f"one policy cannot play each agent, as the groups {list(env.groups)} have different spaces. "
                "Pass joint=True, or use a multi-agent trainer"
            )

    def obs(self, step: Step) -> Nested:
        space, each = self.observation_space, [frame.obs for frame in step.values()]
        if not self._joint:
            return hosted_env.arrays(space, nested.apply(_side_by_side, *each))
        value = each[0] if len(each) == 1 else dict(zip(step, each, strict=True))
        return hosted_env.arrays(space, _reshaped(space, value, self.count))

    def mask(self, step: Step) -> np.ndarray:
        """Bool ``[sub-env, choice]``: the masks of the heads of `action_space`, end to end."""
        if not self._joint:
            tables = [hosted_env.flat_mask(self.env.groups[name], frame) for name, frame in step.items()]
            return _side_by_side(*tables).numpy(force=True)
        tables = [step.done.new_ones(self.count, 0)]
        for name, group in self.env.groups.items():  # The joint space runs through the leaves, and then the agents.
            heads = heads_of(group)
            legal = heads.join_masks(hosted_env.legal_choices(group, step[name]))
            for part in spaces.split(group.action_space, legal, "mask") if legal is not None else ():
                tables += [] if part is None else [torch.cat(nested.tensors(part), -1).flatten(1)]
        return torch.cat(tables, 1).numpy(force=True)

    def play(self, action: Nested) -> tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        """Take a step, which is then `now`. Gives the reward, terminated, truncated and info, ``[sub-env, ...]``."""
        step = self.step(self._actions(action))
        terminated, truncated = hosted_env.endings(step)
        reward = _side_by_side(*(frame.reward for frame in step.values()))
        if self._joint:
            reward = reward.view(self.count, -1).mean(1)
        else:
            truncated = _side_by_side(*(frame.truncated & step.done[:, None] for frame in step.values()))
            terminated = step.done.repeat_interleave(self.per_env) & ~truncated
        info = {key: value.repeat(self.per_env, 0) for key, value in hosted_env.plain_info(step).items()}
        return reward.numpy(force=True), terminated.numpy(force=True), truncated.numpy(force=True), info

    def _actions(self, action: Nested) -> dict[str, Nested]:
        env = self.env
        action = spaces.conform(self.action_space, action, (self.count,), env.device, "action")
        action = spaces.map_parts(  # Stable-Baselines3 gives bits as floats.
            self.action_space, action, "action", lambda leaf, x: x.long() if isinstance(leaf, MultiBinary) else x
        )
        actions, start = {}, 0
        for name, group in env.groups.items():
            if self._joint:
                own = action if len(env.groups) == 1 else action[name]
                actions[name] = _reshaped(group.action_space, own, env.num_envs, group.size)
            else:
                columns, start = slice(start, start + group.size), start + group.size
                actions[name] = nested.apply(lambda x, c=columns: x.unflatten(0, (env.num_envs, -1))[:, c], action)
        return actions


class NextStepSubEnvs(SubEnvs):
    """For Gymnasium's next-step and disabled modes, it turns the env's `auto_reset` off.

    A finished env spends the next step on restarting, if it `restarts`; or else waits for a reset.
    """

    def __init__(self, spec: hosted_env.HostedEnvSpec, *, joint: bool, restarts: bool) -> None:
        super().__init__(spec, joint=joint)
        if not can_cut_short(self.env):
            raise ValueError("these envs cannot wait for each other, so autoreset_mode must be 'SameStep'")
        self.env.auto_reset, self._restarts = False, restarts

    def step(self, actions: Mapping[str, Nested]) -> Step:
        due = self.now.done
        if not self._restarts and due.any():
            raise ValueError("an episode has ended, and autoreset_mode is 'Disabled': reset it, with a reset_mask")
        step = super().step(actions)
        if due.any():
            step = _begun(due, self.env.reset(due), step)
        frames = {  # The last observation goes with its own mask, as it does in `Step.final`.
            name: replace(frame, acting=frame.acting | (step.done[:, None] & (frame.terminated | frame.truncated)))
            for name, frame in step.items()
        }
        self.now = replace(step, frames=frames)
        return self.now


def _begun(where: Tensor, fresh: Step, step: Step) -> Step:
    """`step`, in which the envs `where` were held, with the start of their `fresh` episodes."""
    frames = {
        name: replace(
            fresh[name],
            obs=nested.apply(partial(nested.select, where), fresh[name].obs, frame.obs),
            reward=frame.reward,
            terminated=frame.terminated,
            truncated=frame.truncated,
        )
        for name, frame in step.items()
    }
    return replace(fresh, frames=frames, info=step.info)


def _side_by_side(*groups: Tensor) -> Tensor:
    return (groups[0] if len(groups) == 1 else torch.cat(groups, 1)).flatten(0, 1)


def _reshaped(space: spaces.Space, value: Nested, *batch: int) -> Nested:
    return spaces.map_parts(space, value, "value", lambda leaf, part: part.reshape(*batch, *leaf.shape))


def _by_group(env: Env, each: Sequence[spaces.Space]) -> spaces.Space:
    return each[0] if len(each) == 1 else Dict(list(zip(env.groups, each, strict=True)))


def _together(space: spaces.Space, count: int) -> spaces.Space:
    """The space of `count` agents. Vectors and choices are joined end to end, and anything larger is stacked."""

    def repeat(value: Any) -> np.ndarray:
        return np.tile(value, count) if np.ndim(value) <= 1 else np.stack([value] * count)

    def joined(leaf: Any) -> spaces.Space:
        if isinstance(leaf, Box):
            return Box(repeat(leaf.low), repeat(leaf.high), dtype=leaf.dtype.type)
        if isinstance(leaf, MultiBinary):
            shape = repeat(np.zeros(leaf.shape)).shape
            return MultiBinary(shape[0] if len(shape) == 1 else shape)
        return MultiDiscrete(repeat(leaf.n if isinstance(leaf, Discrete) else leaf.nvec), start=repeat(leaf.start))

    return spaces.rebuild(space, [joined(leaf) for _, leaf in spaces.leaves(space)])
