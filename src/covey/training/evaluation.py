"""Scoring a policy over a fixed number of episodes."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from covey.algos import compilation
from covey.core import spaces
from covey.core.env import Env, passing_illegal
from covey.core.step import Step
from covey.policy import assignment
from covey.policy.mapping import PolicyMapping, pools_sets
from covey.policy.runner import Partners
from covey.policy.specs import RANDOM
from covey.training.episode_totals import Totals, figures_of, joined, learning_agents
from covey.training.evaluation_episodes import EndlessError, Variety, play_episodes, replay_episodes
from covey.training.rival_sides import learning_sides
from covey.util import nested, options, seeds
from covey.util.nested import Nested, Tensors

_FEW_EPISODES = 10
_TIE = 0.02  # Returns within this share of each other leave the choice of a way to their success.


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
    """How many were played."""
    return_mean: float
    """Over the episodes."""
    return_std: float
    """Across episodes."""
    length_mean: float
    """Steps in an episode."""
    success_rate: float | None
    """None if the env does not define success."""
    illegal_actions: int
    """0, unless masks were hidden or the env passes illegal actions on."""
    groups: Mapping[str, GroupResult]
    """With an `opponent`, each is over the episodes in which the policy played that group."""
    returns: tuple[float, ...] = field(default=(), repr=False)
    """Each episode's, in the order in which they ended."""
    info: Mapping[str, float] = field(default_factory=dict)
    """The mean of each number that the env's info has at an episode's last step."""
    deterministic: bool | None = None
    """True if the policy took its greedy actions, and False if it sampled them. None if it was no `Policy`."""


class WayTrial(NamedTuple):
    """How greedy or sampled actions did, on the episodes that choose between them."""

    returns: Sequence[float] = ()
    """Empty if an episode never ended."""
    success_rate: float | None = None

    @property
    def return_mean(self) -> float:
        return statistics.fmean(self.returns) if self.returns else -math.inf


def score(
    policy: PolicyMapping,
    env: Env,
    episodes: int,
    seed: int,
    *,
    deterministic: bool | None = None,
    policies: Mapping[str, Any] | None = None,
    opponent: Any = None,
    use_masks: bool | None = None,
    opponents_draw: bool = False,
    patience: int | None = None,
    notes_repeats: bool = True,
) -> Result:
    """See `covey.evaluate`. The policy itself is left as it was. Opponents that draw are never `deterministic`."""
    require_fit(policy, env)
    require_sound(policy)
    if deterministic is None:
        setting = {"policies": policies, "opponent": opponent, "use_masks": use_masks}
        greedy, sampled = (trial(policy, env, episodes, seed, deterministic=way, **setting) for way in (True, False))
        # Against itself, a policy draws level either way, but greedy players of a board game repeat one game.
        mirrored = opponent is None and not policies and env.steps_per_round > 1
        deterministic = prefers_greedy(greedy, sampled) and not (mirrored and greedy.return_mean == sampled.return_mean)
        opponents_draw = True
    masked = policy.config.use_masks if use_masks is None else use_masks
    if opponent is not None and policies:
        raise ValueError("opponent cannot be given beside policies")
    rounds = [assignment.assign(policy.config.groups, policies)] if opponent is None else _facing(policy, env, opponent)
    everything, own, illegal = Totals(), dict[str, Totals](), 0
    contested = opponent is not None or policies or env.steps_per_round > 1
    chance = any(each == RANDOM or isinstance(each, Partners) for replaced in rounds for each in replaced.values())
    variety = Variety() if notes_repeats and contested and deterministic and not chance else None
    for turn, replaced in enumerate(rounds[:episodes]):
        forked = functools.partial(
            _with_opponents, policy, replaced, seed, masked=masked, opponents_draw=opponents_draw
        )
        fork, wanted = forked(), len(range(turn, episodes, len(rounds)))
        counted = learning_agents(fork)
        for name, i in replaced:  # The opponent may be this very policy.
            counted.setdefault(name, torch.ones(policy.config.groups[name].size))[i] = 0
        if not (played_by_it := [name for name in fork.players if name not in counted or counted[name].any()]):
            raise ValueError("policies must leave the policy at least one agent to play")
        played = None
        if masked and variety is None and not compilation.has_kernels(env.device):  # A CPU would gain too little.
            played = replay_episodes(env, forked(), wanted, seed, deterministic=deterministic)
        with contextlib.nullcontext() if masked else passing_illegal(env):
            act = functools.partial(fork, deterministic=deterministic, allow_unmasked=not masked)
            played = played or play_episodes(env, act, wanted, seed, variety=variety, patience=patience)
        figures = figures_of(played.totals, env.groups, counted)
        everything, illegal = joined(everything, figures), illegal + played.illegal_actions
        own |= {name: joined(own.get(name, {}), figures) for name in played_by_it}
    if variety is not None:
        variety.warn()
    for name, figures in own.items():  # A group's are from the rounds in which the policy played it.
        everything |= {
            key: rows for key, rows in figures.items() if key.startswith((f"{name}/return", f"{name}/reward/"))
        }
    return _summarize(env, everything, illegal, deterministic)


def trial(
    policy: PolicyMapping, env: Env, episodes: int, seed: int, *, deterministic: bool, **setting: Any
) -> WayTrial:
    """By which to choose how to act for the `score` with these arguments.

    It has other episodes than that score, and half as many. Opponents draw, whichever way is tried.
    """
    count, seed = max(-(-episodes // 2), min(episodes, _FEW_EPISODES)), seeds.derived(seed, "choosing")
    how = {"deterministic": deterministic, "opponents_draw": True, "notes_repeats": False}
    try:
        result = score(policy, env, count, seed, **how, **setting)  # type: ignore[arg-type]
    except EndlessError:
        return WayTrial()
    return WayTrial(result.returns, result.success_rate)


def prefers_greedy(greedy: WayTrial, sampled: WayTrial) -> bool:
    """A reward may pay almost nothing for the last step to success, so success settles a near tie."""
    ours, theirs = greedy.success_rate, sampled.success_rate
    is_tied = math.isclose(greedy.return_mean, sampled.return_mean, rel_tol=_TIE)
    if is_tied and ours is not None and theirs is not None and ours != theirs:
        return ours > theirs
    return greedy.return_mean >= sampled.return_mean


def way_of(deterministic: bool | None) -> str:
    return "greedy" if deterministic else "sampled"


def _facing(policy: PolicyMapping, env: Env, opponent: Any) -> list[dict[tuple[str, int], Any]]:
    """For each side that the policy can play: the `opponent`, for all the other agents."""
    everyone = [(name, i) for name, group in policy.config.groups.items() for i in range(group.size)]
    if len(everyone) < 2:
        raise ValueError("opponent needs an env with several agents")
    return [{agent: opponent for agent in everyone if agent not in side} for side in learning_sides(policy, env)]


def _with_opponents(
    policy: PolicyMapping, replaced: Mapping[tuple[str, int], Any], seed: int, **keywords: bool
) -> PolicyMapping:
    """A fork, in which the `replaced` agents have other players."""
    players = {name: list(each) for name, each in policy.players.items()}
    for (name, i), choice in replaced.items():
        players[name][i] = assignment.as_player(choice, policy.config.groups[name], i)
    return policy.fork(seed, players, **keywords)


def require_sound(policy: PolicyMapping) -> None:
    for name, weight in policy.all_modules.named_parameters():
        if weight.isnan().any():  # Its likeliest choice would always be the first.
            raise ValueError(f"the policy's weights have NaN in {name}")


def require_fit(policy: PolicyMapping, env: Env) -> None:
    for name, group in env.groups.items():
        if name not in policy.config.groups:
            raise options.unknown("group of this policy:", name, policy.config.groups)
        problem = f"group {name!r} differs between training and this env"
        trained = policy.config.groups[name]
        group = replace(
            group, observation_space=spaces.bounded_like(group.observation_space, trained.observation_space)
        )
        assignment.require_alike(trained, group, problem, any_set_size=pools_sets(policy.runners[name]))


def score_function(
    env: Env, act: Callable[[Step], Mapping[str, Nested]], episodes: int, seed: int, counted: Tensors | None = None
) -> Result:
    """Like `score`, for any function from a `Step` to actions. `counted` is as for `figures_of`."""
    played = play_episodes(env, act, episodes, seed)
    return _summarize(env, figures_of(played.totals, env.groups, counted), played.illegal_actions, None)


def _summarize(env: Env, columns: Totals, illegal_actions: int, deterministic: bool | None) -> Result:
    """A number from info is averaged over the episodes that have it, and left out if none has."""
    figures = {key: torch.from_numpy(rows) for key, rows in columns.items()}
    info = {key: rows.nanmean().item() for key, rows in nested.under("info", figures).items()}
    mean = {key: rows.mean().item() for key, rows in figures.items() if not key.startswith("info/")}
    for key in mean:
        if not math.isfinite(mean[key]):
            raise FloatingPointError(f"the {key} of an episode has overflowed. Check the env for huge rewards")

    def std(key: str) -> float:
        return figures[key].std(correction=0).item()

    return Result(
        episodes=len(figures["return"]),
        return_mean=mean["return"],
        return_std=std("return"),
        length_mean=mean["length"],
        success_rate=mean.get("success"),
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
        info={key: value for key, value in info.items() if not math.isnan(value)},
        deterministic=deterministic,
    )
