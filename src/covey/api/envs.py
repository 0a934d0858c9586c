"""`make`, and `opened` for the envs that covey makes for itself. `env_resolution` tells what kind of env is given."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch

from covey.api.env_resolution import SIM_KEYWORDS, ResolvedEnv, resolve_env
from covey.core.env import Env
from covey.render.camera import Camera
from covey.sim.env import SimEnv
from covey.util import hints, options, references, written
from covey.util.resources import find_device, fit_threads
from covey.util.torch_mode import standard_mode

_PLACEMENT_KEYWORDS = ("processes", "timeout")  # They do not change what the env is.


@standard_mode()
def make(
    env: Any,
    /,
    num_envs: int | None = None,
    *,
    seed: int = 0,
    device: str | torch.device = "cpu",
    max_steps: int | None = None,
    continuous_actions: bool | None = None,
    differentiable: bool = False,
    auto_reset: bool = True,
    illegal: Literal["raise", "pass"] = "raise",
    compile: bool | Literal["auto"] = "auto",
    **env_args: Any,
) -> Env:
    """Build a batch of environments. Call `reset` on it first.

    Args:
        env: A built-in scenario's name, or a `Scenario`. Another library's env, as ``"gym:Taxi-v4"`` or
            ``"pettingzoo:classic/tictactoe-v3"``, as an object, or as a class or function that makes one.
            A VMAS scenario, as ``"vmas:football"``, as an object or class, or as the ``"my/file.py"`` that has it;
            or what ``vmas.make_env`` returns.
            Or the place of any of those: ``"my/file.py:Name"``, ``"my.module:Name"``.
        num_envs: How many to step together; by default 1, or all of a vector env's.
        seed: Env i plays the same episodes for a seed, whatever `num_envs` is; but not in a VMAS scenario.
        device: Where its tensors live.
        max_steps: Episodes are truncated after this many steps; by default the env's own limit.
        continuous_actions: For a scenario: Box actions, or discrete ones. Robots have the first by default.
        differentiable: For a scenario: let autograd through, from rewards and observations to actions and state.
        auto_reset: Restart a finished env within the same step.
        illegal: Whether an action that its mask forbids raises an error, or is passed on and counted.
        compile: For a scenario: whether to compile its step, as it first runs. ``"auto"`` leaves eager what
            cannot be compiled. With True, that is an error. See docs/compiling.md.
        **env_args: The env's own options. Another library's env also takes `groups`, `mask`, `invert_mask`,
            `mask_parents`, `empty_mask`, `max_items`, `turn_rewards`, `processes`, `timeout` and `env_kwargs`: see
            docs/your-own-env.md. A VMAS scenario takes `groups` and `multidiscrete_actions`: see docs/from-vmas.md.
    """
    fit_threads()
    given = {"max_steps": max_steps, "continuous_actions": continuous_actions}
    source = resolve_env(env, env_args | {name: value for name, value in given.items() if value is not None})
    if written.is_in(source.args):
        source = source.with_args(hints.settled(source.args, source.hints() or {}))
    if compile != "auto" and source.has_option("compile"):  # Then it is the env's own.
        source, compile = resolve_env(source, {"compile": compile}), "auto"
    if options.read("compile", compile, bool | Literal["auto"]) is True and not source.is_compilable:
        raise ValueError("only a covey scenario can be compiled: leave compile out")
    if options.read("differentiable", differentiable, bool) and not source.is_simulated:
        raise ValueError("only a covey scenario, or a VMAS one, can be differentiable")
    count = (source.own_size or 1) if num_envs is None else num_envs
    made = source.build(
        num_envs=options.read("num_envs", count, int, least=1, most=2**31 - 1),
        seed=options.read_seed(seed),
        device=find_device(device),
        auto_reset=auto_reset,
        illegal=illegal,
        differentiable=differentiable,
        compile=compile,
    )
    made.camera = Camera()
    vars(made)["_origin"] = source  # It is kept on the env, so that a copy has it too.
    return made


@contextlib.contextmanager
def opened(
    env: ResolvedEnv,
    *,
    seed: int,
    num_envs: int | None = None,
    usual_num_envs: tuple[int, int] = (1, 1),
    device: str | torch.device | None = None,
    eager: bool = False,
) -> Iterator[Env]:
    """An auto-resetting env to train or evaluate on: the one that is ready, or else one that is made and closed.

    `usual_num_envs` is for a scenario, covey's or VMAS's, and for another library's env. If it is made here and
    `eager`, it is compiled only if its keywords ask for that.
    """
    if env.is_ready:
        ready: Env = env.target
        moved = device is not None and find_device(device) != ready.device
        if env.args or moved or num_envs not in (None, ready.num_envs):
            raise ValueError("env_args, num_envs and device cannot change an env that is already made")
        if not ready.auto_reset:
            raise ValueError("training and evaluation need an env with auto_reset=True")
        yield ready
        return
    for name in env.args:
        if name in ("num_envs", "seed", "device", "auto_reset"):
            reason = "it is always on" if name == "auto_reset" else "it is an option of its own"
            raise ValueError(f"{name} cannot be among the env's arguments here: {reason}")
    num_envs = env.batch_size(*usual_num_envs) if num_envs is None else num_envs
    with make(env.with_args({}), num_envs, seed=seed, device=device or "cpu", **env.args) as made:
        if eager:
            made.prefer_eager()
        yield made


def arguments_of(env: Env) -> dict[str, Any]:
    """Every keyword that `make` needs to build `env` again, beside the batch's size, seed and device."""
    given = resolve_env(env).origin.args
    if isinstance(env, SimEnv):
        own = options.values(env.scenario) or {k: v for k, v in vars(env.scenario).items() if not k.startswith("_")}
        own = {name: hints.as_data(value) if isinstance(given.get(name), str) else value for name, value in own.items()}
        keywords = own | {name: getattr(env, name) for name in SIM_KEYWORDS}
        keywords |= {"max_steps": None} if env.limit_follows_build else {}
    else:
        keywords = {name: value for name, value in given.items() if name not in _PLACEMENT_KEYWORDS}
    saved: dict[str, Any] = references.to_data(keywords)
    return saved


def without_newer_options(env: Env, arguments: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """`arguments`, less the options that its scenario has gained since a run `saved` its own, if they are not set."""
    known = options.fields(env.scenario) if isinstance(env, SimEnv) else {}
    unset = {name for name, field in known.items() if arguments.get(name) == references.to_data(field.default)}
    return {name: value for name, value in arguments.items() if name in saved or name not in unset}
