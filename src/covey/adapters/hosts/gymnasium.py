"""Gymnasium's `Env` and `VectorEnv`. ``info["action_mask"]`` is what ``action_space.sample(mask=...)`` takes."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from covey.adapters.hosts import hosted_env
from covey.adapters.hosts.sub_envs import NextStepSubEnvs, SubEnvs
from covey.core.env import Env
from covey.core.step import Step


def metadata_of(env: Env) -> dict[str, Any]:
    return {"render_modes": ["rgb_array"], "render_fps": round(1 / env.dt) if env.dt else 30}


class SingleEnv(hosted_env.Host[SubEnvs], gymnasium.Env[Any, Any]):
    def __init__(self, spec: hosted_env.HostedEnvSpec) -> None:
        self._hosted, self.metadata = SubEnvs(spec, joint=True), metadata_of(spec.env)
        self.observation_space, self.action_space = self._hosted.observation_space, self._hosted.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        step = self._hosted.reset(seed=seed)
        return hosted_env.row((self._hosted.obs(step), _masks(self._hosted, step)), 0)  # type: ignore[no-any-return]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        envs = self._hosted
        reward, terminated, truncated, info = envs.play(hosted_env.stacked(self.action_space, [action]))
        last = envs.now.final or envs.now
        obs, info = hosted_env.row((envs.obs(last), info | _masks(envs, last)), 0)
        return obs, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def action_masks(self) -> np.ndarray:
        """For sb3-contrib."""
        return self._hosted.mask(self._hosted.now)[0]  # type: ignore[no-any-return]


class BatchedEnv(VectorEnv[Any, Any, Any]):
    render_mode = "rgb_array"

    def __init__(self, spec: hosted_env.HostedEnvSpec, *, joint: bool, mode: AutoresetMode) -> None:
        if mode is AutoresetMode.SAME_STEP:
            envs = SubEnvs(spec, joint=joint)
        else:
            envs = NextStepSubEnvs(spec, joint=joint, restarts=mode is AutoresetMode.NEXT_STEP)
        self._hosted, self.autoreset_mode = envs, mode
        self.num_envs, self.metadata = envs.count, metadata_of(spec.env) | {"autoreset_mode": mode}
        self.single_observation_space, self.single_action_space = envs.observation_space, envs.action_space
        self.observation_space = batch_space(envs.observation_space, envs.count)
        self.action_space = batch_space(envs.action_space, envs.count)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        envs, where = self._hosted, None
        if options and "reset_mask" in options:
            chosen = torch.as_tensor(options["reset_mask"], device=envs.env.device).view(-1, envs.per_env)
            if seed is not None or not torch.equal(where := chosen.all(1), chosen.any(1)):
                raise ValueError("reset_mask must take all of an env's agents or none, and cannot go with a seed")
        step = envs.reset(where, seed)
        super().reset(seed=seed)
        return envs.obs(step), _flagged(_masks(envs, step), np.ones(self.num_envs, bool))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        envs, before = self._hosted, self._hosted.now
        reward, terminated, truncated, step_info = envs.play(actions)
        step, done = envs.now, terminated | truncated
        begun = done if envs.env.auto_reset else before.done.numpy(force=True).repeat(envs.per_env)
        info = _flagged(_masks(envs, step), np.ones_like(done)) | _flagged(step_info, ~begun)
        if step.final is not None:
            last, final_obs = envs.obs(step.final), np.full(self.num_envs, None, object)
            for i in done.nonzero()[0]:
                final_obs[i] = hosted_env.row(last, i)
            final_info = _flagged(step_info | _masks(envs, step.final), done)
            info |= _flagged({"final_obs": final_obs, "final_info": final_info}, done)
        return envs.obs(step), reward, terminated, truncated, info

    def render(self) -> Any:
        images = [self._hosted.env.render(i) for i in range(self._hosted.env.num_envs)]
        return tuple(image for image in images for _ in range(self._hosted.per_env))

    def close_extras(self, **keywords: Any) -> None:
        if hasattr(self, "_hosted"):  # Gymnasium 1.2 also closes one that was refused.
            self._hosted.env.close()


def _masks(envs: SubEnvs, step: Step) -> dict[str, Any]:
    return {"action_mask": hosted_env.sampling_mask(envs.action_space, envs.mask(step))} if envs.masked else {}


def _flagged(info: dict[str, Any], where: np.ndarray) -> dict[str, Any]:
    """A vector env's info says, under ``_key``, for which envs each key holds."""
    return info | {f"_{key}": where.copy() for key in info}
