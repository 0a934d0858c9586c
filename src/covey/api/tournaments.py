"""`tournament`."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.api import opponents
from covey.api.entrants import Roster
from covey.core.env import Env
from covey.policy.specs import RANDOM
from covey.training import ratings
from covey.training.evaluation_episodes import Variety
from covey.training.matches import Entrant, Lineup, Tally, play_match
from covey.training.reward_probe import Rewards, Side
from covey.training.rival_sides import rival_sides
from covey.util import options, seeds
from covey.util.torch_mode import standard_mode


@dataclass(frozen=True, kw_only=True)
class Standings:
    """What `covey.tournament` returns. Each field is by the player's name, from the highest rated down."""

    ratings: Mapping[str, float]
    """Elo, with a mean of 0. A lead of 400 means odds of 10 to 1."""
    intervals: Mapping[str, tuple[float, float]]
    """95% intervals for those."""
    wins: Mapping[str, int]
    """Games won, against all the others."""
    draws: Mapping[str, int]
    """Games drawn."""
    losses: Mapping[str, int]
    """Games lost."""
    matches: Mapping[str, Mapping[str, tuple[int, int, int]]]
    """``matches[a][b]`` has the wins, draws and losses of a against b."""


@standard_mode()
def tournament(
    players: Mapping[str, Any],
    env: Any = None,
    *,
    games: int = 200,
    seed: int = 1,
    env_args: Mapping[str, Any] | None = None,
    num_envs: int | None = None,
    sides: Sequence[Sequence[str]] | None = None,
    deterministic: bool = False,
) -> Standings:
    """Play every player against every other, from each side equally often. The side with the higher return wins.

    Args:
        players: By name, each as `opponent` in `covey.evaluate`.
        env: As in `covey.evaluate`; by default that of the first trained player.
        games: For each pair.
        seed: Decides the episodes, and any random actions.
        env_args: Keywords for `covey.make`.
        num_envs: How many envs share the games.
        sides: As in `covey.train`. By default those of that player's run, or of the env; or else each group is a side,
            or each agent of a lone group.
        deterministic: Whether a `Policy` takes its likeliest actions. In a board game, two would repeat two games.
    """
    games, seed = options.read("games", games, int, least=2), options.read_seed(seed)
    deterministic = options.read("deterministic", deterministic, bool)
    players = (roster := Roster(players)).players
    with roster.arena(env, env_args, num_envs, -(-games // 2), seed) as arena:
        declared = roster.sides(arena, sides)
        if len(declared or ()) == 1 or len(rivals := rival_sides(arena.groups, declared)) < 2:
            raise ValueError("a tournament needs several sides, but this env's agents are all on one. Pass sides")
        entrants = roster.entrants(arena, "take every side")
        tallies: dict[tuple[str, str], Tally] = {}
        for a, b in itertools.combinations(players, 2):
            variety = Variety() if deterministic and RANDOM not in (players[a], players[b]) else None
            tally = play_match(
                arena, rivals, entrants[a], entrants[b], games, seed, deterministic=deterministic, variety=variety
            )
            tallies |= {(a, b): tally, (b, a): Tally(*tally[::-1])}
            if variety is not None:
                variety.warn(f" of {a!r} against {b!r}")
        if arena.sides is None or all(tally.draws == games for tally in tallies.values()):
            _require_rivals(arena, rivals, [opponents.entrant(RANDOM, arena), *entrants.values()], seed)
    return _standings(list(players), tallies, seed)


def _require_rivals(env: Env, sides: Sequence[Side], entrants: Sequence[Entrant], seed: int) -> None:
    """Each entrant plays all the sides, until the rewards of one vary enough to show whether they are shared."""
    seed = seeds.derived(seed, "probing")
    for entrant in entrants:
        rewards = Rewards.of(env, Lineup(env, sides[0], entrant, entrant, seed, deterministic=False), seed)
        if len(rewards.joined(sides)) == 1:
            raise ValueError(
                "a tournament needs rivals, but this env's agents share one reward, so every game is a draw. "
                "To compare teams, score each with covey.evaluate(player, env), or covey eval RUN. "
                "To mix them, use covey.cross_play"
            )
        if any(map(rewards.vary, sides)):
            return


def _standings(names: list[str], tallies: Mapping[tuple[str, str], Tally], seed: int) -> Standings:
    counts = np.array([[tallies.get((a, b), (0, 0, 0)) for b in names] for a in names])  # [player, opponent, 3]
    wins, draws = counts[..., 0], counts[..., 1]
    elo, bounds, totals = ratings.elo(wins, draws).tolist(), ratings.intervals(wins, draws, seed), counts.sum(1)
    order = {names[i]: i for i in sorted(range(len(names)), key=lambda i: -elo[i])}
    return Standings(
        ratings={name: elo[i] for name, i in order.items()},
        intervals={name: (float(bounds[i, 0]), float(bounds[i, 1])) for name, i in order.items()},
        wins={name: int(totals[i, 0]) for name, i in order.items()},
        draws={name: int(totals[i, 1]) for name, i in order.items()},
        losses={name: int(totals[i, 2]) for name, i in order.items()},
        matches={a: {b: tallies[a, b] for b in order if b != a} for a in order},
    )
