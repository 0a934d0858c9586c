"""Timing the public `Env.step`, as a whole and phase by phase."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias
from unittest import mock

import torch

from covey.adapters.vmas.env import BridgedEnv
from covey.core.env import Env
from covey.sim.env import SimEnv

_STAGGER_STEPS = 100

Label: TypeAlias = str | Callable[..., str]  # or what makes it from a call's arguments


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
        start = _now(env.device)
        env.step(actions)
        spent += _now(env.device) - start
        steps += 1
    return spent / steps


def shares_of_step(env: Env, seconds: float) -> dict[str, float]:
    """Each phase's share of the time in `step`, largest first."""
    phases = [(owner, method, name or "scenario: {}".format) for owner, method, name in env.timed_phases()]
    with timing_calls([(env, "step", "step")], env.device) as whole, timing_calls(phases, env.device) as spent:
        seconds_per_step(env, seconds)
    spent["bookkeeping"] = whole["step"] - sum(spent.values())
    return {phase: part / whole["step"] for phase, part in sorted(spent.items(), key=lambda item: -item[1])}


@contextlib.contextmanager
def timing_calls(methods: Iterable[tuple[Any, str, Label]], device: torch.device) -> Iterator[dict[str, float]]:
    """The seconds spent in each of the `methods`, by owner and name. What runs within one counts towards it."""
    spent, running = collections.defaultdict[str, float](float), list[str]()

    def timed(real: Callable[..., Any], label: Label) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            if running:
                return real(*arguments, **keywords)
            running.append(label if isinstance(label, str) else label(*arguments))
            start, result = _now(device), real(*arguments, **keywords)
            spent[running.pop()] += _now(device) - start
            return result

        return call

    with contextlib.ExitStack() as stack:
        for owner, method, label in methods:
            stack.enter_context(mock.patch.object(owner, method, timed(getattr(owner, method), label)))
        yield spent


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
