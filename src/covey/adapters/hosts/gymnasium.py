"""Gymnasium's `Env` and `VectorEnv`. ``info["action_mask"]`` is what ``action_space.sample(mask=...)`` takes."""

from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from covey.adapters.hosts import hosted_env
from covey.adapters.hosts.next_step import NextStepSubEnvs
from covey.adapters.hosts.sub_envs import SubEnvs
from covey.core.env import Env
from covey.core.step import Step


def metadata_of(env: Env) -> dict[str, Any]:
    return {"render_modes": ["rgb_array"], "render_fps": round(1 / env.dt) if env.dt else 30}


class SingleEnv(gymnasium.Env[Any, Any]):
    render_mode = "rgb_array"

    def __init__(self, guest: hosted_env.HostedEnvSpec) -> None:
        self._lanes, self.metadata = SubEnvs(guest, joint=True), metadata_of(guest.env)
        self.observation_space, self.action_space = self._lanes.observation_space, self._lanes.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        step = self._lanes.reset(seed=seed)
        return hosted_env.row((self._lanes.obs(step), _masks(self._lanes, step)), 0)  # type: ignore[no-any-return]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        lanes = self._lanes
        reward, terminated, truncated, info = lanes.play(hosted_env.stacked(self.action_space, [action]))
        last = lanes.now.final or lanes.now
        obs, info = hosted_env.row((lanes.obs(last), info | _masks(lanes, last)), 0)
        return obs, float(reward[0]), bool(terminated[0]), bool(truncated[0]), info

    def action_masks(self) -> np.ndarray:
        """For sb3-contrib."""
        return self._lanes.mask(self._lanes.now)[0]  # type: ignore[no-any-return]

    def render(self) -> Any:
        return self._lanes.env.render()

    def close(self) -> None:
        self._lanes.env.close()


class BatchedEnv(VectorEnv[Any, Any, Any]):
    render_mode = "rgb_array"

    def __init__(self, guest: hosted_env.HostedEnvSpec, *, joint: bool, mode: AutoresetMode) -> None:
        if mode is AutoresetMode.SAME_STEP:
            lanes = SubEnvs(guest, joint=joint)
        else:
            lanes = NextStepSubEnvs(guest, joint=joint, restarts=mode is AutoresetMode.NEXT_STEP)
        self._lanes, self.autoreset_mode = lanes, mode
        self.num_envs, self.metadata = lanes.count, metadata_of(guest.env) | {"autoreset_mode": mode}
        self.single_observation_space, self.single_action_space = lanes.observation_space, lanes.action_space
        self.observation_space = batch_space(lanes.observation_space, lanes.count)
        self.action_space = batch_space(lanes.action_space, lanes.count)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        lanes, where = self._lanes, None
        if options and "reset_mask" in options:
            chosen = torch.as_tensor(options["reset_mask"], device=lanes.env.device).view(-1, lanes.per_env)
            if seed is not None or not torch.equal(where := chosen.all(1), chosen.any(1)):
                raise ValueError("reset_mask must take all of an env's agents or none, and cannot go with a seed")
        step = lanes.reset(where, seed)
        super().reset(seed=seed)
        return lanes.obs(step), _flagged(_masks(lanes, step), np.ones(self.num_envs, bool))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        lanes, before = self._lanes, self._lanes.now
        reward, terminated, truncated, facts = lanes.play(actions)
        step, done = lanes.now, terminated | truncated
        begun = done if lanes.env.auto_reset else before.done.numpy(force=True).repeat(lanes.per_env)
        info = _flagged(_masks(lanes, step), np.ones_like(done)) | _flagged(facts, ~begun)
        if step.final is not None:
            last, final_obs = lanes.obs(step.final), np.full(self.num_envs, None, object)
            for lane in done.nonzero()[0]:
                final_obs[lane] = hosted_env.row(last, lane)
            final_info = _flagged(facts | _masks(lanes, step.final), done)
            info |= _flagged({"final_obs": final_obs, "final_info": final_info}, done)
        return lanes.obs(step), reward, terminated, truncated, info

    def render(self) -> Any:
        images = [self._lanes.env.render(i) for i in range(self._lanes.env.num_envs)]
        return tuple(image for image in images for _ in range(self._lanes.per_env))

    def close_extras(self, **keywords: Any) -> None:
        if hasattr(self, "_lanes"):  # Gymnasium 1.2 also closes one that was refused.
            self._lanes.env.close()


def _masks(lanes: SubEnvs, step: Step) -> dict[str, Any]:
    return {"action_mask": hosted_env.sampling_mask(lanes.action_space, lanes.mask(step))} if lanes.masked else {}


def _flagged(info: dict[str, Any], where: np.ndarray) -> dict[str, Any]:
    """A vector env's info says, under ``_key``, for which envs each key holds."""
    return info | {f"_{key}": where.copy() for key in info}
