"""How a run is judged as it trains: where, against whom, and in self-play, by what league."""

import contextlib
import copy
from collections.abc import Mapping
from typing import Any

from covey.api import envs, opponents
from covey.api.env_resolution import resolve_env
from covey.api.evaluation import usual_num_envs
from covey.api.trained_on import env_for
from covey.core.env import Env
from covey.policy.mapping import PolicyMapping
from covey.policy.specs import RANDOM
from covey.training import evaluation
from covey.training.league import League
from covey.training.matches import Tally, play_match
from covey.training.overrides import SnapshotOpponents
from covey.training.periodic_evaluation import Evaluator
from covey.training.rival_sides import is_contest, learning_sides
from covey.training.trainer import Trainer
from covey.util import options, seeds
from covey.util.nested import Tensors
from covey.util.options import PairingError

_USUAL_EVALUATIONS = 30


def evaluates(plan: Mapping[str, Any]) -> bool:
    return any(plan.get(key) is not None for key in ("eval_every", "target_return", "self_play"))


def evaluator_for(
    stack: contextlib.ExitStack, batch: Env, trainer: Trainer, env: Any, opponent: Any
) -> tuple[Evaluator | None, Env | None]:
    """With the env that it plays in. In self-play, the trainer is given the pool of its league."""
    config, mapping = trainer.config, trainer.mapping
    every, episodes, target = (config.plan[key] for key in ("eval_every", "eval_episodes", "target_return"))
    if not evaluates(config.plan):
        if env is not None or opponent is not None:
            raise ValueError("eval_env and eval_opponent need eval_every or target_return")
        return None, None
    if env is batch:
        raise ValueError("eval_env must not be the env that is being trained on")
    seed, sides = seeds.derived(config.seed, "validation"), learning_sides(mapping, batch)
    if config.plan.get("self_play") and not 1 < len(config.sides) == len(sides):
        problem = "Pass sides, as lists of groups or agents" if len(config.sides) < 2 else "On one, none learns"
        raise PairingError(
            "self_play needs several sides, with a policy that learns on each. This run has "
            f"sides={[list(side) for side in config.sides]}. {problem}"
        )
    arena = _arena(stack, batch, trainer, env, seed) if trainer.group.leads else None
    contest = trainer.group.lead(lambda: opponent is None and arena is not None and is_contest(mapping, arena))

    def evaluate(mapping: PolicyMapping) -> evaluation.Result:
        assert arena is not None
        with seeds.SeparateStreams(seed, "evaluation").in_use():
            return evaluation.score(mapping, arena, episodes, seed, opponent=RANDOM if contest else opponent)

    league = None
    if config.plan.get("self_play"):
        earlier = PolicyMapping(config, batch.device)

        def match(mapping: PolicyMapping, weights: Tensors | None, seed: int) -> Tally:
            assert arena is not None
            if weights is not None:
                earlier.load_weights(weights, {})
            rival = opponents.entrant(RANDOM, arena) if weights is None else earlier.players
            with seeds.SeparateStreams(seed, "rating").in_use():
                return play_match(arena, sides, mapping.players, rival, -(-episodes // 2), seed)

        sizes = [{name: group.size for name, group in each.groups.items()} for each in (batch, arena or batch)]
        if sizes[0] != sizes[1]:
            raise ValueError("with self_play, eval_env must have groups of the same sizes as the env")
        league = League(match, config.seed)
        share = config.plan["pool_share"]
        trainer.collector.use(SnapshotOpponents(mapping, league, sides, share, batch.num_envs, trainer.compilation))
    every = every or max(1, config.steps // _USUAL_EVALUATIONS)
    return Evaluator(evaluate, every, target, league, contest=contest), arena


def _arena(stack: contextlib.ExitStack, batch: Env, trainer: Trainer, env: Any, seed: int) -> Env:
    source = resolve_env(batch).independent() if env is None else env_for(trainer.policy, env, keep_fields=True)
    if trainer.curriculum is not None and source.target is getattr(batch, "scenario", None):
        options.assign(scenario := copy.copy(source.target), trainer.curriculum.original)
        source = resolve_env(scenario, source.args)
    usual, eager = usual_num_envs(trainer.config.plan["eval_episodes"]), not trainer.config.compiled
    arena = stack.enter_context(envs.opened(source, usual_num_envs=usual, seed=seed, device=batch.device, eager=eager))
    evaluation.require_fit(trainer.mapping, arena)
    return arena
