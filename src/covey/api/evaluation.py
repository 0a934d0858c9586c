"""`evaluate`."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch

from covey.api import envs
from covey.api.loading import load
from covey.core import options
from covey.core.env import Env
from covey.core.step import Step
from covey.scenarios import BUILT_IN
from covey.training.evaluation import Result, play
from covey.training.policy import Policy

_MOST_ENVS = 1024


def evaluate(
    policy: Policy | Callable[[Step], Any] | Literal["random"] | str | os.PathLike[str],
    env: Any = None,
    *,
    episodes: int = 200,
    seed: int = 0,
    env_args: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
    deterministic: bool = True,
    device: str | torch.device | None = None,
) -> Result:
    """Play `episodes` episodes and sum them up. The same seed gives any policy the same starts.

    Args:
        policy: A `Policy`; the folder of a run; ``"random"``; or a function from a `Step` to actions.
        env: Anything that `covey.make` takes, or an env that it made. By default, the built-in scenario that
            the policy was trained on, with the options that it had then.
        episodes: How many.
        seed: Decides the episodes, and any random actions.
        env_args: Keywords for `covey.make`.
        num_envs: How many envs share the episodes.
        deterministic: Whether a `Policy` takes its likeliest actions, or draws them.
        device: Where to simulate; by default the policy's own.
    """
    episodes = options.read("episodes", episodes, int, least=1)
    seed = options.read_seed(seed)
    deterministic = options.read("deterministic", deterministic, bool)
    if policy != "random" and isinstance(policy, str | os.PathLike):
        policy = load(policy)
    if policy != "random" and not callable(policy):
        raise ValueError(f"policy must be a Policy, a run's folder, 'random' or a function, got {policy!r}")
    if env is None:
        if not isinstance(policy, Policy):
            raise ValueError("evaluate needs an env, unless the policy is one that covey trained")
        env = policy._config.env
        if env not in BUILT_IN:
            raise ValueError(f"this policy was trained on your own code, so give it again: evaluate(policy, {env!r})")
        env_args = {**policy._config.env_args, **(env_args or {})}
    if device is None and isinstance(policy, Policy) and not isinstance(env, Env):
        device = policy.device
    usual = min(episodes, _MOST_ENVS)
    with envs.opened(env, env_args, num_envs=num_envs, usual_num_envs=usual, seed=seed, device=device) as batch:
        if isinstance(policy, Policy):
            player = policy._fork(batch.groups, seed)
            return play(batch, lambda step: player(step, deterministic=deterministic), episodes, seed)
        return play(batch, policy if callable(policy) else lambda _: batch.sample_actions(), episodes, seed)
