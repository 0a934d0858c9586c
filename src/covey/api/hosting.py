"""`to_gymnasium` and its kin: a covey env, for another library's trainers.

Each takes an env that `covey.make` made, or what `make` takes with its keywords. Closing the result closes the env.
Without a `seed`, it draws one: hosts make many copies of an env, and expect them to differ.
"""

import secrets
from typing import Any

from gymnasium.vector import AutoresetMode

from covey.adapters.hosts.hosted_env import HostedEnvSpec
from covey.api import envs
from covey.api.env_resolution import resolve_env
from covey.core.env import Env
from covey.util import options
from covey.util.extras import needing


def to_gymnasium(env: Any, /, **keywords: Any) -> Any:
    """A `gymnasium.Env`. Several agents act as one, for their mean reward."""
    from covey.adapters.hosts.gymnasium import SingleEnv

    return SingleEnv(_single(env, keywords))


def to_gymnasium_vector(
    env: Any, /, *, joint: bool = False, autoreset_mode: AutoresetMode | str = "SameStep", **keywords: Any
) -> Any:
    """A `gymnasium.vector.VectorEnv`, in which each agent is an env; or if `joint`, all of an env's agents are one.

    `autoreset_mode` is a `gymnasium.vector.AutoresetMode`, or its value: "SameStep", "NextStep" or "Disabled".
    """
    from covey.adapters.hosts.gymnasium import BatchedEnv

    try:
        mode = AutoresetMode(autoreset_mode)
    except ValueError:
        raise options.unknown("autoreset_mode", str(autoreset_mode), [each.value for each in AutoresetMode]) from None
    return BatchedEnv(_made(env, keywords), joint=options.read("joint", joint, bool), mode=mode)


def to_pettingzoo(env: Any, /, **keywords: Any) -> Any:
    """A `pettingzoo.ParallelEnv`."""
    with needing("pettingzoo", "to_pettingzoo"):
        from covey.adapters.hosts.pettingzoo import ParallelEnv

    return ParallelEnv(_single(env, keywords))


def to_sb3(env: Any, /, *, joint: bool = False, **keywords: Any) -> Any:
    """Stable-Baselines3's `VecEnv`, in which each agent is an env; or if `joint`, all of an env's agents are one."""
    with needing("sb3", "to_sb3"):
        from covey.adapters.hosts.sb3 import SB3Env

    return SB3Env(_made(env, keywords), joint=options.read("joint", joint, bool))


def to_torchrl(env: Any, /, **keywords: Any) -> Any:
    """TorchRL's `EnvBase`, batched, on the env's device."""
    with needing("torchrl", "to_torchrl"):
        from covey.adapters.hosts.torchrl import TorchRLEnv

    return TorchRLEnv(_made(env, keywords))


def to_rllib(env: Any, /, **keywords: Any) -> Any:
    """RLlib's `MultiAgentEnv`."""
    with needing("rllib", "to_rllib"):
        from covey.adapters.hosts.rllib import RLlibEnv

    return RLlibEnv(_single(env, keywords))


def _made(env: Any, keywords: dict[str, Any]) -> HostedEnvSpec:
    if not isinstance(env, Env):
        if keywords.get("render_mode", "") in (None, "rgb_array") and resolve_env(env).is_simulated:
            del keywords["render_mode"]  # A scenario can always be drawn.
        drawn: dict[str, Any] = {"seed": secrets.randbits(32)}
        return HostedEnvSpec(envs.make(env, **drawn | keywords), seeded="seed" in keywords)
    if keywords:
        raise ValueError(f"this env is already made, so it cannot take {list(keywords)}")
    return HostedEnvSpec(env, seeded=True)


def _single(env: Any, keywords: dict[str, Any]) -> HostedEnvSpec:
    if (made := _made(env, keywords)).env.num_envs != 1:
        raise ValueError(
            f"this host takes one env at a time, got num_envs={made.env.num_envs}. "
            "to_gymnasium_vector, to_sb3 and to_torchrl take a batch"
        )
    return made
