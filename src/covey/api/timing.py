"""Timing the public `Env.step`, as a whole and phase by phase."""

import collections
import contextlib
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from covey.adapters.vmas.env import BridgedEnv
from covey.core.env import Env
from covey.sim.env import SimEnv

_STAGGER_STEPS = 100


def stagger(env: Env) -> None:
    """Spread the envs over all stages of their episodes, as in training, so that most steps restart some."""
    length = min(env.max_steps, 10 * _STAGGER_STEPS) if isinstance(env, SimEnv | BridgedEnv) else _STAGGER_STEPS
    turn = torch.arange(env.num_envs, device=env.device) * length // env.num_envs
    env.reset()
    for step in range(length):
        env.step(env.sample_actions())
        env.reset(where=turn == step)


def seconds_per_step(env: Env, seconds: float) -> float:
    """The mean time of `step` with random legal actions, over about `seconds`. Drawing them is not counted."""
    spent, steps, deadline = 0.0, 0, time.perf_counter() + seconds
    while not steps or time.perf_counter() < deadline:
        actions = env.sample_actions()
        start = _now(env)
        env.step(actions)
        spent += _now(env) - start
        steps += 1
    return spent / steps


def shares_of_step(env: Env, seconds: float) -> dict[str, float]:
    """Each phase's share of the time in `step`, largest first. What runs within a phase counts towards it."""
    spent: dict[str, float] = collections.defaultdict(float)
    running: list[str] = []

    def timed(function: Callable[..., Any], phase: str | None) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if len(running) > 1:
                return function(*arguments, **keywords)
            running.append(phase or f"scenario: {arguments[0]}")
            start = _now(env)
            result = function(*arguments, **keywords)
            spent[running.pop()] += _now(env) - start
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, method, phase in [(env, "step", "step"), *env.timed_phases()]:
            stack.enter_context(mock.patch.object(owner, method, timed(getattr(owner, method), phase)))
        seconds_per_step(env, seconds)
    total = spent.pop("step")
    spent["bookkeeping"] = total - sum(spent.values())
    return {phase: part / total for phase, part in sorted(spent.items(), key=lambda item: -item[1])}


def _now(env: Env) -> float:
    if env.device.type == "cuda":
        torch.cuda.synchronize(env.device)
    return time.perf_counter()
