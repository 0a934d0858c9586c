"""`make`: from any way of naming an environment to an `Env`."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch

from covey.api import code
from covey.core import options
from covey.core.env import Env
from covey.core.resources import find_device
from covey.scenarios import BUILT_IN
from covey.sim import Scenario
from covey.sim.env import SimEnv
from covey.training.config import RunConfig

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
    source = _resolve(env)
    if max_steps is not None and "max_steps" in options.fields(source):
        env_args["max_steps"] = max_steps
    return SimEnv(
        _build_scenario(source, env_args),
        num_envs=options.read("num_envs", num_envs, int, least=1, most=2**31 - 1),
        seed=options.read_seed(seed),
        device=find_device(device),
        max_steps=max_steps,
        continuous_actions=continuous_actions,
        auto_reset=auto_reset,
        illegal=illegal,
    )


@contextlib.contextmanager
def opened(
    env: Any,
    env_args: Mapping[str, Any] | None,
    *,
    num_envs: int | None,
    usual_num_envs: int,
    seed: int,
    device: str | torch.device | None,
) -> Iterator[Env]:
    """An auto-resetting env to train or evaluate on: `env` if it is one already, or else made and closed."""
    if not isinstance(env_args, Mapping | None):
        raise ValueError(f"env_args must be a dict, got {env_args!r}")
    if isinstance(env, Env):
        moved = device is not None and find_device(device) != env.device
        if env_args or moved or num_envs not in (None, env.num_envs):
            raise ValueError("env_args, num_envs and device cannot change an env that is already made")
        if not env.auto_reset:
            raise ValueError("training and evaluation need an env with auto_reset=True")
        yield env
        return
    for name in env_args or {}:
        if name in ("num_envs", "seed", "device", "auto_reset"):
            reason = "it is always on" if name == "auto_reset" else "it is an option of its own"
            raise ValueError(f"{name} cannot be among the env's arguments here: {reason}")
    count = usual_num_envs if num_envs is None else num_envs
    with make(env, count, seed=seed, device=device or "cpu", **(env_args or {})) as made:
        yield made


def name_of(env: Any) -> str:
    """A built-in scenario's name, or else how the command line would name `env`."""
    if isinstance(env, str):
        return env
    env = env.scenario if isinstance(env, SimEnv) else env
    kind = env if isinstance(env, type) else type(env)
    return next((name for name, built_in in BUILT_IN.items() if kind is built_in), code.reference_to(kind))


def arguments_of(env: Env) -> dict[str, Any]:
    """Every keyword that `make` needs to build `env` again, beside the batch's size, seed and device."""
    assert isinstance(env, SimEnv)
    own = options.values(env.scenario) or {k: v for k, v in vars(env.scenario).items() if _is_plain(v)}
    return own | {name: getattr(env, name) for name in _SIM_KEYWORDS}


def arguments_again(env: Any, config: RunConfig) -> dict[str, Any]:
    """The keywords that a run's env had, if `env` is that env, wherever its file lies now."""
    if name_of(env).rpartition(":")[2] != config.env.rpartition(":")[2]:
        return {}
    source = _resolve(env)
    kind = source if isinstance(source, type) else type(source)
    # An option that is not plain data was saved only as a description, so it keeps the value it has in the code.
    known = {name: getattr(source, name, None) for name in _SIM_KEYWORDS} | {
        name: field.default_factory() if callable(field.default_factory) else getattr(source, name, None)
        for name, field in options.fields(kind).items()
    }
    return {name: value for name, value in config.env_args.items() if name in known and _is_plain(known[name])}


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str | None)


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
    if taken := known.keys() & {"continuous_actions", *_COMMON_KEYWORDS}:
        raise ValueError(f"{kind.__name__} cannot have an option called {taken.pop()!r}, which is a keyword of make")
    for name in given:
        if name not in known:
            raise options.unknown(f"{kind.__name__} option", name, [*known, *_SIM_KEYWORDS, *_COMMON_KEYWORDS])
    if source is kind or given:
        return options.build(kind, ({} if source is kind else options.values(source)) | dict(given))
    options.validate(source)
    assert isinstance(source, Scenario)
    return source
