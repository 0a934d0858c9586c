"""`make`: from any way of naming an environment to an `Env`."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from covey.api import code
from covey.core import options
from covey.core.env import Env
from covey.core.resources import find_device
from covey.scenarios import BUILT_IN
from covey.sim import Scenario
from covey.sim.env import SimEnv

_SIM_KEYWORDS = ("max_steps", "continuous_actions")
_COMMON_KEYWORDS = ("num_envs", "seed", "device", "auto_reset", "illegal")


def make(
    env: Any,
    /,
    num_envs: int = 1,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    max_steps: int | None = None,
    continuous_actions: bool = True,
    auto_reset: bool = True,
    illegal: Literal["raise", "pass"] = "raise",
    **env_args: Any,
) -> Env:
    """Build a batch of environments. Call `reset` on it first.

    Args:
        env: A built-in scenario's name; a `Scenario` or its class; ``"my/file.py:Name"``; ``"my.module:Name"``.
        num_envs: How many to step together.
        seed: Env i plays the same episodes for a seed, whatever `num_envs` is.
        device: Where its tensors live.
        max_steps: Episodes are truncated after this many steps; by default the scenario's own, usually 100.
        continuous_actions: Box actions if true, and discrete ones if not.
        auto_reset: Restart a finished env within the same step.
        illegal: Whether an action that its mask forbids raises an error, or is passed on and counted.
        **env_args: The scenario's own options.
    """
    return SimEnv(
        _build_scenario(_resolve(env), env_args),
        num_envs=options.read("num_envs", num_envs, int, least=1, most=2**31 - 1),
        seed=options.read_seed(seed),
        device=find_device(device),
        max_steps=max_steps,
        continuous_actions=continuous_actions,
        auto_reset=auto_reset,
        illegal=illegal,
    )


def make_with(env: Any, env_args: Mapping[str, Any] | None, **fixed: Any) -> Env:
    """`make` for a caller that chooses some keywords itself, and takes the rest from the user."""
    if not isinstance(env_args, Mapping | None):
        raise ValueError(f"env_args must be a dict, got {env_args!r}")
    for name in env_args or {}:
        if name in (*fixed, "auto_reset"):
            where = "" if name == "auto_reset" else ": it is an option of its own"
            raise ValueError(f"{name} cannot be set in env_args{where}")
    return make(env, **fixed, **(env_args or {}))


def name_of(env: Any) -> str:
    """A built-in scenario's name, or else how the command line would name `env`."""
    if isinstance(env, str):
        return env
    kind = env if isinstance(env, type) else type(env)
    return next((name for name, built_in in BUILT_IN.items() if kind is built_in), code.reference_to(kind))


def arguments_of(env: Env) -> dict[str, Any]:
    """Every keyword that `make` needs to build `env` again, beside the batch's size, seed and device."""
    assert isinstance(env, SimEnv)
    return options.values(env.scenario) | {name: getattr(env, name) for name in _SIM_KEYWORDS}


def _resolve(env: Any) -> Any:
    if not isinstance(env, str):
        return env
    if code.is_reference(env):
        return code.load_reference(env)
    if env not in BUILT_IN:
        raise options.unknown("scenario", env, BUILT_IN)
    return BUILT_IN[env]


def _build_scenario(source: Any, given: Mapping[str, Any]) -> Scenario:
    kind = source if isinstance(source, type) else type(source)
    if not issubclass(kind, Scenario):
        raise ValueError(f"expected a scenario's name, a covey.Scenario or 'my/file.py:Name', got {source!r}")
    known = options.fields(kind)
    for name in given:
        if name not in known:
            raise options.unknown(f"{kind.__name__} option", name, [*known, *_SIM_KEYWORDS, *_COMMON_KEYWORDS])
    if source is kind or given:
        return options.build(kind, ({} if source is kind else options.values(source)) | dict(given))
    options.validate(source)
    assert isinstance(source, Scenario)
    return source
