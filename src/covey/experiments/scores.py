"""Scoring a trained policy on episodes that neither trained it nor chose its weights."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from covey.api import plotting, trained_on
from covey.api.env_resolution import ResolvedEnv
from covey.api.evaluation import opened_for, usual_num_envs
from covey.core.env import Env
from covey.policy.facade import Policy, mapping_of
from covey.policy.specs import RANDOM
from covey.training import evaluation
from covey.training.rival_sides import is_contest
from covey.util import seeds
from covey.util.torch_mode import standard_mode

EPISODES = 200
TEAM_METRIC = plotting.TEAM_METRIC


@dataclass(frozen=True)
class Scores:
    figures: Mapping[str, float]
    """By the names that they have in a run's metrics."""
    returns: list[float]
    """Each episode's."""
    contest: bool
    """Whether the policy had played against itself, and so was scored against a random opponent."""
    deterministic: bool = True
    """Whether its actions were greedy, or sampled."""
    trial_return: float | None = None
    """The mean return of that way on other episodes, by which to choose between the two. None if it was not tried."""
    trial_success: float | None = None
    """Likewise, its success rate."""


def trial_of(runs: Sequence[Scores | None]) -> evaluation.WayTrial:
    """Of one way over several runs, of which each counts as one episode. It is empty unless all have scores."""
    if len(scored := [each for each in runs if each]) < len(runs):
        return evaluation.WayTrial()
    successes = [each.trial_success for each in scored if each.trial_success is not None]
    success = statistics.fmean(successes) if len(successes) == len(scored) else None
    return evaluation.WayTrial([each.trial_return or 0.0 for each in scored], success)


@standard_mode()
def score(
    policy: Policy, env: ResolvedEnv, episodes: int, purpose: seeds.Purpose, ways: Sequence[bool | None] = (True, False)
) -> dict[bool, Scores]:
    """On the env that it was trained on, by whether they are deterministic.

    Each of the `ways` is a value of ``deterministic``. Of several, one whose episodes never end is left out.
    """
    mapping, found = mapping_of(policy), {}
    seed = seeds.derived(mapping.config.seed, purpose)
    with seeds.SeparateStreams(seed, "evaluation").in_use(), opened(policy, env, episodes, seed) as batch:
        contest = is_contest(mapping, batch)
        game, opponent = (mapping, batch, episodes, seed), RANDOM if contest else None
        tried = {way: evaluation.trial(*game, deterministic=bool(way), opponent=opponent) for way in ways if ways[1:]}
        for way in [way for way in tried if tried[way].returns] or ways:
            result = evaluation.score(*game, deterministic=way, opponent=opponent, opponents_draw=True)
            greedy, trial = bool(result.deterministic), tried.get(way, evaluation.WayTrial())
            mean = trial.return_mean if trial.returns else None
            found[greedy] = Scores(_figures(result), [*result.returns], contest, greedy, mean, trial.success_rate)
    return found


def opened(policy: Policy, env: ResolvedEnv, episodes: int, seed: int = 0) -> AbstractContextManager[Env]:
    """Where `score` plays. Giving it this env spares the runs of a batch making one each."""
    env = trained_on.env_for(policy, env.with_args({key: each for key, each in env.args.items() if each is not None}))
    return opened_for(policy, env, usual_num_envs(episodes), seed)


def _figures(result: evaluation.Result) -> dict[str, float]:
    names = ("return_mean", "success_rate", "length_mean", "illegal_actions")
    figures = {name: getattr(result, name) for name in names}
    for name, group in result.groups.items():
        figures[f"{name}/return"] = group.return_mean
        figures |= {f"{name}/reward/{term}": value for term, value in group.reward_terms.items()}
    figures |= {f"info/{name}": value for name, value in result.info.items()}
    return {name: value for name, value in figures.items() if value is not None and math.isfinite(value)}
