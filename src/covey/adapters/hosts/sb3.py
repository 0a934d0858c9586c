"""Stable-Baselines3's `VecEnv`, with the masks that sb3-contrib's MaskablePPO asks for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices

from covey.adapters.hosts import hosted_env
from covey.adapters.hosts.gymnasium import metadata_of
from covey.adapters.hosts.sub_envs import SubEnvs


class SB3Env(VecEnv):
    render_mode = "rgb_array"

    def __init__(self, spec: hosted_env.HostedEnvSpec, *, joint: bool) -> None:
        self._hosted = envs = SubEnvs(spec, joint=joint)
        super().__init__(envs.count, envs.observation_space, envs.action_space)
        self.metadata = metadata_of(spec.env)

    def reset(self) -> Any:
        step = self._hosted.reset(seed=self._seeds[0])
        self._reset_seeds()
        self._reset_options()
        return self._hosted.obs(step)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        envs = self._hosted
        reward, terminated, truncated, step_info = envs.play(self._actions)
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": cut} for cut in truncated.tolist()]
        done, success = terminated | truncated, step_info.pop("success", None)
        for key, values in step_info.items():
            for info, value in zip(infos, values, strict=True):
                info[key] = value
        if envs.now.final is not None:
            last = envs.obs(envs.now.final)
            for i in done.nonzero()[0]:
                infos[i]["terminal_observation"] = hosted_env.row(last, i)
                infos[i] |= {} if success is None else {"is_success": bool(success[i])}
        return envs.obs(envs.now), reward, done, infos

    def action_masks(self) -> np.ndarray:
        return self._hosted.mask(self._hosted.now)

    def env_method(self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **keywords: Any) -> Any:
        if method_name != "action_masks":
            raise AttributeError(f"covey steps all its envs as one, so they have no {method_name} of their own")
        return list(self.action_masks()[list(self._get_indices(indices))])

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"covey steps all its envs as one, so they have no {attr_name} of their own")

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray]:
        return [self._hosted.env.render(i) for i in range(min(self._hosted.env.num_envs, 4))]

    def close(self) -> None:
        self._hosted.env.close()
