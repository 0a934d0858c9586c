"""TorchRL's `EnvBase`, with its multi-agent layout: each group is a nested tensordict, ``[env, agent]``."""

from collections.abc import Mapping
from typing import Any

import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from tensordict import TensorDict
from torchrl import data
from torchrl.envs import EnvBase

from covey.adapters.hosts import hosted_env
from covey.adapters.hosts.infos import Infos
from covey.core import spaces
from covey.core.step import Step
from covey.util.nested import Nested

_ENDINGS = ("done", "terminated", "truncated")


class TorchRLEnv(EnvBase):  # type: ignore[misc]
    def __init__(self, spec: hosted_env.HostedEnvSpec) -> None:
        env = spec.env
        super().__init__(device=env.device, batch_size=(env.num_envs,))
        self._hosted = hosted_env.HostedEnv(spec)
        self._infos = Infos(self._hosted)
        self._next_seed: int | None = None
        self.group_map = {name: list(group.names) for name, group in env.groups.items()}
        self.n_agents = sum(group.size for group in env.groups.values())
        envs, first = (env.num_envs,), self._hosted.now
        seen, actions, rewards = (data.Composite(shape=envs, device=env.device) for _ in range(3))
        endings = data.Composite({key: _flags(*envs, 1) for key in _ENDINGS}, shape=envs, device=env.device)
        for name, group in env.groups.items():
            batch = (*envs, group.size)
            own = {"observation": _spec(group.observation_space, batch), "acting": _flags(*batch, 1)}
            if first[name].mask is not None:
                own["action_mask"] = _flags(*hosted_env.flat_mask(group, first[name]).shape)
            if info := {key: _like(zeros) for (owner, key), zeros in self._infos.blank.items() if owner == name}:
                own["info"] = data.Composite(info, shape=batch)
            seen[name] = data.Composite(own, shape=batch)
            actions[name] = data.Composite(action=_spec(group.action_space, batch), shape=batch)
            rewards[name] = data.Composite(reward=data.Unbounded((*batch, 1)), shape=batch)
            endings[name] = data.Composite({key: _flags(*batch, 1) for key in _ENDINGS}, shape=batch)
        if env.state_space is not None:
            seen["state"] = _spec(env.state_space, envs)
        self.observation_spec, self.action_spec, self.reward_spec = seen, actions, rewards
        self.done_spec = endings

    def render(self, *arguments: Any, **keywords: Any) -> Any:
        return self._hosted.env.render(*arguments, **keywords)

    def close(self, **keywords: Any) -> None:
        self._hosted.env.close()
        super().close(**keywords)

    def _set_seed(self, seed: int | None) -> None:
        self._next_seed = None if seed is None else seed % 2**32

    def _reset(self, tensordict: Any = None, **keywords: Any) -> Any:
        where = None if tensordict is None else tensordict.get("_reset", None)
        seed = None
        if where is None or where.all():
            seed, self._next_seed = self._next_seed, None
        step = self._hosted.reset(None if where is None else where.view(-1), seed)
        return self._pack(step, {})  # TorchRL adds the endings, all false.

    def _step(self, tensordict: Any) -> Any:
        groups = self._hosted.env.groups
        step = self._hosted.step({k: _plain(g.action_space, tensordict.get((k, "action"))) for k, g in groups.items()})
        packed = self._pack(step.final or step, step.info).update(_endings(*hosted_env.endings(step)))
        for name, frame in step.items():  # An episode's end is every agent's, even one who is not there.
            terminated = frame.terminated | (step.done[:, None] & ~frame.truncated)
            packed[name].update({"reward": frame.reward[..., None], **_endings(terminated, frame.truncated)})
        return packed

    def _pack(self, step: Step, info: Mapping[str, Any]) -> Any:
        env, entries = self._hosted.env, {}
        for name, group in env.groups.items():
            frame = step[name]
            own = {"observation": _keyed(group.observation_space, frame.obs), "acting": frame.acting[..., None]}
            if frame.mask is not None:
                own["action_mask"] = hosted_env.flat_mask(group, frame)
            entries[name] = TensorDict(own, frame.acting.shape, self.device)
        if env.state_space is not None:
            entries["state"] = _keyed(env.state_space, step.state)
        packed = TensorDict(entries, self.batch_size, self.device)
        for (name, key), value in self._infos.read(env, info).items():
            packed.set((name, "info", key), value)
        return packed


def _endings(terminated: torch.Tensor, truncated: torch.Tensor) -> dict[str, torch.Tensor]:
    flags = (terminated | truncated, terminated, truncated)
    return {key: flag[..., None] for key, flag in zip(_ENDINGS, flags, strict=True)}


def _flags(*shape: int) -> Any:
    return data.Categorical(2, shape, dtype=torch.bool)


def _like(tensor: torch.Tensor) -> Any:
    return _flags(*tensor.shape) if tensor.dtype == torch.bool else data.Unbounded(tensor.shape, dtype=tensor.dtype)


def _spec(space: Any, batch: tuple[int, ...]) -> Any:
    """A Tuple's parts are keyed by their positions, as text. Choices are counted from 0."""
    if isinstance(space, Dict | Tuple):
        return data.Composite({str(key): _spec(part, batch) for key, part in spaces.parts_of(space)}, shape=batch)
    shape = (*batch, *space.shape)
    if isinstance(space, Box):
        low, high = torch.tensor(space.low), torch.tensor(space.high)
        if not space.bounded_below.any() and not space.bounded_above.any():
            return data.Unbounded(shape, dtype=low.dtype)
        if low.dtype == torch.bool:
            return _flags(*shape)
        return data.Bounded(low.expand(shape), high.expand(shape), shape, dtype=low.dtype)
    if isinstance(space, Discrete):
        return data.Categorical(int(space.n), shape)
    if isinstance(space, MultiDiscrete):
        return data.MultiCategorical(torch.tensor(space.nvec), shape, remove_singleton=False)
    return data.Binary(shape=shape, dtype=torch.int8)


def _keyed(space: Any, value: Nested) -> Any:
    if isinstance(space, Dict | Tuple):
        return {str(key): _keyed(part, value[key]) for key, part in spaces.parts_of(space)}
    if isinstance(space, Discrete | MultiDiscrete):
        return value.long() - torch.as_tensor(space.start, device=value.device)
    return value.to(getattr(torch, space.dtype.name))


def _plain(space: spaces.Space, value: Any) -> Nested:
    def make(path: Any, leaf: Any) -> Any:
        part = value.get(tuple(map(str, path))) if path else value
        return part + torch.as_tensor(leaf.start, device=part.device) if hasattr(leaf, "start") else part

    return spaces.assemble(space, make)
