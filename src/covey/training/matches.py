"""Games between two entrants, each of which plays every side equally often."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from covey.core.env import Env
from covey.core.step import Step
from covey.policy.mapping import runners_for
from covey.policy.runner import Player, gather, locate_for
from covey.training.evaluation_episodes import Variety, play_episodes
from covey.training.reward_probe import Side
from covey.util import seeds
from covey.util.nested import Nested

Entrant: TypeAlias = Mapping[str, Sequence[Player]]
"""By group: who would play each agent for it."""

_DRAW = 1e-6  # Returns that differ by less than this share are equal but for rounding.


class Tally(NamedTuple):
    """Games, from one player's point of view."""

    wins: int
    draws: int
    losses: int

    @property
    def score(self) -> float:
        """Its share of the points, with half a point for a draw."""
        return (self.wins + self.draws / 2) / sum(self)


class Lineup:
    """A function from a `Step` to actions, in which `one` entrant plays a `side`, and the `other` everyone else."""

    def __init__(self, env: Env, side: Side, one: Entrant, other: Entrant, seed: int, *, deterministic: bool) -> None:
        self._generator, self._deterministic = seeds.generator(seed, "acting", env.device), deterministic
        self._runners = {
            name: runners_for(
                group, [(one if (name, i) in side else other)[name][i] for i in range(group.size)], env.device
            )
            for name, group in env.groups.items()
        }

    @torch.no_grad()
    def __call__(self, step: Step) -> dict[str, Nested]:
        actions = {}
        for name, runners in self._runners.items():
            locate_for(runners, step)
            parts = []
            for runner in runners:
                runner.follow(frame := runner.share_of(step[name]), step.first)
                parts.append(runner.play(frame, self._generator, deterministic=self._deterministic, step=step))
            actions[name] = gather(runners, parts)
        return actions


def play_match(
    env: Env,
    sides: Sequence[Side],
    first: Entrant,
    second: Entrant,
    games: int,
    seed: int,
    *,
    deterministic: bool = False,
    variety: Variety | None = None,
) -> Tally:
    """For `first`. One entrant plays a side against all the rest, and the higher mean return wins.

    Returns cannot be compared if the sides are not alike, or if one place always earns more, by varying amounts. A game
    is then two episodes from one start, with the places exchanged, and is won by whoever led by more from that place.
    """

    def lead(side: Side, one: Entrant, other: Entrant, count: int, seed: int) -> np.ndarray:
        """``[2, episode]``: the mean returns of that side and of the rest."""
        if count == 0:
            return np.zeros((2, 0))
        act = Lineup(env, side, one, other, seed, deterministic=deterministic)
        totals = play_episodes(env, act, count, seed, variety=variety).in_order()
        returns, there = (
            np.concatenate([totals[f"{g}/{key}"] for g in env.groups], 1) for key in ("return", "took_part")
        )
        ours = np.array([(name, i) in side for name, group in env.groups.items() for i in range(group.size)])
        return np.stack([returns[:, at].sum(1) / np.maximum((there[:, at] > 0).sum(1), 1) for at in (ours, ~ours)])

    places, alike = sides[:1] if len(sides) == 2 else sides, _are_alike(env, sides)
    scores = []  # each [2, game]: first's, and second's
    for k, side in enumerate(places):
        count, start = len(range(k, games, len(places))), seed ^ k
        if alike:
            ours, theirs = (
                lead(side, first, second, -(-count // 2), start),
                lead(side, second, first, count // 2, start),
            )
            if not _place_decides(np.subtract(*np.concatenate([ours, theirs], 1))):
                scores += [ours, theirs[::-1]]
                continue
        scores.append(lead(side, first, second, count, start) + lead(side, second, first, count, start)[::-1])
    ours, theirs = np.concatenate(scores, 1)
    margin = _DRAW * np.maximum(abs(ours), abs(theirs))
    wins, losses = int((ours > theirs + margin).sum()), int((theirs > ours + margin).sum())
    return Tally(wins, games - wins - losses, losses)


def _place_decides(leads: np.ndarray) -> bool:
    return len(leads) > 1 and abs(np.sign(leads).sum()) == len(leads) and np.ptp(leads) > _DRAW * abs(leads).max()


def _are_alike(env: Env, sides: Sequence[Side]) -> bool:
    kinds = [[(env.groups[g].observation_space, env.groups[g].action_space) for g, _ in side] for side in sides]
    return all(kind == kinds[0] for kind in kinds)
