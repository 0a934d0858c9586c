"""Scoring a policy over a fixed number of episodes."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from covey.core import host, nested, options
from covey.core.env import Env, passing_illegal
from covey.core.nested import Nested, Tensors
from covey.core.step import Step
from covey.policy import assignment
from covey.policy.mapping import PolicyMapping, pools_sets, require_finite
from covey.training.episodes import Episodes, Totals, join, learning_agents, means

_MOST_STEPS = 50_000  # without a wanted episode ending
_PROBE_STEPS, _PROBE_EPISODES = 5000, 20


@dataclass(frozen=True, kw_only=True)
class GroupResult:
    """One group's figures, per agent and episode."""

    return_mean: float
    return_std: float
    reward_terms: Mapping[str, float]
    """The mean total of each named part of the reward."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `covey.evaluate` returns. An episode's return is the mean over its agents, but for opponents."""

    episodes: int
    return_mean: float
    return_std: float
    """Across episodes."""
    length_mean: float
    success_rate: float | None
    """None if the env does not define success."""
    illegal_actions: int
    groups: Mapping[str, GroupResult]
    returns: tuple[float, ...] = field(default=(), repr=False)
    """Each episode's, in the order in which they ended."""
    info: Mapping[str, float] = field(default_factory=dict)
    """The mean of each number that the env's info has at an episode's last step."""


def score(
    policy: PolicyMapping,
    env: Env,
    episodes: int,
    seed: int,
    *,
    deterministic: bool = True,
    policies: Mapping[str, Any] | None = None,
    opponent: Any = None,
    use_masks: bool | None = None,
) -> Result:
    """See `covey.evaluate`. The policy itself is left as it was."""
    require_fit(policy, env)
    for name, weight in policy.all_modules.named_parameters():
        if weight.isnan().any():  # Its likeliest choice would always be the first.
            raise ValueError(f"the policy's weights have NaN in {name}")
    masked = policy.config.use_masks if use_masks is None else use_masks
    rounds = [assignment.assign(policy.config.groups, policies)]
    if opponent is not None:
        everyone = [(name, i) for name, group in policy.config.groups.items() for i in range(group.size)]
        sides = (
            [[agent] for agent in everyone]
            if len(policy.config.groups) == 1
            else [[s for s in everyone if s[0] == g] for g in policy.config.groups]
        )
        learners = list(policy.learning.values())
        rounds = [
            {agent: opponent for agent in everyone if agent not in side}
            for side in sides
            if any(policy.players[name][i] in learners for name, i in side)
        ]
        if policies or len(sides) < 2:
            raise ValueError("opponent needs an env with several agents, and cannot be given beside policies")
    figures: Tensors = {}
    illegal = 0
    for turn, replaced in enumerate(rounds[:episodes]):
        players = {name: list(each) for name, each in policy.players.items()}
        for (name, i), choice in replaced.items():
            players[name][i] = assignment.as_player(choice, policy.config.groups[name], i)
        fork = policy.fork(seed, players, masked=masked)
        counted = learning_agents(fork)
        for name, i in replaced:  # The opponent may be this very policy.
            counted.setdefault(name, torch.ones(policy.config.groups[name].size))[i] = 0
        if counted.keys() == players.keys() and not any(each.any() for each in counted.values()):
            raise ValueError("policies must leave the policy at least one agent to play")
        share = len(range(turn, episodes, len(rounds)))
        with contextlib.nullcontext() if masked else passing_illegal(env):
            act = functools.partial(fork, deterministic=deterministic, allow_unmasked=not masked)
            played, count = play(env, act, share, seed, counted)
        figures, illegal = join(figures, played), illegal + count
    return summarize(env, figures, illegal)


def require_fit(policy: PolicyMapping, env: Env) -> None:
    for name, group in env.groups.items():
        if name not in policy.config.groups:
            raise options.unknown("group of this policy:", name, policy.config.groups)
        problem = f"group {name!r} differs between training and this env"
        assignment.require_alike(
            policy.config.groups[name], group, problem, any_set_size=pools_sets(policy.runners[name])
        )


def is_contest(policy: PolicyMapping, env: Env) -> bool:
    """Whether this is self-play in which some win and some lose, but an episode's returns always add up alike."""
    if sum(group.size for group in env.groups.values()) < 2 or learning_agents(policy):
        return False
    player, step = policy.fork(0), env.reset(seed=0)
    returns = torch.zeros((), device=env.device)  # [env, agent]
    finished: list[torch.Tensor] = []
    for _ in range(_PROBE_STEPS):
        step = env.step(player(step, deterministic=False, allow_unmasked=True))
        returns = returns + torch.cat([frame.reward for frame in step.values()], 1)
        finished += returns[step.done].unbind()
        returns = returns.masked_fill(step.done[:, None], 0.0)
        if len(finished) >= _PROBE_EPISODES:
            break
    played = torch.stack(finished) if len(finished) > 1 else torch.zeros(2, 1)
    return bool(played.sum(1).std() < 1e-4 * played.std(0).max())


def play(
    env: Env, act: Callable[[Step], Mapping[str, Nested]], episodes: int, seed: int, counted: Tensors | None = None
) -> tuple[Tensors, int]:
    """The figures of each episode, and the number of illegal actions.

    Each env plays a fixed share of the episodes: taking the first to finish would favour short ones.
    """
    owed = episodes // env.num_envs + (np.arange(env.num_envs) < episodes % env.num_envs)
    illegal_before = env.illegal_actions
    step = env.reset(seed=seed)
    tracker = Episodes(env, step, counted)
    played: list[Totals] = []
    waited, patience = 0, max(_MOST_STEPS, getattr(env, "max_steps", 0))
    while (owed > 0).any():
        if (waited := waited + 1) > patience:
            raise ValueError(f"an episode has not ended after {patience:,} steps: give the env a limit with max_steps")
        for name, frame in step.items():
            if any(part.is_floating_point() and part.isnan().any() for part in nested.tensors(frame.obs)):
                raise ValueError(f"group {name!r}: obs must be finite, but has NaN")
        step = env.step(act(step))
        for name, frame in step.items():
            require_finite(frame.reward.detach(), f"group {name!r}: reward")
        if (finished := tracker.add(step)) is not None:
            wanted = owed[done := host.array(step.done)] > 0
            waited *= not wanted.any()
            played.append({key: rows[wanted] for key, rows in finished.items()})
            owed -= done
    return tracker.figures(played), env.illegal_actions - illegal_before


def summarize(env: Env, figures: Tensors, illegal_actions: int) -> Result:
    mean = means(figures)
    for key in figures:
        if not key.startswith("info/") and not math.isfinite(mean[key]):
            raise FloatingPointError(f"the {key} of an episode has overflowed. Check the env for huge rewards")

    def std(key: str) -> float:
        return figures[key].std(correction=0).item()

    return Result(
        episodes=len(figures["return"]),
        return_mean=mean["return"],
        return_std=std("return"),
        length_mean=mean["length"],
        success_rate=mean["success"] if "success" in figures else None,
        illegal_actions=illegal_actions,
        groups={
            name: GroupResult(
                return_mean=mean[f"{name}/return"],
                return_std=std(f"{name}/return"),
                reward_terms={t: mean[f"{name}/reward/{t}"] for t in nested.under(f"{name}/reward", figures)},
            )
            for name in env.groups
        },
        returns=tuple(figures["return"].tolist()),
        info={key.removeprefix("info/"): value for key, value in mean.items() if key.startswith("info/")},
    )
