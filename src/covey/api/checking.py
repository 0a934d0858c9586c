"""`check`: play whole episodes of an env, and name what is wrong with it."""

import contextlib
import os
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from covey.adapters.env import AdaptedEnv, UnfitEnvError
from covey.adapters.vmas.env import BridgedEnv
from covey.api import envs
from covey.api.env_resolution import resolve_env
from covey.core import spaces
from covey.core.env import Env
from covey.core.step import Step
from covey.sim import inspection
from covey.sim.env import SimEnv
from covey.util import nested, options
from covey.util.nested import label
from covey.util.ownership import Owner, owner_of_file
from covey.util.torch_mode import standard_mode

_ENVS = 4
_MOST_STEPS = 10_000  # without an episode ending
_REPLAYED_STEPS = 30
_NUMERICS = tuple(each.__path__[0] + os.sep for each in (torch, np))


@standard_mode()
def check(env: Any, *, episodes: int = 3, seed: int = 0, env_args: Mapping[str, Any] | None = None) -> list[str]:
    """Play `episodes` in each of a few envs with random legal actions. Returns the problems: none if all is well.

    An exception in the env's own code is a problem, and is given with its place. A mistake in naming the env, or in
    its options, is raised as `covey.make` would.
    """
    episodes, seed = options.read("episodes", episodes, int, least=1), options.read_seed(seed)
    problems: dict[str, str] = {}  # the first instance of each kind
    with contextlib.ExitStack() as stack:
        batch = None
        try:
            opened = envs.opened(resolve_env(env, env_args), usual_num_envs=(_ENVS, _ENVS), seed=seed, eager=True)
            batch = stack.enter_context(opened)
            for kind, text in _problems(batch, episodes, seed):
                problems.setdefault(kind, text)
        except UnfitEnvError as error:
            problems["unfit"] = str(error)
        except Exception as error:
            raised_at, place = traceback.extract_tb(error.__traceback__)[-1].filename, _place_of(error)
            is_refusal = isinstance(error, ValueError) and owner_of_file(raised_at) is Owner.COVEY
            if batch is None and (is_refusal or place is None):
                raise
            named = str(error) if is_refusal else f"{type(error).__name__}: {error}"
            problems["error"] = named if place is None else f"{named}, in {place}"
    return list(problems.values())


def _place_of(error: Exception) -> str | None:
    """The innermost line that led to it in the user's own code, or else in the env's package; if any did."""
    frames = [each for each in traceback.extract_tb(error.__traceback__) if not each.filename.startswith(_NUMERICS)]
    own, installed = ([f for f in frames if owner_of_file(f.filename) is each] for each in (Owner.USER, Owner.LIBRARY))
    return next((f"{each.name} at {each.filename}:{each.lineno}" for each in reversed(own or installed)), None)


def _problems(env: Env, episodes: int, seed: int) -> Iterator[tuple[str, str]]:
    step = env.reset(seed=seed)
    if isinstance(env, SimEnv):
        yield from _scenario_problems(env, seed)
        step = env.reset(seed=seed)
    played, length = (torch.zeros(env.num_envs, dtype=torch.long, device=env.device) for _ in range(2))
    yield from _step_problems(env, step, "after reset")
    while played.min() < episodes:
        step = env.step(env.sample_actions())
        length += 1
        for shown in (step, step.final) if step.final else (step,):
            yield from _step_problems(env, shown, f"at step {int(length.max())}")
        played += step.done
        length[step.done] = 0
        if length.max() >= max(_MOST_STEPS, getattr(env, "max_steps", 0) + 1):
            yield (
                "endless",
                f"an episode has not ended after {int(length.max()):,} steps: give it a limit with max_steps",
            )
            break
    if isinstance(env, AdaptedEnv) and not env.repeats_seeds:
        return
    if not all(map(torch.equal, _trace(env, seed), _trace(env, seed))):
        cure = "world.uniform, and keep state in world.memory" if isinstance(env, SimEnv) else "self.np_random"
        cure = f"draw random numbers from {cure}"
        if isinstance(env, BridgedEnv):
            cure = "reset_world_at leaves something of the last episode, or a hook has a generator of its own"
        yield "seed", f"the same seed and actions gave different episodes: {cure}"
    elif isinstance(env, AdaptedEnv) and _copies_differ(env, seed):
        yield (
            "copies",
            "its copies are different problems: with the same seed and actions, they play different episodes. "
            "If the constructor draws a layout or a goal, draw that in reset, from self.np_random",
        )


def _copies_differ(env: Env, seed: int) -> bool:
    """They play one after another, since they may share a global generator."""
    traces = []
    for _ in range(_ENVS):
        try:
            source = resolve_env(env).independent()
        except ValueError:  # There will be no copies.
            return False
        with envs.make(source, 1, processes=0) as copy:
            traces.append(_trace(copy, seed))
    return any(len(trace) != len(traces[0]) or not all(map(torch.equal, trace, traces[0])) for trace in traces)


def _step_problems(env: Env, step: Step, when: str) -> Iterator[tuple[str, str]]:
    for name, frame in step.items():
        space = env.groups[name].observation_space
        for (path, leaf), part in zip(spaces.leaves(space), spaces.split(space, frame.obs, "obs"), strict=True):
            where, seen = f"group {name!r}: {label('obs', path)}", part[frame.alive].cpu().double()
            if not seen.isfinite().all():
                yield where, f"{where} is NaN or infinite {when}"
            elif isinstance(leaf, Box) and (outside := (seen.numpy() < leaf.low) | (seen.numpy() > leaf.high)).any():
                yield where, f"{where} is {seen.numpy()[outside][0]:g} {when}, outside its space {leaf}"
        if not frame.reward.isfinite().all():
            yield f"{name} reward", f"group {name!r}: a reward is NaN or infinite {when}"


def _scenario_problems(env: SimEnv, seed: int) -> Iterator[tuple[str, str]]:
    owner = type(env.scenario).__name__
    if inspection.is_over_everywhere(env):
        yield "over", f"{owner}.terminated is true as every episode starts"
    env.step(env.sample_actions())
    for hook, field in inspection.side_effects(env):
        yield hook, f"{owner}.{hook} changes the world's {field}: do that in before_step or after_step"
    keywords = {"max_steps": env.max_steps, "continuous_actions": env.continuous_actions}
    alone = SimEnv(env.scenario, num_envs=1, seed=seed, device=env.device, compile=False, **keywords)  # type: ignore[arg-type]
    repeats = all(map(torch.equal, _trace(env, seed), _trace(env, seed)))
    pairs = zip(_trace(alone, seed, 3), _trace(env, seed, 3), strict=True)
    if repeats and not all(torch.allclose(one, many[:1], atol=1e-4) for one, many in pairs):
        yield "mixing", f"{owner} gives env 0 other results in a larger batch: a hook sums or indexes across envs"


def _trace(env: Env, seed: int, steps: int = _REPLAYED_STEPS) -> list[Tensor]:
    played = [env.reset(seed=seed), *(env.step(env.sample_actions()) for _ in range(steps))]
    values = [(frame.obs, frame.mask, frame.reward, step.done) for step in played for frame in step.values()]
    return [tensor.cpu().double().nan_to_num() for tensor in nested.tensors(values)]
