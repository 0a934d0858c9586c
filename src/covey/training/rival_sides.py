"""Who is against whom."""

from collections.abc import Callable, Mapping
from typing import Any

from covey.core.env import Env
from covey.core.sides import Sides, side_of
from covey.core.step import Group, Step
from covey.policy.config import RunConfig
from covey.policy.mapping import PolicyMapping
from covey.training.reward_probe import Rewards, Side
from covey.util import seeds


def rival_sides(groups: Mapping[str, Group], declared: Sides | None) -> list[Side]:
    """Those `declared`, if there are several. Otherwise each group is a side; or with only one, each agent."""
    everyone = [(name, i) for name, group in groups.items() for i in range(group.size)]
    if declared is not None and len(declared) > 1:
        return [[(g, i) for g, i in everyone if side_of(declared, groups[g], i) == k] for k in range(len(declared))]
    if len(groups) == 1:
        return [[agent] for agent in everyone]
    return [[agent for agent in everyone if agent[0] == name] for name in groups]


def declared_sides(config: RunConfig, env: Env) -> Sides | None:
    """As the user, the env or its rewards have said. None, if nothing has."""
    return config.sides if config.plan.get("own_sides") else env.sides


def learning_sides(policy: PolicyMapping, env: Env) -> list[Side]:
    """Those of the `rival_sides` on which the policy has learned."""
    sides, learners = rival_sides(policy.config.groups, declared_sides(policy.config, env)), policy.learning.values()
    return [side for side in sides if any(policy.players[name][i] in learners for name, i in side)]


def is_contest(policy: PolicyMapping, env: Env) -> bool:
    """Whether the policy plays against itself, so that its mean return says nothing of its strength.

    That is so if it learns on several declared sides; or if the rewards are constant-sum, or show that the
    `rival_sides` are opposed. A team that shares out a fixed reward looks so too, but then every episode is a success.
    """
    if (declared := declared_sides(policy.config, env)) is not None:
        return len(declared) > 1 and len(learning_sides(policy, env)) > 1
    players = [player for group in policy.players.values() for player in group]
    if len(players) < 2 or not all(player in policy.learning.values() for player in players):
        return False
    seed = seeds.derived(policy.config.seed, "probing")
    player = policy.fork(seed)
    return shows_contest(env, lambda step: player(step, deterministic=False, allow_unmasked=True), seed)


def shows_contest(env: Env, act: Callable[[Step], Any], seed: int) -> bool:
    """Whether the rewards of some episodes do, in an env that declares no sides."""
    rewards = Rewards.of(env, act, seed)
    if 0 < len(rewards.returns) == rewards.successes:
        return False
    return rewards.are_constant_sum or rewards.are_opposed(rival_sides(env.groups, None))
