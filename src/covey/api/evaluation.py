"""`evaluate`."""

import functools
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from covey.api import envs, opponents, players
from covey.api.env_resolution import ResolvedEnv
from covey.core.env import Env
from covey.policy.facade import Policy, mapping_of
from covey.policy.specs import RANDOM
from covey.training import evaluation
from covey.training.evaluation import Result
from covey.training.rival_sides import is_contest
from covey.util import options, seeds
from covey.util.torch_mode import standard_mode

USUAL_NUM_ENVS = (1024, 25)  # for a scenario, and for another library's env
_PATIENCE = 1000  # steps, in an env with no time limit


@standard_mode()
def evaluate(
    policy: players.AnyPolicy,
    env: Any = None,
    *,
    episodes: int = 200,
    seed: int | None = None,
    env_args: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
    deterministic: bool | None = None,
    policies: Mapping[str, Any] | None = None,
    opponent: Any = None,
    use_masks: bool | None = None,
    device: str | torch.device | None = None,
) -> Result:
    """Play `episodes` episodes and sum them up. The same seed gives any policy the same starts.

    Args:
        policy: A `Policy`; the folder of a run; ``"random"``; the scenario's ``"heuristic"``; or a function from
            a `Step` to actions.
        env: Anything that `covey.make` takes, or an env that it made. By default, the env that the policy was
            trained on. A run from disk that used your own env needs it again.
        episodes: How many.
        seed: Decides the episodes, and any random actions. By default, one whose episodes the run has not seen.
        env_args: Keywords for `covey.make`. On the env that it was trained on, a policy keeps the rest of its run's.
        num_envs: How many envs share the episodes.
        deterministic: Whether a `Policy` takes its greedy actions, or samples them. By default, it acts in the way that
            earns more on other episodes, which the result gives; and opponents sample, as they do in training.
        policies: Opponents or lists of partners for some groups or agents, as in `covey.train`. They do not count in
            the return.
        opponent: One that plays everyone else, while the policy takes each side in turn: a `Policy`, a run's folder,
            ``"random"``, the scenario's ``"heuristic"``, or a function from a `Frame` to actions.
        use_masks: Whether a `Policy` is shown the masks; by default, if it was in training.
        device: Where to simulate; by default the policy's own.
    """
    episodes = options.read("episodes", episodes, int, least=1)
    deterministic = options.read("deterministic", deterministic, bool | None)
    use_masks = options.read("use_masks", use_masks, bool | None)
    policy, env = players.resolve(policy, env, env_args)
    seed = usual_seed(policy) if seed is None else options.read_seed(seed)
    if not isinstance(policy, Policy) and (policies or opponent is not None or use_masks is not None):
        raise ValueError("only a policy that covey trained can take opponents or use_masks")
    if device is None and isinstance(policy, Policy) and not env.is_ready:
        device = policy.device
    usual = usual_num_envs(episodes)
    with envs.opened(env, num_envs=num_envs, usual_num_envs=usual, seed=seed, device=device) as batch:
        if isinstance(policy, Policy):
            others = {"policies": opponents.all_loaded(policies), "opponent": opponents.loaded(opponent)}
            return evaluation.score(
                mapping_of(policy), batch, episodes, seed, deterministic=deterministic, use_masks=use_masks, **others
            )
        act = players.actor(policy, batch, seed)
        return evaluation.score_function(batch, act, episodes, seed)


def trials(
    policy: Policy, env: ResolvedEnv, episodes: int, opponent: Any = None
) -> tuple[evaluation.WayTrial, evaluation.WayTrial]:
    """How it does with greedy and with sampled actions, as `evaluate` tries them for that many `episodes`.

    With no `opponent`, a policy that plays against itself faces a random one.
    """
    mapping, seed = mapping_of(policy), usual_seed(policy)
    with standard_mode(), opened_for(policy, env, usual_num_envs(episodes // 2), seed) as batch:
        opponent = RANDOM if opponent is None and is_contest(mapping, batch) else opponent
        play = functools.partial(
            evaluation.trial, mapping, batch, episodes, seed, opponent=opponent, patience=_PATIENCE
        )
        return play(deterministic=True), play(deterministic=False)


def opened_for(policy: Policy, env: ResolvedEnv, usual: tuple[int, int], seed: int) -> AbstractContextManager[Env]:
    """For scoring `policy`: on its device, and compiled only if its run was, since then the kernels are cached."""
    device, eager = None if env.is_ready else policy.device, not mapping_of(policy).config.compiled
    return envs.opened(env, usual_num_envs=usual, seed=seed, device=device, eager=eager)


def usual_seed(policy: Any) -> int:
    return seeds.unseen(mapping_of(policy).config.seed if isinstance(policy, Policy) else 0)


def usual_num_envs(episodes: int) -> tuple[int, int]:
    """`USUAL_NUM_ENVS`, but no more than would each have an episode to play."""
    return min(episodes, USUAL_NUM_ENVS[0]), min(episodes, USUAL_NUM_ENVS[1])
