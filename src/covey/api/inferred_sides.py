"""The sides of a new run whose env declares none: those that the rewards show, or else a refusal if they matter."""

from collections.abc import Mapping, Sequence

from covey.core.env import Env
from covey.core.sides import Sides, read_sides
from covey.policy.sides import uses_sides
from covey.policy.specs import PolicySpec
from covey.training.reward_probe import Rewards, Side
from covey.util import seeds
from covey.util.options import PairingError


def shown_sides(
    env: Env, policies: Mapping[str, PolicySpec], seed: int, *, self_play: bool, keeps_best: bool, is_stock: bool
) -> Sides | None:
    """None if each group may stand as a side. To find out, it may play some random episodes in `env`.

    Args:
        keeps_best: Whether evaluations choose the best weights, with no opponent named.
        is_stock: Whether it is a built-in scenario or one of VMAS's. Those that declare no sides are cooperative.
    """
    learning = [spec for spec in policies.values() if spec.learns]
    learners = {(name, i) for spec in learning for name, columns in spec.columns.items() for i in columns}
    groups = [[(name, i) for i in range(group.size) if (name, i) in learners] for name, group in env.groups.items()]
    groups, algorithm = [group for group in groups if group], learning[0].algorithm
    is_team_algorithm = uses_sides(algorithm)
    matters = self_play or is_team_algorithm or (keeps_best and len(groups) > 1)
    refuses_turns = is_team_algorithm and algorithm.replays and env.steps_per_round > 1  # whatever the sides are
    if is_stock or len(learners) < 2 or not matters or refuses_turns:
        return None
    rewards = Rewards.of(env, lambda _: env.sample_actions(), seeds.derived(seed, "probing", 2**12))
    # A group is a team unless its own agents are at odds. In self-play, a lone group must have rivals in it.
    split = [rewards.are_at_odds(_singly(group)) or (self_play and len(groups) == 1) for group in groups]
    parts = [rewards.joined(_singly(group)) if apart else [group] for group, apart in zip(groups, split, strict=True)]
    sides = rewards.joined([part for each in parts for part in each])
    if len(sides) == 1:
        return _named(sides, env) if len(groups) > 1 else None
    whole_wins = len(sides) == 2 and not any(split) and rewards.are_constant_sum
    if rewards.are_opposed(sides) or whole_wins or (self_play and len(learners) == 2):
        return _named(sides, env)
    # A mean return can choose the best weights unless one group's gain is another's loss. `is_contest` finds the rest.
    is_scorable = rewards.are_constant_sum or (all(map(rewards.vary, groups)) and not rewards.are_at_odds(groups))
    if is_scorable and not self_play and not is_team_algorithm:
        return None
    user = "self_play" if self_play else algorithm.name if is_team_algorithm else "choosing the best weights"
    together = f"{_words([[agent for side in sides for agent in side]], env)} if they cooperate, or " * (not self_play)
    raise PairingError(
        f"{user} needs to know which agents are together. The env does not say, and the rewards of random play do "
        f"not show it. Pass sides: {together}{_words(sides, env)} if each of those plays for itself"
    )


def _singly(group: Side) -> list[Side]:
    return [[agent] for agent in group]


def _named(sides: Sequence[Side], env: Env) -> Sides:
    """Agents that do not learn stay with their group, if all of its learners are on one side."""
    named = []
    for side in sides:
        elsewhere = {name for other in sides if other is not side for name, _ in other}
        named.append([*dict.fromkeys(env.groups[name].names[i] if name in elsewhere else name for name, i in side)])
    return read_sides(named, env.groups)


def _words(sides: Sequence[Side], env: Env) -> str:
    named = _named(sides, env)
    return f"sides={[list(side) for side in named]} (--sides {' '.join(map(','.join, named))})"
