"""Scoring a policy over a fixed number of episodes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from covey.core import nested
from covey.core.env import Env
from covey.core.nested import Nested, Tensors
from covey.core.step import Step
from covey.training.episodes import Episodes, join


@dataclass(frozen=True, kw_only=True)
class GroupResult:
    """One group's figures, per agent and episode."""

    return_mean: float
    return_std: float
    reward_terms: Mapping[str, float]
    """The mean total of each named part of the reward."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `covey.evaluate` returns. An episode's return is the mean over the agents that took part."""

    episodes: int
    return_mean: float
    return_std: float
    """Across episodes."""
    length_mean: float
    success_rate: float | None
    """None if the env does not define success."""
    illegal_actions: int
    groups: Mapping[str, GroupResult]


def play(env: Env, act: Callable[[Step], Mapping[str, Nested]], episodes: int, seed: int) -> Result:
    """Each env plays a fixed share of the episodes: taking the first to finish would favour short ones."""
    index = torch.arange(env.num_envs, device=env.device)
    owed = episodes // env.num_envs + (index < episodes % env.num_envs)
    illegal_before = env.illegal_actions
    step = env.reset(seed=seed)
    tracker = Episodes(step)
    figures: Tensors = {}
    while (owed > 0).any():
        step = env.step(act(step))
        if (finished := tracker.add(step)) is not None:
            counted = owed[step.done] > 0
            figures = join(figures, {key: rows[counted] for key, rows in finished.items()})
            owed -= step.done.long()

    def mean(key: str) -> float:
        return figures[key].double().mean().item()

    def std(key: str) -> float:
        return figures[key].double().std(correction=0).item()

    return Result(
        episodes=len(figures["return"]),
        return_mean=mean("return"),
        return_std=std("return"),
        length_mean=mean("length"),
        success_rate=mean("success") if "success" in figures else None,
        illegal_actions=env.illegal_actions - illegal_before,
        groups={
            name: GroupResult(
                return_mean=mean(f"{name}/return"),
                return_std=std(f"{name}/return"),
                reward_terms={t: mean(f"{name}/reward/{t}") for t in nested.under(f"{name}/reward", figures)},
            )
            for name in env.groups
        },
    )
